"""The types of the arguments that several functions share, and checks on them."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Literal, Protocol

from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted
from weightcast.formats.dtypes.converter import OverflowPolicy as OverflowPolicy

# The values of the options that offer a choice, for type checkers and editors. A test compares them with the tables.
# Where plug-ins add values, or other spellings are accepted, any text is allowed beside the usual names.
TiePolicy = Literal["copy", "first"]
FormatName = Literal["safetensors", "ztensor", "pytorch", "gguf", "ztensor-1.1", "ztensor-1.2"] | str
CompressionName = Literal["zstd", "planes"] | str
DTypeName = Literal["f64", "f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "f8_e4m3fnuz", "f8_e5m2fnuz"] | str
SchemeName = (
    Literal["fp8", "fp8_dynamic", "fp8_block", "fp8_deepseek", "w8a8", "w8a16", "w4a16", "w4a16_asym"]
    | Literal["nvfp4a16", "mxfp4a16"]
    | Literal["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k"]
    | Literal["q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_nl", "iq4_xs", "mxfp4_moe"]
    | Literal["3bit", "4bit", "5bit", "6bit", "8bit", "mxfp4"]
    | str
)


class BinaryInput(Protocol):
    """A seekable binary file object."""

    def read(self, size: int, /) -> bytes | None: ...

    def seek(self, offset: int, whence: int = ..., /) -> object: ...

    def tell(self) -> int: ...


class BinaryOutput(Protocol):
    """A writable binary file object."""

    def write(self, data: bytes, /) -> object: ...


PathLike = str | os.PathLike[str]
SourceLike = PathLike | BinaryInput
DestinationLike = PathLike | BinaryOutput
# As a destination, this text stands for standard output.
STANDARD_OUTPUT = "-"
# One path, or several.
Numbers = float | str | Iterable[float] | None
Paths = PathLike | Iterable[PathLike] | None
# One pattern, or several.
Patterns = str | Iterable[str] | None
# A mapping, pairs, or the command line's `KEY=VALUE`.
Rules = Mapping[str, str] | str | Iterable[str | tuple[str, str]] | None

_SIZE = r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?"


def positive(number: object, name: str) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__") or (whole := int(number.__index__())) < 1:
        raise OptionError(f"{name} must be a whole number of at least 1, not {quoted(number)}")
    return whole


def size_in_bytes(size: int | str, name: str) -> int:
    if not isinstance(size, str):
        return positive(size, name)
    match = re.fullmatch(_SIZE, size.strip(), re.IGNORECASE)
    if not match:
        raise OptionError(f"{name} is not a size: {quoted(size)}", "Write it like 5GB, 512MiB or 1048576.")
    from decimal import Decimal

    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return positive(int(Decimal(number) * unit), name)


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def as_pairs(rules: Rules, name: str, form: str, *, split_at_last: bool = True) -> list[tuple[str, str]]:
    if isinstance(rules, Mapping):
        return list(rules.items())
    pairs = []
    for rule in [rules] if isinstance(rules, str) else rules or ():
        if isinstance(rule, str):
            key, equals, value = rule.rpartition("=") if split_at_last else rule.partition("=")
            if not equals:
                raise OptionError(f"{name} must be written as {form}, not {quoted(rule)}")
            pairs.append((key, value))
        else:
            pairs.append((rule[0], rule[1]))
    return pairs
