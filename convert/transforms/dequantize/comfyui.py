"""ComfyUI's INT8, MXFP8 and NVFP4. Its FP8 with one scale is left to fp8.py.

These look like other libraries' layouts but mean something else, so only a layer that is marked is taken for one.
"""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.remarks import warning
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, computed, origin_of
from weightcast.formats.dtypes import levels
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.codes import Codes, Formula, Grids, Packing, byte_codes, unpacked
from weightcast.formats.ops.quantization.rotation import RUN_LENGTHS, unrotated
from weightcast.formats.streaming.values import Values
from weightcast.transforms.dequantize.four_bit_floats import E4M3_BYTES, MX_GROUP, NV_GROUP
from weightcast.transforms.dequantize.fp8 import scaled
from weightcast.transforms.dequantize.parts import (
    ALL,
    EXPONENTS,
    FLOATS,
    as_f32,
    ceil_div,
    checked,
    checked_scalar,
    fetch_descriptors,
    powers_of_two,
    read_bytes,
    read_descriptor,
)
from weightcast.transforms.dequantize.survey import Survey, unreadable_layout
from weightcast.transforms.quantization.comfyui import LAYER_TENSOR, LAYERS_KEY
from weightcast.transforms.quantization.schemes import FP8
from weightcast.transforms.quantization.settings import START_AGAIN, misfit

Settings = Mapping[str, Any]

_MATRIX = (None, None)
_TILE_ROWS, _TILE_COLUMNS = 128, 4
_USUAL_RUN = 256


def find_comfyui(survey: Survey) -> None:
    layers = [each for each in survey.with_ending(".weight") if _is_ours(survey, each)]
    marks = [survey.tensors[name] for layer in layers if (name := f"{layer}.{LAYER_TENSOR}") in survey.tensors]
    for layer in layers:
        name = f"{layer}.weight"
        # The first layer to be decoded brings all the marks from a remote file.
        decode = partial(_decode, survey, layer, marks)
        is_packed = survey.tensors[name].dtype not in FP8
        survey.claim(name, name, [f"{name}_scale"], decode, [f"{name}_scale_2"], is_packed)
    if layers:
        survey.metadata_prefixes += (LAYERS_KEY,)


def _is_ours(survey: Survey, layer: str) -> bool:
    weight, scale = survey.tensors[f"{layer}.weight"], survey.tensors.get(f"{layer}.weight_scale")
    is_microscaled = weight.dtype in FP8 and scale is not None and scale.dtype in EXPONENTS and scale.size > 1
    return survey.is_from_comfyui(weight.name) and (is_microscaled or weight.dtype in (DType.I8, DType.U8))


def _decode(survey: Survey, layer: str, unfetched: list[Tensor]) -> Tensor:
    fetch_descriptors(unfetched)
    unfetched.clear()
    settings = _settings_of(survey, layer)
    decoder = _DECODERS.get(str(settings.get("format")))
    if decoder is None:
        raise unreadable_layout(f"ComfyUI's format {quoted(settings.get('format'))}")
    return decoder(survey, layer, settings)


def _settings_of(survey: Survey, layer: str) -> Settings:
    """As in ComfyUI, the header beats the layer's own mark."""
    settings = survey.comfyui_layers.get(layer)
    if layer not in survey.comfyui_layers:
        try:
            settings = json.loads(read_descriptor(survey.part(f"{layer}.{LAYER_TENSOR}", (DType.U8,))))
        except (ValueError, RecursionError):
            settings = None
    if not isinstance(settings, dict):
        raise DamagedError("ComfyUI's description of its layer is not a JSON object", "Download the file again.")
    nested = settings.get("params")
    return {**nested, **settings} if isinstance(nested, dict) else settings


def _int8(survey: Survey, layer: str, settings: Settings) -> Tensor:
    codes, scale = survey.part(f"{layer}.weight", (DType.I8,), _MATRIX), survey.tensors[f"{layer}.weight_scale"]
    rows, columns = codes.shape
    checked(scale, FLOATS, None if scale.size == 1 else (rows, 1))
    if not settings.get("convrot"):
        grids = Grids(as_f32(scale), ALL if scale.size == 1 else 1, ALL)
        values = unpacked(codes.values, Codes(codes.size, columns, 8, is_signed=True), grids, survey.converter)
        return _dense(survey, layer, values, codes.shape)
    length = settings.get("convrot_groupsize", _USUAL_RUN)
    if length not in RUN_LENGTHS or columns % length:
        cause = f"its {columns:,} columns can't have been rotated in runs of {quoted(length)}"
        raise UnsupportedError(cause, START_AGAIN)
    restored = computed(codes, unrotated(codes.values, int(length)), DType.F32)
    values = scaled(restored, scale, None if scale.size == 1 else (1, columns or 1), survey.converter)
    return _dense(survey, layer, values, codes.shape)


