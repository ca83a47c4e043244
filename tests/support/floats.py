"""The values that a cast must get right."""

from functools import cache

import numpy as np

from support import FLOATS, random_bits


@cache
def cast_samples(label):
    """Every pattern of a small type. For a wide one, seeded bits and both sides of every narrower type's ties."""
    kind = np.dtype(FLOATS[label])
    if kind.itemsize <= 2:
        return np.arange(256**kind.itemsize).astype(f"u{kind.itemsize}").view(kind)
    with np.errstate(all="ignore"):
        grids = [cast_samples(small) for small in FLOATS if np.dtype(FLOATS[small]).itemsize <= 2]
        some_f32 = np.concatenate([random_bits((5000,), np.float32), np.float32([0, np.finfo(np.float32).max])])
        grids.append(np.concatenate([some_f32, np.nextafter(some_f32, np.float32(0)), np.float32([1e-45])]))
        ties = []
        for grid in grids:
            points = np.unique(np.abs(grid.astype(np.float64)[np.isfinite(grid)]))
            points = np.append(points, 2 * points[-1] - points[-2])
            ties += [points, (points[1:] + points[:-1]) / 2]
        exact = np.concatenate([*ties, [np.inf, np.nan]]).astype(kind)
        near = np.concatenate([exact, np.nextafter(exact, kind.type(0)), np.nextafter(exact, kind.type(np.inf))])
        ordinary = np.random.default_rng(1).standard_normal(20_000).astype(kind)
        return np.concatenate([ordinary, near, -near, random_bits((50_000,), kind)])
