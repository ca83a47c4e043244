"""What we refuse to attempt. docs/formats.md lists these; each lies well above what public models need."""

from typing import NamedTuple

from weightcast.formats.common.errors import UnsupportedError


class Limit(NamedTuple):
    subject: str
    most: int

    def enforce(self, found: int) -> None:
        if found > self.most:
            raise self.exceeded(found)

    def exceeded(self, found: int | None = None) -> UnsupportedError:
        shown = "" if found is None or found.bit_length() > 128 else f"{found:,}, "
        return UnsupportedError(
            f"{self.subject} is {shown}over the limit of {self.most:,}",
            "No ordinary checkpoint comes near this limit. If the file is sound, save it in smaller parts.",
        )


INDEX_BYTES = Limit("the size of the index in bytes", 100_000_000)
TENSORS = Limit("the number of tensors", 1_000_000)
RANK = Limit("the number of dimensions", 64)
NAME_LENGTH = Limit("the length of a tensor's name", 4096)
NESTING = Limit("the depth of nesting", 1000)

# A pickle is more than an index: numpy arrays lie inside it.
PICKLE_BYTES = Limit("the size of the pickle in bytes", 1 << 30)
PICKLE_OPERATIONS = Limit("the number of pickle operations", 10_000_000)
PICKLE_INFLATION = Limit("the ratio of a large pickle to its deflated size", 100)
PICKLE_FAN_OUT = Limit("the pickle's fan-out (repeat visits to shared objects)", 200_000)

DECODED_BYTES = Limit("the decompressed size in bytes", 1 << 38)
EXPANDED_BYTES = Limit("the size in bytes once made dense", 1 << 38)
SPARSE_EXPANSION = Limit("the ratio of a sparse tensor's parts to their stored size", 64)
