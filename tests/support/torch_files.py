"""Writes what torch.save would, with the standard library's pickle and zipfile."""

import io
import pickle
import zipfile
from dataclasses import dataclass

import numpy as np

STORAGE_CLASSES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


@dataclass(eq=False)
class Global:
    name: str


@dataclass(eq=False)
class Object:
    """What the pickle gets by calling `function`."""

    function: str
    arguments: tuple = ()
    state: object = None
    items: dict | None = None


@dataclass(eq=False)
class Storage:
    data: np.ndarray
    kind: str | None = None
    # The storage, start and count that a legacy view selects.
    window: tuple | None = None


def view(storage, offset, shape, strides, flags=None):
    dtype = storage.data.dtype.name
    arguments = (storage, offset, tuple(shape), tuple(strides), False, Object("collections.OrderedDict"))
    extra = (flags,) if flags else ()
    if dtype in STORAGE_CLASSES:
        return Object("torch._utils._rebuild_tensor_v2", (*arguments, *extra))
    return Object("torch._utils._rebuild_tensor_v3", (*arguments, Global(f"torch.{dtype}"), *extra))


def tensor(array, flags=None):
    array = np.array(array, order="C")
    strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
    return view(Storage(array.reshape(-1)), 0, array.shape, strides, flags)


def tensors(arrays):
    return {name: tensor(array) for name, array in arrays.items()}


def module(parameters=None, buffers=None, modules=None, **attributes):
    tables = {"_parameters": parameters or {}, "_buffers": buffers or {}, "_modules": modules or {}}
    return Object("models.Net", state={"training": True, **tables, **attributes})


class _Pickler(pickle._Pickler):
    def __init__(self, file, protocol, legacy):
        super().__init__(file, protocol)
        self.storages = {}
        self.legacy = legacy

    def persistent_id(self, item):
        if not isinstance(item, Storage):
            return None
        base = item.window[0] if item.window else item
        key = self.storages.setdefault(base, str(len(self.storages)))
        kind = item.kind or STORAGE_CLASSES.get(base.data.dtype.name)
        name, count = (
            (f"torch.{kind}Storage", base.data.size) if kind else ("torch.storage.UntypedStorage", base.data.nbytes)
        )
        window = (item.window and ("view", *item.window[1:]),) if self.legacy else ()
        return ("storage", Global(name), key, "cuda:0", count, *window)

    def save(self, item, save_persistent_id=True):
        if isinstance(item, Global):
            self.write(b"c%s\n%s\n" % tuple(part.encode() for part in item.name.rsplit(".", 1)))
        elif isinstance(item, Object) and id(item) not in self.memo:
            self.save(Global(item.function))
            self.save(item.arguments)
            self.write(pickle.REDUCE)
            self.memoize(item)
            for key, value in (item.items or {}).items():
                self.save(key)
                self.save(value)
                self.write(pickle.SETITEM)
            if item.state is not None:
                self.save(item.state)
                self.write(pickle.BUILD)
        else:
            super().save(item, save_persistent_id)


def dumps(root, protocol=2, legacy=False):
    pickler = _Pickler(buffer := io.BytesIO(), protocol, legacy)
    pickler.dump(root)
    return buffer.getvalue(), {key: storage.data for storage, key in pickler.storages.items()}


def records(root, protocol=2, byteorder="little"):
    data, storages = dumps(root, protocol)
    stored = {key: array.byteswap() if byteorder == "big" else array for key, array in storages.items()}
    return {
        "data.pkl": data,
        "byteorder": byteorder.encode(),
        **{f"data/{key}": array.tobytes() for key, array in stored.items()},
        "version": b"3\n",
    }


def write_zip(path, members, folder="archive/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            # A ZipInfo has a fixed date, so equal contents give equal bytes, as they do with torch.
            archive.writestr(zipfile.ZipInfo(folder + name), data, compression, compresslevel=1)
    return path


def save(path, root, compression=zipfile.ZIP_STORED, **options):
    return write_zip(path, records(root, **options), compression=compression)


def save_legacy(path, root, protocol=2):
    data, storages = dumps(root, protocol, legacy=True)
    head = b"".join(pickle.dumps(item, protocol) for item in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    keys = sorted(storages, reverse=True)
    body = b"".join(storages[key].size.to_bytes(8, "little") + storages[key].tobytes() for key in keys)
    path.write_bytes(head + data + pickle.dumps(keys, protocol) + body)
    return path


def sparse(layout, *parts, shape):
    size = Object("torch.Size", (tuple(shape),))
    name = Object("torch.serialization._get_layout", (f"torch.{layout}",))
    return Object("torch._utils._rebuild_sparse_tensor", (name, (*map(tensor, parts), size)))


def save_distributed(folder, arrays, files=2):
    """`arrays` maps each name to an array and the slices of its chunks."""
    folder.mkdir()
    package = "torch.distributed.checkpoint.metadata"
    descriptions, places = {}, {}
    for name, (array, chunks) in arrays.items():
        listed = []
        for number, ranges in enumerate(chunks):
            corner = Object("torch.Size", (tuple(part.start for part in ranges),))
            chunk = array[ranges]
            listed.append(Object(f"{package}.ChunkStorageMetadata", state={"offsets": corner, "sizes": chunk.shape}))
            data = save(io.BytesIO(), tensor(chunk)).getvalue()
            with open(folder / f"__{number % files}_0.distcp", "ab") as file:
                place = {"relative_path": f"__{number % files}_0.distcp", "offset": file.tell(), "length": len(data)}
                file.write(data)
            index = Object(f"{package}.MetadataIndex", state={"fqn": name, "offset": corner})
            places[index] = Object("torch.distributed.checkpoint.filesystem._StorageInfo", state=place)
        properties = Object(f"{package}.TensorProperties", state=(Global(f"torch.{array.dtype.name}"), None))
        state = {"properties": properties, "size": array.shape, "chunks": listed}
        descriptions[name] = Object(f"{package}.TensorStorageMetadata", state=state)
    paths = {name: tuple(name.split(".", 1)) for name in arrays}
    state = {"state_dict_metadata": descriptions, "storage_data": places, "planner_data": paths}
    (folder / ".metadata").write_bytes(dumps(Object(f"{package}.Metadata", state=state), 4)[0])
    return folder
