"""Which of a source's tensors are wanted, and under what names: a key first, then patterns."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from weightcast.common.arguments import Patterns, as_list
from weightcast.common.globs import Globs, PatternCount
from weightcast.formats.common.errors import MissingTensorError, OptionError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import BARE_NAME, META, Tensor, listed_as, readable_dtype


@dataclass(frozen=True)
class Selection:
    tensors: dict[str, Tensor]
    # All that lies under the key, before the patterns.
    candidates: dict[str, Tensor]
    key: str | None
    left_out: tuple[str, ...]
    patterns: tuple[PatternCount, ...]
    notes: tuple[str, ...]


def select(index: Index, key: str | None, everything: bool, include: Patterns, exclude: Patterns) -> Selection:
    if key is not None and everything:
        raise OptionError("--key and --all contradict each other", "Pass only one of them.")
    if key is None and not everything:
        key = index.default_key
    key = (key or "").removesuffix(".") or None
    included, excluded = Globs("--include", as_list(include)), Globs("--exclude", as_list(exclude))
    chosen, outside, filtered = [], [], []
    candidates = {}
    for tensor in index.tensors:
        name = _below(key, tensor.name)
        if name is None:
            outside.append(tensor.name)
            continue
        candidates[name] = tensor
        if (included.matches(name) or not included) & (not excluded.matches(name)):
            chosen.append((name, tensor))
        else:
            filtered.append(name)
    if key is not None and not chosen and not filtered:
        raise MissingTensorError(
            f"there is no tensor under the key {quoted(key)}",
            f"The top-level keys with tensors are: {listed(_top_keys(outside), 12) or 'none'}.",
        )
    notes = [*index.notes, *_describe(key, outside, filtered)]
    if index.other_values:
        notes.append(f"Left out values that are not tensors: {listed(index.other_values, 4)}.")
    tensors = by_name(chosen, "Take one part with --key, or rename one and save the checkpoint again.")
    for tensor in tensors.values():
        if tensor.layout == META:
            readable_dtype(tensor)
    patterns = (*included.counts(), *excluded.counts())
    return Selection(tensors, candidates, key, (*outside, *filtered), patterns, tuple(notes))


def by_name(named: Iterable[tuple[str, Tensor]], collision_remedy: str) -> dict[str, Tensor]:
    """Give each tensor its name, and tie it to the first name of the same view."""
    tensors: dict[str, Tensor] = {}
    first_names: dict[Hashable, str] = {}
    for name, tensor in named:
        if name in tensors:
            raise UnsupportedError("two tensors collide on this name", collision_remedy, tensor=name)
        first = name
        if 0 not in tensor.shape:
            first = first_names.setdefault((tensor.values, tensor.dtype, tensor.shape), name)
        tensors[name] = listed_as(tensor, name, None if first == name else first)
    return tensors


def _below(key: str | None, name: str) -> str | None:
    if key is None:
        return name
    if name == key:
        return BARE_NAME
    return name[len(key) + 1 :] if name.startswith(key + ".") else None


def _top_keys(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in names))


def _describe(key: str | None, outside: list[str], filtered: list[str]) -> Iterator[str]:
    if key is not None and outside:
        yield (
            f"Took {quoted(key)}, and left out {counted(len(outside), 'tensor')} under {listed(_top_keys(outside))}. "
            "--all takes everything; --key takes another part."
        )
    elif key is not None:
        yield f"Took {quoted(key)}, without its prefix."
    if filtered:
        yield f"Left out {counted(len(filtered), 'tensor')} by pattern: {listed(filtered)}."
