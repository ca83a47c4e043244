"""What --dtype spares in a diffusion model: a few tensors keep F32, and many more are never made FP8."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from weightcast.families import diffusion
from weightcast.families.diffusion.components import Component
from weightcast.families.diffusion.contents import Contents
from weightcast.families.diffusion.denoiser import CLASS_KEY, Denoiser
from weightcast.families.diffusion.layers import Naming
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.denoiser_layout import diffusers_config


def spared(model: Model, tensors: Sequence[Tensor], target: DType, context: PlanContext) -> dict[str, DType]:
    """Those of these tensors that don't get the target, each with the type that it gets."""
    config = diffusers_config(model, context)
    contents = Contents.of(replace(model, config=config))
    denoiser = contents.denoiser
    modules = _modules_in_f32(denoiser.family.diffusers_class if denoiser else (config or {}).get(CLASS_KEY))
    in_f32, dense = [], []
    for tensor in tensors:
        role = contents.role_of(tensor.name)
        # In the denoiser of an unknown family, we can't tell which layers matter most.
        is_understood = denoiser or role.component in (Component.VAE, Component.TEXT_ENCODER)
        if role.stays_f32 or any(
            modules.intersection(each.split(".")) for each in _in_diffusers(tensor.name, denoiser)
        ):
            in_f32.append(tensor)
        elif target.bits == 8 and is_understood and role.stays_dense:
            dense.append(tensor)
    remedy = f"To cast those too, pass --cast '*={target.lower()}'."
    if names := [each.name for each in in_f32]:
        text = f"Kept {counted(len(names), 'tensor')} in F32, as schedules and diffusers' own lists call for"
        context.note("kept-in-f32", f"{text}: {_origins(in_f32)}. {remedy}", tensors=names)
    if names := [each.name for each in dense]:
        text = f"Left {counted(len(names), 'tensor')} uncast, since FP8 is too coarse for norms, biases, embedders, "
        text += "modulation, input and output layers and a VAE"
        context.note("left-dense", f"{text}: {_origins(dense)}. {remedy}", tensors=names)
    types = {each.name: each.rounds_to or readable_dtype(each) for each in dense}
    return types | {each.name: DType.F32 for each in in_f32}


def _origins(tensors: Iterable[Tensor]) -> str:
    return listed(list(dict.fromkeys(origin_of(each).name for each in tensors)))


def _in_diffusers(name: str, denoiser: Denoiser | None) -> Sequence[str]:
    """What diffusers calls the tensor's layer. Its lists are not about the other components of a checkpoint."""
    if denoiser is None:
        return [name]
    layer = denoiser.layer_of(name)
    return layer.names(Naming.DIFFUSERS) if layer else ()


def _modules_in_f32(diffusers_class: object) -> set[str]:
    with open(os.path.join(diffusion.__path__[0], "kept_in_f32.tsv"), encoding="utf-8") as table:
        return {module for name, *modules in map(str.split, table) if name == diffusers_class for module in modules}
