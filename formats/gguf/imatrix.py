"""llama.cpp's importance matrices, which tell how large the inputs of each weight's columns are.

The present format is a GGUF file. The legacy one has no magic, and is read as if it were such a file.
"""

import struct
from typing import NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource, MemorySource, ensure_ends_at
from weightcast.formats.streaming.storage import Storage

FORMAT, MAGIC = "gguf", b"GGUF"
# The endings of a weight's tensors. llama.cpp ignores the last, whose figures are not to be divided by the counts.
SUMS, COUNTS, SENSITIVITY = ".in_sum2", ".counts", ".sensitivity"
DATASETS_KEY, CHUNKS_KEY = "imatrix.datasets", "imatrix.chunk_count"
REMEDY = "Make one for this model with `weightcast calibrate` or llama-imatrix."

# llama.cpp's converters may join or split these tensors. Each has the names of ours that read the same inputs.
_OTHER_LAYOUTS = {
    ".ffn_gate_up_exps.weight": (".ffn_gate_exps.weight", ".ffn_up_exps.weight"),
    ".attn_kv_b.weight": (".attn_v_b.weight",),
}
_NUMBER = struct.Struct("<i")


class Entry(NamedTuple):
    """The figures of one weight, all in F32. Each count is that of an equal share of the sums."""

    sums: Tensor
    counts: Tensor
    sensitivity: Tensor | None


def entries_of(index: Index) -> dict[str, Entry]:
    """By the names of their weights. Tensors with other endings are ignored, as llama-quantize ignores them."""
    tensors = {tensor.name: tensor for tensor in index.tensors}
    entries = {}
    for name in (each.removesuffix(SUMS) for each in tensors if each.endswith(SUMS)):
        if name + COUNTS not in tensors:
            raise DamagedError("the importance matrix has its sums, but not their counts", REMEDY, tensor=name)
        sums, counts, sensitivity = entry = Entry(
            tensors[name + SUMS], tensors[name + COUNTS], tensors.get(name + SENSITIVITY)
        )
        if any(readable_dtype(each) is not DType.F32 for each in entry if each):
            raise DamagedError("its figures in the importance matrix are not F32", REMEDY, tensor=name)
        if not (sums.size and counts.size) or sums.size % counts.size or (sensitivity or sums).size != sums.size:
            raise DamagedError("its figures and counts in the importance matrix don't fit", REMEDY, tensor=name)
        entries[name] = entry
    if not entries:
        raise UnsupportedError(f"this is no importance matrix, since no tensor's name ends with {SUMS}", REMEDY)
    return entries


def other_names(name: str) -> list[str]:
    """The weights that an entry serves in a model that has no weight of its name."""
    return [name.removesuffix(old) + new for old, news in _OTHER_LAYOUTS.items() if name.endswith(old) for new in news]


def is_legacy(source: ByteSource) -> bool:
    return source.read(0, min(len(MAGIC), source.size)) != MAGIC


def parse_legacy(source: ByteSource) -> Index:
    fields = _Fields(source)
    count = fields.numbers(1)[0] if source.size >= _NUMBER.size else 0
    if not 0 < count <= limits.TENSORS.most:
        raise _not_one()
    tensors: dict[str, Tensor] = {}
    for _ in range(count):
        if not (name := fields.text()):
            raise _not_one()
        if name + SUMS in tensors:
            raise DamagedError("the importance matrix lists it twice", REMEDY, tensor=name)
        calls, length = fields.numbers(2)
        calls_in_f32 = MemorySource(struct.pack("<f", max(calls, 1)), source.path)
        for ending, storage in ((SUMS, fields.floats(length)), (COUNTS, Storage(calls_in_f32, 0, calls_in_f32.size))):
            shape = (storage.size // DType.F32.itemsize,)
            tensors[name + ending] = Tensor.contiguous(name + ending, DType.F32, shape, storage)
    # The oldest files end here, and some others after the number of chunks.
    metadata: dict[str, object] = {}
    if fields.position < source.size:
        metadata[CHUNKS_KEY] = fields.numbers(1)[0]
    if fields.position < source.size:
        metadata[DATASETS_KEY] = [fields.text()]
    ensure_ends_at(source, fields.position)
    return Index(FORMAT, list(tensors.values()), metadata)


def _not_one() -> UnsupportedError:
    return UnsupportedError("this is no importance matrix in either of llama.cpp's formats", REMEDY)


class _Fields:
    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self.position = 0

    def numbers(self, count: int) -> tuple[int, ...]:
        size = count * _NUMBER.size
        return struct.unpack(f"<{count}i", self._source.read(self._pass(size), size))

    def text(self) -> str:
        (length,) = self.numbers(1)
        if not 0 <= length <= limits.NAME_LENGTH.most:
            raise _not_one()
        return self._source.read(self._pass(length), length).decode(errors="replace")

    def floats(self, count: int) -> Storage:
        size = DType.F32.nbytes(count)
        return Storage(self._source, self._pass(size), size)

    def _pass(self, size: int) -> int:
        self._source.require(self.position, size)
        self.position += size
        return self.position - size
