"""A DeepSpeed checkpoint of any ZeRO stage. The run's folder has one subfolder, called a tag, for each save."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.remarks import Remark, note, warning
from weightcast.formats.common.wording import counted, in_natural_order, listed, quoted
from weightcast.formats.core.reader import Claim, Folder, FolderReader, Index, read_each
from weightcast.formats.core.tensor import META, Tensor, listed_as
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.cast import cast
from weightcast.formats.pytorch.sharded import MOE
from weightcast.formats.pytorch.zip_reader import LastPickle
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Unreadable
from weightcast.formats.training import ranks, zero_files
from weightcast.formats.training.ranks import SavedFile, crc_of
from weightcast.formats.training.zero_files import ModelState, RankState, frozen_parameters, trained_parameters

_LATEST = "latest"
_FILE = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_(?P<rank>[0-9]{1,9})_?)?mp_rank_(?P<model_rank>[0-9]{1,9})_(?P<kind>model|optim)_states\.pt"
)
_EXPERT_FILE = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt")
_LONGEST_TAG = 4096
# Two ranks may rightly hold the same few values, such as zeros. Slices with this many different ones never match.
_DISTINCTIVE_VALUES = 8

_FROZEN_NOT_SAVED = warning(
    "frozen-not-saved",
    "The checkpoint was saved with exclude_frozen_parameters, so it lacks any parameter that was not trained. Those "
    "must come from the model that training began with.",
)
_State = TypeVar("_State")


class ZeroReader(FolderReader):
    def claim(self, folder: Folder) -> Claim | None:
        tags: dict[str, list[str]] = {}
        for path in folder.files:
            tag, _, file = path.rpartition("/")
            if "/" not in tag and _FILE.fullmatch(file):
                tags.setdefault(tag, []).append(path)
        if not tags:
            return None
        chosen, notes = _choose_tag(folder, list(tags))
        inside = tuple(f"{tag}/" for tag in tags if tag)
        state = [path for path in folder.files if path.startswith(inside) or path in (_LATEST, "zero_to_fp32.py")]
        return Claim(tuple(tags[chosen]), tuple(sorted(set(state) - set(tags[chosen]))), notes=notes)

    def parse(self, folder: Folder, claim: Claim) -> Index:
        model_files, rank_files = _by_rank(folder, claim.files)
        loader = _Loader(folder)
        states = read_each(folder, list(rank_files.values()), lambda file: loader.load(file, zero_files.rank_state))
        if states:
            _ensure_one_save(rank_files, states)
        if not model_files:
            raise DamagedError(
                "the model file, whose name ends with '_model_states.pt', is missing. Only it has the names and shapes",
                ranks.MISSING_REMEDY,
            )
        models = _load_models(loader, model_files, states)
        model = next(iter(models.values()))
        if states:
            stage, count = "ZeRO-3" if next(iter(states.values())).is_stage_3 else "ZeRO", counted(len(states), "rank")
            joined = f"Joined the {stage} master weights of {count}, and left out the optimizer's state."
            tensors, notes = _with_masters(models, states), [note("joined", joined)]
        elif model.stage == 3 or "zero_pp_rank" in model_files[min(model_files)].rpartition("/")[2]:
            raise DamagedError(
                "all of the '_optim_states.pt' files are missing, and in ZeRO-3 only they hold the weights",
                ranks.MISSING_REMEDY,
            )
        else:
            tensors = list(model.module.values())
            source = "There are no rank files, so the weights are the model file's, in the dtype of training."
            notes = [note("zero-weights", source)]
        warnings = [_FROZEN_NOT_SAVED] if model.excludes_frozen else []
        classes = sorted(loader.classes)
        storages = [each for file in (*states, *models) for each in loader.storages[file]]
        return Index("deepspeed", tensors, other_storages=storages, classes=classes, notes=notes, warnings=warnings)


class _Loader:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.storages: dict[str, list[Storage]] = {}
        self.classes: set[str] = set()
        # In stage 3 every rank's model file lists all parameters, mostly in the very same bytes.
        self._last_pickle = LastPickle()

    def load(self, name: str, extract: Callable[[SavedFile], _State]) -> _State:
        with located(path=self.folder.path_of(name)):
            file = SavedFile(self.folder.open(name), self._last_pickle)
            self.storages[name] = file.storages
            self.classes.update(file.classes)
            return extract(file)


def _choose_tag(folder: Folder, tags: list[str]) -> tuple[str, tuple[Remark, ...]]:
    tags = in_natural_order(tags)
    if "" in tags:
        return "", ()
    advice = f"Name the save to read, such as '{folder.path_of(tags[-1])}'."
    if _LATEST not in folder.files:
        if len(tags) > 1:
            raise UnsupportedError(
                f"the folder has several saves, and no file 'latest' chooses: {listed(tags)}", advice
            )
        return tags[0], ()
    file = folder.open(_LATEST)
    latest = file.read(0, min(file.size, _LONGEST_TAG)).decode("utf-8-sig", "replace").strip()
    if latest not in tags:
        raise DamagedError(f"the file 'latest' names the save {quoted(latest)}, which is not in the folder", advice)
    others = [tag for tag in tags if tag != latest]
    return latest, (
        note("weights-chosen", f"Read {quoted(latest)}, as the file 'latest' says, and not {listed(others)}."),
    ) if others else ()


def _by_rank(folder: Folder, files: Sequence[str]) -> tuple[dict[int, str], dict[int, str]]:
    """The model files and the optimizer files, each in the order of their ranks."""
    tag = files[0].rpartition("/")[0]
    if any(path.rpartition("/")[0] == tag and _EXPERT_FILE.fullmatch(path.rpartition("/")[2]) for path in folder.files):
        raise zero_files.unjoinable(MOE)
    kinds: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
    for path in files:
        match = _FILE.fullmatch(path.rpartition("/")[2])
        assert match
        if int(match["model_rank"]):
            raise zero_files.unjoinable(f"tensor or pipeline parallelism, which {quoted(path)} shows")
        rank = int(match["rank"] or 0)
        if (earlier := kinds[match["kind"]].setdefault(rank, path)) != path:
            raise ranks.doubled(rank, earlier, path)
    return dict(sorted(kinds["model"].items())), dict(sorted(kinds["optim"].items()))


def _ensure_one_save(files: Mapping[int, str], states: Mapping[str, RankState]) -> None:
    count = ranks.agreed({file: state.rank_count for file, state in states.items()}, "number of ranks")
    _ensure_numbered(files, count)
    ranks.agreed({file: state.is_stage_3 for file, state in states.items()}, "ZeRO stage", None)
    if steps := {file: state.step for file, state in states.items() if state.step is not None}:
        ranks.agreed(steps, "optimizer step", None)
    holders: dict[tuple[int | None, ...], int] = {}
    for rank, file in files.items():
        masters = states[file].masters
        crcs = tuple(crc_of(storage) for master in masters for storage in master.values.find_storages())
        if (
            None not in crcs
            and (first := holders.setdefault(crcs, rank)) != rank
            and any(map(_is_distinctive, masters))
        ):
            raise ranks.doubled(first, files[first], file)


def _is_distinctive(master: Tensor) -> bool:
    """Files don't record their rank, so a copy under another rank's name shows only in its equal checksums."""
    storage = next(iter(master.values.find_storages()))
    data = storage.source.read(storage.find_offset(), min(storage.stored_size, master.nbytes, 1024))
    return len({data[start : start + 4] for start in range(0, len(data), 4)}) >= _DISTINCTIVE_VALUES


def _ensure_numbered(files: Mapping[int, str], count: int) -> None:
    for rank, file in files.items():
        if rank >= count:
            raise ranks.foreign(file, f"this one has only {counted(count, 'rank')}")
    tag, slash, example = files[min(files)].rpartition("/")
    ranks.ensure_all_ranks(
        files, range(count), lambda rank: tag + slash + re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", example)
    )


def _load_models(loader: _Loader, files: Mapping[int, str], states: Mapping[str, RankState]) -> dict[str, ModelState]:
    if rank := next(iter(states.values()), None):
        _ensure_numbered(files, rank.rank_count if rank.is_stage_3 else 1)
    first, *others = files.values()
    model = loader.load(first, zero_files.model_state)

    def load_other(file: str) -> ModelState:
        other = loader.load(file, partial(zero_files.model_state, with_module=False))
        if other.groups != model.groups:
            raise ranks.foreign(file, f"it differs from {quoted(first)} in its parameters")
        # Only the frozen fragments are needed. The rest would take memory in proportion to ranks times tensors.
        return model._replace(step=other.step, frozen_fragments=other.frozen_fragments)

    models = {first: model} | read_each(loader.folder, others, load_other)
    ranks.agreed({file: each.step for file, each in models.items()}, "training step")
    return models


def _with_masters(models: Mapping[str, ModelState], states: Mapping[str, RankState]) -> list[Tensor]:
    """The state dict in its own order, with each parameter from the most exact copy that was saved."""
    model, is_stage_3 = next(iter(models.values())), next(iter(states.values())).is_stage_3
    if model.groups is None:
        cause = "the model file has no param_shapes, as in early releases of DeepSpeed"
        raise UnsupportedError(cause, zero_files.OLD_RELEASE_REMEDY)
    whole = {tensor.name: tensor for tensor in (*frozen_parameters(models), *trained_parameters(model.groups, states))}
    aliases = {**dict(_ties_in_module(model, whole)), **model.aliases}
    tensors = {}
    for name in dict.fromkeys((*model.module, *whole, *aliases)):
        stored, saved = aliases.get(name, name), model.module.get(name)
        if found := whole.get(name) or whole.get(stored):
            tensors[name] = listed_as(found, name)
        elif saved and name in model.buffers:
            tensors[name] = _widened(saved)
        elif saved and not (is_stage_3 and saved.shape == (0,) and saved.dtype is not DType.U8):
            tensors[name] = saved
        elif saved and not (model.excludes_frozen and stored not in model.module):
            tensors[name] = _lost(saved)
    return list(tensors.values())


def _ties_in_module(model: ModelState, whole: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Early releases list no ties, but before stage 3 tied names share their values in the state dict."""
    stored = {(each.values, each.shape): name for name, each in model.module.items() if name in whole and each.size}
    for name, tensor in model.module.items():
        if name not in whole and (tensor.values, tensor.shape) in stored:
            yield name, stored[tensor.values, tensor.shape]


def _widened(buffer: Tensor) -> Tensor:
    """Float buffers become F32 like the master weights, as DeepSpeed's own script makes them."""
    if buffer.dtype is not DType.F16 and buffer.dtype is not DType.BF16:
        return buffer
    return replace(buffer, dtype=DType.F32, values=cast(buffer.values, buffer.dtype, DType.F32, DTypeConverter("ieee")))


def _lost(placeholder: Tensor) -> Tensor:
    refusal = DamagedError(
        "no file holds its values: ZeRO-3 loses a parameter that is trainable but was not given to the optimizer",
        f"Leave it out with --exclude {shlex.quote(placeholder.name)}, and take it from the model that training began "
        "with, since it never changed.",
    )
    return replace(placeholder, values=Unreadable(refusal), layout=META)
