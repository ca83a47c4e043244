"""Finds the exponential moving average (EMA) that training has saved beside the raw weights, and can take it instead.

An average lies under a key such as `model_ema` or `ema`. Its twin has the same name under another key, although some
libraries drop the dots or write underscores for them, since they keep each average as a buffer of one module.

A list of `shadow_params` has no names, and so no twins.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from weightcast.common.globs import shell_pattern
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import byte_size, counted, listed, quoted
from weightcast.formats.core.tensor import Tensor, listed_as, origin_of
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.ties import tie_key

_DEPTH = 4
# mmcv has no key for its averages, and begins each name with `ema_`.
_KEY = re.compile(rf"(?:[^.]+\.){{0,{_DEPTH}}}?(?:(?:[^.]*_)?ema(?:_[^.]*)?\.|ema_(?=[^.]*$))", re.IGNORECASE)
_WRAPPER = re.compile(r"(module|_orig_mod|model|(ema|online|averaged)_model|shadow(_params)?|(model_)?state_dict)\.")
# ema-pytorch keeps the raw weights under the same key as their average.
_RAW_INSIDE = "online_model."


class Average(NamedTuple):
    key: str
    # Every tensor under the key, counters such as `decay` included.
    names: list[str]
    # For each raw tensor that has an average, the name of that.
    twins: dict[str, str]
    # Why the twins are not certain.
    doubt: str | None


def averages_in(tensors: Mapping[str, Tensor]) -> list[Average]:
    """A key whose tensors mostly lack twins is a part of the model, such as the running sums of a codebook."""
    groups: dict[str, list[str]] = {}
    raw = {}
    for name, tensor in tensors.items():
        if (match := _KEY.match(name)) and _RAW_INSIDE not in name:
            groups.setdefault(match[0], []).append(name)
        else:
            raw[name] = tensor
    if not groups:
        return []
    by_end: dict[tuple[str, tuple[int, ...]], list[tuple[str, str]]] = {}
    for name, tensor in raw.items():
        for start in ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))][: _DEPTH + 1]:
            by_end.setdefault((_letters(name.removeprefix(start)), tensor.shape), []).append((start, name))
    found = []
    for key, names in groups.items():
        # For each pair of beginnings, that of the averages and that of the raw weights, the names that then agree.
        pairings: dict[tuple[str, str], list[tuple[str, str]]] = {}
        for name in names:
            for own in _beginnings(key, name):
                for start, twin in by_end.get((_letters(name.removeprefix(own)), tensors[name].shape), ()):
                    pairings.setdefault((own, start), []).append((twin, name))
        if average := _best(key, names, pairings, tensors):
            found.append(average)
    return found


def _letters(name: str) -> str:
    return name.replace(".", "").replace("_", "")


def _beginnings(key: str, name: str) -> Iterator[str]:
    yield key
    while len(key.split(".")) <= 2 * _DEPTH and (wrapper := _WRAPPER.match(name, len(key))):
        yield (key := key + wrapper[0])


def _best(
    key: str, names: list[str], pairings: Mapping[tuple[str, str], list[tuple[str, str]]], tensors: Mapping[str, Tensor]
) -> Average | None:
    # Of two networks of one shape, `generator_ema` belongs to `generator`.
    named = _letters(re.sub(r"(?i)(?<![a-z])ema(?![a-z])", "", key))
    scores = {each: (len(dict(pairs)), _letters(each[1]) == named) for each, pairs in pairings.items()}
    top = max(scores.values(), default=None)
    best = [pairings[each] for each, score in scores.items() if score == top]
    weights = [name for name in names if tensors[name].size > 1]
    if not best or 2 * len(dict(best[0])) <= max(len(weights), 2):
        return None
    twins, doubt = dict(best[0]), None
    counts = Counter(name for pair in best[0] for name in pair)
    repeated = [name for name, count in counts.items() if count > 1]
    if unclear := repeated or [pairs[0][1] for pairs in best if dict(pairs) != twins]:
        doubt = f"the names don't tell which tensor {quoted(unclear[0])} is paired with"
    elif lone := [name for name in weights if name not in counts]:
        doubt = f"no raw tensor has the name and shape of {listed(lone)}"
    return Average(key, names, twins, doubt)


def with_averages(model: Model, context: PlanContext) -> Model:
    """Each average becomes the source's tensor of its twin's name, so keys and patterns choose as they did before."""
    averages = averages_in(model.tensors)
    if not averages:
        return model
    twins: dict[str, str] = {}
    for key, _, own, doubt in averages:
        if doubt or twins.keys() & own:
            raise UnsupportedError(
                f"the EMA weights under {quoted(key)} can't take the place of the raw ones, since "
                + (doubt or "there are several averages of the same weights"),
                "Without --ema, take one part with --key, or with --include and --rename.",
            )
        twins |= own
    # Training averages a tied parameter under only one of its names.
    by_view = {tie_key(model.tensors[name]): average for name, average in twins.items()}
    dropped = {name for each in averages for name in each.names}
    raw = {name: tensor for name, tensor in model.tensors.items() if name not in dropped}
    twins = {name: by_view[view] for name, each in raw.items() if (view := tie_key(each)) in by_view} | twins
    tensors = {
        name: listed_as(model.tensors[twins[name]], name) if name in twins else tensor for name, tensor in raw.items()
    }
    keys = [each.key for each in averages]
    text = f"Took the EMA weights under {listed(keys)} in place of {counted(len(twins), 'raw tensor')}."
    context.note("ema-taken", text, keys=keys, tensors=list(twins))
    return replace(model, tensors={name: _with_origin(each, model) for name, each in tensors.items()})


def _with_origin(tensor: Tensor, model: Model) -> Tensor:
    """A component's tensor is known by a name that begins with the folder."""
    if not model.folder:
        return tensor
    return replace(tensor, origins=(listed_as(origin_of(tensor), model.folder + tensor.name),))


def point_out_left_out(model: Model, taken: str, context: PlanContext) -> None:
    """`model` is the whole source, of which the part under the key `taken` was selected."""
    for key, names, twins, doubt in averages_in(model.tensors):
        if not doubt and not key.startswith(f"{taken}.") and all(name.startswith(f"{taken}.") for name in twins):
            text = f"The EMA weights under {quoted(key)} are left out. --ema takes them in place of the raw ones."
            context.note("ema-found", text, key=key, tensors=names)


def point_out_averages(model: Model, context: PlanContext) -> None:
    for key, names, twins, doubt in averages_in(model.tensors):
        size = byte_size(sum(model.tensors[name].nbytes for name in names))
        start = model.folder + key + "ema_model." * any(name.startswith(key) for name in twins)
        taking = "" if doubt else "--ema takes them in place of the raw ones, and "
        context.note(
            "ema-found",
            f"{counted(len(twins), 'tensor')} are there twice, as raw weights and as EMA weights ({size} under "
            f"{quoted(key)}). {taking}--exclude {shell_pattern(start, '*')} leaves them out.",
            key=key,
            tensors=names,
        )
