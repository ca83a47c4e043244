"""Integer codes turned into F32 as (code - zero point) * scale, for the whole tensor or by channel."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.core.cursor import Cursor, Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Values
from weightcast.formats.io.strides import row_major_boxes
from weightcast.formats.ops.elements import Elements

_BLOCK_ELEMENTS = 1 << 17


@dataclass(frozen=True, eq=False)
class Affine(Values):
    codes: Tensor
    # More than 1 where each byte of `codes` packs several, the lowest bits first.
    codes_per_byte: int
    shape: tuple[int, ...]
    scales: Tensor
    zero_points: Tensor
    # None where one scale serves the whole tensor.
    axis: int | None
    # The precision of the arithmetic, which decides the last bit.
    working_type: str

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        return _AffineCursor(self, read_pass)

    def storages(self) -> Sequence[Storage]:
        return [each for part in (self.codes, self.scales, self.zero_points) for each in part._values.storages()]


class _AffineCursor(Cursor):
    def __init__(self, affine: Affine, read_pass: ReadPass) -> None:
        self._affine = affine
        self._codes = Elements(affine.codes, read_pass)
        self._scales = Elements(affine.scales, read_pass)
        self._zero_points = Elements(affine.zero_points, read_pass)
        shape, axis = affine.shape, affine.axis
        self._shape = (
            (1, 1, prod(shape)) if axis is None else (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]))
        )
        self.step = read_pass.chunk_bytes

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        results = np.frombuffer(out, np.float32)
        for done in range(0, len(results), _BLOCK_ELEMENTS):
            self._compute(results[done : done + _BLOCK_ELEMENTS], start // results.itemsize + done, work)

    def _compute(self, results: NDArray[np.float32], start: int, work: Work) -> None:
        values = self._read_codes(start, start + len(results), work).astype(self._affine.working_type)
        with np.errstate(all="ignore"):
            for first, (_, channel, _), shape in row_major_boxes(self._shape, start, start + len(results)):
                box = values[first - start : first - start + prod(shape)].reshape(shape)
                box -= self._zero_points.read(channel, channel + shape[1], work).astype(box.dtype)[:, None]
                box *= self._scales.read(channel, channel + shape[1], work).astype(box.dtype)[:, None]
            results[:] = values

    def _read_codes(self, start: int, stop: int, work: Work) -> NDArray[Any]:
        per_byte = self._affine.codes_per_byte
        stored = self._codes.read(start // per_byte, -(-stop // per_byte), work)
        if per_byte == 1:
            return stored
        bits = 8 // per_byte
        unpacked: NDArray[Any] = stored[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & ((1 << bits) - 1)
        return unpacked.reshape(-1)[start % per_byte :][: stop - start]
