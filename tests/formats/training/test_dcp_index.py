"""The index of a distributed checkpoint: what its size costs, and that the shortcut through it changes no result."""

import io
import pickle
import pickletools
import sys
import types

import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support import torch_files as pt
from support.training_files import write_files
from weightcast.formats.pytorch import unpickler
from weightcast.formats.training import dcp_data

STATES = ("model", "optimizer.exp_avg", "optimizer.exp_avg_sq")
WEIGHTS = {"a": normal(64, 3), "b": normal(64), "слой": normal(64, 1, 2, 2)}
CLASSES = "Metadata TensorStorageMetadata TensorProperties ChunkStorageMetadata MetadataIndex _StorageInfo".split()  # noqa: SIM905


class Size(tuple):
    __module__ = "torch"
    __slots__ = ()

    def __reduce__(self):
        return Size, (tuple(iter(self)),)


class Float32:
    __module__ = "torch"

    def __reduce__(self):
        return "float32"


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Python's own pickler writes the index, from classes with the names and fields of torch's."""
    package = types.ModuleType("torch.distributed.checkpoint.metadata")
    vars(package).update({name: type(name, (), {"__module__": package.__name__}) for name in CLASSES})
    torch = types.SimpleNamespace(Size=Size, float32=Float32())

    def make(kind, **fields):
        vars(made := getattr(package, kind)()).update(fields)
        return made

    def save(weights=WEIGHTS, ranks=32, edit=lambda metadata: None, protocol=4):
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
        properties = make("TensorProperties", dtype=torch.float32)
        descriptions = {
            name: make("TensorStorageMetadata", properties=properties, size=Size(array.shape), chunks=chunks[name])
            for name, array in arrays.items()
        }
        paths = {name: tuple(name.split(".")) for name in arrays}
        edit(metadata := make("Metadata", state_dict_metadata=descriptions, planner_data=paths, storage_data=places))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch", torch)
            patch.setitem(sys.modules, package.__name__, package)
            files[".metadata"] = pickle.dumps(metadata, protocol)
        return write_files(tmp_path / "run", files)

    return save


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_the_model_is_joined(save, protocol):
    assert contents(save(protocol=protocol)) == described(WEIGHTS)


def test_records_that_a_frame_or_a_window_cuts_are_read(save):
    weights = {f"layer{number}": normal(64, 2) + number for number in range(6)}
    folder = save(weights, 64)
    assert [each.name for each, _, _ in pickletools.genops((folder / ".metadata").read_bytes())].count("FRAME") > 1
    assert contents(folder) == described(weights)


def test_few_records_are_interpreted(save, monkeypatch):
    folder, built = save({"a": WEIGHTS["a"]}, 64), counted(monkeypatch, unpickler.Dialect, "built")
    weightcast.open(folder).close()
    # Each of the 192 chunks has three objects. Only a rank's first place, which spells out its file, is interpreted.
    assert len(built) < 2 * 64 + 32


def test_an_index_that_shares_objects_among_its_records_is_read(save):
    def share(metadata):
        for index in metadata.storage_data:
            index.offset = metadata.state_dict_metadata[index.fqn].chunks[index.index].offsets

    assert contents(save(edit=share)) == described(WEIGHTS)


@pytest.mark.parametrize(
    ("options", "taken"),
    [({}, 3), ({"key": "optimizer.exp_avg"}, 3), ({"include": ["b"]}, 1), ({"all": True}, 9)],
    ids=["default", "key", "include", "all"],
)
def test_only_the_selected_tensors_get_nodes_for_their_chunks(save, tmp_path, monkeypatch, options, taken):
    folder, made = save(ranks=8), counted(monkeypatch, dcp_data.StoredItem, "values")
    weightcast.convert(folder, tmp_path / "out.safetensors", **options)
    assert len(made) == 8 * taken


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda metadata: metadata.state_dict_metadata["model.b"].chunks.pop(5), "leave a gap"),
        (lambda metadata: metadata.storage_data.pop(list(metadata.storage_data)[46]), r"\[10\] is stored in no file"),
        (lambda metadata: setattr(list(metadata.storage_data.values())[46], "offset", 1 << 33), "truncated"),
    ],
    ids=["chunk", "place", "offset"],
)
def test_a_hole_is_refused(save, edit, cause):
    with pytest.raises(weightcast.DamagedError, match=rf"model\.b.*{cause}"):
        weightcast.open(save(edit=edit))


def test_a_lost_rank_is_refused(save):
    folder = save()
    (folder / "__17_0.distcp").unlink()
    with pytest.raises(weightcast.Error, match=r"__17_0\.distcp"):
        weightcast.open(folder)


def test_verify_checks_the_optimizer_too(save):
    file = save(ranks=4) / "__3_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.rindex(WEIGHTS["b"][-1].tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(weightcast.DamagedError, match=r"optimizer\.exp_avg_sq\..*checksum mismatch"):
        weightcast.verify(file.parent)
