"""What llmcompressor and transformers write for one matrix, in numpy and ml_dtypes, and small models to quantize.

The arithmetic is done in the weights' own type, as torch does it. The frozen folders and tests/interop hold it to the
libraries themselves.
"""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.plain_files import load_safetensors, save_safetensors, save_sharded

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
SCHEMES = (
    *("fp8_dynamic", "fp8_block", "fp8_deepseek", "w8a8"),
    *("w8a16", "w4a16", "w4a16_asym", "nvfp4a16", "mxfp4a16"),
)
SCHEMES_FOR_EXPERTS = ("fp8_dynamic", "fp8_deepseek", "w8a16", "w4a16", "mxfp4a16")
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Quantized(NamedTuple):
    # By what follows `weight` in their names.
    tensors: dict
    # The codes times their scales, in F64.
    restored: np.ndarray


def reference(scheme, weight, fused=None, group_size=128):
    with np.errstate(all="ignore"):
        if scheme.startswith("fp8"):
            return _fp8(scheme, weight)
        if scheme.startswith("w"):
            return _integers(scheme, weight, weight.shape[1] if scheme == "w8a8" else group_size)
        return _nvfp4(weight, fused or [weight]) if scheme == "nvfp4a16" else _mxfp4(weight)


def _largest(weight, height, width):
    padded = np.pad(np.abs(weight.astype("f4")), ((0, -len(weight) % height), (0, 0)))
    return padded.reshape(len(padded) // height, height, -1, width).max(axis=(1, 3)).astype(weight.dtype)


def _spread(scales, weight, height=1):
    return scales.repeat(height, 0)[: len(weight)].repeat(weight.shape[1] // scales.shape[1], 1)


def _not_zero(scales):
    return np.where(scales == 0, ml_dtypes.finfo(scales.dtype).eps, scales).astype(scales.dtype)


def _fp8(scheme, weight):
    height, width = (1, weight.shape[1]) if scheme == "fp8_dynamic" else (128, 128)
    largest = _largest(weight, height, width)
    if scheme == "fp8_deepseek":
        factors = 1 / largest.astype("f4") * 448
        factors = np.where(np.isfinite(factors), factors, 1)
        name, scales, ratios = "_scale_inv", 1 / factors, weight.astype("f4") * _spread(factors, weight, height)
    else:
        name, scales = "_scale", _not_zero(largest / weight.dtype.type(448))
        ratios = weight / _spread(scales, weight, height)
    codes = ratios.astype("f4").clip(-448, 448).astype(E4M3)
    return Quantized({"": codes, name: scales}, codes.astype("f8") * _spread(scales, weight, height).astype("f8"))


def _words(codes, bits):
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // bits)))).astype(np.uint64)
    shifted = padded.reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits, dtype=np.uint64)
    return shifted.sum(axis=2).astype(np.uint32).view(np.int32)


def _integers(scheme, weight, width):
    bits, own, tensors = int(scheme[1]), weight.dtype.type, {}
    half = 2 ** (bits - 1)
    if scheme.endswith("asym"):
        groups = weight.reshape(len(weight), -1, width)
        low, high = np.minimum(groups.min(axis=2), own(0)), np.maximum(groups.max(axis=2), own(0))
        scales = (high - low) / own(15)
        zeros = np.nan_to_num((own(-8) - low / scales).astype("f4").clip(-8, 7).round())
        tensors["_zero_point"] = np.ascontiguousarray(_words((zeros + 8).T, 4).T)
    else:
        scales = _largest(weight, 1, width) / own(half - 0.5)
        zeros = np.zeros(scales.shape)
    tensors["_scale"] = scales = _not_zero(scales)
    scale, zero = _spread(scales, weight), _spread(zeros, weight)
    codes = (weight / scale + zero.astype(own)).astype("f4").clip(-half, half - 1).round()
    if scheme == "w8a8":
        tensors[""] = codes.astype(np.int8)
    else:
        tensors |= {"_packed": _words(codes + half, bits), "_shape": np.array(weight.shape, np.int64)}
    return Quantized(tensors, (codes - zero) * scale.astype("f8"))


def _fp4(ratios, scale, tensors):
    ratios = ratios.astype("f8")
    # The even codes come first, so that they win a tie.
    order = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    codes = order[np.abs(np.abs(ratios)[..., None].clip(0, 6) - _E2M1[order]).argmin(axis=2)]
    packed = _words(codes + 8 * (ratios < 0), 4).view(np.uint8)
    return Quantized({"_packed": packed, **tensors}, _E2M1[codes] * np.sign(ratios) * scale.astype("f8"))


def _nvfp4(weight, fused):
    own = weight.dtype.type
    overall = np.float32(own(1) / max(np.abs(each).max() for each in fused) * own(2688))
    overall = overall if np.isfinite(overall) else np.float32(1)
    scales = _not_zero(np.minimum(overall * (_largest(weight, 1, 16) / own(6)).astype("f4"), 448).astype(E4M3))
    scale = _spread(scales.astype("f4") / overall, weight)
    return _fp4(weight.astype("f4") / scale, scale, {"_scale": scales, "_global_scale": np.array([overall])})


def _mxfp4(weight):
    mantissa = ml_dtypes.finfo(weight.dtype).nmant
    bits = _largest(weight, 1, 32).view(f"u{weight.itemsize}")
    powers = (bits + (1 << mantissa - 2) >> mantissa << mantissa).view(weight.dtype).astype("f8")
    exponents = (125 + np.log2(powers)).clip(0, 255)
    exponents[(2.0 ** (exponents - 127)).astype(weight.dtype) == 0] = 127
    scale = _spread(2.0 ** (exponents - 127), weight).astype(weight.dtype)
    return _fp4(weight / scale, scale, {"_scale": exponents.astype(np.uint8)})


def expected_tensors(scheme, arrays, dense=(), group_size=128):
    """A model's tensors, with each `*_proj.weight` quantized unless its name holds one of the words in `dense`."""
    expected = {}
    for name, array in arrays.items():
        if not name.endswith("_proj.weight") or any(word in name for word in dense):
            expected[name] = array
            continue
        leaf = name.split(".")[-2]
        fused = [arrays[name.replace(leaf, each)] for leaves in _FUSED if leaf in leaves for each in leaves]
        made = reference(scheme, array, fused, group_size).tensors
        expected |= {name + suffix: tensor for suffix, tensor in made.items()}
    return expected


def weights(rows, columns, dtype=BF16, seed=0, powers=(-3, 0)):
    """Rows of very different sizes, among them one of zeros, one of each sign, and some with -0 and tiny values."""
    values = np.random.default_rng(seed).standard_normal((max(rows, 8), columns))
    values *= np.logspace(*powers, len(values))[:, None]
    values[3], values[4], values[5] = 0, np.abs(values[4]), -np.abs(values[5])
    values[6, ::3] = -0.0
    values[7, ::2] *= 1e-9
    return values[:rows].astype(dtype)


def llama(dtype=BF16, hidden=128, inner=256, key_rows=128, experts=0, blocks=1):
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (key_rows, hidden),
        "self_attn.v_proj": (key_rows, hidden),
        "self_attn.o_proj": (hidden, hidden),
        **({"mlp.gate": (experts, hidden)} if experts else {}),
    }
    for mlp in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        shapes |= {f"{mlp}.gate_proj": (inner, hidden), f"{mlp}.up_proj": (inner, hidden)}
        shapes |= {f"{mlp}.down_proj": (hidden, inner)}
    shapes = {f"model.layers.{block}.{name}": shape for block in range(blocks) for name, shape in shapes.items()}
    shapes = {"model.embed_tokens": (16, hidden), **shapes, "lm_head": (16, hidden)}
    arrays = {
        f"{name}.weight": weights(*shape, dtype, seed, (-3, -(seed % 3)))
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return arrays | {"model.norm.weight": np.ones(hidden, dtype)}


def stacked(arrays, experts):
    prefix = "model.layers.0.mlp.experts"
    each = [
        {leaf: arrays[f"{prefix}.{n}.{leaf}_proj.weight"] for leaf in ("gate", "up", "down")} for n in range(experts)
    ]
    return {name: array for name, array in arrays.items() if prefix not in name} | {
        f"{prefix}.gate_up_proj": np.stack([np.concatenate([expert["gate"], expert["up"]]) for expert in each]),
        f"{prefix}.down_proj": np.stack([expert["down"] for expert in each]),
    }


def save_model(folder, arrays, shards=1, **config):
    """Shards take the tensors in turn, so a fused set lies in several."""
    folder.mkdir(parents=True)
    if shards == 1:
        save_safetensors(folder / "model.safetensors", arrays)
    else:
        save_sharded(folder, [dict(list(arrays.items())[number::shards]) for number in range(shards)])
    dtype = next(iter(arrays.values())).dtype.name
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": dtype, **config}))
    return folder


def tensors_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_safetensors(file)[0].items()}


def scheme_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]