def _mxfp8(survey: Survey, layer: str, settings: Settings) -> Tensor:
    codes = survey.part(f"{layer}.weight", (DType.F8_E4M3,), _MATRIX)
    scales = _untiled(survey.part(f"{layer}.weight_scale", EXPONENTS), codes.shape, MX_GROUP)
    layout = Codes(codes.size, codes.shape[1], 8, levels=levels.E4M3)
    values = unpacked(codes.values, layout, Grids(powers_of_two(scales), 1, MX_GROUP), survey.converter)
    return _unpadded(survey, layer, _dense(survey, layer, values, codes.shape), MX_GROUP)


def _nvfp4(survey: Survey, layer: str, settings: Settings) -> Tensor:
    codes = survey.part(f"{layer}.weight", (DType.U8,), _MATRIX)
    shape = codes.shape[0], 2 * codes.shape[1]
    scales = _untiled(survey.part(f"{layer}.weight_scale", E4M3_BYTES), shape, NV_GROUP)
    overall = checked_scalar(survey.part(f"{layer}.weight_scale_2", FLOATS), FLOATS)
    # ComfyUI rounds the overall scale, and each product of two scales, to the model's type.
    own = _own_type(survey, layer)
    grids = Grids(as_f32(overall.astype(own)), ALL, ALL)
    factors = unpacked(
        scales.values, byte_codes(scales.size, levels.E4M3), grids, survey.converter, Formula(product_type=own)
    )
    layout = Codes(2 * codes.size, shape[1], 4, Packing.ALONG_HIGH_FIRST, levels.E2M1)
    values = unpacked(codes.values, layout, Grids(factors, 1, NV_GROUP), survey.converter)
    return _unpadded(survey, layer, _dense(survey, layer, values, shape), NV_GROUP)


_DECODERS = {"int8_tensorwise": _int8, "mxfp8": _mxfp8, "nvfp4": _nvfp4}


def _own_type(survey: Survey, layer: str) -> DType:
    """F32 where the bias is, and otherwise BF16. F16 could not hold the smallest scales."""
    bias = survey.tensors.get(f"{layer}.bias")
    return DType.F32 if bias is not None and bias.dtype is DType.F32 else DType.BF16


def _dense(survey: Survey, layer: str, values: Values, shape: tuple[int, ...]) -> Tensor:
    bias = survey.tensors.get(f"{layer}.bias")
    dtype = bias.dtype if bias is not None and bias.dtype in FLOATS else DType.BF16
    return survey.dense(survey.tensors[f"{layer}.weight"], values, shape, dtype)


def _untiled(scales: Tensor, shape: tuple[int, ...], group: int) -> Tensor:
    """The scales lie in tiles of 128 rows and 4 columns, within which each 32nd row follows the one before."""
    rows, columns = shape[0], ceil_div(shape[1], group)
    down, across = ceil_div(rows, _TILE_ROWS), ceil_div(columns, _TILE_COLUMNS)
    padded = down * _TILE_ROWS, across * _TILE_COLUMNS
    if scales.size != padded[0] * padded[1]:
        raise misfit(f"its scale has the shape {list(scales.shape)}, but ComfyUI's tiles would need {list(padded)}")
    tiles = scales.reshape(down, across, 32, _TILE_ROWS // 32, _TILE_COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(padded)[:rows, :columns]


def _unpadded(survey: Survey, layer: str, weight: Tensor, group: int) -> Tensor:
    """Both axes are filled up with zeros to a multiple of `group`, and the file does not record by how much.

    A bias tells the rows. Otherwise the last rows are read, since a trained matrix does not end in a few zeros.
    """
    codes, bias = survey.tensors[f"{layer}.weight"], survey.tensors.get(f"{layer}.bias")
    rows, columns = weight.shape
    if not weight.size or rows % group or columns % group:
        return weight
    limits.QUANTIZED_ROW.enforce(columns)
    data, width = read_bytes(codes[-2 * group :]), codes.shape[1]
    lengths = [len(data[at : at + width].rstrip(b"\0")) for at in range(0, len(data), width)]
    spare_rows = next((count for count, length in enumerate(reversed(lengths)) if length), group)
    # In a few rows, the last codes may be zero by chance.
    spare_columns = (width - max(lengths)) * (columns // width) if sum(map(bool, lengths)) >= group else 0
    spare_rows, spare_columns = (count if count < group else 0 for count in (spare_rows, spare_columns))
    if is_told := bias is not None and bias.ndim == 1 and 0 <= rows - bias.size < group:
        spare_rows = rows - survey.tensors[f"{layer}.bias"].size
    shape = [rows - spare_rows, columns - spare_columns]
    if spare_columns or (spare_rows and not is_told):
        text = f"Took the zeros at the edge of {quoted(origin_of(codes).name)} for padding, which leaves {shape}."
        survey.warnings.append(warning("scheme-guessed", text))
    return weight[: shape[0], : shape[1]] if spare_rows or spare_columns else weight
