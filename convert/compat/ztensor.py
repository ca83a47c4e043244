"""The numpy interface of ztensor 1.1: `import weightcast.compat.ztensor as ztensor`.

It writes generation 1.1, and reads every format. Unlike ztensor 1.1 it checks digests by default, gives read-only
views, keeps a scalar's shape, refuses a name that is added twice, and makes sparse tensors dense. It has no
`to="torch"`, and writes no sparse tensors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

import weightcast
from weightcast.api.create import CheckpointWriter
from weightcast.common.arguments import PathLike
from weightcast.formats.common.errors import Error as ZTensorError
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.writer import Compression
from weightcast.formats.ztensor.writer import Generation11Writer
from weightcast.places import place_at
from weightcast.planning.destination import choose_compression

__all__ = ["Reader", "TensorMetadata", "Writer", "ZTensorError"]


@dataclass(frozen=True)
class TensorMetadata:
    name: str
    shape: tuple[int, ...]
    dtype_str: str
    # As stored, so after any compression.
    size: int
    layout: str
    encoding: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return weightcast.DType(self.dtype_str).to_numpy()


class _View(np.ndarray[Any, Any]):
    """Only a view of the file has `_reader_ref`, which is how programs tell it from a decoded copy."""

    _reader_ref: "Reader"


class Reader:
    def __init__(self, file_path: PathLike) -> None:
        self._checkpoint = weightcast.open(file_path, all=True)

    @property
    def tensor_names(self) -> list[str]:
        return sorted(self._checkpoint.tensors)

    @property
    def tensors(self) -> list[TensorMetadata]:
        return list(self)

    def metadata(self, name: str) -> TensorMetadata:
        tensor = self._checkpoint.fetch(name)
        storages = tensor.values.find_storages()
        size = sum(storage.stored_size for storage in storages)
        encoding = "zstd" if any(storage.decoder for storage in storages) else "raw"
        dtype = tensor.dtype.numpy_name if tensor.dtype else "unknown"
        return TensorMetadata(name, tensor.shape, dtype, size, tensor.layout, encoding)

    def read_tensor(self, name: str, to: str = "numpy", verify_checksum: bool = True) -> NDArray[Any]:
        if to != "numpy":
            raise UnsupportedError("this module gives only numpy arrays", "Pass the array to torch.from_numpy.")
        array = self._checkpoint.read_tensor(name, verify=verify_checksum)
        view = array.view(_View)
        is_decoded_copy = isinstance(array.base, np.ndarray) and array.base.flags.owndata
        if is_decoded_copy:
            view.flags.writeable = True
        else:
            view._reader_ref = self  # noqa: SLF001
        return view

    def read_tensors(self, names: list[str], to: str = "numpy", verify_checksum: bool = True) -> list[NDArray[Any]]:
        return [self.read_tensor(name, to, verify_checksum) for name in names]

    def __getitem__(self, key: str | int) -> NDArray[Any] | TensorMetadata:
        return self.metadata(self.tensor_names[key]) if isinstance(key, int) else self.read_tensor(key)

    def __len__(self) -> int:
        return len(self._checkpoint)

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint

    def __iter__(self) -> Iterator[TensorMetadata]:
        return map(self.metadata, self.tensor_names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._checkpoint.close()


class _MixedWriter(CheckpointWriter):
    """Each tensor has its own compression, which no plan can express. But each is written as it is added."""

    def add_compressed(self, name: str, array: ArrayLike, compression: Compression | None) -> None:
        with self._lock:
            if self._head_start and isinstance(writer := self._head_start.writer, Generation11Writer):
                writer.compress_from_now(compression)
            self.add_tensor(name, array)


class Writer:
    def __init__(self, file_path: PathLike) -> None:
        # `create` would take an existing folder as the place for a model's files.
        place_at(file_path, writing=True).check_file_destination(0, overwrite=True)
        self._writer = _MixedWriter(file_path, {"to": Generation11Writer.format, "overwrite": True, "fsync": True})

    def add_tensor(self, name: str, tensor: ArrayLike, compress: bool | int = False) -> None:
        """`compress` is a zstd level, or True for the usual one."""
        level = None if isinstance(compress, bool) or not compress else compress
        compression = choose_compression(Generation11Writer, "zstd" if compress else None, level)
        self._writer.add_compressed(name, tensor, compression)

    def finalize(self) -> None:
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._writer.__exit__(kind, error, traceback)
