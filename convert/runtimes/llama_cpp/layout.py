"""Which tensors of a GGUF file a family's tensors become, and in which types llama.cpp needs them."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from weightcast.families.family import EXPERT, Block, Family, Fields, Spec, family_named, family_of, model_types
from weightcast.families.rules import Rule, Swap
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.roles import Kind
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype
from weightcast.formats.dtypes.blocks import MXFP4
from weightcast.formats.dtypes.dtype import CASTABLE, WIDE_FLOATS, DType
from weightcast.formats.streaming.values import Constant
from weightcast.models.config import Config
from weightcast.models.model import Model
from weightcast.runtimes.llama_cpp.keys import Architecture
from weightcast.transforms.runtime import source_layout

LLAMA_CPP, GGUF = "llama.cpp", "gguf"
# The architecture of every vision part.
PROJECTOR = "clip"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_EXPERT_NAMES = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
# GGUF's name for each module that most families have.
USUAL_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in _EXPERT_NAMES},
    **{f"mlp.shared_expert{s}.{name}_proj": f"ffn_{name}_shexp" for name in _EXPERT_NAMES for s in ("", "s")},
    **{f"{module}.gate": "ffn_gate_inp" for module in ("mlp", "block_sparse_moe")},
    **{f"mlp.experts.{EXPERT}.{names[0]}": f"ffn_{name}_exps" for name, names in _EXPERT_NAMES.items()},
    **{f"block_sparse_moe.experts.{EXPERT}.{names[1]}": f"ffn_{name}_exps" for name, names in _EXPERT_NAMES.items()},
}
# llama.cpp needs these matrices in F32: the routers, GPT-2's positions, convolutions, and stacks of experts' biases.
_SMALL_MATRICES: tuple[str, ...] = ("ffn_gate_inp.weight", "position_embd.weight", "ssm_conv1d.weight", "_exps.bias")
# Mamba 2 has its vectors as columns, and a row of its norm for each group.
_SMALL_MATRICES += (".ssm_a", ".ssm_d", "ssm_norm.weight", "shortconv.conv.weight", "token_types.weight")
_SMALL_MATRICES += tuple(f"ssm_conv1d_{part}.weight" for part in "qkv")


class Placed(NamedTuple):
    """A rule in its block, with the tensors that it takes and the whole names of those that it makes."""

    block: Block
    rule: Rule
    specs: Sequence[Spec]
    names: Sequence[str]

    def for_blocks(self) -> "Placed":
        """A stack in blocks has its outputs first in transformers too, so a transpose of the dense one is left out."""
        if list(self.rule.operations[:1]) != [Swap(1, 2)]:
            return self
        specs = [spec._replace(shape=(spec.shape[0], *spec.shape[:0:-1])) for spec in self.specs]
        return self._replace(rule=self.rule._replace(operations=self.rule.operations[1:]), specs=specs)


def known_families(architecture: object = None) -> list[Family]:
    """The families that llama.cpp runs, or those that it runs as this architecture."""
    families = [each for each in map(family_named, model_types()) if each and each.layout(Architecture)]
    if architecture is None:
        return families
    return [form for family in families for form in _forms(family) if layout_of(form).name == architecture]


def _forms(family: Family) -> list[Family]:
    """The family once for each of its architectures, with none of the others."""
    others = [each for each in family.layouts if not isinstance(each, Architecture)]
    return [family._replace(layouts=[each, *others]) for each in family.layouts if isinstance(each, Architecture)]


def family_as_run(config: Config | None) -> Family | None:
    """The config's family, with only the architecture that suits the config. It is None if llama.cpp has none."""
    forms = _forms(family) if (family := family_of(config)) else []
    return next((form for form in forms if layout_of(form).suits(Fields(config or {}, form))), None)


def architectures() -> list[str]:
    return sorted({layout_of(form).name for family in known_families() for form in _forms(family)})


def architecture_of(model: Model) -> str | None:
    """What llama.cpp will run a Model as, once it is laid out. This is None for bare weights."""
    return model.layout.name if model.layout else None


def layout_of(family: Family) -> Architecture:
    """`family` is one of `known_families()`."""
    layout = family.layout(Architecture)
    assert layout
    return layout


def placed_rules(config: Fields, blocks: Iterable[Block] | None = None) -> Iterator[Placed]:
    """One for each tensor of the family, in order. A tensor for which the family has no rule is only renamed."""
    architecture = layout_of(config.family)
    names = USUAL_NAMES | dict(architecture.names)
    for block in config.blocks() if blocks is None else blocks:
        specs = {spec.name: spec for spec in block.specs}
        rules = {name: rule for rule in architecture.rules(config, block.number) for name in rule.inputs}
        prefix = "" if block.number is None else f"blk.{block.number}."
        for name in specs:
            if (rule := rules.get(name) or Rule(name)).inputs[0] == name:
                module, _, leaf = name.rpartition(".")
                targets = rule.outputs or [names.get(name) or f"{names[module]}.{leaf}"]
                yield Placed(block, rule, [specs[each] for each in rule.inputs], [prefix + each for each in targets])


def as_float(tensor: Tensor) -> Tensor:
    """Only MXFP4 may be in blocks, since others are refused before a model is laid out."""
    if tensor.block_type != MXFP4 and (dtype := readable_dtype(tensor)) not in WIDE_FLOATS:
        remedy = "If the model is quantised, add --dequantize. Otherwise, start from its float weights."
        cause = f"it is {dtype}, and the architecture needs floats"
        raise UnsupportedError(cause, remedy, tensor=origin_of(tensor).name)
    return tensor


def vector(name: str, values: Sequence[float]) -> Tensor:
    return Tensor(name, DType.F32, (len(values),), (1,), Constant(struct.pack(f"<{len(values)}f", *values)))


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
        # llama.cpp can't convolve in BF16, and it transposes Gemma 3's projection while it runs.
        needed += [name for name, each in floats.items() if each.ndim > 2 or name == "mm.input_projection.weight"]
    if source_layout(model) is None:
        return model.with_marks("final_type", dict.fromkeys(needed, DType.F32))
    if any(tensor.dtype is not DType.F32 for tensor in model.index.tensors):
        # Another architecture may need more tensors in F32. The tool that narrowed the rest knew which.
        is_known = architecture_of(model) in architectures()
        needed += [] if is_known else [name for name, each in floats.items() if origin_of(each).dtype is DType.F32]
    # A copy changes nothing, so a vector that the source has in another type stays in that.
    return model.with_marks("final_type", {name: floats[name].dtype or DType.F32 for name in needed})
