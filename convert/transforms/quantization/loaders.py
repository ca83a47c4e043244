"""What transformers and vLLM can each load of a quantized model. Without --runtime, it must suit both."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from weightcast.families.family import family_of
from weightcast.families.model_types import Spellings, facts_of, types_in
from weightcast.families.vllm_types import VllmFacts, vllm_facts
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.roles import experts_of
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.ops.quantization.grid import Method
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization.presets import GROUP_SIZES, PACKED_INTEGERS, PRESETS, Preset
from weightcast.transforms.runtime import must_suit

WEIGHT = ".weight"
FOR_VLLM = "Pass --runtime vllm if only vLLM has to load it."
# Files with this tensor may lie beside a config for transformers, and some of their names are on the list of layers.
_NATIVE_QUERY = "layers.0.attention.wq.weight"


def parent_of(name: str) -> str:
    return name.removesuffix(WEIGHT).rpartition(".")[0]


def leaf_of(name: str) -> str:
    return name.removesuffix(WEIGHT).rpartition(".")[2]


def is_speculative(name: str) -> bool:
    """Whether it lies in a head for speculative decoding that stands apart from the model's layers."""
    return ".mtp." in f".{name}"


class Loaders(NamedTuple):
    """A preset, and which of the two must load one Model in it."""

    preset: Preset
    transformers: bool
    vllm: bool
    config: Config
    facts: VllmFacts

    @classmethod
    def of(cls, model: Model, preset: Preset, context: PlanContext) -> "Loaders":
        needed = must_suit("transformers", context), must_suit("vllm", context)
        return cls(preset, *needed, model.config or {}, vllm_facts(model.config))

    def ensure_take(self, model: Model) -> None:
        preset = self.preset
        if _NATIVE_QUERY in model.tensors:
            raise UnsupportedError(
                f"its layers have Meta's or Mistral's own names, whose loaders don't read a scheme from {CONFIG_NAME}",
                "Start from the model's files for transformers, which are usually called model*.safetensors.",
            )
        # Only a family tells that vLLM takes the layers as the files have them.
        is_known = family_of(model.config) is not None
        for name in types_in(model.config):
            if facts_of(name).is_rearranged and (self.transformers or not is_known):
                raise UnsupportedError(
                    f"transformers rearranges the layers of {quoted(name)} models as it loads them, "
                    "so they can't be quantized by their names in the file",
                    FOR_VLLM if is_known else "Use a tool that loads the model, such as llmcompressor.",
                )
            if facts_of(name).is_unpackable and preset.is_packed and self.transformers:
                raise UnsupportedError(
                    f"transformers can't load {quoted(name)} models whose weights are packed, as in {preset.name}",
                    f"Pass {self._instead('fp8_dynamic')}, which packs nothing. {FOR_VLLM}",
                )
        if self.vllm and preset.method is Method.FP8_BY_INVERSE and not self.facts.reads_inverse_scales:
            raise UnsupportedError(
                f"vLLM doesn't find the scales of {preset.name} in {quoted(types_in(model.config)[0])} models",
                "Pass --quantize fp8_block, which has the same blocks. "
                "Or pass --runtime transformers if only transformers has to load it.",
            )

    def is_ragged(self, weight: Tensor, has_partners: bool) -> bool:
        """Whether its rows end in a partial block that a loader would get wrong."""
        (rows, columns), height = weight.shape, self.preset.height
        if height == 1 or columns % height or experts_of(weight.name):
            return False
        # transformers works out the height of a block from the number of scales.
        if self.transformers and self.preset.method is Method.FP8_BY_INVERSE and rows % height:
            return True
        return self.vllm and any(part % height for part in self._rows_before_seams(weight, has_partners))

    def _rows_before_seams(self, weight: Tensor, has_partners: bool) -> Sequence[int]:
        """vLLM knows the parts of a fused matrix, even one that is stored whole, and no block may straddle two."""
        (rows, columns), leaf = weight.shape, leaf_of(weight.name)
        if leaf in ("qkv_proj", "query_key_value", "c_attn", "Wqkv"):
            heads, head = self.config.get("num_attention_heads"), self.config.get("head_dim")
            queries = heads * head if isinstance(heads, int) and isinstance(head, int) else columns
            return queries, (rows - queries) // 2
        if leaf in ("gate_up_proj", "input_linear"):
            return [rows // 2]
        return [rows] if has_partners and weight.role and leaf in weight.role.fused[:-1] else []

    def is_misread(self, weight: Tensor) -> bool:
        """Whether vLLM reorders its rows, in a way that the scheme's other tensors can't follow."""
        if not (self.vllm and leaf_of(weight.name) in self.facts.reordered):
            return False
        return self.preset.height > 1 or not self.preset.extras.isdisjoint(self.facts.misread)

    def ensure_take_dense(self, weights: Sequence[Tensor]) -> None:
        """Unless the scheme is FP8, transformers looks for packed weights in all that it joins as it loads."""
        if not self.transformers or self.preset.is_fp8:
            return
        # It passes over a speculative head.
        for weight in (each for each in weights if not is_speculative(each.name)):
            if experts_of(weight.name):
                cause = "this expert would stay dense, and transformers can't load dense experts"
            elif leaf_of(weight.name) == "q_conv1d" and not Spellings(self.config).is_only_renamed(weight.name):
                cause = "transformers joins this convolution with two others, and fails to do so"
            else:
                continue
            raise UnsupportedError(
                f"{cause} beside {self.preset.name} layers",
                f"Pass {self._instead('fp8_dynamic')}, which allows that. {FOR_VLLM}",
                tensor=origin_of(weight).name,
            )

    def ensure_take_quantized(self, weights: Sequence[Tensor]) -> None:
        preset, widths = self.preset, {each.shape[1] for each in weights}
        expert = next((each for each in weights if experts_of(each.name)), None)
        if expert and self.transformers and not preset.serves_experts:
            raise UnsupportedError(
                f"it is a routed expert, and transformers can't restore those from {preset.name}",
                f"{self._fitting_remedy(widths, restores_experts=True)} {FOR_VLLM}",
                tensor=origin_of(expert).name,
            )
        if self.vllm and self.facts.needs_packed_experts and preset.is_packed and weights and not expert:
            raise UnsupportedError(
                f"vLLM loads {preset.name} layers in this model only if some of its experts are quantized too",
                f"Keep fewer experts, or pass {self._instead('fp8_dynamic')}.",
            )
        if not preset.fits(widths):
            misfit = next(each for each in weights if not preset.fits([each.shape[1]]))
            unit = "blocks" if preset.height > 1 else "groups"
            raise UnsupportedError(
                f"its rows have {misfit.shape[1]:,} values, which {preset.name} can't divide into {unit} of "
                f"{preset.width}",
                self._fitting_remedy(widths, bool(expert) and self.transformers),
                tensor=origin_of(misfit).name,
            )

    def _fitting_remedy(self, widths: Collection[int], restores_experts: bool) -> str:
        """Name the scheme that is most like the one that was asked for, among those that fit every layer."""
        preset = self.preset
        bits, height = preset.method.bits, preset.height
        others = sorted(PRESETS.values(), key=lambda each: (each.method.bits != bits, each.height != height))
        for candidate in (each for each in (preset, *others) if each.serves_experts or not restores_experts):
            if candidate.format != PACKED_INTEGERS:
                if candidate.fits(widths):
                    return f"Pass {self._instead(candidate.name)}, which fits every layer."
            elif size := next((size for size in GROUP_SIZES if candidate._replace(width=size).fits(widths)), None):
                scheme = "" if candidate is preset else f"--quantize {candidate.name} "
                return f"Pass {scheme}--group-size {size}, which fits every layer."
        raise AssertionError("fp8_dynamic fits every model.")

    def _instead(self, scheme: str) -> str:
        """The flag for another scheme, which has no group size to choose."""
        return f"--quantize {scheme}{' and no --group-size' if self.preset.format == PACKED_INTEGERS else ''}"
