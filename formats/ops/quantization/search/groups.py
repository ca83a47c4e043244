"""Runs the search on arrays. This module imports numba, and the first search loads or compiles the kernels."""

import hashlib
import inspect
import pickle
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.search import kernels, lanes, recipes
from weightcast.formats.ops.quantization.search.lanes import COUNT
from weightcast.formats.ops.quantization.search.recipes import E2M1, Form, Recipe, Tries

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]

_CACHE_LINE = 64
_compiling = threading.Lock()
# glibc keeps freed memory only up to twice the largest block that it has freed. Without this one, it would hand each
# piece's arrays back to the system, with the GIL held, and then fault them in again.
np.empty(16 << 20, np.uint8)


class Columns(NamedTuple):
    """The importance of a stack of matrices, and where in that stack the values begin that are searched."""

    # A row for each matrix, or one for all.
    importance: Floats
    is_guess: bool = False
    matrix_size: int = 1 << 62
    first_value: int = 0


class Found(NamedTuple):
    """`codes` has one byte for each value, and each other array has one number for each group."""

    codes: Codes
    scales: Floats
    offsets: Floats
    scale_units: Floats
    offset_units: Floats
    peaks: Floats
    # In units of the peak's square.
    squared_errors: Floats
    squared_weights: Floats
    restored: Floats

    def distortion(self, span: int) -> Distortion:
        """Floats are added only within each `span` groups, so a tensor may be cut between any two spans."""
        units, starts = np.square(self.peaks, dtype=np.float64), np.arange(0, len(self.peaks), span)
        sums = (np.add.reduceat(each * units, starts) for each in (self.squared_errors, self.squared_weights))
        return Distortion.of_pairs(np.column_stack(tuple(sums)).data.cast("B"))


def search(values: Floats, recipe: Recipe, columns: Columns, unit: float = 1, *, restores: bool = False) -> Found:
    """`values` are whole groups, no larger than `recipe.largest`. Scales that share no unit of F16 count in `unit`."""
    width, importance = recipe.form.width, columns.importance
    values = values.reshape(-1, width)
    count, padded_width = len(values), width + -width % COUNT
    starts = _importance_starts(columns, count + -count % COUNT, width, padded_width)
    if count % COUNT or width % COUNT:
        values = np.pad(values, ((0, -count % COUNT), (0, -width % COUNT)))
    if width % COUNT:
        importance = np.pad(importance.reshape(-1, width), ((0, 0), (0, -width % COUNT)))
    codes, restored = np.empty(values.shape, np.uint8), np.empty((len(values) * restores, padded_width), np.float32)
    found = np.empty((kernels.FIELDS, len(values)), np.float32)
    tries = _as_array(recipe.tries)
    job = columns.is_guess, recipe.form._replace(width=padded_width), tries, unit
    outputs = _aligned(2 * COUNT * padded_width), codes.ravel(), found.ravel(), restored.ravel()
    with _compiling:
        compiled = _compiled_search()
    compiled(values.ravel(), importance.ravel(), starts, *job, *outputs)
    return Found._make((codes[:count, :width].ravel(), *found[:, :count], restored[:count, :width].ravel()))


def _importance_starts(columns: Columns, count: int, width: int, padded_width: int) -> NDArray[np.int64]:
    """Where the importance of each group begins."""
    matrices, across = len(columns.importance), columns.importance.shape[1] // width
    first = columns.first_value // width
    # `np.tile` would hold the GIL.
    rows = np.empty((count // across + 2, across), np.int64)
    rows[:] = np.arange(across) * padded_width
    starts = rows.ravel()[first % across :][:count]
    if matrices > 1:
        numbers = np.arange(first, first + count) // (columns.matrix_size // width)
        starts += np.minimum(numbers, matrices - 1) * (across * padded_width)
    return starts


def _aligned(count: int) -> Floats:
    memory = np.empty(count + _CACHE_LINE // 4, np.float32)
    return memory[-memory.ctypes.data % _CACHE_LINE // 4 :][:count]


@cache
def _as_array(tries: Tries) -> Floats:
    return np.array(tries, np.float32).reshape(-1, 2)


@cache
def _compiled_search() -> Callable[..., None]:
    def given(kind: Any, rank: int = 1) -> Any:
        return numba.types.Array(kind, rank, "C", readonly=True, aligned=False)

    floats, form = numba.float32, numba.typeof(Form(0, E2M1, E2M1))
    inputs = given(floats), given(floats), given(numba.int64), numba.boolean, form, given(floats, 2), numba.float64
    signature = (*inputs, floats[::1], numba.uint8[::1], floats[::1], floats[::1])
    compiled: Callable[..., None]
    try:
        # numba keeps compiled code beside the package, in the user's cache folder or under NUMBA_CACHE_DIR.
        # numba notices changes only to the function's own file, but it names its cache after the function.
        sources = "".join(map(inspect.getsource, (kernels, lanes, recipes)))
        kernels.search.__qualname__ = f"search_{hashlib.sha256(sources.encode()).hexdigest()[:16]}"
        compiled = numba.njit([signature], nogil=True, cache=True, **kernels.OPTIONS)(kernels.search)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No folder for the cache can be written, or the cache is damaged, or the sources are not installed.
        compiled = numba.njit([signature], nogil=True, **kernels.OPTIONS)(kernels.search)
    return compiled
