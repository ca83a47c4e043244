"""Reports damage to what an archive holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from weightcast.formats.common.errors import DamagedError


@contextmanager
def inside(subject: str) -> Iterator[None]:
    """Name the part, and drop the remedy. Advice for a lone file, such as truncating it, would ruin an archive."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{subject}: {error.cause}", tensor=error.tensor) from None
