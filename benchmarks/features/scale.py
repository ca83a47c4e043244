"""A model with as many tensors as Kimi K2, but with tiny matrices, so that only the cost of each tensor shows."""

import json
from collections.abc import Iterator
from pathlib import Path

from case import Case, Figure, ours

LAYERS, EXPERTS, SHARDS = 61, 384, 163
BLOCK = 128


def config(layers: int, experts: int, width: int) -> dict:
    sizes = ["hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank", "vocab_size"]
    return {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        **dict.fromkeys(sizes, width),
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_shared_experts", "n_group", "topk_group"], 1),
        **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], width),
        "num_hidden_layers": layers,
        "n_routed_experts": experts,
        "first_k_dense_replace": 1,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
        },
    }


def tensors(layers: int, experts: int, width: int) -> Iterator[tuple[str, str, list[int]]]:
    """The name, type and shape of each."""
    attention = {"q_a_proj": 1, "q_b_proj": 2, "kv_a_proj_with_mqa": 2, "kv_b_proj": 2, "o_proj": 1}
    norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"]
    yield from ((f"{name}.weight", "BF16", [width, width]) for name in ("model.embed_tokens", "lm_head"))
    yield "model.norm.weight", "BF16", [width]
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        yield from ((f"{prefix}.{name}.weight", "BF16", [width]) for name in norms)
        mlps = ["mlp"]
        if layer:
            mlps = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(experts))]
            yield f"{prefix}.mlp.gate.weight", "BF16", [experts, width]
            yield f"{prefix}.mlp.gate.e_score_correction_bias", "F32", [experts]
        rows = {f"self_attn.{name}": count * width for name, count in attention.items()}
        rows |= {f"{mlp}.{name}_proj": width for mlp in mlps for name in ("gate", "up", "down")}
        for name, count in rows.items():
            yield f"{prefix}.{name}.weight", "F8_E4M3", [count, width]
            yield f"{prefix}.{name}.weight_scale_inv", "F32", [-(-count // BLOCK), -(-width // BLOCK)]


def many_experts(path: Path, layers: int = LAYERS, experts: int = EXPERTS, width: int = 32) -> None:
    import numpy as np

    random = np.random.default_rng(0)

    def data(dtype: str, shape: list[int]) -> bytes:
        if dtype == "F8_E4M3":
            # A code without its lowest bit is never NaN.
            return (random.integers(256, size=shape, dtype="u1") & 0xFE).tobytes()
        values = (random.random(shape, dtype="f4") + 1) / 4096
        return (values if dtype == "F32" else (values.view("u4") >> 16).astype("u2")).tobytes()

    listed, weight_map = list(tensors(layers, experts, width)), {}
    path.mkdir()
    for shard in range(SHARDS):
        file, header, content = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors", {}, bytearray()
        for name, dtype, shape in listed[len(listed) * shard // SHARDS : len(listed) * (shard + 1) // SHARDS]:
            start = len(content)
            content += data(dtype, shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(content)]}
            weight_map[name] = file
        text = json.dumps(header).encode()
        (path / file).write_bytes(len(text).to_bytes(8, "little") + text + content)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (path / "config.json").write_text(json.dumps(config(layers, experts, width)))


INPUTS = {"many-experts": many_experts}

CASES = {
    "scale": Case(
        "139,000 tensors in 163 shards, from block FP8 to FP8",
        {"weightcast": ours("many-experts", "--dequantize --quantize fp8 --max-shard-size 470kB", "out")},
        most_mib=228,
        runs=2,
        figures=(Figure("Seconds of CPU", lambda results: results["weightcast"].cpu_seconds, "{:.1f}", most=13),),
    ),
}
