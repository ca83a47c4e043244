"""bitsandbytes: 4-bit codes in blocks that run over the flattened tensor, and INT8 with a scale for each row."""

from functools import partial
from math import prod

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.strict_json import parse_object
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, checked_shape, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.codes import Codes, Formula, Grids, Packing, unpacked
from weightcast.formats.streaming.values import Values
from weightcast.transforms.dequantize.parts import (
    ALL,
    FLOATS,
    as_f32,
    ceil_div,
    checked,
    checked_scalar,
    fetch_descriptors,
    read_descriptor,
)
from weightcast.transforms.dequantize.survey import Survey
from weightcast.transforms.quantization.settings import START_AGAIN, Settings

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_NESTED = (".nested_absmax", ".nested_quant_map")
_DESCRIPTORS = (*_STATES, ".quant_map", ".nested_quant_map", ".weight_format")
# By the numbers in `weight_format`. All but the first are tiled for one generation of GPUs.
_INT8_LAYOUTS = ("row", "col32", "col_turing", "col_ampere")


def find_bitsandbytes(survey: Survey) -> None:
    fetch_descriptors([survey.tensors[name + ending] for ending in _DESCRIPTORS for name in survey.with_ending(ending)])
    for ending in _STATES:
        for name in survey.with_ending(ending):
            parts = [name + ending, f"{name}.absmax", f"{name}.quant_map"]
            survey.claim(name, name, parts, partial(_decode_4, survey, name, ending), [name + each for each in _NESTED])
    for module in survey.with_ending(".SCB"):
        name = f"{module}.weight"
        survey.claim(name, name, [f"{module}.SCB"], partial(_decode_8, survey, module), [f"{name}_format"])
    # Packed codes may be labelled as floats, and then only their shape gives them away.
    for name, tensor in list(survey.unclaimed.items()) if survey.settings.get("load_in_4bit") else ():
        is_storage = getattr(tensor.dtype, "numpy_name", None) == survey.settings.get("bnb_4bit_quant_storage")
        if is_storage and name.endswith(".weight") and tensor.shape[1:] == (1,):
            survey.refuse([name], survey.missing(f"{name}.absmax"))


def _decode_4(survey: Survey, name: str, state_ending: str) -> Tensor:
    packed = survey.tensors[name]
    readable_dtype(packed)
    state = parse_object(read_descriptor(survey.part(name + state_ending, (DType.U8,))), "its quant_state")
    shape, block = checked_shape(state.get("shape")), _block_size(state, "blocksize")
    count = prod(shape)
    if packed.nbytes != ceil_div(count, 2):
        raise DamagedError(
            f"its quant_state gives the shape {list(shape)}, which doesn't fit its {packed.nbytes:,} bytes"
        )
    absmax, blocks = survey.tensors[f"{name}.absmax"], ceil_div(count, block)
    if "nested_blocksize" in state:
        scales = _nested_scales(survey, name, checked(absmax, (DType.U8,), (blocks,)), state)
    else:
        scales = as_f32(checked(absmax, FLOATS, (blocks,)))
    codes = Codes(count, block, 4, Packing.ALONG_HIGH_FIRST, _levels(survey, f"{name}.quant_map", 16))
    dtype = next((each for each in FLOATS if each.numpy_name == state.get("dtype")), None)
    values = unpacked(packed.values, codes, Grids(scales, 1, block), survey.converter)
    return survey.dense(packed, values, shape, dtype)


def _nested_scales(survey: Survey, name: str, absmax: Tensor, state: Settings) -> Values:
    """The scales are themselves quantized, to 8 bits."""
    block, offset = _block_size(state, "nested_blocksize"), state.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) < 2.0**127:
        raise DamagedError(f"its quant_state gives {quoted(offset)} as the nested_offset")
    scales = survey.part(f"{name}.nested_absmax", FLOATS, (ceil_div(absmax.size, block),))
    codes = Codes(absmax.size, block, 8, levels=_levels(survey, f"{name}.nested_quant_map", 256))
    grids = Grids(as_f32(scales), 1, block)
    return unpacked(absmax.values, codes, grids, survey.converter, Formula(addend=float(offset)))


def _block_size(state: Settings, key: str) -> int:
    size = state.get(key)
    if type(size) is not int or size < 2 or size % 2:
        raise DamagedError(f"its quant_state gives {quoted(size)} as the {key}")
    return size


def _levels(survey: Survey, name: str, count: int) -> bytes:
    table = survey.part(name, FLOATS, (count,))
    return survey.converter.convert(read_descriptor(table), readable_dtype(table), DType.F32)


def _decode_8(survey: Survey, module: str) -> Tensor:
    name = f"{module}.weight"
    marker = survey.tensors.get(f"{name}_format")
    if marker and (number := read_descriptor(checked_scalar(marker, (DType.U8,)))[0]):
        layout = quoted(_INT8_LAYOUTS[number] if number < len(_INT8_LAYOUTS) else number)
        raise UnsupportedError(
            f"bitsandbytes stored it in the layout {layout}, which can't be dequantized", START_AGAIN
        )
    weight = survey.part(name, (DType.I8,), (None, None))
    scales = as_f32(survey.part(f"{module}.SCB", FLOATS, weight.shape[:1]))
    codes = Codes(weight.size, weight.shape[1], 8, is_signed=True)
    values = unpacked(weight.values, codes, Grids(scales, 1, ALL), survey.converter, Formula(factor=1 / 127))
    return survey.dense(weight, values, weight.shape, None)
