"""What the search would make of some rows of a matrix, for choosing among types."""

import numpy as np

from weightcast.formats.ops.quantization.search.groups import Columns, Floats, search
from weightcast.formats.ops.quantization.search.recipes import Recipe


def restored(rows: Floats, recipe: Recipe, importance: Floats | None = None, is_guess: bool = False) -> Floats:
    """The values that these rows stand for once they are quantized. `importance` has a figure for each column."""
    figures = np.ones(rows.shape[1]) if importance is None else importance
    columns = Columns(np.asarray(figures, np.float32).reshape(1, -1), is_guess or importance is None)
    return search(np.asarray(rows, np.float32), recipe, columns, restores=True).restored.reshape(rows.shape)


def weighted_error(
    rows: Floats,
    recipe: Recipe,
    importance: Floats | None = None,
    is_guess: bool = False,
    judged_by: Floats | None = None,
) -> float:
    """The sum of the squared errors, each times its column's figure in `judged_by`, or else in `importance`.

    It is infinite for rows that the type can't hold.
    """
    if not np.abs(rows).max(initial=0) <= recipe.largest:
        return float("inf")
    errors = np.square(restored(rows, recipe, importance, is_guess) - rows, dtype=np.float64).sum(axis=0)
    figures = importance if judged_by is None else judged_by
    return float((errors if figures is None else errors * figures).sum())
