"""Outside torch.save, a storage pickles as a call on bytes, which are a legacy checkpoint of just that storage."""

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.storage import Storage
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.pytorch.arrays import as_span, span_storage
from weightcast.formats.pytorch.legacy_reader import COUNT_BYTES, load_pickles
from weightcast.formats.pytorch.persistent_ids import parse_storage_id, with_key
from weightcast.formats.pytorch.pickle_budget import Budget
from weightcast.formats.pytorch.unpickler import Persistent, Span

LOAD_FROM_BYTES = "torch.storage._load_from_bytes"
# The five pickles before the data take about 250 bytes.
_LONGEST_HEADER = 1024


class EmbeddedStorages:
    """Turns each such call into the reference that torch.save would have made."""

    def __init__(self, budget: Budget) -> None:
        self.storages: dict[str, Storage] = {}
        self._budget = budget
        # The bytes are kept too, so that no other object can get their id.
        self._known: dict[int, tuple[object, Persistent]] = {}

    def reference_to(self, data: object) -> Persistent:
        if id(data) not in self._known:
            self._known[id(data)] = data, self._add(as_span(data))
        return self._known[id(data)][1]

    def _add(self, span: Span) -> Persistent:
        head = span.head(_LONGEST_HEADER)
        try:
            *_, tree, keys = load_pickles(MemorySource(head, ""), self._budget)
            storage_id = parse_storage_id(tree.root)
        except DamagedError:
            raise DamagedError("one of the pickle's torch storages is malformed") from None
        dtype, start = storage_id.dtype, keys.end + COUNT_BYTES
        count = storage_id.size // dtype.itemsize
        if head[keys.end : start] != count.to_bytes(COUNT_BYTES, "little"):
            raise DamagedError("one of the pickle's torch storages has the wrong size")
        skipped = len(head[:start].decode("latin-1").encode()) if span.is_text else start
        data = Span(span.source, span.offset + skipped, span.size - skipped, span.is_text)
        # The stream's own key is an address, which torch may have used again for a later storage.
        key = str(len(self.storages))
        self.storages[key] = span_storage(data, dtype, count, label=key)
        return with_key(tree.root, key)
