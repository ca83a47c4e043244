"""GPTQ and AWQ, which pack integer codes into the words of a `qweight`.

In GPTQ that is [inputs * bits / 32, outputs], and `g_idx` gives each input's group. In AWQ's GEMM layout it is
[inputs, outputs / 8], with eight outputs interleaved in each word.

GPTQ's first format stores zero points less one, and so has no code for 0. GPTQModel subtracts from whole words, so it
borrows from the next code, and adding to whole words undoes that exactly. Other writers leave a code of all ones, which
AutoGPTQ and vLLM read as 2 to the power of the bits. We read each file as its writer does, and warn where the readers
disagree.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.remarks import Remark, warning
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.quantization.codes import Codes, Grids, Packing, unpacked
from weightcast.formats.streaming.values import Values
from weightcast.transforms.base import Outcome
from weightcast.transforms.dequantize.parts import FLOATS, WORDS, as_f32, ceil_div, checked, unscaled
from weightcast.transforms.dequantize.survey import Survey, unreadable_layout
from weightcast.transforms.quantization.settings import START_AGAIN, Settings, misfit, whole_number

_BITS = (2, 3, 4, 8)
# Under these keys, some layers may have other bits and groups than the rest. Their shapes then tell.
_OVERRIDES = ("dynamic", "extra_config")

_AWQ_BITS = 4
_AWQ_PER_WORD = 8

_WORD_BYTES = 4


def find_gptq(survey: Survey) -> None:
    settings = survey.settings
    if (layout := _format(settings)) not in ("gptq", "gptq_v2"):
        raise unreadable_layout(f"GPTQ in the format {quoted(layout)}")
    if settings.get("rotation"):
        raise unreadable_layout(f"GPTQ and the rotation {quoted(settings['rotation'])}")
    if (bits := whole_number(settings, "bits")) not in (None, *_BITS):
        raise unreadable_layout(f"GPTQ of {bits} bits")
    for module in survey.with_ending(".qweight"):
        parts, g_idx = [f"{module}.scales", f"{module}.qzeros"], [f"{module}.g_idx"]
        # Without act-order the groups are in order, and the oldest files don't list them.
        needed, optional = (parts + g_idx, []) if settings.get("desc_act") else (parts, g_idx)
        survey.claim(f"{module}.weight", f"{module}.qweight", needed, partial(_decode_gptq, survey, module), optional)
    survey.metadata_prefixes += ("gptq_", "auto_gptq_")


def _format(settings: Settings) -> object:
    if settings.get("is_marlin_format"):
        return "marlin"
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return layout.lower() if isinstance(layout, str) else layout


def _decode_gptq(survey: Survey, module: str) -> Tensor:
    settings = survey.settings
    packed = survey.part(f"{module}.qweight", WORDS, (None, None))
    words, outputs = packed.shape
    scales = survey.part(f"{module}.scales", FLOATS, (None, outputs))
    points = survey.part(f"{module}.qzeros", WORDS, (scales.shape[0], None))
    g_idx = survey.tensors.get(f"{module}.g_idx")
    bits = _bits(settings, points, outputs)
    inputs = checked(g_idx, WORDS, (None,)).size if g_idx else words * 32 // bits
    checked(packed, WORDS, (ceil_div(inputs * bits, 32), outputs))
    group = _group_size(settings, inputs, scales.shape[0], is_listed=g_idx is not None)
    writer = settings["meta"].get("quantizer") if isinstance(settings.get("meta"), dict) else None
    is_by_gptqmodel = isinstance(writer, str | list) and "gptqmodel" in str(writer)
    zeros = zero_points(points, outputs, bits, _format(settings) == "gptq", is_by_gptqmodel)
    grids = Grids(as_f32(scales.T), 1, group, zeros, groups=g_idx.values if g_idx else None)
    codes = Codes(outputs * inputs, inputs, bits, padding=4)
    values = unpacked(packed.T.values, codes, grids, survey.converter)
    return survey.dense(packed, values, (outputs, inputs), scales.dtype)


def _bits(settings: Settings, points: Tensor, outputs: int) -> int:
    declared = whole_number(settings, "bits")
    possible = _BITS if declared is None or any(map(settings.get, _OVERRIDES)) else (declared,)
    fitting = [bits for bits in possible if ceil_div(outputs * bits, 32) == points.shape[1]]
    if len(fitting) != 1:
        told = "tell how many bits a code has" if declared is None or fitting else f"fit codes of {declared} bits"
        raise misfit(f"the {points.shape[1]:,} words in a row of its zero points don't {told}")
    return fitting[0]


def _group_size(settings: Settings, inputs: int, groups: int, is_listed: bool) -> int:
    declared = whole_number(settings, "group_size") or -1
    size = declared if declared > 0 else inputs or 1
    if ceil_div(inputs, size) == groups:
        return size
    if groups and (is_listed or (any(map(settings.get, _OVERRIDES)) and inputs % groups == 0)):
        return ceil_div(inputs, groups) or 1
    raise misfit(f"it has {groups:,} rows of scales, which don't fit {inputs:,} inputs and the group_size {declared}")


def find_awq(survey: Survey) -> None:
    settings = survey.settings
    for key in ("version", "format", "checkpoint_format"):
        if str(layout := settings.get(key) or "gemm").lower() != "gemm":
            raise unreadable_layout(f"AWQ in the layout {quoted(layout)}")
    if settings.get("backend") == "llm-awq":
        raise unreadable_layout("AWQ in the layout of 'llm-awq'")
    if (bits := whole_number(settings, "bits", "w_bit")) not in (None, _AWQ_BITS):
        raise unreadable_layout(f"AWQ of {bits} bits")
    for module in survey.with_ending(".qweight"):
        parts = f"{module}.scales", f"{module}.qzeros"
        survey.claim(f"{module}.weight", f"{module}.qweight", parts, partial(_decode_awq, survey, module))
    # In some models AWQ divides an activation's result by a scale, and multiplies the next layer's weights by it.
    for module in survey.with_ending(".scales"):
        if len(survey.tensors[f"{module}.scales"].shape) == 1:
            cause = "it scales an activation of a model quantized with AWQ, and a dense model has no place for that"
            survey.refuse([f"{module}.scales"], UnsupportedError(cause, START_AGAIN))


def _decode_awq(survey: Survey, module: str) -> Tensor:
    packed = survey.part(f"{module}.qweight", WORDS, (None, None))
    inputs, words = packed.shape
    outputs = words * _AWQ_PER_WORD
    group = whole_number(survey.settings, "group_size", "q_group_size") or 128
    group = group if group > 0 else inputs or 1
    groups = ceil_div(inputs, group)
    scales = survey.part(f"{module}.scales", FLOATS, (groups, outputs))
    points = survey.part(f"{module}.qzeros", WORDS, (groups, words))
    zero_codes = Codes(scales.size, groups, _AWQ_BITS, Packing.DOWN_INTERLEAVED)
    zeros = unscaled(points.T.values, zero_codes)
    codes = Codes(outputs * inputs, inputs, _AWQ_BITS, Packing.DOWN_INTERLEAVED)
    values = unpacked(packed.T.values, codes, Grids(as_f32(scales.T), 1, group, zeros), survey.converter)
    return survey.dense(packed, values, (outputs, inputs), scales.dtype)


class DisputedZeroPoints(NamedTuple):
    codes: int

    def plus(self, later: "DisputedZeroPoints") -> "DisputedZeroPoints":
        return DisputedZeroPoints(self.codes + later.codes)


def zero_points(points: Tensor, outputs: int, bits: int, are_less_one: bool, is_by_gptqmodel: bool) -> Values:
    """As F32 [outputs, groups]."""
    words, groups = points.T.values, points.shape[0]
    codes = Codes(outputs * groups, groups, bits, Packing.DOWN)
    if not are_less_one:
        return unscaled(words, codes)
    if not is_by_gptqmodel:
        zeros = unscaled(words, codes._replace(offset=-1))
        return Blockwise((zeros,), (_WORD_BYTES,), _WORD_BYTES, _CountDisputed(bits))
    if bits == 3:
        # These codes straddle words, so GPTQModel lets each wrap around by itself.
        return unscaled(words, codes._replace(levels=struct.pack("<8f", *range(1, 8), 0)))
    return unscaled(Blockwise((words,), (_WORD_BYTES,), _WORD_BYTES, _AddOnes(bits)), codes)


def warnings_about_zero_points(outcome: Outcome) -> Iterator[Remark]:
    if found := outcome.found(DisputedZeroPoints):
        amount = counted(sum(each.codes for each in found.values()), "zero point")
        yield warning(
            "zero-points-disputed",
            f"GPTQ's first format could not store {amount} of {listed([tensor.name for tensor in found])}. "
            "The result follows AutoGPTQ, but other libraries read those groups differently.",
        )


@dataclass(frozen=True, slots=True)
class _AddOnes(Kernel):
    """Adds one to every code of each word, with carries between its codes but not between words."""

    bits: int

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        def in_every_word(word: int) -> int:
            return int.from_bytes(word.to_bytes(_WORD_BYTES, "little") * (len(out) // _WORD_BYTES), "little")

        # All the words are one long integer. Their top bits are added apart, so that no carry leaves a word.
        words = int.from_bytes(blocks.inputs[0], "little")
        tops = words & in_every_word(1 << 31)
        ones = in_every_word(0xFFFFFFFF // ((1 << self.bits) - 1))
        out[:] = (((words ^ tops) + ones) ^ tops).to_bytes(len(out), "little")


@dataclass(frozen=True, slots=True)
class _CountDisputed(Kernel):
    """Passes F32 zero points on, and counts those that are 2 to the power of the bits."""

    bits: int

    reports = True

    def apply(self, out: memoryview, blocks: Blocks) -> DisputedZeroPoints | None:
        out[:] = blocks.inputs[0]
        # These four bytes can't be found astride two whole numbers from 1 to 256, whose top bytes are never zero.
        count = bytes(out).count(struct.pack("<f", 1 << self.bits))
        return DisputedZeroPoints(count) if count else None
