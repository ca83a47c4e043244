"""Moves MXFP4 between its two layouts. Only bits are moved, so nothing is lost.

Safetensors files keep the exponents apart, and pack neighbouring codes into a byte. A block of GGUF begins with its
exponent, and each of its bytes holds two codes that lie 16 apart.
"""

from dataclasses import dataclass
from typing import Any

from weightcast.formats.dtypes.blocks import MXFP4
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.ops.quantization.findings import ScaleNotFinite
from weightcast.formats.streaming.values import Values

CODE_BYTES = 16
E8M0_NAN = 0xFF


def joined(codes: Values, exponents: Values) -> Values:
    return Blockwise((codes, exponents), (CODE_BYTES, 1), MXFP4.nbytes, _Join())


def parted(blocks: Values) -> tuple[Values, Values]:
    """The codes and the exponents."""
    exponents = reindex(blocks, 1, (blocks.size // MXFP4.nbytes,), (MXFP4.nbytes,), 0)
    return Blockwise((blocks,), (MXFP4.nbytes,), CODE_BYTES, _TakeCodes()), exponents


def _fields(blocks: memoryview) -> Any:
    import numpy as np

    return np.frombuffer(blocks, np.dtype([("exponent", "u1"), ("codes", f"V{CODE_BYTES}")]))


def _with_middles_swapped(words: Any) -> Any:
    """Swaps the two middle codes of the four in each 16 bits."""
    differing = (words ^ (words >> 4)) & 0x00F0
    differing *= 0x11
    return words ^ differing


@dataclass(frozen=True, slots=True)
class _Join(Kernel):
    reports = True
    ignores_position = True

    def apply(self, out: memoryview, blocks: Blocks) -> ScaleNotFinite | None:
        import numpy as np

        codes, exponents = blocks.inputs
        # A byte of each half of a block makes a word, which then holds the codes of two bytes of the result.
        halves = np.frombuffer(codes, "<u8")
        low, high = (halves[start::2].copy().view(np.uint8).astype("<u2") for start in (0, 1))
        fields = _fields(out)
        fields["codes"] = _with_middles_swapped(low | (high << 8)).view(fields.dtype["codes"])
        fields["exponent"] = np.frombuffer(exponents, np.uint8)
        return ScaleNotFinite() if E8M0_NAN in bytes(exponents) else None


@dataclass(frozen=True, slots=True)
class _TakeCodes(Kernel):
    ignores_position = True

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        words = _with_middles_swapped(_fields(blocks.inputs[0])["codes"].copy().view("<u2"))
        halves = np.frombuffer(out, "<u8")
        halves[::2], halves[1::2] = (half.astype(np.uint8).view("<u8") for half in (words, words >> 8))
