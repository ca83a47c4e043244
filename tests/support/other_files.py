"""Writes what numpy, pickle, joblib, Paddle, NeMo and torch 0.1 would, with numpy and the standard library."""

import io
import pickle
import struct
import tarfile

import numpy as np

from support import torch_files as pt


def npy(array, version=None):
    np.lib.format.write_array(buffer := io.BytesIO(), array, version)
    return buffer.getvalue()


def npz(arrays, save=np.savez):
    save(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def tar(members, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tar_format) as archive:
        folder = tarfile.TarInfo(".")
        folder.type = tarfile.DIRTYPE
        archive.addfile(folder)
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def embedded(array):
    """A torch tensor as `pickle.dump` sees it: its storage is a whole legacy checkpoint, as bytes."""
    tensor = pt.tensor(array)
    storage, *rest = tensor.arguments
    head = b"".join(pickle.dumps(item, 2) for item in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    count = array.size if array.dtype.name in pt.STORAGE_CLASSES else array.nbytes
    body = pt.dumps(storage, legacy=True)[0] + pickle.dumps(["0"], 2) + struct.pack("<q", count) + array.tobytes()
    return pt.Object(tensor.function, (pt.Object("torch.storage._load_from_bytes", (head + body,)), *rest))


class _JoblibPickler(pt._Pickler):
    def __init__(self, file, alignment):
        super().__init__(file, 2, False)
        self.file, self.alignment = file, alignment

    def save(self, item, save_persistent_id=True):
        if not isinstance(item, np.ndarray):
            return super().save(item, save_persistent_id)
        order = "F" if np.isfortran(item) else "C"
        state = {"subclass": pt.Global("numpy.ndarray"), "shape": item.shape, "order": order, "dtype": item.dtype}
        state |= {"numpy_array_alignment_bytes": self.alignment} if self.alignment else {}
        super().save(pt.Object("joblib.numpy_pickle.NumpyArrayWrapper", state=state))
        if item.dtype.hasobject:
            return self.file.write(pt.dumps(item)[0])
        if self.alignment:
            padding = self.alignment - (self.file.tell() + 1) % self.alignment
            self.file.write(bytes([padding]) + b"\xff" * padding)
        return self.file.write(item.tobytes(order))


def joblib(root, alignment=16):
    _JoblibPickler(buffer := io.BytesIO(), alignment).dump(root)
    return buffer.getvalue()


def paddle_state(arrays, sliced=None):
    """A state dict at the root of a file. The array named `sliced` is cut up, as one of 1 GiB would be."""
    state = {**arrays, "StructuredToParameterName@@": {name: f"linear_0.{name}" for name in arrays}}
    if sliced:
        whole = state.pop(sliced)
        slices = {f"{sliced}@@.{number}": part for number, part in enumerate(np.array_split(whole.ravel(), 3))}
        state |= slices | {"UnpackBigParamInfor@@": {sliced: {"OriginShape": whole.shape, "slices": list(slices)}}}
    return state


def paddle_tensor(array):
    return pt.Object("builtins.tuple", (("linear_0.w_0", array),))


class _KeyPickler(pt._Pickler):
    def persistent_id(self, item):
        return item.decode() if isinstance(item, bytes) else None


def torch_tar(arrays, wrap=lambda reference: reference):
    """Each array is a view that begins one element into a window, which begins two elements into its storage."""
    storages = tensors = pickle.dumps(len(arrays), 2)
    views, tree = [], {}
    for number, (name, array) in enumerate(arrays.items()):
        kind, order = pt.STORAGE_CLASSES[array.dtype.name], "F" if np.isfortran(array) else "C"
        storages += pt.dumps((100 + number, "cpu", pt.Global(f"torch.{kind}Storage")))[0]
        storages += struct.pack("<q", array.size + 3) + bytes(3 * array.itemsize) + array.tobytes(order)
        views.append((200 + number, 100 + number, 2, array.size + 1))
        strides = [stride // array.itemsize for stride in array.strides]
        tensors += pt.dumps((300 + number, 200 + number, pt.Global(f"torch.{kind}Tensor")))[0]
        tensors += struct.pack(f"<i4s{2 * array.ndim + 1}q", array.ndim, b"junk", *array.shape, *strides, 1)
        tree[name] = wrap(b"%d" % (300 + number))
    _KeyPickler(buffer := io.BytesIO(), 2, False).dump(tree)
    storages += pickle.dumps(views, 2)
    return tar({"sys_info": pickle.dumps({}, 2), "pickle": buffer.getvalue(), "tensors": tensors, "storages": storages})
