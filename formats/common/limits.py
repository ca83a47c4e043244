"""What we refuse to attempt. docs/reference/formats.md lists these; each lies well above what public models need."""

from typing import NamedTuple

from weightcast.formats.common.errors import UnsupportedError


class Limit(NamedTuple):
    subject: str
    most: int
    remedy: str = "No ordinary checkpoint comes near this limit. If the file is sound, save it in smaller parts."

    def enforce(self, found: int) -> None:
        if found > self.most:
            raise self.exceeded(found)

    def enforce_on_output(self, planned: int, remedy: str) -> None:
        """Refuse to write what a Reader would refuse to open."""
        if planned > self.most:
            raise UnsupportedError(f"the output could not be read back: {self.exceeded(planned).cause}", remedy)

    def exceeded(self, found: int | None = None) -> UnsupportedError:
        shown = "" if found is None or found.bit_length() > 128 else f"{found:,}, "
        return UnsupportedError(f"{self.subject} is {shown}over the limit of {self.most:,}", self.remedy)


FEWER_TENSORS = "Convert it in parts, and choose the tensors of each with --include."
SMALLER_FILES = "Write a folder of smaller files with --max-shard-size, or take fewer tensors with --include."
_UNPACK = "No ordinary checkpoint comes near this limit. If the file is sound and compressed, unpack it first."

INDEX_BYTES = Limit("the size of the index in bytes", 100_000_000)
SUMS_BYTES = Limit(
    "the size of a list of SHA-256 sums in bytes", 20_000_000, "Check that it is such a list, or move it."
)
TENSORS = Limit("the number of tensors", 1_000_000)
RANK = Limit("the number of dimensions", 64)
NAME_LENGTH = Limit("the length of a tensor's name", 4096)
NESTING = Limit("the depth of nesting", 1000)

# This applies to what must be held in memory at once: a deflated pickle, or one value of any other.
PICKLE_BYTES = Limit("the size of the pickle in bytes", 1 << 30)
PICKLE_MEMORY = Limit("the memory for a pickle's objects in bytes", 1 << 32)
PICKLE_EXPANSION = Limit("the ratio of a large pickle's memory to its stored size", 64, _UNPACK)
PICKLE_INFLATION = Limit("the ratio of a large pickle to its deflated size", 100, _UNPACK)
GZIP_INFLATION = Limit("the ratio of a large gzipped file to its stored size", 100, _UNPACK)
PICKLE_FAN_OUT = Limit("the pickle's fan-out (repeat visits to shared objects)", 200_000)

DECODED_BYTES = Limit("the decompressed size in bytes", 1 << 38)
EXPANDED_BYTES = Limit("the size in bytes once made dense", 1 << 38)
QUANTIZED_ROW = Limit("the length of a row of packed weights", 1 << 20)
SPARSE_EXPANSION = Limit("the ratio of a sparse tensor's parts to their stored size", 64)

GGUF_KEYS = Limit("the number of a GGUF file's keys, or of its inner arrays", 100_000)
GGUF_ITEMS = Limit("the number of items in a GGUF file's arrays", 1 << 23)
GGUF_NESTING = Limit("the depth of a GGUF file's arrays", 16)
GGUF_ALIGNMENT = Limit("a GGUF file's alignment", 1 << 24)

_OWN_TOKENIZER = "No ordinary tokenizer comes near this limit. Check that the files are those of the model."
VOCABULARY_BYTES = Limit("the size of a tokenizer's vocabulary file in bytes", 100_000_000, _OWN_TOKENIZER)
TOKENIZER_SETTINGS_BYTES = Limit("the size of a tokenizer's other files in bytes", 20_000_000, _OWN_TOKENIZER)
TOKENS = Limit("the number of tokens", 2_000_000, _OWN_TOKENIZER)
TOKEN_LENGTH = Limit("the length of a token", 1024, _OWN_TOKENIZER)
