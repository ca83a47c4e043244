"""DeepSeek's attention through latent vectors, and the indexer that later models put before it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightcast.families import parts
from weightcast.families.attention import yarn_attention
from weightcast.families.family import Fields, Folding, Spec
from weightcast.families.known.common import routing
from weightcast.families.known.common.epsilon import LARGEST_EPSILON, ensure_small_epsilon
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import From, Inverse, On, Regroup, Rule, Split, Swap, Unflatten
from weightcast.families.settings import Settings, is_positive_real
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.gguf.metadata import F32, U32
from weightcast.runtimes.llama_cpp.keys import (
    SINGLE_FILE_REMEDY,
    USUAL_COUNTS,
    USUAL_REALS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    Step,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.settings.attention import INDEXED_KEY
from weightcast.runtimes.llama_cpp.settings.rope import ATTENTION_FACTOR, FACTOR, Rope, is_yarn
from weightcast.runtimes.mlx.record import Draft, mlx_differs
from weightcast.runtimes.mlx.steps import MlxRope

_LATENT = "self_attn.kv_a_proj_with_mqa"
_HEAD_SIZES = "num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"
_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"
# llama.cpp turns an indexer's keys by a Hadamard matrix, which has at least this size.
_HADAMARD_SIZE = 64


def _attention(config: Fields) -> Iterator[Spec]:
    heads, plain, rotated, value, latent = config.counts(*_HEAD_SIZES)
    hidden, rank = config.count("hidden_size"), config.count_or_zero("q_lora_rank")
    inward = [parts.linear(_LATENT, latent + rotated, hidden)]
    if rank:
        inward.append(parts.linear("self_attn.q_a_proj", rank, hidden))
        inward = [spec._replace(role=Role(Kind.LINEAR, ("q_a_proj", "kv_a_proj_with_mqa"))) for spec in inward]
        yield parts.norm("self_attn.q_a_layernorm", rank)
    yield parts.linear(_queries(config), heads * (plain + rotated), rank or hidden)
    yield parts.norm("self_attn.kv_a_layernorm", latent)
    yield parts.linear("self_attn.kv_b_proj", heads * (plain + value), latent)
    yield from (outer := [*inward, parts.linear("self_attn.o_proj", hidden, heads * value)])
    yield from map(parts.bias, outer if config.get("attention_bias") else ())


def _queries(config: Fields) -> str:
    return "self_attn.q_b_proj" if config.get("q_lora_rank") else "self_attn.q_proj"


def attention(config: Fields) -> Iterator[Spec]:
    """With the norms before it and after it."""
    yield from (parts.norm(f"{name}_layernorm", config.count("hidden_size")) for name in ("input", "post_attention"))
    yield from _attention(config)


def layer(config: Fields, number: int) -> list[Spec]:
    return [*attention(config), *routing.feed_forward(config, number)]


def indexer(config: Fields) -> Iterator[Spec]:
    """A small attention of its own, which chooses the tokens that each query attends to."""
    hidden, rank, heads, head = config.counts("hidden_size", "q_lora_rank", "index_n_heads", "index_head_dim")
    yield parts.linear("self_attn.indexer.wq_b", heads * head, rank, Kind.OTHER)
    yield parts.linear("self_attn.indexer.wk", head, hidden, Kind.OTHER)
    yield parts.linear("self_attn.indexer.weights_proj", heads, hidden, Kind.OTHER)
    yield from (norm := parts.norm("self_attn.indexer.k_norm", head), parts.bias(norm))


def rules(config: Fields, number: int | None) -> Iterator[Rule]:
    """llama.cpp attends to the latent vector itself, so it applies each head's key matrix to the queries."""
    heads, plain, rotated, value, latent = config.counts(*_HEAD_SIZES)
    by_head = Unflatten(0, heads)
    operations = by_head, Split(1, [plain, value]), On(0, Swap(1, 2))
    yield Rule("self_attn.kv_b_proj.weight", ["attn_k_b.weight", "attn_v_b.weight"], operations)
    if not config.get("rope_interleave"):
        yield Rule(f"{_LATENT}.weight", operations=[From(0, latent, Regroup(0, 2, rotated // 2))])
        interleaved = From(1, plain, Regroup(1, 2, rotated // 2))
        yield Rule(f"{_queries(config)}.weight", operations=[by_head, interleaved, Inverse(by_head)])


class LatentAttention(NamedTuple):
    """To llama.cpp, the latent vector with the rotated part of the key is one head of keys, which all queries share."""

    # Whether llama.cpp tells by the number of layers that the queries have no latent vector.
    guesses_by_depth: bool = True

    def to_keys(self, fields: Fields, description: Description) -> None:
        _, plain, rotated, value, latent = fields.counts(*_HEAD_SIZES)
        rank, (layers, tokens) = fields.count_or_zero("q_lora_rank"), fields.counts("num_hidden_layers", "vocab_size")
        if self.guesses_by_depth and rank and (layers in (26, 27) or (layers, tokens) == (48, 128256)):
            raise computes_otherwise(fields, "q_lora_rank", f"takes a model of {layers} layers for one without that")
        if description.keys["rope.dimension_count"] != rotated:
            raise fields.invalid("head_dim", "such that rope covers the qk_rope_head_dim values of each head")
        ensure_small_epsilon(fields, "also uses that where transformers takes 1e-06")
        # The rules make up for either value.
        fields.get("rope_interleave")
        sizes = {"head_count_kv": 1, "q_lora_rank": rank, "key_length": latent + rotated, "value_length": latent}
        sizes |= {"key_length_mla": plain + rotated, "value_length_mla": value}
        description.keys |= {f"attention.{key}": U32(size) for key, size in sizes.items()}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        if keys.get("attention.key_length_mla") is None:
            raise UnsupportedError("the file has llama.cpp's older layout of latent attention", SINGLE_FILE_REMEDY)
        rotated, latent = config["qk_rope_head_dim"], config["kv_lora_rank"]
        for key, size in {"head_count_kv": 1, "key_length": latent + rotated, "value_length": latent}.items():
            if keys.count(f"attention.{key}") != size:
                raise not_in_transformers(keys, f"attention.{key}")
        config |= {"head_dim": rotated, "num_key_value_heads": config["num_attention_heads"], "rope_interleave": True}
        config["qk_nope_head_dim"] = keys.count("attention.key_length_mla") - rotated
        config["v_head_dim"] = keys.count("attention.value_length_mla")
        config["q_lora_rank"] = keys.count_or_zero("attention.q_lora_rank") or None


@dataclass(frozen=True)
class WholeHeadRope(Rope):
    """Yarn scales the rotated part of each head by one factor, and by mscale_all_dim the whole head by another.

    llama.cpp's factor for the whole head is that for the rotated part, times 1 + multiplier * ln(yarn's factor). With
    a multiplier, the factor for the rotated part is the file's alone, without the usual one of yarn.
    """

    types: Sequence[str] = ("yarn",)
    # The only multipliers that llama.cpp applies in this way, where the architecture does not take any.
    multipliers: Sequence[float] | None = None

    def further_keys(self, rope: Settings, description: Description) -> None:
        super().further_keys(rope, description)
        if not is_yarn(keys := description.keys):
            return
        factor = keys[FACTOR]
        rotated = keys.get(ATTENTION_FACTOR, 1.0) * yarn_attention(factor)
        whole = yarn_attention(factor, rope.real("mscale_all_dim")) if rope.get("mscale_all_dim") else 1.0
        if math.isclose(rotated, whole, rel_tol=1e-6):
            return
        if factor == 1:
            raise computes_otherwise(rope, "attention_factor", "would scale the whole of each head by that")
        keys[_MULTIPLIER_KEY], keys[ATTENTION_FACTOR] = F32((whole / rotated - 1) / math.log(factor)), F32(rotated)
        if self.multipliers is not None and round(keys[_MULTIPLIER_KEY], 6) not in self.multipliers:
            raise computes_otherwise(rope, "factor", "scales attention otherwise under yarn in this architecture")
        if math.isclose(rotated, 1, rel_tol=1e-6):
            del keys[ATTENTION_FACTOR]

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        if not (scaling := config["rope_scaling"]):
            return
        multiplier, factor = keys.get(_MULTIPLIER_KEY) or 0.0, scaling.get("factor", 1)
        if scaling.get("rope_type") != "yarn" or factor < 1:
            raise not_in_transformers(keys, FACTOR)
        # It is negative where the rotated values are scaled by more than the others.
        if multiplier and not (isinstance(multiplier, float) and is_positive_real(abs(multiplier))):
            raise keys.invalid(_MULTIPLIER_KEY, "a number")
        rotated = keys.real(ATTENTION_FACTOR, 1.0) * (1 if multiplier else yarn_attention(factor))
        whole = rotated * (1 + multiplier * math.log(factor))
        strength = round((whole - 1) / (yarn_attention(factor) - 1), 5) or 0
        scaling |= {"mscale": strength, "mscale_all_dim": strength} if strength else {}
        scaling |= {} if strength and rotated == 1 else {"attention_factor": rotated}


def _implies_sigmoid(keys: Keys) -> bool:
    """llama.cpp knows GLM-4.7-Flash by its sizes, and takes any other file that names no function for DeepSeek V2."""
    return keys.get("block_count") in (47, 48) and keys.get("vocab_size") == 154880


_COUNTS = {key: name for key, name in USUAL_COUNTS.items() if name not in ("head_dim", "num_key_value_heads")}
_COUNTS |= routing.COUNTS | {"attention.kv_lora_rank": "kv_lora_rank", "rope.dimension_count": "qk_rope_head_dim"}
# Build 9222 of llama.cpp can't load a file of this architecture that has a speculative head, so none is written.
ARCHITECTURE = Architecture(
    "deepseek2",
    [WholeHeadRope(), LatentAttention(), routing.Routing(), routing.Scoring(is_implied=_implies_sigmoid)],
    counts=_COUNTS,
    reals=USUAL_REALS | routing.REALS,
    assumed=routing.ASSUMED | {"attention_bias": [False, None]},
    unused=[*routing.UNUSED, "num_key_value_heads", "qk_head_dim"],
    names={_LATENT: "attn_kv_a_mqa", **routing.NAMES}
    | {"self_attn.q_a_proj": "attn_q_a", "self_attn.q_b_proj": "attn_q_b"}
    | {"self_attn.q_a_layernorm": "attn_q_a_norm", "self_attn.kv_a_layernorm": "attn_kv_a_norm"},
    rules=rules,
    ignores_adapters_on=["attn_q", "output"],
)
# A family is this with its own fields replaced.
DECODER = routing.DECODER._replace(
    layer=layer,
    defaults={**routing.DECODER.defaults, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True},
    fallbacks={"head_dim": lambda config: config.count("qk_rope_head_dim")},
    folding=Folding(
        {**parts.folding().norms, "self_attn.q_a_layernorm": ["self_attn.q_b_proj", "self_attn.indexer.wq_b"]}
    ),
)

_INDEXER_NAMES = {"wq_b": "attn_q_b", "wk": "attn_k", "weights_proj": "proj", "k_norm": "k_norm"}
INDEXER_NAMES = {f"self_attn.indexer.{name}": f"indexer.{theirs}" for name, theirs in _INDEXER_NAMES.items()}


class _IndexerHeads(Step):
    def to_keys(self, fields: Fields, description: Description) -> None:
        if fields.count("index_head_dim") % _HADAMARD_SIZE:
            raise computes_otherwise(fields, "index_head_dim", f"needs a multiple of {_HADAMARD_SIZE}")


def indexed_architecture(name: str, multipliers: Sequence[float], *, interleaves: bool) -> Architecture:
    """`interleaves` says whether the indexer's rope pairs each value with the next one."""
    sizes = {"attention.indexer.head_count": "index_n_heads", "attention.indexer.key_length": "index_head_dim"}
    # transformers replaces the config's head_dim in these models, and takes both kinds of rope for granted.
    rope = WholeHeadRope(multipliers=multipliers, head_field="qk_rope_head_dim")
    architecture = ARCHITECTURE._replace(
        name=name,
        steps=[rope, LatentAttention(guesses_by_depth=False), _IndexerHeads(), routing.Routing(), routing.Scoring()],
        counts=_COUNTS | sizes | {INDEXED_KEY: "index_topk"},
        assumed={**ARCHITECTURE.assumed, "rope_interleave": [True], "indexer_rope_interleave": [interleaves]},
        unused=[*ARCHITECTURE.unused, "head_dim", "layer_types"],
        names={**ARCHITECTURE.names, **INDEXER_NAMES},
    )
    return routing.with_speculative_head(architecture, lambda config: [*attention(config), *indexer(config)])


def mlx_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    """mlx-lm attends as llama.cpp does."""
    by_head, *others = rules(config, number)
    yield by_head._replace(targets=["self_attn.embed_q.weight", "self_attn.unembed_out.weight"])
    yield from others


def heads_for_mlx(fields: Fields, draft: Draft) -> None:
    draft.config["num_key_value_heads"] = fields.count("num_attention_heads")
    draft.config["q_lora_rank"] = fields.count_or_zero("q_lora_rank") or None


def small_epsilon_for_mlx(fields: Fields, draft: Draft) -> None:
    if fields.real("rms_norm_eps") > LARGEST_EPSILON:
        raise mlx_differs(fields, "rms_norm_eps", "also uses that where transformers takes 1e-06")


MLX = routing.MLX._replace(steps=[MlxRope(["yarn"]), heads_for_mlx, *routing.MLX.steps], rules=mlx_rules)
