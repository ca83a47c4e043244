"""Which tensors of a GGUF file a family's tensors become."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from weightcast.families.family import EXPERT, Block, Family, Fields, Spec
from weightcast.families.inventory import Inventory, blanks
from weightcast.families.rules import Rule, Swap
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype, renamed
from weightcast.formats.dtypes.blocks import MXFP4
from weightcast.formats.dtypes.dtype import WIDE_FLOATS, DType
from weightcast.formats.streaming.values import Constant
from weightcast.models.model import Model
from weightcast.runtimes.llama_cpp.keys import Architecture

LLAMA_CPP, GGUF = "llama.cpp", "gguf"
# A denoiser's file has the layout of this runtime, and one of these architectures.
COMFYUI = "comfyui"
DENOISERS = ("aura", "cosmos", "flux", "hidream", "hyvid", "ltxv", "lumina2", "qwen_image", "sd1", "sd3", "sdxl", "wan")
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


class Placed(NamedTuple):
    """A rule in its block, with the tensors that it takes and the whole names of those that it makes."""

    block: Block
    rule: Rule
    specs: Sequence[Spec]
    names: Sequence[str]

    def made_from(self, inventory: Inventory) -> dict[str, Tensor]:
        made = self.rule.apply([as_float(inventory.take(self.block, spec)) for spec in self.specs])
        return {name: renamed(tensor, name) for name, tensor in zip(self.names, made, strict=True)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the tensors that it makes."""
        return {name: each.shape for name, each in zip(self.names, self.rule.apply(blanks(self.specs)), strict=True)}

    def for_blocks(self) -> "Placed":
        """A stack in blocks has its outputs first in transformers too, so a transpose of the dense one is left out."""
        if list(self.rule.operations[:1]) != [Swap(1, 2)]:
            return self
        specs = [spec._replace(shape=(spec.shape[0], *spec.shape[:0:-1])) for spec in self.specs]
        return self._replace(rule=self.rule._replace(operations=self.rule.operations[1:]), specs=specs)


def architecture_of(model: Model) -> str | None:
    """What llama.cpp will run a Model as, once it is laid out. This is None for bare weights."""
    return model.layout.name if model.layout else None


def is_for_comfyui(model: Model) -> bool:
    return model.layout is not None and model.layout.runtime == COMFYUI


def is_diffusion_model(model: Model) -> bool:
    """It may be of a family that is not known, and then has no layout."""
    return is_for_comfyui(model) or (model.layout is None and may_hold_denoiser([*model.tensors, *model.unselected]))


def layout_of(family: Family) -> Architecture:
    """`family` is one of `known_families()`."""
    layout = family.layout(Architecture)
    assert layout
    return layout


def placed_rules(config: Fields, blocks: Iterable[Block] | None = None) -> Iterator[Placed]:
    """One for each tensor of the family that stays a tensor, in order. One that has no rule is only renamed."""
    architecture = layout_of(config.family)
    names = USUAL_NAMES | dict(architecture.names)
    in_keys = {each.name for each in architecture.in_keys(config)}
    for block in config.blocks() if blocks is None else blocks:
        specs = {spec.name: spec for spec in block.specs if spec.name not in in_keys}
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
        remedy = "If the model is quantized, add --dequantize. Otherwise, start from its float weights."
        cause = f"it is {dtype}, and the architecture needs floats"
        raise UnsupportedError(cause, remedy, tensor=origin_of(tensor).name)
    return tensor


def vector(name: str, values: Sequence[float]) -> Tensor:
    return Tensor(name, DType.F32, (len(values),), (1,), Constant(struct.pack(f"<{len(values)}f", *values)))
