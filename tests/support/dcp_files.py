"""A distributed checkpoint whose index Python's own pickler writes, from stand-ins for torch's classes."""

import io
import pickle
import sys
import types
from unittest import mock

import numpy as np

from support import torch_files as pt

STATES = ("model", "optimizer.exp_avg", "optimizer.exp_avg_sq")
_PACKAGE = types.ModuleType("torch.distributed.checkpoint.metadata")


class Size(tuple):
    __module__ = "torch"
    __slots__ = ()

    def __reduce__(self):
        return Size, (tuple(iter(self)),)


class Float32:
    __module__ = "torch"

    def __reduce__(self):
        return "float32"


_TORCH = types.SimpleNamespace(Size=Size, float32=Float32())


def make(kind, **fields):
    made = vars(_PACKAGE).setdefault(kind, type(kind, (), {"__module__": _PACKAGE.__name__}))()
    vars(made).update(fields)
    return made


def with_adam(weights, ranks, edit=lambda metadata: None, protocol=4):
    """The files by their names. Adam's states equal the weights. `edit` may change the index before it is pickled."""
    arrays = {f"{state}.{name}": array for state in STATES for name, array in weights.items()}
    files, chunks, places = {}, {name: [] for name in arrays}, {}
    for rank in range(ranks):
        file, data = f"__{rank}_0.distcp", b""
        for name, array in arrays.items():
            piece = np.split(array, ranks)[rank]
            corner, stored = [rank * len(piece)] + [0] * (array.ndim - 1), pt.save(io.BytesIO(), pt.tensor(piece))
            chunks[name].append(make("ChunkStorageMetadata", offsets=Size(corner), sizes=Size(piece.shape)))
            # Each rank has sent its own copy of the name, unless it runs in the coordinator's process.
            index = make("MetadataIndex", fqn=name[:1] + name[1:] if rank % 4 else name, index=rank)
            index.offset = Size(corner)
            places[index] = make("_StorageInfo", relative_path=file, offset=len(data), length=stored.tell())
            data += stored.getvalue()
        files[file] = data
    properties = make("TensorProperties", dtype=_TORCH.float32)
    descriptions = {
        name: make("TensorStorageMetadata", properties=properties, size=Size(array.shape), chunks=chunks[name])
        for name, array in arrays.items()
    }
    paths = {name: tuple(name.split(".")) for name in arrays}
    edit(metadata := make("Metadata", state_dict_metadata=descriptions, planner_data=paths, storage_data=places))
    with mock.patch.dict(sys.modules, {"torch": _TORCH, _PACKAGE.__name__: _PACKAGE}):
        return files | {".metadata": pickle.dumps(metadata, protocol)}
