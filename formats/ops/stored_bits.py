"""Sources whose stored bits need a fixed adjustment: another byte order, or a sign left to flip."""

from collections.abc import Hashable

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.cursor import Work
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.dtype import CASTABLE, COMPLEX, DType
from weightcast.formats.ops.blockwise import Mapped


def from_big_endian(inner: Values, dtype: DType) -> Values:
    return _Swapped(inner, dtype) if dtype.itemsize > 1 else inner


class _Swapped(Mapped):
    def __init__(self, inner: Values, dtype: DType) -> None:
        super().__init__(inner, dtype.itemsize, dtype.itemsize)
        self._word = f"u{dtype.component_size}"

    def apply(self, out: memoryview, data: memoryview, work: Work) -> None:
        import numpy as np

        np.frombuffer(out, "<" + self._word)[:] = np.frombuffer(data, ">" + self._word)


class SignFlipped(Mapped):
    def __init__(self, inner: Values, dtype: DType, *, negate: bool, conjugate: bool) -> None:
        super().__init__(inner, dtype.itemsize, dtype.itemsize)
        self._is_integer = dtype.is_integer
        if not (self._is_integer or dtype in COMPLEX or dtype in CASTABLE[:4]):
            raise UnsupportedError(f"{dtype} values can't be negated", "Save it again after `.resolve_neg()`.")
        self._word = f"u{dtype.component_size}"
        self._flips = (negate, negate != conjugate) if dtype in COMPLEX else (negate,)

    def identity(self) -> Hashable:
        return super().identity(), self._flips

    def apply(self, out: memoryview, data: memoryview, work: Work) -> None:
        import numpy as np

        out[:] = data
        words = np.frombuffer(out, self._word)
        for component, flips in enumerate(self._flips):
            lane = words[component :: len(self._flips)]
            if flips and self._is_integer:
                np.negative(lane, out=lane)
            elif flips:
                lane ^= 1 << (8 * words.itemsize - 1)
