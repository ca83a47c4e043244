"""A denoiser's GGUF file, as ComfyUI-GGUF, diffusers and stable-diffusion.cpp all load it.

It has the original names and true shapes, and no settings but the architecture. diffusers unpacks blocks only in linear
layers, and both loaders in Python take BF16 for a type of blocks. So every other tensor is F32 or F16.

ComfyUI-GGUF's own converter reshapes tensors whose rows 256 doesn't divide. Only its loader would restore them, so here
they get a type with blocks of 32. A UNet's names begin with `model.diffusion_model.`, which diffusers needs.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from weightcast.common.globs import Globs
from weightcast.families.diffusion.components import prediction_mark
from weightcast.families.diffusion.contents import Contents
from weightcast.families.diffusion.denoiser import Denoiser, why_unknown
from weightcast.families.diffusion.layers import Layer, Module
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype, renamed
from weightcast.formats.dtypes.blocks import MXFP4, Q3_K, Q4_1, Q4_K, Q5_1, Q5_K, Q6_K, BlockType
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.gguf.metadata import ARCHITECTURE_KEY, FILE_TYPE_KEY
from weightcast.models.model import Model, RuntimeLayout
from weightcast.runtimes.llama_cpp.keys import SINGLE_FILE_REMEDY
from weightcast.runtimes.llama_cpp.layout import COMFYUI
from weightcast.runtimes.llama_cpp.loadable import OWN_DENOISER
from weightcast.transforms.base import PlanContext, is_kept
from weightcast.transforms.denoiser_layout import in_diffusers_layout, in_original_layout

Kind = DType | BlockType

_SPENT_KEYS = (ARCHITECTURE_KEY, FILE_TYPE_KEY, "general.quantization_version")
# The modulation of the blocks is up to a third of a model. Left dense, it would nearly double a file of four bits.
_BLOCK_MODULATION = re.compile(r"(\w*blocks|layers)\.[0-9]+\..*(_mod|modulation)\.\w+")
_VALUES = re.compile(r".*\.(to_v|v)")
_FUSED_ATTENTION = re.compile(r".*(attn|attention)\.qkv")
_FEED_FORWARD_OUTPUT = re.compile(r".*\.(ffn\.2|ff\.net\.2|feed_forward\.w2)")
# The layers to which each of ComfyUI-GGUF's mixes gives more bits.
_WIDER: Mapping[re.Pattern[str], Mapping[str, BlockType]] = {
    _VALUES: {"Q2_K": Q3_K, "Q3_K_M": Q4_K, "Q3_K_L": Q5_K, "Q4_K_M": Q6_K, "Q5_K_M": Q6_K},
    _FUSED_ATTENTION: {"Q3_K_M": Q4_K, "Q3_K_L": Q4_K, "Q4_K_M": Q5_K, "Q5_K_M": Q6_K},
    _FEED_FORWARD_OUTPUT: {
        "Q3_K_M": Q4_K,
        "Q3_K_L": Q5_K,
        "Q4_K_S": Q5_K,
        "Q4_K_M": Q6_K,
        "Q5_K_M": Q6_K,
        "Q4_0": Q4_1,
        "Q5_0": Q5_1,
    },
}
# So many of the first layers of values get Q5_K.
_EARLY_VALUES = {"Q3_K_M": 2, "Q4_K_S": 4}


def laid_out(model: Model, context: PlanContext) -> Model | None:
    """None unless the Model has the whole denoiser of a known family."""
    found = Contents.of(model).denoiser
    if found is None or any(map(found.holds, model.unselected)):
        return None
    if model.has_pinned:
        raise UnsupportedError("it is quantized with scales that no loader of GGUF applies", "Add --dequantize.")
    # ComfyUI-GGUF finds these only under the denoiser's prefix.
    marks = {name: mark for name in model.tensors if (mark := prediction_mark(name))}
    rest = replace(model, tensors={name: each for name, each in model.tensors.items() if name not in marks})
    rest = replace(in_original_layout(rest, context, alone=True), unselected={}, files={}, config=None)
    denoiser = _known(rest)
    prefix, architecture = denoiser.family.gguf_prefix, denoiser.family.gguf_architecture
    # These are settled before the cast, which would round them for nothing.
    needed = {
        name: DType.F16 if tensor.dtype is DType.F16 and tensor.ndim > 1 else DType.F32
        for name, tensor in rest.tensors.items()
        if tensor.dtype in CASTABLE and _module_of(tensor, denoiser) not in (Module.LINEAR, Module.CONV2D)
    }
    rest = rest.with_marks("final_type", needed)
    # diffusers finds a weight only under its first name, which ComfyUI has since changed for some norms.
    first_names = {f"{layer.original}.weight": f"{layer.original}.{layer.weight_name}" for layer in denoiser.layers}
    tensors = [renamed(tensor, prefix + first_names.get(name, name)) for name, tensor in rest.tensors.items()]
    tensors += [renamed(model.tensors[name], prefix + mark) for name, mark in marks.items()]
    return replace(
        rest,
        # ComfyUI-GGUF fails on a tensor without axes.
        tensors={each.name: each if each.ndim else renamed(each.reshape(1), each.name) for each in tensors},
        metadata={**rest.metadata, ARCHITECTURE_KEY: architecture},
        layout=RuntimeLayout(COMFYUI, architecture),
    )


def for_diffusers(model: Model, context: PlanContext) -> Model:
    """The way back to a folder."""
    if Contents.of(model).denoiser is None:
        cause = "it is a diffusion model that weightcast doesn't know, so it can't be turned into a folder"
        raise UnsupportedError(cause, f"{why_unknown(model.tensors)} {SINGLE_FILE_REMEDY}")
    for tensor in model.tensors.values():
        readable_dtype(tensor)
    metadata = {key: value for key, value in model.metadata.items() if key not in _SPENT_KEYS}
    return in_diffusers_layout(replace(model, metadata=metadata), context)


def _module_of(tensor: Tensor, denoiser: Denoiser) -> Module | None:
    """None for a vector."""
    layer = denoiser.layer_of(tensor.name)
    return layer.module if layer and tensor.ndim > 1 else None


def _known(model: Model) -> Denoiser:
    if denoiser := Contents.of(model).denoiser:
        return denoiser
    raise UnsupportedError(
        "it is a diffusion model that weightcast doesn't know, and its loaders fail on blocks in the wrong layer",
        f"{why_unknown({**model.unselected, **model.tensors}, model.config)} "
        f"To choose its linear layers yourself, pass --cast GLOB=TYPE in place of the mix, with {OWN_DENOISER}.",
    )


def open_to_blocks(model: Model, keep: Globs) -> dict[str, Layer]:
    """The weights that a mix quantizes, unless the user has settled their type."""
    denoiser = _known(model)
    return {
        name: layer
        for name, tensor in model.tensors.items()
        if tensor.dtype in CASTABLE and tensor.ndim == 2 and not tensor.marks.final_type and not is_kept(tensor, keep)
        if (layer := denoiser.layer_of(name)) and layer.module is Module.LINEAR
        if not layer.stays_dense or _BLOCK_MODULATION.fullmatch(layer.original)
    }


def types_of_mix(model: Model, keep: Globs, mix: str, base: BlockType) -> dict[str, Kind]:
    denoiser = _known(model)
    if base is MXFP4:
        raise UnsupportedError(f"{mix} is for experts, and a denoiser has none", "Pass --quantize q4_k_m.")
    early = [layer.original for layer in denoiser.layers if _VALUES.fullmatch(layer.original)]
    types: dict[str, Kind] = {}
    for name, layer in open_to_blocks(model, keep).items():
        wider = next((kinds for pattern, kinds in _WIDER.items() if pattern.fullmatch(layer.original)), {})
        types[name] = Q5_K if layer.original in early[: _EARLY_VALUES.get(mix, 0)] else wider.get(mix, base)
    # Convolutions are most of a UNet, and can't be in blocks.
    return types | {
        name: DType.F16
        for name, tensor in model.tensors.items()
        if _module_of(tensor, denoiser) is Module.CONV2D and not (tensor.marks.final_type or is_kept(tensor, keep))
        if (inner := denoiser.layer_of(name)) and not inner.stays_dense and tensor.dtype in CASTABLE
    }


def with_loadable_types(model: Model, context: PlanContext) -> Model:
    """Widen what the loaders can't take as it is, and refuse blocks that they can't unpack. A copy changes nothing."""
    denoiser = Contents.of(model).denoiser
    widened: dict[str, DType] = {}
    for name, tensor in model.tensors.items():
        kind = tensor.marks.final_type or tensor.dtype
        is_linear = denoiser is None or _module_of(tensor, denoiser) is Module.LINEAR
        if isinstance(kind, BlockType):
            if kind is MXFP4 or not is_linear:
                where = "" if kind is MXFP4 else " outside a linear layer"
                raise UnsupportedError(
                    f"diffusers can't unpack {kind} blocks{where}",
                    "Change --cast so that it doesn't match, or pass --quantize in its place.",
                    tensor=origin_of(tensor).name,
                )
        elif kind not in CASTABLE or (model.index.format == "gguf" and kind is origin_of(tensor).dtype):
            continue
        elif kind is not None and kind.bits == 8:
            widened[name] = DType.F16
        elif kind is DType.F64 or (kind is DType.BF16 and not is_linear):
            widened[name] = DType.F32
    if widened:
        names = [origin_of(model.tensors[name]).name for name in widened]
        text = f"Gave F16 or F32 to {counted(len(names), 'tensor')} whose type the loaders don't take: {listed(names)}."
        context.note("kept-in-f32", text, tensors=names)
    return model.with_marks("final_type", widened)


def ensure_one_file(model: Model, context: PlanContext) -> None:
    most = context.output and not context.output.is_folder and context.output.max_shard_bytes
    if most and sum(tensor.nbytes for tensor in model.tensors.values()) > most:
        cause = "ComfyUI-GGUF and diffusers can't load a GGUF file that is split"
        raise UnsupportedError(cause, "Leave out --max-shard-size.")
