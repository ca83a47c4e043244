"""Where checkpoints are kept. A Place gives byte sources to read, and stages output until it is published."""

import os

from weightcast.arguments import PathLike
from weightcast.formats.errors import OptionError
from weightcast.places.base import Place
from weightcast.places.local import LocalPlace


def place_at(path: PathLike) -> Place:
    text = os.fspath(path)
    if not text or "\0" in text:
        raise OptionError("a path must not be empty or hold NUL")
    return LocalPlace(text)
