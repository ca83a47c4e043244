"""Finds the tensor that each update of a diffusion LoRA is for, whichever layout the two name their layers in.

Names are compared with underscores for dots, since kohya's can't be turned back. A name of the other layout leads to a
rule, which makes that layout's tensors from the base's. The update is added to those, and the rule is then undone.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from weightcast.common.globs import Globs, shell_pattern
from weightcast.families.diffusion.denoiser import Denoiser, denoiser_in
from weightcast.families.diffusion.layers import Naming
from weightcast.families.rules import Inverse, Rule, Split, Swap
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor
from weightcast.transforms.adapters.diffusion_keys import Patch
from weightcast.transforms.adapters.weights import CHECK_THE_BASE, Weights

_DENOISER_START = re.compile(r"(?:state_dict\.)?(?:(?:model\.)?diffusion_model|unet|net)\.")
# The text encoders of a single file, with the numbers that a LoRA may give each. SDXL's refiner has only the second.
_ENCODER_STARTS = {
    r"cond_stage_model\.(?:transformer|model)\.|text_encoders\.clip_l\.transformer\.|text_encoder\.": {1},
    r"conditioner\.embedders\.0\.transformer\.": {1},
    r"conditioner\.embedders\.0\.model\.": {1, 2},
    r"conditioner\.embedders\.1\.model\.|text_encoders\.clip_g\.transformer\.|text_encoder_2\.": {2},
    r"text_encoders\.[^.]+\.transformer\.|text_encoder_3\.": {1, 2, 3},
}
_ENCODER_START = re.compile(rf"(?:state_dict\.)?(?:{'|'.join(f'({each})' for each in _ENCODER_STARTS)})")
_ANY_ENCODER = frozenset({1, 2, 3})
# Trainers disagree on T5's number, but its names are like no other encoder's.
_T5_PATH = "encoder_block_"
# transformers has these wrappers in some releases and not in others.
_WRAPPERS = re.compile(r"^(?:text_model_|model_language_model_|model_)")
_OPEN_CLIP_LAYERS = {
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
}
_OPEN_CLIP_OUTER = (
    Rule("token_embedding.weight", "embeddings.token_embedding.weight"),
    Rule("positional_embedding", "embeddings.position_embedding.weight"),
    Rule("text_projection", "text_projection.weight", [Swap(0, 1)]),
    *(Rule(f"ln_final.{end}", f"final_layer_norm.{end}") for end in ("weight", "bias")),
)


class Target(NamedTuple):
    """One result of a rule, whose sources are whole names of the base."""

    weights: Weights
    rule: Rule
    position: int

    @property
    def name(self) -> str:
        return self.rule.outputs[self.position] if self.rule.operations else self.rule.inputs[0]


class _Component:
    """The tensors under one prefix of a Model: a denoiser, a text encoder, or a lone file that may be either."""

    def __init__(
        self, weights: Weights, prefix: str, encoders: Iterable[int | None], denoiser: Denoiser | None = None
    ) -> None:
        """`encoders` has the numbers that a LoRA may give it, with None for a denoiser."""
        self.weights, self.encoders, self.denoiser, self._prefix = weights, set(encoders), denoiser, prefix
        self._own = {
            name.removeprefix(prefix): each for name, each in weights.tensors.items() if name.startswith(prefix)
        }

    def find(self, path: str, endings: Sequence[str]) -> list[Target]:
        names = [self._flat(path + ending) for ending in endings]
        found = next(filter(None, map(self._as_stored.get, names)), None)
        return found or next(filter(None, map(self._in_other_layout.get, names)), [])

    def _flat(self, name: str) -> str:
        flat = name.replace(".", "_")
        return flat if self.encoders == {None} else _WRAPPERS.sub("", flat)

    @cached_property
    def _as_stored(self) -> dict[str, list[Target]]:
        return self._by_flat_name(Rule(name, name) for name in self._own)

    @cached_property
    def _in_other_layout(self) -> dict[str, list[Target]]:
        return self._by_flat_name(_denoiser_rules(self.denoiser) if self.denoiser else _open_clip_rules(self._own))

    def _by_flat_name(self, rules: Iterable[Rule]) -> dict[str, list[Target]]:
        found: dict[str, list[Target]] = {}
        for rule in (rule for rule in rules if all(name in self._own for name in rule.inputs)):
            whole = rule._replace(sources=[self._prefix + name for name in rule.inputs])
            for position, name in enumerate(rule.outputs):
                found.setdefault(self._flat(name), []).append(Target(self.weights, whole, position))
        return found


def _denoiser_rules(denoiser: Denoiser) -> Iterator[Rule]:
    for layer in denoiser.layers:
        for rule in layer.rules():
            if denoiser.naming is Naming.DIFFUSERS:
                yield Rule(rule.targets, rule.sources, [Inverse(each) for each in reversed(rule.operations)])
            elif denoiser.stored.has(rule.inputs[0]):
                yield rule
            elif rule.inputs[0].endswith(f".{layer.weight_name}"):
                yield rule._replace(sources=f"{layer.original}.weight")


def _open_clip_rules(tensors: Mapping[str, Tensor]) -> Iterator[Rule]:
    """From OpenCLIP's text tower to transformers' names, which every trainer uses."""
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"transformer\.resblocks\.(\d+)\.(.+)[._](weight|bias)", name):
            start, own, end = f"encoder.layers.{found[1]}", found[2], found[3]
            if own in _OPEN_CLIP_LAYERS:
                yield Rule(name, f"{start}.{_OPEN_CLIP_LAYERS[own]}.{end}")
            elif own == "attn.in_proj" and tensor.ndim:
                names = [f"{start}.self_attn.{each}_proj.{end}" for each in "qkv"]
                yield Rule(name, names, [Split(0, [tensor.shape[0] // 3] * 3)])
    yield from _OPEN_CLIP_OUTER


def _components(weights: Weights) -> Iterator[_Component]:
    names, folder = weights.tensors, weights.model.folder
    denoiser = denoiser_in(names, weights.model.config) if may_hold_denoiser(names) else None
    if found := re.fullmatch(r"text_encoder(?:_(\d))?/", folder):
        yield _Component(weights, "", [int(found[1] or 1)])
        return
    encoders = {found[0]: found.lastindex or 0 for name in names if (found := _ENCODER_START.match(name))}
    for prefix, group in encoders.items():
        yield _Component(weights, prefix, list(_ENCODER_STARTS.values())[group - 1])
    if denoiser:
        yield _Component(weights, denoiser.prefix, [None], denoiser)
    elif start := next(filter(None, map(_DENOISER_START.match, names)), None):
        yield _Component(weights, start[0], [None])
    elif folder.startswith(("unet", "transformer")) or not (folder or encoders):
        yield _Component(weights, "", [None] if folder else [None, *_ANY_ENCODER])


def targets_of(patches: Sequence[Patch], models: Sequence[Weights]) -> list[Target]:
    """One for each patch, or else the merge is refused."""
    components = [component for weights in models for component in _components(weights)]
    # A pipeline may have two denoisers. `transformer.` is also the prefix of a file that was trained for the second.
    names_folders = any(patch.prefix.startswith("transformer_2.") for patch in patches)
    found = [_candidates(patch, components, models, names_folders) for patch in patches]
    if not all(found):
        raise _not_found(patches, [bool(each) for each in found], components)
    taken: dict[tuple[str, str], Patch] = {}
    for patch, (target, *others) in zip(patches, found, strict=True):
        folder = target.weights.model.folder
        if others:
            raise UnsupportedError(
                f"it could mean {listed([each.weights.model.folder + each.name for each in (target, *others)])}",
                "Name the folder of its own component as the source.",
                tensor=patch.key.name,
            )
        other = taken.setdefault((folder, target.name), patch)
        if other.module != patch.module:
            start = patch.module if other.prefix == patch.prefix else patch.prefix
            raise UnsupportedError(
                f"it and {quoted(other.key.name)} both mean {quoted(folder + target.name)}",
                f"Leave out the one that is not for this model, as with --exclude {shell_pattern(start, '*')}.",
                tensor=patch.key.name,
            )
    return [each[0] for each in found]


def _candidates(
    patch: Patch, components: Sequence[_Component], models: Sequence[Weights], names_folders: bool
) -> list[Target]:
    fitting = [each for each in components if patch.encoder in each.encoders]
    if patch.encoder and patch.path.replace(".", "_").startswith(_T5_PATH):
        fitting = [each for each in components if each.encoders & _ANY_ENCODER]
    elif names_folders and not patch.encoder:
        folder = patch.prefix.partition(".")[0] + "/"
        fitting = [each for each in fitting if each.weights.model.folder in (folder, "")]
    found = [target for each in fitting for target in each.find(patch.path, patch.endings)]
    if not found and patch.prefix in ("", "base_model.model."):
        found = [target for each in components for target in each.find(patch.path, patch.endings)]
    # ComfyUI also takes the whole name that a tensor has in the file.
    whole = ((weights, patch.module + ending) for weights in models for ending in patch.endings)
    return found or [Target(weights, Rule(name, name), 0) for weights, name in whole if name in weights.tensors]


def _not_found(patches: Sequence[Patch], found: Sequence[bool], components: Sequence[_Component]) -> UnsupportedError:
    lost = [patch for patch, is_found in zip(patches, found, strict=True) if not is_found]
    cause = (
        f"the source has no tensor for this, nor for {len(lost) - 1:,} more of the adapter's {len(patches):,} updates"
    )
    cause = cause if lost[1:] else "the source has no tensor for this update"
    if not any(found):
        remedy = CHECK_THE_BASE
        if not any(each.denoiser for each in components) and lost[0].encoder is None:
            remedy += " Its denoiser is of no known family, so the two must also name their layers alike."
    else:
        placed = [
            key.name for patch, is_found in zip(patches, found, strict=True) if is_found for key in patch.parts.values()
        ]
        models = {each.weights for each in components}
        placed += [each.model.folder + name for each in models for name in each.tensors]
        flags = " ".join(f"--exclude {pattern}" for pattern in _patterns_for(lost, placed))
        if all(patch.encoder for patch in lost):
            cause = f"the adapter has {counted(len(lost), 'update')} for a text encoder that the source lacks"
            remedy = "Merge it into an all-in-one checkpoint or a pipeline's folder."
        else:
            remedy = CHECK_THE_BASE
        remedy += f" To merge only the rest, add {flags}."
    return UnsupportedError(cause, remedy, tensor=lost[0].key.name)


def _patterns_for(lost: Sequence[Patch], placed: Sequence[str]) -> list[str]:
    """The fewest patterns that leave out these updates, and none of the names that must stay."""
    patterns: list[str] = []
    for patch in lost:
        if Globs(patterns, "").matches(patch.key.name):
            continue
        layer = re.sub(r"[*?[]", "?", patch.module)
        choices = [f"{patch.prefix}*"] * bool(patch.prefix)
        choices += [re.sub(r"(?<=[._])\d+(?=[._])", "*", layer) + ".*", f"{layer}.*"]
        harmless = (each for each in choices if not any(map(Globs(each, "").matches, placed)))
        patterns.append(next(harmless, patch.key.name))
    return [shell_pattern("", pattern) for pattern in patterns]
