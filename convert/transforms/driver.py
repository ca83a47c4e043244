"""Takes a source through transforms. Converting, loading, comparing, inspecting and opening all begin here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightcast.common.arguments import SourceLike
from weightcast.common.options import declared, from_keywords, repeatable
from weightcast.formats.common.errors import Error, is_circumstantial, located
from weightcast.formats.common.remarks import Remark
from weightcast.formats.core.tensor import Tensor, listed_as, origin_of
from weightcast.formats.registry import formats
from weightcast.formats.streaming.findings import Findings
from weightcast.models.config import CONFIG_NAME, config_in
from weightcast.models.deltas import open_source
from weightcast.models.model import Model
from weightcast.models.open import Bases, Source
from weightcast.places import place_at
from weightcast.transforms.base import Outcome, Output, PlanContext, Transform
from weightcast.transforms.runtime import RestoreLayout, source_layout
from weightcast.transforms.ties import with_ties


class Driver:
    """A source, and what the transforms have made of it so far. Closing this closes every input.

    A `copy` keeps the Models of that moment, and can review them after this one has gone on.
    """

    def __init__(
        self,
        given: SourceLike | Source,
        variant: str | None = None,
        base_paths: Sequence[str] = (),
        *,
        publishes: bool = False,
        loads: bool = False,
        only_lists: bool = False,
    ) -> None:
        """`publishes` and `loads` say that the result goes into a file, or into a program's memory.

        With `only_lists`, a delta can be opened without its bases.
        """
        bases = Bases(base_paths, _as_published)
        if not isinstance(given, Source):
            given = open_source(place_at(given), variant, bases, needs_values=not only_lists)
        self.source = given
        self.context = PlanContext(given, publishes=publishes, delivers=publishes or loads, bases=bases)
        self.remarks = self.context.remarks
        self.models: Sequence[Model] = self.source.models
        self._applied: tuple[Transform, ...] = ()

    def apply(self, transforms: Iterable[Transform]) -> None:
        with located(path=self.source.place.path):
            for transform in transforms:
                self.models = transform.apply_to_all(self.models, self.context)
                self.context.applied.append(transform)
                self._applied += (transform,)

    def tensors(self) -> dict[str, Tensor]:
        """Those of all components, with their ties. Each name begins with its component's folder."""
        return with_ties({each.name: each for model in self.models for each in _with_folder(model)})

    def review(self, findings: Findings, scratch_dir: str | None = None) -> list[Remark]:
        """Let each transform judge what a run over `tensors()` has found. Return their warnings."""
        shares = {model.key: Findings() for model in self.models}
        if findings:
            tensors = self.tensors()
            for model in self.models:
                for name, listed in zip(model.tensors, _with_folder(model), strict=True):
                    for finding in findings.about(listed.name) or findings.about(tensors[listed.name].owner):
                        shares[model.key].add(name, finding)
        outcome = Outcome(self.models, shares, scratch_dir)
        with located(path=self.source.place.path):
            return [remark for transform in self._applied for remark in transform.review(outcome)]

    def ensure_unchanged(self) -> None:
        for source in self.context.opened:
            source.ensure_unchanged()

    def close(self) -> None:
        for source in self.context.opened:
            source.close()


def _as_published(base: Source, config: bytes | None) -> Sequence[Tensor]:
    from weightcast.transforms.fitting import FitToConfig
    from weightcast.transforms.select import Select

    driver = Driver(base)
    driver.context.output = Output(formats.named("safetensors").load_writer(), is_folder=True)
    try:
        driver.apply(configured([Select, RestoreLayout] if source_layout(base.models[0]) else [Select], {}))
        if config and len(driver.models) == 1:
            driver.models = [replace(driver.models[0], config=config_in(config), files={CONFIG_NAME: config})]
            driver.apply(configured([FitToConfig], {}))
    except Error as error:
        if is_circumstantial(error):
            raise
    return [tensor for model in driver.models for tensor in _with_folder(model)]


def configured(kinds: Iterable[type[Transform]], keywords: Mapping[str, Any]) -> list[Transform]:
    """The transforms with their options, which are checked. An option that is not among `keywords` has its default."""
    # Several transforms share an option such as `keep`, and an iterator gives its items only once.
    kinds = list(kinds)
    given = repeatable(keywords, declared(kinds))
    return [from_keywords(kind, given) for kind in kinds]


def _with_folder(model: Model) -> Iterable[Tensor]:
    if not (folder := model.folder):
        return model.tensors.values()
    # Where --key chose the component itself, the user has asked for names without the folder.
    return [
        listed_as(tensor, folder + name) if origin_of(tensor).name.startswith(folder) else tensor
        for name, tensor in model.tensors.items()
    ]
