"""Wording for messages. Text from a file passes through here, so that it can't steer a terminal or leak a signature."""

import re
from collections.abc import Iterable, Sequence

_LONGEST_QUOTE = 200
_SIZE_UNITS = ("kB", "MB", "GB", "TB", "PB", "EB")
# A query runs up to a blank or a quote, without the punctuation of the sentence around it.
_QUERY = r"""\?[^\s'"]*[^\s'".,:;)]"""
# The parameters that grant access on S3, CloudFront, Azure, Google's store, the Hub, GitHub and their likes.
_CREDENTIAL = (
    r"(?i)[?&;](x-(amz|goog|oss)-[\w-]{1,40}|sig|jwt|policy|[\w-]{0,40}(signature|token|key|keyid|auth|authorization))="
)


def without_signatures(text: str) -> str:
    """The text without the query of any signed URL. Other text keeps its question marks, as a pattern needs to."""
    if "?" not in text:
        return text
    return re.sub(_QUERY, lambda query: "?***" if re.search(_CREDENTIAL, query[0]) else query[0], text)


def printable(text: str) -> str:
    text = without_signatures(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    """A short rendering of any value from a file, however large or deep."""
    if isinstance(value, str):
        return f"'{printable(value[:_LONGEST_QUOTE])}{'...' if len(value) > _LONGEST_QUOTE else ''}'"
    if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 128):
        return str(value)
    return f"<{type(value).__name__}>"


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(quoted(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_order)


def natural_order(name: str) -> tuple[str, str]:
    """A key that takes each run of digits as a number, so that `checkpoint-900` comes before `checkpoint-1000`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: int) -> str:
    if count < 1000:
        return counted(count, "byte")
    for power, unit in enumerate(_SIZE_UNITS, start=1):
        if count < 999.5 * 1000**power:
            return f"{count / 1000**power:.3g} {unit}"
    return "more than 1,000 EB"
