"""Random layers of each packed scheme, with the values that their formulas give. The packing is numpy's `packbits`."""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.plain_files import save_sharded

BF16 = ml_dtypes.bfloat16
E2M1 = np.arange(16, dtype="u1").view(ml_dtypes.float4_e2m1fn).astype("f4")


class Packed(NamedTuple):
    # By what follows the layer's name and a dot.
    parts: dict
    settings: dict | None
    # In F32.
    dense: np.ndarray
    dense_name: str = "weight"

    def arrays(self, layer="x"):
        return {f"{layer}.{name}": array for name, array in self.parts.items()}

    def expected(self, dtype=BF16, layer="x"):
        return {f"{layer}.{self.dense_name}": self.dense.astype(dtype)}

    def with_settings(self, **changes):
        return self._replace(settings=self.settings | changes)

    def with_parts(self, **changes):
        """None removes a part."""
        return self._replace(parts={name: each for name, each in (self.parts | changes).items() if each is not None})


def save_folder(folder, arrays, settings, shards=1, **config):
    """The tensors are dealt to the shards in turn."""
    items = list(arrays.items())
    save_sharded(folder, [dict(items[first::shards]) for first in range(min(shards, len(items)))])
    scheme = {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16", **scheme, **config}))
    return folder


def integers(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape)


def factors(*shape, dtype=BF16, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) / 50).astype(dtype)


def bit_stream(codes, bits, dtype="i4"):
    """Packs the last axis, and pads it to whole items of `dtype`."""
    each = (codes[..., None] >> np.arange(bits) & 1).astype("u1").reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    padding = [(0, 0)] * (each.ndim - 1) + [(0, -each.shape[-1] % (8 * np.dtype(dtype).itemsize))]
    return np.ascontiguousarray(np.packbits(np.pad(each, padding), axis=-1, bitorder="little")).view(dtype)


def whole_codes(codes, bits):
    """Packs the rows of a matrix with no code astride two words."""
    per_word = 32 // bits
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % per_word)])
    return bit_stream(padded.reshape(len(codes), -1, per_word), bits)[..., 0]


def interleaved(codes):
    return bit_stream(codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.shape), 4)


def spread(grid, shape, height, width):
    return grid.astype("f4").repeat(height, -2).repeat(width, -1)[..., : shape[-2], : shape[-1]]


