"""The nodes that turn GGUF's blocks into floats, and floats into blocks."""

from dataclasses import dataclass, replace

from weightcast.formats import native
from weightcast.formats.dtypes.blocks import DECODABLE, MXFP4, Q2_K, Q3_K, Q4_1, Q4_K, Q5_1, Q5_K, Q6_K, BlockType
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.io.strides import copy_strided
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.cast import Losses
from weightcast.formats.ops.quantization.findings import Distortion, ScaleNotFinite, are_finite
from weightcast.formats.ops.quantization.mxfp4 import E8M0_NAN
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.streaming.values import Values

# The error is summed over spans of this many values, so a tensor is only ever cut between two of them.
_SPAN = 256
# Where a block's F16 scales begin, and their size in bytes. Other blocks begin with their only one.
_SCALES = {Q2_K: (80, 4), Q3_K: (108, 2), Q6_K: (208, 2), **dict.fromkeys((Q4_1, Q5_1, Q4_K, Q5_K), (0, 4))}


def decoded(values: Values, block_type: BlockType, *, saturate: bool = False, checks_scales: bool = False) -> Values:
    """The F32 values of whole blocks of a type in DECODABLE.

    Only MXFP4 can overflow F32. Such a value is counted, and is infinite unless `saturate` is set.
    """
    kernel = _Decode(block_type, saturate, checks_scales)
    return Blockwise((values,), (block_type.nbytes,), DType.F32.nbytes(block_type.values), kernel)


def encoded(values: Values, source: DType, block_type: BlockType) -> Values:
    """Blocks of a type in ENCODABLE, which report their `Distortion`. `source` is F32, F16 or BF16."""
    blocks, rest = divmod(values.size, source.nbytes(block_type.values))
    if rest:
        raise AssertionError(f"{values.size} bytes of {source} do not make whole blocks of {block_type}.")
    return Blockwise(
        (values,),
        (source.nbytes(_SPAN),),
        _SPAN // block_type.values * block_type.nbytes,
        _Encode(source, block_type),
        ragged_size=blocks * block_type.nbytes,
    )


@dataclass(frozen=True, slots=True)
class _Decode(Kernel):
    block_type: BlockType
    saturate: bool
    checks_scales: bool
    target: DType = DType.F32

    can_round = True

    @property
    def reports(self) -> bool:
        return self.checks_scales or self.target is not DType.F32 or self.block_type == MXFP4

    ignores_position = True

    def saturating(self) -> Kernel:
        return replace(self, saturate=True)

    def apply(self, out: memoryview, blocks: Blocks) -> Losses | ScaleNotFinite | None:
        if native.enabled():
            job = DECODABLE.index(self.block_type), CASTABLE.index(self.target), self.saturate
            counts = native.kernels.decode_blocks(_c_codec(), out, blocks.inputs[0], *job)
        else:
            from weightcast.formats.ops.quantization.portable_gguf_decoding import decode_blocks

            counts = decode_blocks(out, blocks.inputs[0], self.block_type, self.target, self.saturate)
        if self.checks_scales and out and not self._has_finite_scales(blocks.inputs[0], blocks.work):
            return ScaleNotFinite()
        return Losses(*counts) if counts[0] or counts[1] else None

    def _has_finite_scales(self, data: memoryview, work: Work) -> bool:
        is_exponent = self.block_type == MXFP4
        start, size = (0, 1) if is_exponent else _SCALES.get(self.block_type, (0, 2))
        count = len(data) // self.block_type.nbytes
        scales = work.borrow(count * size)
        copy_strided(scales, data[start:], [(count, self.block_type.nbytes, size)], size)
        return E8M0_NAN not in bytes(scales) if is_exponent else are_finite(scales, DType.F16)


@dataclass(frozen=True, slots=True)
class _Encode(Kernel):
    source: DType
    block_type: BlockType

    reports = True
    is_heavy = True

    def apply(self, out: memoryview, blocks: Blocks) -> Distortion:
        if not native.enabled():
            from weightcast.formats.ops.quantization.portable_gguf_encoding import encode_blocks

            return encode_blocks(out, blocks.inputs[0], self.source, self.block_type)
        job = DECODABLE.index(self.block_type), CASTABLE.index(self.source)
        errors, weights, is_not_finite, is_too_large = native.kernels.encode_blocks(
            _c_codec(), out, blocks.inputs[0], *job
        )
        return Distortion.of_sums(errors, weights).plus(Distortion(0, 0, is_not_finite, is_too_large))


def _c_codec() -> int:
    """The fastest codec is listed first, and the one in plain C last."""
    return 0 if native.vectorized() else len(native.kernels.block_codecs()) - 1
