"""The text of a dict key, which in a pickle may be any object."""

import struct

from weightcast.formats.common import limits
from weightcast.formats.common.wording import quoted
from weightcast.formats.pytorch.pickle_arguments import python_2_text
from weightcast.formats.pytorch.unpickler import Call, Name, Span

_DEEPEST = 3
_MOST_PARTS = 8
_NUMPY_LAYOUTS = dict(zip("i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 b1".split(), "bhiqBHIQefd?", strict=True))  # noqa: SIM905


def key_text(key: object, position: int) -> str:
    """A key that has no text of its own, such as a tensor, is known by its position."""
    text = _text(key, _DEEPEST)
    return str(position) if text is None else text[: limits.NAME_LENGTH.most + 1]


def _text(key: object, depth: int) -> str | None:
    longest = limits.NAME_LENGTH.most + 1
    match key:
        case str():
            return key[:longest]
        case bytes():
            return python_2_text(key[:longest])
        case (Span() as span) | Call(name="_codecs.encode", arguments=(Span() as span, "latin1")):
            return python_2_text(span.head(longest))
        case Name():
            return key.text
        case None | int() | float():
            return quoted(key)
        case Call(name="_codecs.encode", arguments=(str(text), "latin1")):
            return python_2_text(text[:longest].encode("latin-1", "replace"))
        case Call(arguments=(Call(name="numpy.dtype", arguments=(str(code), *_)), data)) if depth:
            return _numpy_scalar(code, _text(data, 0))
        # An enum member or a path is best known by what it was made from.
        case (tuple() as parts) | Call(arguments=parts) if depth and 0 < len(parts) <= _MOST_PARTS:
            texts = [_text(part, depth - 1) for part in parts]
            return None if None in texts else ".".join(text or "" for text in texts)
    return None


def _numpy_scalar(code: str, text: str | None) -> str | None:
    try:
        data = (text or "").encode("utf-8", "surrogateescape")
        if code.startswith("U"):
            return data.decode("utf-32-le").rstrip("\0")
        return quoted(struct.unpack("<" + _NUMPY_LAYOUTS[code], data)[0])
    except (KeyError, UnicodeError, struct.error):
        return None
