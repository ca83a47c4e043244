"""Writes importance matrices in llama.cpp's two formats, from mean squares by the names of their weights."""

import struct

import numpy as np

import weightcast

CALLS = 4


def legacy_bytes(figures, dataset="/home/someone/text.txt"):
    data = struct.pack("<i", len(figures))
    for name, means in figures.items():
        sums = np.asarray(means, "<f4") * CALLS
        data += struct.pack(f"<i{len(name)}s2i", len(name), name.encode(), CALLS, sums.size) + sums.tobytes()
    return data + (struct.pack(f"<2i{len(dataset)}s", 7, len(dataset), dataset.encode()) if dataset else b"")


def save_imatrix(path, figures, sensitivities=None):
    """An expert whose row is all zeros gets a count of 0."""
    keys = {"general.type": "imatrix", "imatrix.datasets": ["C:\\texts\\text.txt"], "imatrix.chunk_count": 7}
    with weightcast.create(path, to="gguf", metadata=keys, overwrite=True) as writer:
        for name, means in figures.items():
            rows = np.atleast_2d(np.asarray(means, np.float32))
            writer.add_tensor(f"{name}.in_sum2", rows * CALLS)
            writer.add_tensor(f"{name}.counts", (rows.any(axis=1, keepdims=True) * CALLS).astype(np.float32))
        for name, values in (sensitivities or {}).items():
            writer.add_tensor(f"{name}.sensitivity", np.atleast_2d(np.asarray(values, np.float32)))
    return path
