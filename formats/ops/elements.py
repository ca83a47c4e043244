"""Ranges of a tensor as small arrays, for the nodes that are computed from other tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.core.cursor import Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.tensor import Tensor, readable_dtype


class Elements:
    """Reads any range of a tensor's elements."""

    def __init__(self, tensor: Tensor, read_pass: ReadPass) -> None:
        self._dtype = readable_dtype(tensor).to_numpy()
        self._cursor = tensor.values.open(read_pass, in_order=False, cut=self._dtype.itemsize)

    def read(self, start: int, stop: int, work: Work) -> NDArray[Any]:
        data = np.empty((stop - start) * self._dtype.itemsize, np.uint8)
        self._cursor.fill(data.data, start * self._dtype.itemsize, work)
        return data.view(self._dtype)
