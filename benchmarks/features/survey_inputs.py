"""The inputs of survey.py, from families that no other benchmark uses.

Each exists as `survey-tiny-NAME`, and with about 200 MB of dense weights as `survey-large-NAME`.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from features import dequantize, training
from inputs import input_path

WIDTHS = {"tiny": 256, "large": 1024}
WIDTHS_WITH_A_VOCABULARY = {"tiny": 64, "large": 768}
RANK = 16
Maker = Callable[[str, Path], None]


def survey_input(size: str, name: str) -> Path:
    return input_path(f"survey-{size}-{name}")


def settings_of(model_type: str, width: int, is_large: bool) -> dict:
    layers = (4 if model_type in ("granitemoehybrid", "glm4_moe", "gpt_oss") else 6) if is_large else 2
    heads = {"hidden_size": width, "num_attention_heads": width // 64}
    common = heads | {"intermediate_size": 4 * width if is_large else width, "num_hidden_layers": layers}
    common |= {"vocab_size": 4 * width, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    decoder = common | {"num_key_value_heads": 4 if is_large else 1}
    experts = {"num_local_experts": 8 if is_large else 2, "num_experts_per_tok": 2, "intermediate_size": width}
    hybrid = {"layer_types": ["mamba", "attention"] * (layers // 2), "mamba_n_heads": width // 32}
    hybrid |= {"intermediate_size": max(256, width // 2), "shared_intermediate_size": width}
    routed = {"n_routed_experts": 32 if is_large else 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    tower = heads | {"intermediate_size": width, "num_hidden_layers": layers // 2, "image_size": 224, "patch_size": 14}
    sliding = decoder | {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
    return {
        "olmo3": sliding,
        "granitemoehybrid": decoder | experts | hybrid,
        "glm4_moe": decoder | routed | {"head_dim": 64, "num_mtp_layers": 0},
        "gpt_oss": decoder | experts,
        "gemma3": {"text_config": sliding | {"head_dim": 64, "query_pre_attn_scalar": 64}, "vision_config": tower},
        "modernbert": common | {"cls_token_id": 1, "sep_token_id": 2},
    }[model_type]


def model(
    model_type: str, size: str, path: Path, tokenizer: str = "", auto_class: str = "AutoModelForCausalLM"
) -> None:
    """Without a `tokenizer` it has a tiny one, so that the time is that of the weights."""
    import torch
    import transformers

    width = (WIDTHS_WITH_A_VOCABULARY if tokenizer else WIDTHS)[size]
    settings = settings_of(model_type, width, size == "large")
    tokens = transformers.AutoTokenizer.from_pretrained(tokenizer or "HuggingFaceTB/SmolLM2-135M-Instruct")
    if tokenizer:
        settings |= {"vocab_size": len(tokens), "tie_word_embeddings": True}
    else:
        tokens = tokens.train_new_from_iterator([__doc__], 320)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    getattr(transformers, auto_class).from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    tokens.save_pretrained(path)
    if "vision_config" in settings:
        (path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))


def wan(size: str, path: Path) -> None:
    from diffusers import WanTransformer3DModel

    width = WIDTHS[size]
    sizes = {"num_attention_heads": width // 128, "ffn_dim": 4 * width, "text_dim": width, "num_layers": width // 200}
    WanTransformer3DModel(**sizes).bfloat16().save_pretrained(path)


def converted(source: str, size: str, path: Path, **options: object) -> None:
    import weightcast

    weightcast.convert(survey_input(size, source), path, **options)


def weights_of(size: str, name: str) -> dict:
    from safetensors.torch import load_file

    source = survey_input(size, name)
    return load_file(source / "model.safetensors" if source.is_dir() else source)


def next_step(size: str, path: Path) -> None:
    """About one value in a hundred has changed."""
    import torch

    weights = weights_of(size, "olmo")
    for weight in weights.values():
        weight.view(torch.int16).add_(torch.rand(weight.shape) < 0.01)
    dequantize.save(path, weights, json.loads((survey_input(size, "olmo") / "config.json").read_text()))


def delta(size: str, path: Path) -> None:
    converted("olmo-next", size, path, delta_from=survey_input(size, "olmo"), to="ztensor")


def distributed_checkpoint(size: str, path: Path) -> None:
    from torch.distributed.checkpoint import save

    save(weights_of(size, "olmo"), checkpoint_id=path, no_dist=True)


def arrays(size: str, path: Path) -> None:
    import numpy as np

    np.savez(path, **{name: weight.half().numpy() for name, weight in weights_of(size, "olmo").items()})


def published_gpt_oss(size: str, path: Path) -> None:
    weights = weights_of(size, "gpt-oss")
    for name in [name for name, weight in weights.items() if weight.ndim == 3]:
        experts, columns, rows = weights.pop(name).shape
        weights[f"{name}_blocks"] = dequantize.octets(experts, rows, columns // 32, 16)
        weights[f"{name}_scales"] = dequantize.octets(experts, rows, columns // 32, low=115, high=125)
    source = survey_input(size, "gpt-oss")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    dequantize.save(path, weights, config)
    for file in source.glob("tokenizer*"):
        (path / file.name).write_bytes(file.read_bytes())


def peft_adapter(base: str, size: str, path: Path, **options: object) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(**{"r": RANK, "target_modules": "all-linear", "init_lora_weights": False} | options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(survey_input(size, base)), config).save_pretrained(path)


def lycoris_adapter(kind: str, size: str, path: Path) -> None:
    import torch
    from safetensors.torch import save_file

    tensors = {}
    for name, weight in weights_of(size, "wan.safetensors").items():
        if name.startswith("blocks.") and weight.ndim == 2:
            rows, columns = weight.shape
            up, down = (rows, RANK), (RANK, columns)
            shapes = {
                "dora": {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": (1, columns)},
                "loha": {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down},
                "lokr": {"lokr_w1": (8, 8), "lokr_w2": (rows // 8, columns // 8)},
            }[kind]
            module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            tensors |= {f"{module}.{part}": 0.02 * torch.randn(shape) for part, shape in shapes.items()}
    save_file(tensors, path)


def importance_matrix(source: str, size: str, path: Path) -> None:
    import weightcast

    weightcast.calibrate(survey_input(size, source), Path(__file__), path, tokens=128, window=64)


def from_named(make: Callable[..., None], keyword: str, source: str) -> Maker:
    return lambda size, path: make(path, **{keyword: f"survey-{size}-{source}"})


PACKED_BY_US = ("fp8_block", "w8a8", "w4a16_asym", "nvfp4a16", "mxfp4a16")
GGUF_MIXES = ("q8_0", "q4_k_m", "q3_k_m", "iq4_xs")
PACKED_BY_OTHERS = ("GPTQ", "GPTQ-act-order", "AWQ", "NF4")
MAKERS: dict[str, Maker] = {
    "olmo": partial(model, "olmo3"),
    "granite": partial(model, "granitemoehybrid"),
    "glm": partial(model, "glm4_moe"),
    "gpt-oss": partial(model, "gpt_oss"),
    "gemma": partial(model, "gemma3", auto_class="AutoModelForImageTextToText"),
    "modernbert": partial(model, "modernbert", tokenizer="answerdotai/ModernBERT-base", auto_class="AutoModel"),
    "100k-tokens": partial(model, "olmo3", tokenizer="ibm-granite/granite-4.0-350m"),
    "wan": wan,
    "wan.safetensors": partial(converted, "wan", runtime="comfyui"),
    "gpt-oss-mxfp4": published_gpt_oss,
    "olmo-next": next_step,
    "delta.zt": delta,
    "olmo.pt": partial(converted, "olmo"),
    "olmo.npz": arrays,
    "olmo-with-sums": partial(converted, "olmo", checksums=True),
    **{f"{kind}.zt": partial(converted, "olmo", compress=kind) for kind in ("zstd", "planes")},
    **{f"{name}.gguf": partial(converted, name) for name in ("granite", "glm", "gpt-oss", "100k-tokens")},
    **{f"{mix}.gguf": partial(converted, "olmo", quantize=mix) for mix in GGUF_MIXES},
    **{scheme: partial(converted, "olmo", quantize=scheme) for scheme in PACKED_BY_US},
    **{scheme: partial(converted, "olmo", quantize=scheme, runtime="mlx") for scheme in ("3bit", "4bit")},
    **{
        name: from_named(partial(dequantize.packed_llama, *dequantize.LLAMAS[name]), "dense", "olmo")
        for name in PACKED_BY_OTHERS
    },
    "dcp": distributed_checkpoint,
    "zero-3": from_named(training.zero_3, "source", "olmo.pt"),
    "fsdp": from_named(training.fsdp, "source", "olmo.pt"),
    "lora": partial(peft_adapter, "olmo"),
    "lora-256": partial(peft_adapter, "olmo", r=256),
    "dora": partial(peft_adapter, "olmo", use_dora=True),
    "expert-lora": partial(peft_adapter, "glm", target_modules=[], target_parameters=["experts.gate_up_proj"]),
    **{f"wan-{kind}.safetensors": partial(lycoris_adapter, kind) for kind in ("dora", "loha", "lokr")},
    **{f"{name}-imatrix.gguf": partial(importance_matrix, name) for name in ("olmo", "glm")},
}
INPUTS = {f"survey-{size}-{name}": partial(make, size) for size in WIDTHS for name, make in MAKERS.items()}
