"""A delta is read as the whole checkpoint that it stands for. Whatever else is opened here stays as it is."""

from weightcast.models.open import Bases, Source
from weightcast.places.base import Place


def open_source(place: Place, variant: str | None, bases: Bases, *, needs_values: bool = True) -> Source:
    """Unless it `needs_values`, a delta can be opened with no bases. Its tensors can then only be listed."""
    source = Source(place, variant)
    if not source.is_delta:
        return source
    from weightcast.models.deltas.source import open_delta

    return open_delta(source, bases, needs_values=needs_values)
