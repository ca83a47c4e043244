"""The example Writer of the first release's manual, unchanged."""

import zipfile

import numpy as np

from weightcast import DType
from weightcast.formats import Writer


class Stream:
    """The sink as a file that zipfile can use. It can't seek, and zipfile copes."""

    def __init__(self, sink):
        self.sink = sink

    def write(self, data):
        self.sink.write(data)
        return len(data)

    def flush(self):
        pass


class NpzWriter(Writer):
    format = "npz"
    suffixes = (".npz",)
    dtypes = frozenset(dtype for dtype in DType if hasattr(np, dtype.numpy_name))

    def start(self, sink):
        self.archive = zipfile.ZipFile(Stream(sink), "w")

    def begin(self, tensor):
        self.member = self.archive.open(zipfile.ZipInfo(f"{tensor.name}.npy"), "w", force_zip64=True)
        header = {"descr": tensor.dtype.to_numpy().str, "fortran_order": False, "shape": tensor.shape}
        np.lib.format.write_array_header_1_0(self.member, header)

    def write(self, tensor, data, prepared):
        self.member.write(data)

    def end(self, tensor):
        self.member.close()

    def finish(self):
        self.archive.close()
