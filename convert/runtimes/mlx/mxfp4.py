"""gpt-oss's experts are published in MXFP4, which MLX packs in the same way. So they keep their bits."""

from dataclasses import replace

from weightcast.families.family import Fields, family_of
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import Tensor, computed, marked, renamed, with_role
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.parts import copies
from weightcast.models.config import Config
from weightcast.models.model import Model
from weightcast.runtimes.mlx.layout import placed_rules
from weightcast.runtimes.mlx.schemes import MXFP4, module_of, with_settings
from weightcast.runtimes.mlx.to_mlx import for_mlx
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization import mxfp4_stacks as stacks
from weightcast.transforms.quantization.settings import without_scheme


def for_mlx_with_codes(model: Model, config: Config, context: PlanContext, text_only: bool) -> Model:
    """As `for_mlx`. That checks and places the decoded stacks, whose codes then take their places."""
    if not (packed := stacks.packed_stacks(model)):
        return for_mlx(model, config, context, text_only)
    family, config = family_of(config), without_scheme(config)
    assert family
    result = for_mlx(stacks.unpacked_for_merging(model, DTypeConverter(), context), config, context, text_only)
    stems = {family.usual_name(name): name for name in packed}
    made: dict[str, list[Tensor]] = {}
    for block, rule, (spec, *_), names in placed_rules(Fields(config, family)):
        if stem := stems.get(block.prefix + spec.name):
            codes, scales = (model.tensors[stem + ending] for ending in (stacks.CODES, stacks.EXPONENTS))
            # The four words of a group's codes follow one another in a row.
            words = computed(codes, codes.values, DType.U32, shape=(*codes.shape[:2], 4 * codes.shape[2]))
            for leaf, part in (("weight", words), ("scales", computed(scales, scales.values, DType.U8))):
                whole = with_role(marked(part, pinned=None, scheme=MXFP4.name), spec.role)
                for number, (name, values) in enumerate(zip(names, copies(part.values, len(names)), strict=True)):
                    # The rule is for a dense stack, which has its inputs first.
                    each = rule.apply([replace(whole, values=values).swapaxes(1, 2)])[number]
                    made.setdefault(name, []).append(renamed(each, f"{module_of(name)}.{leaf}"))
    context.note("blocks-kept", f"Kept {counted(len(packed), 'stack')} of experts in MXFP4, bit for bit.")
    tensors = {each.name: each for name, tensor in result.tensors.items() for each in made.get(name, [tensor])}
    return with_settings(replace(result, tensors=tensors), MXFP4.settings())
