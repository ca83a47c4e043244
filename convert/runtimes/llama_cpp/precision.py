"""In which float types llama.cpp needs the tensors of a file."""

from math import prod

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.roles import Kind
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.models.model import Model
from weightcast.runtimes.llama_cpp.catalog import architectures, known_families
from weightcast.runtimes.llama_cpp.layout import PROJECTOR, architecture_of
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import source_layout

# The float types that llama.cpp computes with.
FLOATS = (DType.F32, DType.F16, DType.BF16)
# llama.cpp needs these matrices in F32: the routers, GPT-2's positions, convolutions, and stacks of experts' biases.
_SMALL_MATRICES: tuple[str, ...] = ("ffn_gate_inp.weight", "position_embd.weight", "ssm_conv1d.weight", "_exps.bias")
# Mamba 2 has its vectors as columns, and a row of its norm for each group.
_SMALL_MATRICES += (".ssm_a", ".ssm_d", "ssm_norm.weight", "shortconv.conv.weight", "token_types.weight")
_SMALL_MATRICES += tuple(f"ssm_conv1d_{part}.weight" for part in "qkv")
# Gemma 3n mixes its streams by these.
_SMALL_MATRICES += ("altup_router.weight", "altup_predict_coef.weight", "altup_correct_coef.weight")
# In a projector, it transposes Gemma 3's projection while it runs, and convolves sound by a matrix.
_SMALL_IN_PROJECTOR = ("mm.input_projection.weight", "conv_dw.weight")


def is_vector(tensor: Tensor) -> bool:
    """ggml doesn't count leading axes of length one."""
    return prod(tensor.shape[:-1]) == 1


def _needs_f32(tensor: Tensor) -> bool:
    """A family's tensors have their roles. Those of a GGUF source have only llama.cpp's names."""
    is_small = tensor.role is not None and tensor.role.kind in (Kind.ROUTER, Kind.POSITIONS)
    return is_small or is_vector(tensor) or tensor.name.endswith(_SMALL_MATRICES)


def with_needed_types(model: Model) -> Model:
    floats = {name: tensor for name, tensor in model.tensors.items() if tensor.dtype in CASTABLE}
    needed = [name for name, tensor in floats.items() if _needs_f32(tensor)]
    if architecture_of(model) == PROJECTOR:
        # llama.cpp can't convolve in BF16.
        needed += [name for name, each in floats.items() if each.ndim > 2 or name.endswith(_SMALL_IN_PROJECTOR)]
    if source_layout(model) is None:
        return model.with_marks("final_type", dict.fromkeys(needed, DType.F32))
    if any(tensor.dtype is not DType.F32 for tensor in model.index.tensors):
        # Another architecture may need more tensors in F32. The tool that narrowed the rest knew which.
        is_known = architecture_of(model) in architectures()
        needed += [] if is_known else [name for name, each in floats.items() if origin_of(each).dtype is DType.F32]
    # A copy changes nothing, so a vector that the source has in another type stays in that.
    return model.with_marks("final_type", {name: floats[name].dtype or DType.F32 for name in needed})


def ensure_runnable(model: Model, context: PlanContext) -> None:
    for tensor in model.tensors.values():
        if tensor.dtype in CASTABLE and tensor.dtype not in FLOATS:
            cause = f"it would be {tensor.dtype}, which llama.cpp can't compute with"
            remedy = "Pass --dtype f32, or f16 or bf16. A --cast or --keep that matches it must not give another type."
            raise UnsupportedError(cause, remedy, tensor=origin_of(tensor).name)
    was_all_f32 = all(tensor.dtype is DType.F32 for tensor in model.index.tensors)
    if was_all_f32 and not model.is_projector and not _is_known(model):
        context.warn(
            "unknown-architecture",
            f"The architecture {quoted(architecture_of(model))} is not known, and may need more than its vectors in "
            "F32. If it fails to run, protect those tensors with --keep.",
        )


def _is_known(model: Model) -> bool:
    if architecture_of(model) != PROJECTOR:
        return architecture_of(model) in architectures()
    from weightcast.runtimes.llama_cpp.towers import Tower

    towers = [tower for family in known_families() if (tower := family.layout(Tower))]
    known = [each.layout.name for tower in towers for each in (tower, tower.audio) if each]
    kinds = [value for key, value in model.metadata.items() if str(key).endswith(".projector_type")]
    return bool(kinds) and all(kind in known for kind in kinds)
