"""A source with its tensors selected, which is where every command that writes nothing begins."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from weightcast.common.arguments import SourceLike
from weightcast.common.logs import log_remarks
from weightcast.common.options import from_keywords
from weightcast.models.open import OpeningOptions
from weightcast.transforms.base import Transform
from weightcast.transforms.driver import Driver, configured
from weightcast.transforms.select import Select
from weightcast.transforms.whole_model import WholeModel

# These decide what is taken of the source. Every command applies them, before there is an output.
SELECTING = (Select, WholeModel)


@contextmanager
def open_selected(
    path: SourceLike, keywords: Mapping[str, Any], then: Sequence[type[Transform]] = ()
) -> Iterator[Driver]:
    """`keywords` has the options for opening, for selecting, and for the transforms to apply after that."""
    transforms = configured((*SELECTING, *then), keywords)
    opening, reads_values = from_keywords(OpeningOptions, keywords), keywords.get("hash") or keywords.get("stats")
    with closing(Driver(path, opening.variant, opening.base, only_lists=not reads_values)) as driver:
        driver.apply(transforms)
        log_remarks(driver.remarks.all())
        yield driver
