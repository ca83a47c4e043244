"""A narrow Wan from diffusers, and adapters for it from diffusers and peft."""

from pathlib import Path

import peft
import torch
from diffusers import WanTransformer3DModel
from diffusers.loaders import WanLoraLoaderMixin
from models import fill
from safetensors.torch import save_file
from torch_files import sort_metadata
from torch_maker import describe_tensors

SIZES = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 16}
SIZES |= {"text_dim": 8, "freq_dim": 8, "in_channels": 2, "out_channels": 2}
LAYERS = ["to_q", "to_k", "to_out.0", "net.2"]
# diffusers has no writer for the original names, so its loader checks these. They are replaced in this order.
ORIGINAL_NAMES = {
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.": "",
    "embedder.linear_1": "embedding.0",
    "embedder.linear_2": "embedding.2",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "net.0.proj": "0",
    "net.2": "2",
    "norm2": "norm3",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}


def folder(case: dict) -> dict:
    model = WanTransformer3DModel(**SIZES)
    fill(dict(model.named_parameters()))
    model.save_pretrained(case["name"])
    return describe_tensors(WanTransformer3DModel.from_pretrained(case["name"]).state_dict())


def original_name(name: str) -> str:
    for old, new in ORIGINAL_NAMES.items():
        name = name.replace(old, new)
    return name


def single_file(case: dict) -> dict:
    base = case["options"]["files_from"]
    tensors = WanTransformer3DModel.from_pretrained(base).state_dict()
    save_file({original_name(name): each for name, each in tensors.items()}, case["name"])
    loaded = WanTransformer3DModel.from_single_file(case["name"], config=base, local_files_only=True)
    return describe_tensors(loaded.state_dict())


def lora(case: dict) -> dict:
    model, path = WanTransformer3DModel.from_pretrained(case["source"]), Path(case["name"])
    model.add_adapter(config := peft.LoraConfig(target_modules=LAYERS, **case["settings"]))
    fill({name: each for name, each in model.named_parameters() if "lora_" in name})
    WanLoraLoaderMixin.save_lora_weights(
        path.parent,
        peft.get_peft_model_state_dict(model),
        weight_name=path.name,
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    sort_metadata(path)
    model = WanTransformer3DModel.from_pretrained(case["source"])
    model.load_lora_adapter(path.parent, weight_name=path.name)
    model.fuse_lora()
    model.unload_lora()
    return describe_tensors(model.state_dict())


def lycoris(case: dict) -> dict:
    """peft's factors get LyCORIS' names, under which such files are published."""
    config = getattr(peft, case["config"])(target_modules=LAYERS, **case["settings"])
    tuned = peft.get_peft_model(WanTransformer3DModel.from_pretrained(case["source"]), config)
    fill({name: each for name, each in tuned.named_parameters() if each.requires_grad})
    tensors = {}
    for name, tensor in peft.get_peft_model_state_dict(tuned).items():
        module, _, part = name.removeprefix("base_model.model.").rpartition(".")
        module = f"lycoris_{module.replace('.', '_')}"
        tensors |= {f"{module}.{part}": tensor, f"{module}.alpha": torch.tensor(float(config.alpha))}
    save_file(tensors, case["name"])
    return describe_tensors(tuned.merge_and_unload().state_dict())
