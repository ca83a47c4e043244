"""With --lora, llama.cpp must compute what peft does. And it must run gpt-oss's MXFP4 experts as transformers does."""

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import weightcast
from support import llama_cpp
from support.language_models import edit_config
from support.tiny_models import (
    PROMPT,
    SIZES,
    error,
    gguf_types,
    llama_cpp_logits,
    logits,
    randomized,
    saved,
    tiny_model,
)

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERYTHING = {"target_modules": [*ATTENTION, "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]}
LINEAR = {"target_modules": "all-linear"}
PATTERNS = {"rank_pattern": {"q_proj": 1, "1.mlp.up_proj": 7}, "alpha_pattern": {"v_proj": 2}, "use_rslora": True}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
DELTA = {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
SHARED = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 48}
OSS = EXPERTS | {"head_dim": 64, "sliding_window": 8, "rope_scaling": {"rope_type": "default"}}
CASES = {
    "llama": ("llama", {}, EVERYTHING),
    "llama-patterns": ("llama", {"tie_word_embeddings": True}, LINEAR | PATTERNS),
    "mixtral": ("mixtral", EXPERTS, {"target_modules": ATTENTION, "target_parameters": [*STACKS, "mlp.gate.weight"]}),
    "gemma3-untied": (
        "gemma3_text",
        {"head_dim": 256, "sliding_window_pattern": 2, "tie_word_embeddings": False},
        EVERYTHING,
    ),
    "glm4": ("glm4", {"head_dim": 32}, {"target_modules": [*ATTENTION[:3], "gate_up_proj"]}),
    "phi3": ("phi3", {}, LINEAR),
    "gpt2": ("gpt2", {}, LINEAR | {"fan_in_fan_out": True}),
    "qwen3.5": ("qwen3_5_text", DELTA, LINEAR),
    "qwen3-next": ("qwen3_next", DELTA | SHARED, {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    "deepseek": ("deepseek_v3", LATENT, {"target_modules": ["o_proj", "embed_tokens"], "target_parameters": STACKS}),
    "gpt-oss": ("gpt_oss", OSS, {"target_modules": ATTENTION, "target_parameters": STACKS}),
    "gpt-oss-square": (
        "gpt_oss",
        OSS | {"intermediate_size": 64},
        {"target_modules": [], "target_parameters": STACKS[1:]},
    ),
}


def adapted(model, folder, deviation=0.1, **settings):
    """The model with a random adapter in place, which is saved in the folder."""
    wrapped = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **settings))
    for name, parameter in wrapped.named_parameters():
        if "lora_" in name:
            parameter.data = deviation * torch.randn_like(parameter)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


def error_with_lora(model, base, folder):
    weightcast.convert(folder / "lora", folder / "lora.gguf", files_from=base, strict=True)
    tokens, found = llama_cpp_logits(folder / "base.gguf", "--lora", folder / "lora.gguf")
    expected = logits(model, tokens)
    with model.disable_adapter():
        assert error(logits(model, tokens), expected) > 0.1
    return error(found, expected)


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_peft_does(case, tmp_path):
    model_type, changes, settings = CASES[case]
    base = saved(model := tiny_model(model_type, changes), tmp_path / "base")
    weightcast.convert(base, tmp_path / "base.gguf")
    # llama.cpp takes GELU from a table of F16 values.
    tolerance = 1e-2 if model_type in ("gemma3_text", "gpt2") else 2e-4
    assert error_with_lora(adapted(model, tmp_path / "lora", **settings), base, tmp_path) < tolerance


@pytest.mark.parametrize("option", [{"dtype": "bf16"}, {"quantize": "q8_0"}], ids=str)
def test_llama_cpp_runs_narrow_factors(option, tmp_path):
    base = saved(model := tiny_model("llama", {}), tmp_path / "base")
    model = adapted(model, tmp_path / "lora", **EVERYTHING)
    weightcast.convert(base, tmp_path / "base.gguf")
    weightcast.convert(tmp_path / "lora", tmp_path / "lora.gguf", files_from=base, **option)
    tokens, found = llama_cpp_logits(tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf")
    assert error(found, logits(model, tokens)) < 0.1


@pytest.mark.parametrize(("model_type", "embedding"), [("bert", "word_embeddings"), ("modernbert", "tok_embeddings")])
def test_an_embedder_takes_an_adapter_on_all_its_layers(model_type, embedding, tmp_path):
    sizes = {name: value for name, value in SIZES.items() if name != "num_key_value_heads"}
    config = AutoConfig.for_model(model_type, **sizes, cls_token_id=1, sep_token_id=2)
    base = saved(model := randomized(AutoModel.from_config(config)), tmp_path / "base")
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    model = adapted(model, tmp_path / "lora", target_modules=[*linear, embedding])
    weightcast.convert(base, tmp_path / "base.gguf")
    weightcast.convert(tmp_path / "lora", tmp_path / "lora.gguf", files_from=base, strict=True)
    files = ("-m", tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf", "--logits-output-dir", tmp_path)
    options = ("--embedding", "--embd-normalize", -1, "--save-logits", "-fa", "off", "-t", 1, "--fit", "off")
    llama_cpp.run("llama-debug", *files, "-p", PROMPT, *options)
    tokens = np.fromfile(tmp_path / "llamacpp-base-embeddings-tokens.bin", np.int32).tolist()
    expected = model(input_ids=torch.tensor([tokens])).last_hidden_state[0].mean(0).detach().numpy()
    assert error(np.fromfile(tmp_path / "llamacpp-base-embeddings.bin", np.float32), expected) < 1e-2


def test_an_adapter_of_smollm2(hub_folder, tmp_path):
    base = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    weightcast.convert(base, tmp_path / "base.gguf", dtype="f32")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    found = error_with_lora(adapted(model, tmp_path / "lora", 0.03, **LINEAR, use_rslora=True), base, tmp_path)
    (tmp_path / "base.gguf").unlink()
    assert found < 1e-3


@pytest.fixture
def in_mxfp4(tmp_path):
    """A gpt-oss whose experts transformers has decoded from random blocks, and the folder with those blocks."""
    model = tiny_model("gpt_oss", OSS)
    folder = saved(model, tmp_path / "source")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(tuple(STACKS))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
        model.get_parameter(name).data = convert_moe_packed_tensors(codes, scales).float()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model, folder


def test_mxfp4_experts_go_there_and_back(in_mxfp4, tmp_path):
    model, source = in_mxfp4
    weightcast.convert(source, path := tmp_path / "model.gguf", strict=True)
    stored = next(each for each in gguf.GGUFReader(path).tensors if each.name == "blk.1.ffn_up_exps.weight")
    ways_up = model.get_parameter("model.layers.1.mlp.experts.gate_up_proj").detach()[..., 1::2].swapaxes(1, 2)
    assert np.array_equal(gguf.dequantize(stored.data, stored.tensor_type), ways_up)
    tokens, found = llama_cpp_logits(path)
    # To multiply with blocks, llama.cpp rounds the activations to 8 bits.
    assert error(found, expected := logits(model, tokens)) < 0.05
    weightcast.convert(path, tmp_path / "back", strict=True)
    dense = Mxfp4Config(dequantize=True)
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back", dtype=torch.float32, quantization_config=dense)
    assert error(logits(back.float(), tokens), expected) < 2e-4


@pytest.mark.parametrize("mix", ["q8_0", "q4_k_m"])
def test_beside_mxfp4_experts_the_rest_gets_llama_quantizes_types(mix, in_mxfp4, tmp_path):
    floats, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("floats", "ours", "theirs"))
    weightcast.convert(in_mxfp4[1], floats)
    weightcast.convert(in_mxfp4[1], ours, quantize=mix)
    llama_cpp.run("llama-quantize", "--tensor-type", "exps=mxfp4", floats, theirs, mix, 1)
    assert gguf_types(ours) == gguf_types(theirs)
