"""Folders and adapters from mlx-lm. They are made in the environment of the runtimes, from folders of transformers."""

# ruff: noqa: E402

import sys
from pathlib import Path

# transformers would import these, which is slow, and the torchvision here needs CUDA.
sys.modules.update(torch=None, torchvision=None)

import mlx.core as mx
import numpy as np
from arrays import describe, make_array
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm import lora, utils
from mlx_lm.tuner.utils import linear_to_lora_layers


def described(arrays: dict[str, mx.array]) -> dict:
    return {
        name: describe(str(each.dtype).removeprefix("mlx.core."), each.shape, np.array(each.view(mx.uint8)).tobytes())
        for name, each in arrays.items()
    }


def parameters_of(model: nn.Module) -> dict:
    return described(dict(tree_flatten(model.parameters())))


def save_folder(folder: Path, model: nn.Module, config: dict) -> None:
    folder.parent.mkdir(exist_ok=True)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")


def quantized(case: dict) -> dict:
    """`layers` gives some modules settings of their own."""
    model, config = utils.load_model(Path(case["base"]))
    layers = case.get("layers", {})
    settings = {"mode": "affine", "quant_predicate": lambda path, _: layers.get(path, True)} | case["settings"]
    save_folder(folder := Path(case["name"]), *utils.quantize_model(model, config, **settings))
    return parameters_of(utils.dequantize_model(utils.load_model(folder)[0]))


def rearranged(case: dict) -> dict:
    """The expected tensors are those of the folder from which mlx-lm made this one."""
    save_folder(Path(case["name"]), *utils.load_model(Path(case["base"])))
    return described(mx.load(f"{case['base']}/model.safetensors"))


def seeded(name: str, shape: tuple[int, ...]) -> mx.array:
    """With so few bits, sums of products are exact in any order."""
    return mx.array(make_array({"name": name, "dtype": "int8", "shape": shape, "values": "bits"}), mx.float32) / 1024


def adapter(case: dict) -> dict:
    """It is saved as a run of mlx_lm.lora saves it, but with seeded values, and is fused as mlx_lm.fuse does it."""
    config, folder = lora.CONFIG_DEFAULTS | case["settings"], Path(case["name"])
    model = utils.load_model(Path(case["source"]))[0].freeze()
    if config["fine_tune_type"] == "full":
        model.layers[-1].unfreeze()
    else:
        linear_to_lora_layers(model, config["num_layers"], config["lora_parameters"])
    trained = {name: seeded(name, each.shape) for name, each in tree_flatten(model.trainable_parameters())}
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    utils.save_config(config, folder / "adapter_config.json")
    model = utils.load_adapters(utils.load_model(Path(case["source"]))[0], str(folder))
    if fused := [(name, module.fuse()) for name, module in model.named_modules() if hasattr(module, "fuse")]:
        model.update_modules(tree_unflatten(fused))
    return parameters_of(model)
