"""gpt-oss's experts are published in MXFP4, which GGUF has too. So they go there and back without being decoded."""

from dataclasses import replace

from weightcast.formats.common.errors import located
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import Tensor, computed, origin_of
from weightcast.formats.dtypes.blocks import MXFP4
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization import mxfp4
from weightcast.models.config import Config
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.dequantize.parts import EXPONENTS, checked
from weightcast.transforms.quantization import mxfp4_stacks as stacks
from weightcast.transforms.quantization.settings import without_scheme


def with_experts_in_blocks(model: Model, config: Config, context: PlanContext) -> Model:
    """Each pair of codes and exponents becomes one tensor, under the name that its dense form has."""
    pairs = {name: (name + stacks.CODES, name + stacks.EXPONENTS) for name in stacks.packed_stacks(model)}
    if not pairs:
        return model
    joined = {name: _in_blocks(*(model.tensors[each] for each in pair)) for name, pair in pairs.items()}
    context.note(
        "blocks-kept",
        f"Kept {counted(len(joined), 'stack')} of experts in MXFP4, without loss. --dtype, --cast and --quantize apply "
        "to them only with --dequantize.",
    )
    return stacks.with_stacks_joined(model, joined).with_config(without_scheme(config))


def _in_blocks(codes: Tensor, exponents: Tensor) -> Tensor:
    with located(tensor=origin_of(codes).name):
        experts, outputs, groups, _ = checked(codes, [DType.U8], (None, None, None, mxfp4.CODE_BYTES)).shape
        checked(exponents, EXPONENTS, (experts, outputs, groups))
    values = mxfp4.joined(codes.values, exponents.values)
    blocks = computed(codes, values, MXFP4, shape=(experts, outputs, groups * MXFP4.values))
    return replace(blocks, origins=(origin_of(codes), origin_of(exponents)))


def with_experts_as_published(model: Model, context: PlanContext) -> Model:
    """The inverse of `with_experts_in_blocks`."""
    blocks = {name: tensor for name, tensor in model.tensors.items() if tensor.block_type}
    context.note("blocks-kept", "Kept the experts in MXFP4, without loss. --dequantize makes them dense.")
    parts = {name: stacks.as_parts(tensor, *mxfp4.parted(tensor.values)) for name, tensor in blocks.items()}
    return stacks.with_stacks_parted(model, parts)
