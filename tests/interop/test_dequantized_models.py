"""Dequantized folders load in transformers as dense models, with the weights that each scheme's own library derives."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightcast
from support import SAMPLES, packed
from support.references import torch_described

TOKENS = torch.tensor([[1, 5, 9, 3]])
SIZES = {"vocab_size": 32, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4 nested": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}
PRESETS = (
    "W2A16 W3A16 W4A16_ASYM W5A16 W7A16 W8A16 W8A8 FP8 FP8_BLOCK NVFP4A16 MXFP4A16 MXFP6A16 MXFP8A16 LUTB LUTB_BLOCK32"
)


def dense_model(folder):
    """It must load whole, as an ordinary model, and run."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    assert not hasattr(model.config, "quantization_config")
    assert model(TOKENS).logits.isfinite().all()
    return model


def saved_model(folder, kind="llama"):
    torch.manual_seed(0)
    sizes = {"intermediate_size": 256} if kind == "llama" else {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def with_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def quantized_by_bitsandbytes(tmp_path, options, kind="llama"):
    """The folder, and the dense weights as bitsandbytes derives them in F32."""
    from bitsandbytes import functional

    model = transformers.AutoModelForCausalLM.from_pretrained(
        saved_model(tmp_path / "dense", kind),
        quantization_config=transformers.BitsAndBytesConfig(**options),
        device_map="cpu",
    )
    model.save_pretrained(tmp_path / "in")
    weights = {}
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            state.dtype = torch.float32
            weights[name] = functional.dequantize_4bit(weight.data, state)
            if state.quant_type == "fp4":
                # Its CPU kernel gives -0 for the code 8, where the table in the file has +0.
                weights[name] += 0.0
        elif weight.dtype is torch.int8:
            weights[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    assert len(weights) >= 4
    return tmp_path / "in", {name: each.T if kind == "gpt2" else each for name, each in weights.items()}


def assert_has(model, weights):
    found = {name: model.get_parameter(name) for name in weights}
    assert torch_described(found) == torch_described({name: each.bfloat16() for name, each in weights.items()})


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("options", BITSANDBYTES.values(), ids=BITSANDBYTES)
def test_bitsandbytes(tmp_path, options, kind):
    source, weights = quantized_by_bitsandbytes(tmp_path, options, kind)
    weightcast.convert(source, tmp_path / "out", dequantize=True)
    assert_has(dense_model(tmp_path / "out"), weights)


def test_a_qlora_run_becomes_the_model_that_peft_merges(tmp_path):
    import peft

    source, weights = quantized_by_bitsandbytes(tmp_path, BITSANDBYTES["nf4"])
    base = transformers.AutoModelForCausalLM.from_pretrained(source, device_map="cpu")
    lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(tmp_path / "adapter")
    weightcast.convert(source, tmp_path / "out", dequantize=True, adapter=tmp_path / "adapter", dtype="f32")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.float32)
    expected.load_state_dict(weights, strict=False)
    expected = peft.PeftModel.from_pretrained(expected, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(dense_model(tmp_path / "out").state_dict(), expected.state_dict(), rtol=0, atol=1e-7)


def test_a_qlora_run_becomes_a_served_model_in_one_pass(tmp_path):
    import peft

    source, _ = quantized_by_bitsandbytes(tmp_path, BITSANDBYTES["nf4"])
    base = transformers.AutoModelForCausalLM.from_pretrained(source, device_map="cpu")
    lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    untuned = base(TOKENS).logits.float()
    (tuned := peft.get_peft_model(base, lora)).save_pretrained(tmp_path / "adapter")
    weightcast.convert(source, tmp_path / "out", dequantize=True, adapter=tmp_path / "adapter", quantize="fp8")
    served, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    expected = tuned(TOKENS).logits.float()
    assert (served(TOKENS).logits - expected).norm() < (untuned - expected).norm() / 5


def random_parameters(layer):
    """Scales, zero points and codebooks that are valid, though not fitted."""
    for name, parameter in layer.named_parameters():
        draw = torch.rand(parameter.shape)
        if name == "weight_codebook":
            parameter.data = (draw * 16 - 8).sort().values.to(parameter.dtype)
        elif name == "weight_zero_point" and not layer.quantization_scheme.weights.symmetric:
            parameter.data = (draw * 8 - 4).to(parameter.dtype)
        elif name.endswith("_scale"):
            exponents = (draw * 3).int() - 8
            scales = 2.0**exponents * (1 if layer.quantization_scheme.weights.group_size == 32 else 1 + draw)
            is_global, is_bytes = "global" in name, parameter.dtype is torch.uint8
            is_relative = hasattr(layer, "weight_global_scale")
            chosen = exponents + 127 if is_bytes else 900 + draw if is_global else scales * (900 if is_relative else 1)
            parameter.data = chosen.to(parameter.dtype)


@pytest.mark.parametrize("preset", PRESETS.split())
def test_compressed_tensors(tmp_path, preset):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    model = transformers.AutoModelForCausalLM.from_pretrained(source := saved_model(tmp_path / "in"))
    config = QuantizationConfig(config_groups={"g": preset_name_to_scheme(preset, ["Linear"])}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    layers = {name: each for name, each in model.named_modules() if name.endswith("_proj")}
    for layer in layers.values():
        random_parameters(layer)
        compress_module(layer)
    save_file({name: each.contiguous() for name, each in model.state_dict().items()}, source / "model.safetensors")
    with_settings(source, config.model_dump(mode="json") | {"format": layer.quantization_scheme.format})
    for layer in layers.values():
        decompress_module(layer)
    weightcast.convert(source, tmp_path / "out", dequantize=True)
    assert len(layer.weight.unique()) > 8
    assert_has(dense_model(tmp_path / "out"), {f"{name}.weight": each.weight for name, each in layers.items()})


def test_gpt_oss(tmp_path):
    config = transformers.GptOssConfig(
        **SIZES, intermediate_size=96, num_local_experts=4, num_experts_per_tok=2, num_key_value_heads=2, head_dim=32
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        source := tmp_path / "in"
    )
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        parts = packed.gpt_oss((experts, outputs, inputs)).parts
        tensors |= {name + part.removeprefix("up"): torch.from_numpy(array) for part, array in parts.items()}
    (source / "model.safetensors").unlink()
    save_file(tensors, source / "model.safetensors")
    with_settings(source, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    weightcast.convert(source, tmp_path / "out", dequantize=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert_has(dense_model(tmp_path / "out"), expected.state_dict())


@pytest.mark.parametrize("folder", sorted((SAMPLES / "quantised").glob("*-*")), ids=lambda path: path.name)
def test_what_the_real_libraries_packed_loads(tmp_path, folder):
    weightcast.convert(folder, tmp_path / "out", dequantize=True)
    dense_model(tmp_path / "out")
