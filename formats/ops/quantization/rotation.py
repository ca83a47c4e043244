"""Undoes the rotation that spreads a row's outliers over its neighbours before they are rounded to INT8.

Each run of columns is multiplied by a Kronecker power of the 4 by 4 matrix that has -1 on its antidiagonal and 1
elsewhere, divided by the root of its size. That matrix is its own inverse.
"""

from dataclasses import dataclass
from math import isqrt

from weightcast.formats.dtypes.dtype import F32_BYTES
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.streaming.values import Values

# Up to the last of these, F32 holds every sum of a run's codes exactly.
RUN_LENGTHS = tuple(4**power for power in range(1, 9))


def unrotated(codes: Values, length: int) -> Values:
    """I8 codes in runs of this length, as F32. The result is exact, so a row's scale can be applied afterwards."""
    return Blockwise((codes,), (length,), length * F32_BYTES, _Unrotate(length))


@dataclass(frozen=True, slots=True)
class _Unrotate(Kernel):
    length: int

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        if not out:
            return
        # With the runs as columns, each step works on long stretches of memory.
        values = np.frombuffer(blocks.inputs[0], np.int8).reshape(-1, self.length).T.astype(np.int32, order="C")
        for groups in RUN_LENGTHS[: RUN_LENGTHS.index(self.length) + 1]:
            fours = values.reshape(groups // 4, 4, -1)
            values = fours.sum(axis=1, keepdims=True, dtype=np.int32) - 2 * fours[:, ::-1]
        result = np.frombuffer(out, np.float32).reshape(-1, self.length)
        np.divide(values.reshape(self.length, -1).T, isqrt(self.length), out=result, dtype=np.float32)
