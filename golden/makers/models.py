"""Model folders from transformers, adapters from peft, and weights that the quantizing libraries have packed."""

import json
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from arrays import make_array
from safetensors.torch import load_file, save_file
from torch_maker import describe_tensors

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def random_bytes(name: str, shape: torch.Size | list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(make_array({"name": name, "dtype": "uint8", "shape": shape, "values": "bits"})))


def fill(parameters: dict[str, torch.nn.Parameter]) -> None:
    """The values have so few bits that sums of their products are exact, whatever order a CPU adds them in."""
    for name, parameter in parameters.items():
        parameter.data = ((random_bytes(name, parameter.shape).float() - 128) / 1024).to(parameter.dtype)


def llama(dtype: torch.dtype) -> transformers.PreTrainedModel:
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES), dtype=dtype)
    fill(dict(model.named_parameters()))
    return model


def seeded(case: dict, kind: type = transformers.AutoModelForCausalLM, **settings: int) -> transformers.PreTrainedModel:
    """The case's `config` changes a Llama of the usual sizes."""
    config = transformers.AutoConfig.for_model(**{"model_type": "llama"} | SIZES | case["config"] | settings)
    model = kind.from_config(config, dtype=torch.bfloat16)
    fill(dict(model.named_parameters()))
    return model


def base(case: dict) -> dict:
    """Another library makes its case from this one."""
    seeded(case).save_pretrained(case["name"])
    return describe_tensors(load_file(f"{case['name']}/model.safetensors"))


def sharded(case: dict) -> dict:
    llama(torch.float32).save_pretrained(case["name"], max_shard_size="8KB")
    return describe_tensors(transformers.AutoModelForCausalLM.from_pretrained(case["name"]).state_dict())


def adapter(case: dict) -> dict:
    """The expected tensors are those of the base once peft has merged the adapter that it saved."""
    base, folder = transformers.AutoModelForCausalLM.from_pretrained(case["source"]), Path(case["name"])
    tuned = peft.get_peft_model(base, peft.LoraConfig(**case["lora"]))
    fill({name: each for name, each in tuned.named_parameters() if each.requires_grad})
    tuned.save_pretrained(folder)
    (folder / "README.md").unlink()
    base = transformers.AutoModelForCausalLM.from_pretrained(case["source"])
    return describe_tensors(peft.PeftModel.from_pretrained(base, folder).merge_and_unload().state_dict())


def save_folder(case: dict, tensors: dict[str, torch.Tensor], settings: dict) -> None:
    (folder := Path(case["name"])).mkdir(parents=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    config = {"dtype": "bfloat16", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def one_layer(rows: int) -> torch.nn.Module:
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(256, rows, bias=False, dtype=torch.bfloat16)})
    fill(dict(model.named_parameters()))
    return model


def choose_scales(layer: torch.nn.Module) -> None:
    """They are valid and all differ, but are not fitted to the weights, which would take llmcompressor."""
    weights, is_relative = layer.quantization_scheme.weights, hasattr(layer, "weight_global_scale")
    for name, parameter in layer.named_parameters():
        drawn = random_bytes(name, parameter.shape).float()
        if name == "weight_codebook":
            chosen = (drawn / 16 - 8).sort().values
        elif name.endswith("_zero_point"):
            chosen = drawn * 0 if weights.symmetric else drawn % 5 - 2
        elif name.endswith("_global_scale"):
            chosen = 700 + drawn
        elif name.endswith("_scale") and weights.group_size == 32:
            exponents = drawn % 3 - 7
            chosen = exponents + 127 if parameter.dtype is torch.uint8 else 2**exponents
        elif name.endswith("_scale"):
            chosen = (256 + drawn) / (16 if is_relative else 2 ** (weights.num_bits + 11))
        else:
            continue
        parameter.data = chosen.to(parameter.dtype)


def compressed(case: dict) -> dict:
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    model = one_layer(case.get("rows", 16))
    config = QuantizationConfig(config_groups={"group_0": preset_name_to_scheme(case["preset"], ["Linear"])})
    apply_quantization_config(model, config, show_progress=False)
    choose_scales(model.proj)
    compress_module(model.proj)
    stated = {"format": model.proj.quantization_scheme.format, "quantization_status": "compressed"}
    save_folder(case, model.state_dict(), config.model_dump(mode="json") | stated)
    decompress_module(model.proj)
    assert len(model.proj.weight.unique()) > 8
    return describe_tensors({"proj.weight": model.proj.weight.data.bfloat16()})


def bits_and_bytes(case: dict) -> dict:
    """The expected values are bitsandbytes' own in F32, which is the same on every CPU."""
    import bitsandbytes as bnb

    settings, model = transformers.BitsAndBytesConfig(**case["settings"]), one_layer(16)
    if settings.load_in_8bit:
        layer = bnb.nn.Linear8bitLt(256, 16, bias=False, has_fp16_weights=False)
    else:
        options = {
            "quant_type": settings.bnb_4bit_quant_type,
            "compress_statistics": settings.bnb_4bit_use_double_quant,
        }
        layer = bnb.nn.Linear4bit(256, 16, bias=False, **options)
    layer.load_state_dict(model.proj.state_dict())
    model["proj"] = layer.to("cpu")
    save_folder(case, model.state_dict(), settings.to_dict())
    if settings.load_in_8bit:
        dense = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    else:
        layer.weight.quant_state.dtype = torch.float32
        # Its CPU kernel gives -0 for one FP4 code, where the table in the file has +0.
        dense = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state) + 0.0
    return describe_tensors({"proj.weight": dense})


def gpt_oss(case: dict) -> dict:
    """transformers packs MXFP4 only on a GPU, so the codes are random. It does the decoding."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    name = "model.layers.0.mlp.experts.down_proj"
    blocks, scales = random_bytes("blocks", [2, 8, 2, 16]), random_bytes("scales", [2, 8, 2]) % 8 + 120
    save_folder(case, {f"{name}_blocks": blocks, f"{name}_scales": scales}, {"quant_method": "mxfp4"})
    return describe_tensors({name: convert_moe_packed_tensors(blocks, scales)})
