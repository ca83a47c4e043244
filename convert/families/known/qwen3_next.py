"""Qwen3-Next. It is Qwen3.5 with experts, but it has no tower, and it joins the matrices that feed linear attention."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import SPECULATIVE, Fields, Spec
from weightcast.families.known import qwen, qwen3_5
from weightcast.families.rules import Inverse, NegatedExponential, Rule, Split, Unflatten
from weightcast.runtimes.llama_cpp.keys import Keys
from weightcast.runtimes.llama_cpp.layout import layout_of
from weightcast.runtimes.llama_cpp.settings.rope import Rope

_INPUTS = {"in_proj_qkvz": ("qkv", "z"), "in_proj_ba": ("b", "a")}


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    yield from qwen3_5.attention(config, qwen3_5.kind_of_layer(config, number), _INPUTS)
    is_dense = qwen.is_dense(config, number) or not config.count_or_zero("num_experts")
    yield from parts.mlp(config) if is_dense else qwen3_5.experts(config)


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from qwen3_5.NORM_RULES
    # Each key head has its queries, keys, values and gates together. llama.cpp wants all queries first, and so on.
    key_heads, key, heads, value = config.counts(*qwen3_5.MIXER_SIZES)
    runs, by_head = [key, key, *[heads // key_heads * value] * 2], Unflatten(0, key_heads)
    rows = [key_heads * run for run in runs]
    operations = by_head, Split(1, runs), Inverse(by_head), Inverse(Split(0, rows)), Split(0, [sum(rows[:3]), rows[3]])
    yield Rule("linear_attn.in_proj_qkvz.weight", ["attn_qkv.weight", "attn_gate.weight"], operations)
    yield Rule("linear_attn.in_proj_ba.weight", "ssm_ba.weight")
    yield Rule("linear_attn.conv1d.weight", "ssm_conv1d.weight", [Inverse(Unflatten(1, 1))])
    yield Rule("linear_attn.out_proj.weight", "ssm_out.weight")
    yield Rule("linear_attn.dt_bias", "ssm_dt.bias")
    yield Rule("linear_attn.A_log", "ssm_a", [NegatedExponential()])


class _PartialRope(Rope):
    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        del config["original_max_position_embeddings"]
        # Without this field, transformers rotates a quarter of each head.
        config.setdefault("partial_rotary_factor", 1.0)


_QWEN3_5 = layout_of(qwen3_5.MOE)

_READS = {**qwen3_5.MLX.reads, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
FAMILIES = (
    qwen3_5.MOE._replace(
        model_type="qwen3_next",
        model_class="Qwen3NextForCausalLM",
        layer=_layer,
        defaults={**qwen3_5.MOE.defaults, "vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}
        | {"num_experts": 512, "num_experts_per_tok": 10, "decoder_sparse_step": 1},
        spellings=parts.DECODER.spellings,
        ignored={**parts.DECODER.ignored, r"^mtp\.": SPECULATIVE},
        publishes_stacks=False,
        layouts=[
            _QWEN3_5._replace(
                name="qwen3next",
                steps=[_PartialRope(["linear", "yarn"], may_be_partial=True), qwen3_5.LinearLayers()],
                counts={**_QWEN3_5.counts, "feed_forward_length": "intermediate_size"},
                rules=_rules,
                # Build 9222 can't load a file that has the head.
                speculative=_QWEN3_5.speculative._replace(is_run=False),
            ),
            qwen3_5.MLX._replace(reads=_READS, wrappers={}, needs_wrapper=False, uncast=()),
        ],
    ),
)
