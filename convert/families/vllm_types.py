"""What only a model's type tells about how vLLM 0.36 loads it, and above all its quantized layers.

Many of these types have no family. The names are those of modules, as the model's files spell them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightcast.families.model_types import types_in
from weightcast.models.config import Config

# The layers of one module that vLLM joins, with what its models call the result.
_FUSED_NAMES = {
    ("q_proj", "k_proj", "v_proj"): ("qkv_proj",),
    ("query", "key", "value"): ("qkv_proj",),
    ("gate_proj", "up_proj"): ("gate_up_proj",),
    ("w1", "w3"): ("gate_up_proj", "w13"),
    ("c_fc_0", "c_fc_1"): ("gate_up_proj",),
    ("q_a_proj", "kv_a_proj_with_mqa"): ("fused_qkv_a_proj",),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),
    ("f_a_proj",): ("in_proj_qkvgfab",),
    ("key_proj", "value_proj"): ("kv_proj",),
}
_FUSED_INTO = {layer: names for layers, names in _FUSED_NAMES.items() for layer in layers}
# The families that vLLM has no class for, and whose class from transformers it can't run either.
LACKING = ("qwen4_moe_text",)


class VllmFacts(NamedTuple):
    # Patterns with their replacements, for modules that vLLM names otherwise than its own table of renames says.
    renames: Mapping[str, str] = {}
    # Whether it numbers the mixers on from the last layer.
    numbers_mixers_apart: bool = False
    # The endings of further layers that both loaders take quantized, each with the layers that it is fused with.
    further_layers: Mapping[str, tuple[str, ...]] = {}
    # The layers whose rows it reorders on loading, and the ends of the names of those tensors that it then gets wrong.
    reordered: tuple[str, ...] = ()
    misread: tuple[str, ...] = ()
    # Whether it finds scales that are called `weight_scale_inv`.
    reads_inverse_scales: bool = True
    # Whether it takes no layer's weights for packed unless some experts are.
    needs_packed_experts: bool = False
    # The class of a language model within a larger one, where vLLM can't work that out from its type.
    language_class: str | None = None
    # The published names of classes that transformers saves under others.
    class_names: Mapping[str, str] = {}
    # Whether it takes stacks of experts in some layers beside single experts in others.
    mixes_experts: bool = True
    # Whether it takes the embedding for the head, whatever the config says.
    is_always_tied: bool = False

    def names_of(self, module: str, layers: int) -> Iterator[str]:
        """Each name under which vLLM may look this module up in a list of dense layers, in a model of `layers`."""
        renamed = module
        for pattern, replacement in self.renames.items():
            renamed = re.sub(pattern, replacement, renamed)
        if self.numbers_mixers_apart:
            renamed = re.sub(r"layers\.(\d{1,9})\.mamba\.", lambda at: f"{layers + int(at[1])}.mixer.", renamed)
        # An embedder's files may lack the prefix, which vLLM then adds.
        for name in {module, renamed, f"model.{module}" if module.startswith("layers.") else module}:
            leaf = name.rpartition(".")[2]
            yield from (name.removesuffix(leaf) + each for each in (leaf, *_FUSED_INTO.get(leaf, ())))


_QKV_AND_Z: tuple[str, ...] = ("in_proj_qkv", "in_proj_z")
_GATED_DELTA = {f"linear_attn.{name}": _QKV_AND_Z for name in _QKV_AND_Z}
_GATED_DELTA |= {"linear_attn.in_proj_qkvz": (), "linear_attn.out_proj": ()}
_GRANITE = {r"\.mamba\.": ".mixer.", r"(?<=block_sparse_moe\.)(?=(in|out)put_linear$)": "experts."}
_FACTS = {
    "bert roberta xlm-roberta camembert": VllmFacts(
        renames={r"\.attention\.self\.": ".attention.output.", r"^roberta\.": "bert."}
    ),
    "bloom": VllmFacts(reordered=("query_key_value",), misread=("_shape", "_global_scale"), is_always_tied=True),
    "cohere cohere2 cohere2_moe gemma2 lfm2 lfm2_moe": VllmFacts(is_always_tied=True),
    "falcon": VllmFacts(reordered=("query_key_value",)),
    "falcon_h1": VllmFacts(renames={r"\.self_attn\.": "."}, numbers_mixers_apart=True),
    "gemma3_text": VllmFacts(renames={r"^layers\.": ".layers."}),
    "gemma3n_text": VllmFacts(
        renames={r"(?=altup_projections|per_layer_model_projection)": "self_decoder."}, is_always_tied=True
    ),
    "granitemoe granitemoeshared granitemoehybrid": VllmFacts(
        renames=_GRANITE, further_layers={"shared_mlp.input_linear": (), "shared_mlp.output_linear": ()}
    ),
    "kimi_k25": VllmFacts(class_names={"Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration"}),
    "kimi_linear": VllmFacts(needs_packed_experts=True),
    "llama4 llama4_text": VllmFacts(reordered=("q_proj", "k_proj"), misread=("_zero_point",), mixes_experts=False),
    "mistral3 glm5_next": VllmFacts(reads_inverse_scales=False),
    "mistral4": VllmFacts(language_class="Mistral4ForCausalLM"),
    "modernbert": VllmFacts(renames={r"^(model\.)?layers\.": ".encoder_layer.layers."}),
    "qwen3_next qwen3_5_text qwen3_5_moe_text qwen4_exp_text qwen4_moe_text": VllmFacts(further_layers=_GATED_DELTA),
}
_FACTS_BY_TYPE = {name: facts for names, facts in _FACTS.items() for name in names.split()}


def vllm_facts(config: Config | None) -> VllmFacts:
    """A model with several parts has the facts of each."""
    usual = VllmFacts()
    found = [_FACTS_BY_TYPE[name] for name in types_in(config) if name in _FACTS_BY_TYPE]
    changes = (zip(usual._fields, facts, usual, strict=True) for facts in found)
    fields: dict[str, Any] = {field: value for each in changes for field, value, default in each if value != default}
    return usual._replace(**fields)
