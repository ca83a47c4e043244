"""Ranges of a tensor as small arrays, for the sources that are computed from other tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.cursors import Work
from weightcast.formats.session import Session
from weightcast.formats.tensor import Tensor


class Elements:
    def __init__(self, tensor: Tensor, session: Session) -> None:
        self._dtype = tensor._readable_dtype().to_numpy()
        self._cursor = tensor._values.open(session, in_order=False)

    def read(self, start: int, stop: int, work: Work) -> NDArray[Any]:
        data = np.empty((stop - start) * self._dtype.itemsize, np.uint8)
        self._cursor.fill(data.data, start * self._dtype.itemsize, work)
        return data.view(self._dtype)
