"""The example Reader of the first release's manual, unchanged."""

from weightcast import DType, Tensor
from weightcast.formats import Checksum, Index, Reader, Storage


class VectorReader(Reader):
    def recognises(self, head):
        return head.startswith(b"VEC1")

    def parse(self, source):
        crc = Checksum("crc32", int.from_bytes(source.read(4, 4), "little"))
        storage = Storage(source, 8, source.size - 8, checks=(crc,))
        return Index("vector", [Tensor.contiguous("vector", DType.F32, (storage.size // 4,), storage)])
