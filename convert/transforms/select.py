"""Chooses which of the source's tensors are wanted: first the part under a key, then by patterns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from weightcast.common.globs import Globs
from weightcast.common.options import TEXT, TEXTS, flag, option
from weightcast.formats.common.errors import MissingTensorError, OptionError, UnsupportedError
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.tensor import BARE_NAME, DENSE, META, Tensor, listed_as, origin_of, renamed
from weightcast.models.model import Model
from weightcast.models.open import AMBIGUOUS, name_collision
from weightcast.transforms.base import PlanContext, Transform
from weightcast.transforms.metadata import with_references_followed
from weightcast.transforms.ties import recorded_ties

_EMA_HINT = r"ema[._]"


@dataclass(frozen=True, eq=False)
class Scope(Transform):
    """The base of transforms that need to know which part of a nested checkpoint the user asked for."""

    key: str | None = option(TEXT, "PATH", "Take this part of a nested checkpoint, such as ema.")
    all: bool = flag("Take every tensor, under its full name.")


@dataclass(frozen=True, eq=False)
class Select(Scope):
    """From here on, a tensor's origin has the name that all patterns see: with its folder, and without the key."""

    ema: bool = flag("Take the moving average (EMA) of the weights in place of the raw ones.")
    include: Globs = option(TEXTS, "GLOB", "Take only tensors that match.", Globs)
    exclude: Globs = option(TEXTS, "GLOB", "Leave out tensors that match.", Globs)

    def __post_init__(self) -> None:
        if self.key is not None and self.all:
            raise OptionError("--key and --all contradict each other", "Pass only one of them.")

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        index = context.source.index
        key = index.default_key if self.key is None and not self.all else self.key
        key = context.remarks.key = (key or "").removesuffix(".") or None
        outside: list[str] = []
        if self.ema:
            models = _with_ema(models, context)
        whole = models
        if key is not None:
            outside = [tensor.name for tensor in index.tensors if _below(key, tensor.name) is None]
            models = _parts_under(key, models, outside, context)
            if not self.ema and _hints_at_ema(outside):
                from weightcast.transforms.ema import point_out_left_out

                point_out_left_out(whole[0], key, context)
        if self.include or self.exclude:
            names = [origin_of(tensor).name for model in models for tensor in model.tensors.values()]
            tied = (_below(key, model.folder + name) for model in whole for name in recorded_ties(model))
            names += filter(None, tied)
            context.count([*self.include.count(names), *self.exclude.count(names)])
            models = [self._filter(model) for model in models]
        if models is not whole:
            models = [
                with_references_followed(before, after, partial(self._new_name, key, before.folder), context)
                for before, after in zip(whole, models, strict=True)
            ]
        for model in models:
            _ensure_listable(model)
            if not self.all and _hints_at_ema(model.tensors):
                from weightcast.transforms.ema import point_out_averages

                point_out_averages(model, context)
        filtered = [origin_of(tensor).name for model in models for tensor in model.unselected.values()]
        context.remarks.left_out += [*outside, *filtered]
        context.remark((*index.notes, *_describe(key, outside, filtered, index.other_values), *index.warnings))
        context.warn_if_cached(context.source.place)
        return models

    def wants(self, name: str) -> bool:
        return (not self.include or self.include.matches(name)) and not self.exclude.matches(name)

    def _new_name(self, key: str | None, folder: str, name: str) -> str | None:
        seen = _below(key, folder + name)
        return seen.removeprefix(folder) if seen is not None and self.wants(seen) else None

    def _filter(self, model: Model) -> Model:
        chosen: dict[str, Tensor] = {}
        unselected: dict[str, Tensor] = {}
        for name, tensor in model.tensors.items():
            (chosen if self.wants(origin_of(tensor).name) else unselected)[name] = tensor
        return replace(model, tensors=chosen, unselected=unselected)


class ListMetaTensors(Transform):
    """Before `Select`, this lets tensors that were saved with no data through. Reading one is still refused."""

    def apply(self, model: Model, context: PlanContext) -> Model:
        meta = {name: replace(each, layout=DENSE) for name, each in model.tensors.items() if each.layout == META}
        return replace(model, tensors={**model.tensors, **meta}) if meta else model


def _hints_at_ema(names: Iterable[str]) -> bool:
    return any(re.search(_EMA_HINT, name) for name in map(str.lower, names) if "ema" in name)


def _with_ema(models: Sequence[Model], context: PlanContext) -> list[Model]:
    from weightcast.transforms.ema import with_averages

    taken = [with_averages(model, context) for model in models]
    if taken == list(models):
        raise UnsupportedError(
            "it holds no EMA weights that are named after raw ones",
            "Leave out --ema. If they are all that it holds, or lie under a key or in a file of their own, name that.",
        )
    return taken


def _parts_under(key: str, models: Sequence[Model], outside: list[str], context: PlanContext) -> list[Model]:
    parts = [replace(model, tensors=_tensors_under(key, model)) for model in models]
    if not any(part.tensors for part in parts):
        raise MissingTensorError(
            f"there is no tensor under the key {quoted(key)}",
            f"The top-level keys with tensors are: {listed(_top_keys(outside), 12) or 'none'}.",
        )
    if context.output is not None and any(model.folder for model in models):
        raise OptionError("--key can't choose within a folder of components", "Use --include, or name one file.")
    return parts


def _tensors_under(key: str, model: Model) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for origin in map(origin_of, model.tensors.values()):
        if (name := _below(key, origin.name)) is not None:
            tensor = renamed(listed_as(origin, name), name.removeprefix(model.folder))
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise name_collision().at(tensor=name)
    return tensors


def _below(key: str | None, name: str) -> str | None:
    if key is None:
        return name
    if name == key:
        return BARE_NAME
    return name[len(key) + 1 :] if name.startswith(key + ".") else None


def _ensure_listable(model: Model) -> None:
    for tensor in model.tensors.values():
        if tensor.layout in (META, AMBIGUOUS) and (refusal := tensor.values.refusal()):
            raise refusal.at(tensor=origin_of(tensor).name)


def _top_keys(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in names))


def _describe(
    key: str | None, outside: list[str], filtered: list[str], other_values: Sequence[str]
) -> Iterator[Remark]:
    if key is not None and outside:
        yield note(
            "key-taken",
            f"Took {quoted(key)}, and left out {counted(len(outside), 'tensor')} under "
            f"{listed(_top_keys(outside))}. --all takes everything; --key takes another part.",
            key=key,
        )
    elif key is not None:
        yield note("key-taken", f"Took {quoted(key)}, without its prefix.", key=key)
    if filtered:
        yield note(
            "tensors-left-out",
            f"Left out {counted(len(filtered), 'tensor')} by pattern: {listed(filtered)}.",
            tensors=filtered,
        )
    if other_values:
        yield note(
            "values-left-out",
            f"Left out values that are not tensors: {listed(other_values, 4)}.",
            names=list(other_values),
        )
