"""gpt-oss's experts are published in MXFP4, which GGUF has too. So they go there and back without being decoded.

Blocks run along a matrix's inputs. A stack in blocks is therefore [experts, outputs, inputs] in both layouts, although
a dense one has its inputs first in transformers.
"""

from dataclasses import replace

from weightcast.formats.common.errors import located
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import Tensor, computed, origin_of, renamed
from weightcast.formats.dtypes.blocks import MXFP4
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization import mxfp4
from weightcast.models.config import Config
from weightcast.models.model import Model
from weightcast.runtimes.llama_cpp.catalog import family_as_run
from weightcast.runtimes.llama_cpp.layout import layout_of
from weightcast.transforms.base import PlanContext
from weightcast.transforms.dequantize.parts import EXPONENTS, checked
from weightcast.transforms.quantization.settings import scheme_in, without_scheme

_CODES, _EXPONENTS, _METHOD = "_blocks", "_scales", "mxfp4"
# transformers quantises every other module.
_DENSE_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def with_experts_in_blocks(model: Model, config: Config, context: PlanContext) -> Model:
    """Each pair of codes and exponents becomes one tensor, under the name that its dense form has."""
    stems = (name.removesuffix(_CODES) for name in model.tensors if name.endswith(_CODES))
    stacks = {stem for stem in stems if stem + _EXPONENTS in model.tensors and stem not in model.tensors}
    family, method = family_as_run(config), scheme_in(config).get("quant_method", _METHOD)
    if not (stacks and family and layout_of(family).publishes_mxfp4 and method == _METHOD):
        return model
    tensors = {}
    for name, tensor in model.tensors.items():
        if name.endswith(_CODES) and (stem := name.removesuffix(_CODES)) in stacks:
            tensors[stem] = renamed(_in_blocks(tensor, model.tensors[stem + _EXPONENTS]), stem)
        elif name.removesuffix(_EXPONENTS) not in stacks:
            tensors[name] = tensor
    context.note(
        "blocks-kept",
        f"Kept {counted(len(stacks), 'stack')} of experts in MXFP4, without loss. --dtype, --cast and --quantize apply "
        "to them only with --dequantize.",
    )
    return replace(model, tensors=tensors).with_config(without_scheme(config))


def _in_blocks(codes: Tensor, exponents: Tensor) -> Tensor:
    with located(tensor=origin_of(codes).name):
        experts, outputs, groups, _ = checked(codes, [DType.U8], (None, None, None, mxfp4.CODE_BYTES)).shape
        checked(exponents, EXPONENTS, (experts, outputs, groups))
    values = mxfp4.joined(codes.values, exponents.values)
    blocks = computed(codes, values, MXFP4, shape=(experts, outputs, groups * MXFP4.values))
    return replace(blocks, origins=(origin_of(codes), origin_of(exponents)))


def with_experts_as_published(model: Model, context: PlanContext) -> Model:
    """The inverse of `with_experts_in_blocks`."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        if not tensor.block_type:
            tensors[name] = tensor
            continue
        groups = (*tensor.shape[:-1], tensor.shape[-1] // MXFP4.values)
        codes, exponents = mxfp4.parted(tensor.values)
        for ending, values, shape in ((_CODES, codes, (*groups, mxfp4.CODE_BYTES)), (_EXPONENTS, exponents, groups)):
            tensors[name + ending] = renamed(computed(tensor, values, DType.U8, shape=shape), name + ending)
    context.note("blocks-kept", "Kept the experts in MXFP4, without loss. --dequantize makes them dense.")
    scheme = {"modules_to_not_convert": _DENSE_MODULES, "quant_method": _METHOD}
    return replace(model, tensors=tensors).with_config({**(model.config or {}), "quantization_config": scheme})
