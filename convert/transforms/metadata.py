"""Adds the user's own metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightcast.common.arguments import Rules, as_pairs
from weightcast.common.options import RULES, option
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import listed
from weightcast.formats.core.writer import Writer
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, Transform


def _parse(given: Rules, flag: str) -> dict[str, str]:
    return dict(as_pairs(given, flag, "KEY=VALUE", split_at_last=False))


@dataclass(frozen=True, eq=False, repr=False)
class EditMetadata(Transform):
    """The source's metadata is carried as far as the format allows, but the user's must all fit."""

    metadata: Mapping[str, Any] = option(RULES, "KEY=VALUE", "Add to the metadata.", _parse)

    def apply(self, model: Model, context: PlanContext) -> Model:
        if not self.metadata:
            return model
        if context.output:
            ensure_held(context.output.writer(self.metadata, None), self.metadata)
        return replace(model, metadata={**model.metadata, **self.metadata})


def ensure_held(writer: Writer, metadata: Mapping[str, Any]) -> None:
    if lost := [key for key in metadata if key not in writer.metadata]:
        raise OptionError(
            f"{writer.format} can't hold the metadata {listed(lost)}", "Give it as text, or write another format."
        )
