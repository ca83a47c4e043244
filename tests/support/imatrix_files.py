"""Writes importance matrices in llama.cpp's two formats, from mean squares by the names of their weights."""

import json
import struct
from math import prod

import numpy as np

import weightcast
from weightcast.execution.run import run_conversion
from weightcast.formats.streaming.values import peek
from weightcast.planning.plan import parse_options, plan
from weightcast.transforms.order import TRANSFORMS
from weightcast.transforms.tuning import RecordTuning
from weightcast.transforms.tuning.columns import imatrix_links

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


def figures_for(folder):
    """Very uneven figures for each matrix in the layers of the model, as llama.cpp would have them."""
    links = imatrix_links(json.loads((folder / "config.json").read_text()))
    shapes = {link.name: link.shape for each in links.values() for link in each if link.name.startswith("blk.")}
    random = np.random.default_rng(0)
    return {name: np.exp(3 * random.normal(size=(prod(shape[:-2]), shape[-1]))) for name, shape in shapes.items()}


def _unquantized(source, destination, options):
    transforms = [each for each in TRANSFORMS if each is not RecordTuning]
    return parse_options(source, destination, {"fsync": False, **options}, transforms)


def convert_unquantized(source, destination, **options):
    """As `convert`, without the step that refuses to tune weights which then stay dense."""
    return run_conversion(_unquantized(source, destination, options), None, None)


def marked_figures(source, field="columns", suffix="", **options):
    """The figures that the search would be given for each tensor, with a row for each matrix."""
    with plan(_unquantized(source, source.with_name(f"unwritten{suffix}"), options)) as planned:
        return {
            name: np.frombuffer(b"".join(map(bytes, peek(values, 4))), np.float32).reshape(
                (-1, tensor.shape[-1]) if tensor.ndim > 2 else (1, -1)
            )
            for name, tensor in planned.models[0].tensors.items()
            if (values := getattr(tensor.marks.importance, field, None))
        }