def group_list(columns, group, act_order):
    order = np.random.default_rng(0).permutation(columns) if act_order else np.arange(columns)
    return (order // group).astype("i4")


def compressed_settings(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def compressed_integers(
    bits=4, shape=(11, 70), block=(1, 32), symmetric=True, act_order=False, pack=bit_stream, dtype=BF16, seed=0
):
    """With no `pack`, each code has a byte."""
    half, grid = 1 << (bits - 1), (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    codes, scales = integers(-half, half, *shape, seed=seed), factors(*grid, dtype=dtype)
    zeros = np.zeros(grid, int) if symmetric else integers(-half, half, *grid, seed=1)
    groups = group_list(shape[-1], block[1], act_order)
    z, s = (each.astype("f4").repeat(block[0], -2)[..., : shape[-2], groups] for each in (zeros, scales))
    parts = {"weight_packed": pack(codes + half, bits), "weight_shape": np.int64(shape)} if pack else {}
    parts |= {"weight_scale": scales} if pack else {"weight": codes.astype("i1"), "weight_scale": scales}
    if not symmetric:
        parts["weight_zero_point"] = pack(zeros.T + half, bits).T if pack else zeros.astype("i1")
    if act_order:
        parts["weight_g_idx"] = groups
    if block == shape:
        strategy = {"strategy": "tensor"}
    elif block[0] > 1:
        strategy = {"strategy": "block", "block_structure": list(block)}
    else:
        strategy = {"strategy": "channel"} if block[1] == shape[-1] else {"strategy": "group", "group_size": block[1]}
    layout = "pack-quantized" if pack else "int-quantized"
    settings = compressed_settings(layout, num_bits=bits, type="int", symmetric=symmetric, **strategy)
    version = {"version": "0.12.2" if pack is whole_codes else "0.21.0"}
    return Packed(parts, settings | version, (codes.astype("f4") - z) * s)


def _mx(shape):
    """E2M1 codes, exponents, and their values."""
    codes, exponents = integers(0, 16, *shape), integers(115, 130, *shape[:-1], -(-shape[-1] // 32)).astype("u1")
    return codes, exponents, E2M1[codes] * spread(exponents.view(ml_dtypes.float8_e8m0fnu), shape, 1, 32)


def _nv(shape):
    scales = integers(0, 127, *shape[:-1], -(-shape[-1] // 16)).astype("u1").view(ml_dtypes.float8_e4m3fn)
    return integers(0, 16, *shape), scales


def compressed_mxfp4(shape=(5, 80)):
    codes, exponents, dense = _mx(shape)
    settings = compressed_settings("mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32)
    return Packed({"weight_packed": bit_stream(codes, 4, "u1"), "weight_scale": exponents}, settings, dense)


def compressed_mxfp6(shape=(5, 96)):
    codes, (_, exponents, _) = integers(0, 64, *shape), _mx(shape)
    levels = codes.astype("u1").view(ml_dtypes.float6_e2m3fn).astype("f4")
    dense = levels * spread(exponents.view(ml_dtypes.float8_e8m0fnu), shape, 1, 32)
    settings = compressed_settings("mxfp6-pack-quantized", num_bits=6, type="float", strategy="group", group_size=32)
    return Packed({"weight_packed": bit_stream(codes, 6, "u1"), "weight_scale": exponents}, settings, dense)


def compressed_codebooks(tiles=(2, 3), part=None):
    """Tiles of 8 by 64. `part` is the block of a tile that shares a scale."""
    (height, width), codes = part or (8, 64), integers(0, 8, *tiles, 512)
    books = (factors(*tiles, 8, dtype="f4") * 5000).astype(ml_dtypes.float8_e4m3fn)
    exponents = integers(115, 130, *tiles, 8 // height, 64 // width).astype("u1")
    by_tile = np.take_along_axis(books.astype("f4"), codes, -1).reshape(*tiles, 8, 64)
    by_tile *= spread(exponents.view(ml_dtypes.float8_e8m0fnu), by_tile.shape, height, width)
    scales = exponents.reshape((*tiles, -1) if part else tiles)
    parts = {"weight_packed": bit_stream(codes, 3, "u1"), "weight_codebook": books, "weight_scale": scales}
    settings = compressed_settings("lut-b", type="codebook", block_structure=[8, 64], sub_block_structure=part)
    return Packed(parts, settings, by_tile.swapaxes(-2, -3).reshape(*tiles[:-2], 8 * tiles[-2], 64 * tiles[-1]))


def compressed_nvfp4(shape=(5, 40), overall=2717.3):
    (codes, scales), overall = _nv(shape), np.float32([overall])
    parts = {"weight_packed": bit_stream(codes, 4, "u1"), "weight_scale": scales, "weight_global_scale": overall}
    settings = compressed_settings("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    dense = E2M1[codes] * spread(scales.astype("f4") / overall, shape, 1, 16)
    return Packed(parts | {"input_global_scale": np.float32([3])}, settings, dense)


def modelopt(shape=(5, 48)):
    (codes, scales), overall = _nv(shape), np.array(1 / 2717.3, "f4")
    parts = {"weight": bit_stream(codes, 4, "u1"), "weight_scale": scales, "weight_scale_2": overall}
    dense = E2M1[codes] * spread(scales.astype("f4") * overall, shape, 1, 16)
    return Packed(parts | {"input_scale": overall}, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, dense)


def gpt_oss(shape=(3, 7, 64), joint="_"):
    codes, exponents, dense = _mx(shape)
    parts = {
        f"up{joint}blocks": bit_stream(codes, 4, "u1").reshape(*exponents.shape, 16),
        f"up{joint}scales": exponents,
    }
    return Packed(parts, {"quant_method": "mxfp4"}, dense.swapaxes(-1, -2) if joint == "_" else dense, "up")


def gptq(bits=4, shape=(32, 96), group=64, act_order=False, layout="gptq", lowest_zero=1):
    (rows, columns), size = shape, group if group > 0 else shape[1]
    codes, groups = integers(0, 1 << bits, *shape), group_list(columns, size, act_order)
    zeros = integers(lowest_zero, 1 << bits, -(-columns // size), rows)
    scales = factors(*zeros.shape, dtype="f2")
    stored = bit_stream(zeros if layout == "gptq_v2" else (zeros - 1) % (1 << bits), bits)
    parts = {"qweight": bit_stream(codes, bits).T, "qzeros": stored, "scales": scales, "g_idx": groups}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    dense = (codes - zeros[groups].T).astype("f4") * scales[groups].T.astype("f4")
    return Packed(parts, settings | {"checkpoint_format": layout}, dense)


def awq(shape=(24, 80), group=32):
    (rows, columns), size = shape, group if group > 0 else shape[1]
    codes, zeros = integers(0, 16, columns, rows), integers(0, 16, -(-columns // size), rows)
    scales, groups = factors(*zeros.shape, dtype="f2"), np.arange(columns) // size
    parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales}
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return Packed(parts, settings, ((codes - zeros[groups]).astype("f4") * scales[groups].astype("f4")).T)


def bitsandbytes_4(shape=(7, 45), block=64, nested=None, storage="u1", kind="nf4", **changed_state):
    """`nested` is the block size of the scales' own scales."""
    count = int(np.prod(shape))
    codes, levels, blocks = integers(0, 16, count + count % 2), factors(16, dtype="f4") * 20, -(-count // block)
    state = {"quant_type": kind, "blocksize": block, "dtype": "float16", "shape": list(shape)}
    parts = {"weight": (codes[::2] << 4 | codes[1::2]).astype("u1").view(storage)[:, None], "weight.quant_map": levels}
    absmax = parts["weight.absmax"] = factors(blocks, dtype="f4", seed=1)
    if nested:
        inner = parts["weight.absmax"] = integers(0, 256, blocks).astype("u1")
        table = parts["weight.nested_quant_map"] = factors(256, dtype="f4") * 20
        outer = parts["weight.nested_absmax"] = factors(-(-blocks // nested), dtype="f4", seed=2)
        absmax = table[inner] * outer.repeat(nested)[:blocks] + np.float32(0.0371)
        state |= {"nested_blocksize": nested, "nested_dtype": "float32", "nested_offset": 0.0371}
    text = json.dumps(state | changed_state).encode()
    parts[f"weight.quant_state.bitsandbytes__{kind}"] = np.frombuffer(text, "u1")
    dense = (levels[codes[:count]] * absmax.repeat(block)[:count]).reshape(shape)
    return Packed(parts, {"quant_method": "bitsandbytes", "load_in_4bit": True}, dense)


def bitsandbytes_8(shape=(6, 37)):
    codes, scales = integers(-127, 128, *shape).astype("i1"), factors(shape[0], dtype="f4")
    parts = {"weight": codes, "SCB": scales, "weight_format": np.array(0, "u1")}
    dense = codes.astype("f4") * scales[:, None] * np.float32(1 / 127)
    return Packed(parts, {"quant_method": "bitsandbytes", "load_in_8bit": True}, dense)


def mlx_affine(bits=4, shape=(5, 96), group=32, dtype=BF16):
    codes, grid = integers(0, 1 << bits, *shape), (*shape[:-1], shape[-1] // group)
    scales, biases = factors(*grid, dtype=dtype), factors(*grid, dtype=dtype, seed=1)
    products = (codes.astype("f4") * spread(scales, shape, 1, group)).astype(dtype).astype("f4")
    parts = {"weight": bit_stream(codes, bits, "u4"), "scales": scales, "biases": biases}
    return Packed(parts, {"group_size": group, "bits": bits}, products + spread(biases, shape, 1, group))


def mlx_floats(mode, shape=(5, 64)):
    (codes, scales, dense), bits, group = _mx(shape), 4, 32
    if mode == "nvfp4":
        (codes, scales), group = _nv(shape), 16
        dense = E2M1[codes] * spread(scales, shape, 1, 16)
    elif mode == "mxfp8":
        codes, bits = integers(0, 127, *shape) | integers(0, 2, *shape) << 7, 8
        levels = codes.astype("u1").view(ml_dtypes.float8_e4m3fn).astype("f4")
        dense = levels * spread(scales.view(ml_dtypes.float8_e8m0fnu), shape, 1, 32)
    parts = {"weight": bit_stream(codes, bits, "u4"), "scales": scales.view("u1")}
    return Packed(parts, {"group_size": group, "bits": bits, "mode": mode}, dense)
