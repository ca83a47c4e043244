"""Reads and merges the adapters that mlx-lm trains: LoRA, DoRA, and whole tensors for `fine_tune_type: full`.

Their keys name the modules of mlx-lm's model, and their tensors have its layout. A base that was written for MLX has
those too. For any other, the runtime knows the way there and back.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from weightcast.families.factors import Product
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import Kind
from weightcast.formats.core.tensor import Tensor, computed, origin_of, readable_dtype
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.models.config import Config
from weightcast.places.base import Place
from weightcast.transforms.adapters.settings import checked_number, misfit_of_settings, typed
from weightcast.transforms.adapters.ties import Ties
from weightcast.transforms.adapters.weights import CHECK_THE_BASE, NO_MERGE, Weights, finite, misfit
from weightcast.transforms.merge.operands import ensure_numbers, written_type
from weightcast.transforms.merge.unmerged import PEFT_SETTINGS
from weightcast.transforms.runtime import Change, runtime_named, runtime_of_model

_WEIGHTS = "adapters.safetensors"
_NUMBERED = r"\d+_adapters\.safetensors"
_PARTS = {"lora": ("lora_a", "lora_b"), "dora": ("lora_a", "lora_b", "m")}
_FUSE = "Merge it with `mlx_lm.fuse`, and convert the result."


class Update(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    magnitudes: Tensor | None = None


# By mlx-lm's name for each tensor that was trained: its update, or what takes its place.
Trained = Mapping[str, Update | Tensor]


def is_mlx_lms(config: Config) -> bool:
    return "peft_type" not in config and ("fine_tune_type" in config or "lora_parameters" in config)


def mlx_weights_in(folder: Place, files: Sequence[str]) -> Place | None:
    """mlx-lm writes its last state under one name, and a numbered copy every few steps."""
    if _WEIGHTS in files:
        return folder.child(_WEIGHTS)
    if numbered := sorted((file for file in files if re.fullmatch(_NUMBERED, file)), reverse=True):
        remedy = f"Name one of its checkpoints: {listed(numbered)}."
        raise UnsupportedError(f"the folder has no {_WEIGHTS}", remedy, path=folder.path)
    return None


def is_mlx_weights(file: str) -> bool:
    return file == _WEIGHTS or bool(re.fullmatch(_NUMBERED, file))


def read_trained(tensors: Mapping[str, Tensor], config: Config) -> Trained:
    # Before there was a fine_tune_type, a flag chose DoRA.
    kind = typed(config, "fine_tune_type", str, "text") or ("dora" if config.get("use_dora") else "lora")
    if kind not in (*_PARTS, "full"):
        raise UnsupportedError(f"its fine_tune_type is {quoted(kind)}, and only lora, dora and full are known", _FUSE)
    if not tensors:
        raise DamagedError("the adapter has no tensors", "Name another of the run's checkpoints.")
    for key, tensor in tensors.items():
        if readable_dtype(tensor) not in CASTABLE:
            raise UnsupportedError(f"it is {tensor.dtype}, and must be of a float type", _FUSE, tensor=key)
        part = key.rpartition(".")[2]
        if part in _PARTS["lora"] if kind == "full" else part not in _PARTS[kind]:
            raise misfit_of_settings(f"{PEFT_SETTINGS} says {kind}, which has no such tensor", tensor)
    if kind == "full":
        return tensors
    rank, scale = _rank_and_scale(config)
    trained = {}
    for module in dict.fromkeys(key.rpartition(".")[0] for key in tensors):
        if lacking := [part for part in _PARTS[kind] if f"{module}.{part}" not in tensors]:
            raise DamagedError(
                f"the layer {quoted(module)} lacks its {lacking[0]}", "Name a checkpoint of mlx-lm's own."
            )
        a, b, *magnitudes = (tensors[f"{module}.{part}"] for part in _PARTS[kind])
        # A stack of experts has [experts, rank, inputs] and [experts, outputs, rank], and a matrix their transposes.
        ranks = {2: (a.shape[1:], b.shape[:1]), 3: (a.shape[1:2], b.shape[2:])}.get(a.ndim)
        if (
            not (ranks and a.ndim == b.ndim and a.size and b.size and a.shape[:-2] == b.shape[:-2])
            or ranks[0] != ranks[1]
        ):
            raise DamagedError(
                f"its shape {list(b.shape)} does not fit the other factor's {list(a.shape)}", tensor=b.name
            )
        if ranks[0] != (rank,):
            raise misfit_of_settings(f"its rank is {ranks[0][0]:,}, but {PEFT_SETTINGS} gives {rank:g}", a)
        trained[f"{module}.weight"] = Update(a, b, scale, *magnitudes)
    return trained


def _rank_and_scale(config: Config) -> tuple[float, float]:
    given = typed(config, "lora_parameters", dict, "an object") or {}
    rank, scale = (checked_number(given.get(key), f"lora_parameters.{key}") for key in ("rank", "scale"))
    # The releases that wrote num_layers all ignore an alpha.
    if "num_layers" not in config and given.get("alpha", rank) != rank:
        raise UnsupportedError(
            f"its {PEFT_SETTINGS} is from an early mlx-lm, which may have multiplied the scale by alpha / rank",
            "Set the scale to the factor of training, and remove the alpha.",
        )
    return rank, scale


def merge_trained(trained: Trained, weights: Weights, ties: Ties) -> None:
    """Where mlx-lm uses the embedding as the head, training changes both, and so the tie holds."""
    mlx, changes = runtime_named("mlx"), {name: _change(name, each, weights) for name, each in trained.items()}
    if runtime_of_model(weights.model) is mlx:
        changed = {name: changes.pop(name)(weights.tensors[name]) for name in trained if name in weights.tensors}
        has_own_head = ties.head in weights.model.tensors or ties.head in weights.model.unselected
    else:
        changed = mlx.changed_as_laid_out(weights.tensors, weights.config, changes)
        has_own_head = mlx.copies_tied_head(weights.config)
    for name in changes:
        raise _not_found(name, trained[name], weights)
    if has_own_head or ties.head in changed:
        ties.part(changed)
    elif ties.embedding in changed:
        changed |= dict.fromkeys(ties.group_of(ties.embedding), changed[ties.embedding])
    for name, tensor in changed.items():
        if weights.to_change(name):
            weights.set(name, weights.f32(tensor))
    if not any(isinstance(each, Update) for each in trained.values()):
        weights.replaced.update(changed)


def _change(name: str, trained: Update | Tensor, weights: Weights) -> Change:
    if isinstance(trained, Update):
        return partial(_updated, name, trained, weights)
    return partial(_replaced, name, trained, weights)


def _replaced(name: str, new: Tensor, weights: Weights, old: Tensor) -> Tensor:
    _ensure_dense([old], weights)
    if new.shape != old.shape:
        raise misfit(new, name, old.shape, new.shape)
    return computed(old, weights.toward(old, weights.f32(finite(new))), DType.F32, rounds_to=written_type(old))


def _updated(name: str, update: Update, weights: Weights, old: Tensor) -> Tensor:
    _ensure_dense([old], weights)
    a, b, scale, magnitudes = update
    if a.ndim == 3:
        left, right = b, a
    else:
        # An embedding's inputs are its rows. Any other layer has them as its columns.
        as_embedding = a.shape[0], b.shape[1]
        is_embedding = (old.role or weights.roles.of(old)).kind in (Kind.EMBEDDING, Kind.POSITIONS)
        left, right = (a, b) if old.shape == as_embedding and is_embedding else (b.T, a.T)
    if old.shape != (made := (*left.shape[:-1], right.shape[-1])):
        raise misfit(a, name, old.shape, made)
    if magnitudes and magnitudes.shape != made[:-1]:
        raise DamagedError(f"its shape {list(magnitudes.shape)} does not fit {list(made)}", tensor=magnitudes.name)
    product = Product(left, right, scale)
    values = weights.with_dora(old, product, magnitudes) if magnitudes else weights.plus_product(old, product)
    return computed(old, values, DType.F32, rounds_to=written_type(old))


def _ensure_dense(tensors: Sequence[Tensor], weights: Weights) -> None:
    with located(path=weights.path):
        ensure_numbers(tensors, NO_MERGE)


def _not_found(name: str, trained: Update | Tensor, weights: Weights) -> UnsupportedError:
    # A packed layer has no `weight`, only its codes and scales.
    _ensure_dense([each for each in weights.tensors.values() if each.marks.pinned], weights)
    key = trained.a if isinstance(trained, Update) else trained
    return UnsupportedError(
        f"the source has no tensor that mlx-lm calls {quoted(name)}", CHECK_THE_BASE, tensor=origin_of(key).name
    )
