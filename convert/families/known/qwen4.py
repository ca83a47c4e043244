"""Qwen4 with experts, and its experimental forerunner. Only releases of llama.cpp after build 9222 run them.

They differ from Qwen3.5 in three things. Several residual streams are mixed before each part of a layer, in place of a
norm. An indexer chooses what full attention sees. And one layer adds embeddings of n-grams, from a huge hashed table.
"""

from collections.abc import Iterator
from functools import cache
from itertools import count, islice
from math import gcd, isqrt
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL
from weightcast.families.family import Fields, Spec
from weightcast.families.known import qwen3_5
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Add, Inverse, Rule, Split, Unflatten
from weightcast.families.settings import Settings
from weightcast.formats.common import limits
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.metadata import I32, U32, Array
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import (
    Description,
    InKey,
    Keys,
    NeedsNewerBuild,
    ReadVector,
    SpeculativeHead,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.layout import layout_of
from weightcast.runtimes.llama_cpp.settings.attention import INDEXED_KEY

_MIXERS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn"}
_LAST_MIXER = "model.hyper_connection_mixer"
_MIXER_PARTS = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_MIXER_PARTS |= {"block_inject_weight": "inject"}
_NAMES = {
    f"{module}.{part}": f"{own}_{own_part}"
    for module, own in {**_MIXERS, _LAST_MIXER: "output_hc"}.items()
    for part, own_part in _MIXER_PARTS.items()
}
_NAMES |= {f"self_attn.indexer.{name}_layernorm": f"indexer.{name}_norm" for name in "qk"}
_NAMES |= {f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")}
_NAMES |= {f"ple.norm_{name}": f"ple_norm_{name}" for name in ("key", "query", "conv")}
_RATIOS_KEY, _RATIO = "attention.compress_ratios", "indexer_compress_ratio"
_LAYERS_KEY, _ROW_KEY, _END_KEY = "ple.layers", "embedding_length_per_layer_input", "ple.eos_token_id"
_SIZES_KEY, _PICTURE_KEY = "ple.head_vocab_sizes", "ple.image_token_id"
_MULTIPLIERS_KEY, _OFFSETS_KEY = "ple.layer_multipliers", "ple.head_offsets"
_TABLE_COUNTS = {"ple.ngram_size": "ngram_size", "ple.heads_per_ngram": "heads_per_ngram"}
_TABLE_COUNTS |= {"ple.conv_kernel": "ple_conv_kernel_size"}
# llama.cpp does not read this. It serves the way back.
_DIVISOR_KEY, _DIVISOR = "transformers.make_ngram_vocab_size_divisible_by", "make_ngram_vocab_size_divisible_by"
# llama.cpp's limits.
_LONGEST_NGRAM, _MOST_HASHES, _MOST_ROWS = 8, 64, 2**31 - 1


def _mixer(config: Fields, module: str) -> Iterator[Spec]:
    streams, hidden, rank = config.counts("hc_count", "hidden_size", "hc_lowrank")
    yield parts.norm(f"{module}.hc_norm", streams * hidden)
    yield parts.linear(f"{module}.input_mix_weight_down", rank, streams * hidden, Kind.OTHER)
    yield parts.linear(f"{module}.input_mix_weight_up", streams * hidden, rank, Kind.OTHER)
    if module != _LAST_MIXER:
        yield parts.linear(f"{module}.block_inject_weight", streams, streams * hidden, Kind.OTHER)


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    kind, hidden = qwen3_5.kind_of_layer(config, number), config.count("hidden_size")
    yield from (spec for spec in qwen3_5.attention(config, kind) if not spec.name.endswith("_layernorm.weight"))
    yield from (*qwen3_5.experts(config), *(spec for module in _MIXERS for spec in _mixer(config, module)))
    if kind == FULL and config.get("indexer_n_heads"):
        heads, head = config.counts("indexer_n_heads", "indexer_head_dim")
        yield parts.linear("self_attn.indexer.index_qk_proj", (heads + 1) * head, hidden, Kind.OTHER)
        yield from (parts.norm(f"self_attn.indexer.{name}_layernorm", head) for name in "qk")
    if number in _layers_with_tables(config):
        streams, width, kernel = config.counts("hc_count", "ple_embed_dim", "ple_conv_kernel_size")
        yield parts.linear("ple.key_proj", streams * hidden, width, Kind.OTHER)
        yield parts.linear("ple.value_proj", hidden, width, Kind.OTHER)
        yield from (parts.norm(f"ple.norm_{name}", streams * hidden) for name in ("key", "query", "conv"))
        yield Spec("ple.conv1d.weight", (streams * hidden, 1, kernel), Role(Kind.OTHER))


def _outer(config: Fields) -> Iterator[Spec]:
    embedding, _, head = parts.embedding_and_head(config)
    yield from (embedding, *_mixer(config, _LAST_MIXER), head)
    # GGUF has the table outside the layers. llama.cpp takes only one, so those of further layers are not described.
    yield from _shards(config)


def _layers_with_tables(config: Fields) -> list[int]:
    numbers, layers = config.get("ple_layer_ids") or [], config.count("num_hidden_layers")
    if not (isinstance(numbers, list) and all(isinstance(each, int) and 0 < each <= layers for each in numbers)):
        raise config.invalid("ple_layer_ids", f"a list of numbers from 1 to {layers}")
    return sorted({number - 1 for number in numbers})


def _table_prefix(config: Fields) -> str | None:
    return next((f"model.layers.{number}.ple.ple_embedding." for number in _layers_with_tables(config)), None)


def _hashes(config: Fields) -> int:
    """Each length of n-grams, from two tokens on, has several hashes."""
    hashes = (config.count("ngram_size") - 1) * config.count("heads_per_ngram")
    if not 0 < hashes <= _MOST_HASHES or config.count("ngram_size") > _LONGEST_NGRAM:
        expected = f"from 2 to {_LONGEST_NGRAM}, with at most {_MOST_HASHES} heads in all"
        raise config.invalid("ngram_size", expected)
    return hashes


@cache
def _primes(start: int, amount: int) -> tuple[int, ...]:
    """Each hash has a prime number of the table's rows."""
    primes = (each for each in count(max(start, 2)) if all(each % factor for factor in range(2, isqrt(each) + 1)))
    return tuple(islice(primes, amount))


def _shards(config: Fields) -> list[Spec]:
    """Files have the table in pieces of equal length, of which the last may be shorter."""
    if (prefix := _table_prefix(config)) is None:
        return []
    divisor, hashes = config.count(_DIVISOR), _hashes(config)
    rows = -(-sum(_primes(config.count("ngram_vocab_size_base"), hashes)) // divisor) * divisor
    limits.TENSORS.enforce(shards := config.count("split_ngram_parts"))
    length, row = -(-rows // shards), config.count("ple_embed_dim") // hashes
    return [
        parts.linear(f"{prefix}ngram_embedding.shard_{number}", min(length, rows - start), row, Kind.OTHER)
        for number, start in enumerate(range(0, rows, length))
    ]


def _cut_into(shards: list[Spec]) -> tuple[list[str], Split]:
    return [shard.name for shard in shards], Split(0, [shard.shape[0] for shard in shards])


def _in_memory(config: Fields) -> Iterator[Rule]:
    yield from parts.stacks_of_experts(config)
    if shards := _shards(config):
        names, split = _cut_into(shards)
        yield Rule(f"{_table_prefix(config)}ngram_embedding.weight", names, [split])


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from _QWEN3_5.rules(config, number)
    yield from (Rule(f"{name}.weight", operations=[Add(1.0)]) for name in _NAMES if "norm" in name)
    heads, head = config.counts("indexer_n_heads", "indexer_head_dim")
    halves = [f"indexer.{name}_proj.weight" for name in "qk"]
    yield Rule("self_attn.indexer.index_qk_proj.weight", halves, [Split(0, [heads * head, head])])
    yield Rule("ple.conv1d.weight", "ple_conv1d.weight", [Inverse(Unflatten(1, 1))])
    if number is None and (shards := _shards(config)):
        names, split = _cut_into(shards)
        yield Rule(names, "per_layer_token_embd.weight", [Inverse(split)])


def _in_keys(config: Fields) -> Iterator[InKey]:
    if (prefix := _table_prefix(config)) is None:
        return
    for key, name, length in (
        (_MULTIPLIERS_KEY, "layer_multipliers", config.count("ngram_size")),
        (_OFFSETS_KEY, "ngram_heads_offsets", _hashes(config)),
        (_SIZES_KEY, "ngram_heads_vocab_sizes", _hashes(config)),
    ):
        yield InKey(f"qwen4exp.{key}", prefix + name, (length,), DType.I64)


class _Indexer:
    def to_keys(self, fields: Fields, description: Description) -> None:
        if fields.count("hc_count") == 1:
            raise fields.invalid("hc_count", "at least 2")
        if (ratio := fields.count(_RATIO)) == 1 or fields.count("indexer_budget") % ratio:
            raise computes_otherwise(fields, _RATIO, "needs a divisor of the indexer's budget that is at least 2")
        kinds = (qwen3_5.kind_of_layer(fields, number) for number in range(fields.count("num_hidden_layers")))
        description.keys[_RATIOS_KEY] = Array(I32, [ratio * (kind == FULL) for kind in kinds])

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config[_RATIO] = keys.count(_RATIOS_KEY)


class _Table:
    def to_keys(self, fields: Fields, description: Description) -> None:
        if not (layers := _layers_with_tables(fields)):
            return
        if len(layers) > 1 or qwen3_5.kind_of_layer(fields, layers[0]) == FULL:
            raise computes_otherwise(fields, "ple_layer_ids", "has n-grams in only one layer, of linear attention")
        if fields.count("ple_embed_dim") != fields.count("hidden_size"):
            raise computes_otherwise(fields, "ple_embed_dim", "takes the hidden size")
        if sum(shard.shape[0] for shard in _shards(fields)) > _MOST_ROWS:
            raise computes_otherwise(fields, "ngram_vocab_size_base", f"takes at most {_MOST_ROWS:,} rows in all")
        counts = {**_TABLE_COUNTS, _DIVISOR_KEY: _DIVISOR}
        description.keys |= {key: U32(fields.count(name)) for key, name in counts.items()}
        description.keys[_LAYERS_KEY] = Array(I32, layers)
        description.keys[_ROW_KEY] = U32(fields.count("ple_embed_dim") // _hashes(fields))
        # No n-gram reaches back beyond this token. Trainers may name another at the top, which the model does not use.
        own = Settings(fields.whole.get("text_config") or fields.whole, CONFIG_NAME)
        if isinstance(ends := own.get("eos_token_id"), list):
            own = Settings({"eos_token_id": next(iter(ends), None)}, CONFIG_NAME)
        description.keys[_END_KEY] = U32(own.get("eos_token_id") != 0 and own.count("eos_token_id"))
        if picture := fields.count_or_zero("image_token_id"):
            description.keys[_PICTURE_KEY] = U32(picture)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        if not (layers := keys.get(_LAYERS_KEY)):
            return
        if not (isinstance(layers, list) and len(layers) == 1 and isinstance(layers[0], int)):
            raise not_in_transformers(keys, _LAYERS_KEY)
        if not (isinstance(sizes := keys.get(_SIZES_KEY), list) and sizes):
            raise keys.invalid(_SIZES_KEY, "a list of whole numbers")
        config |= {name: keys.count(key) for key, name in _TABLE_COUNTS.items()}
        config |= {"ple_layer_ids": [layers[0] + 1], "ngram_vocab_size_base": sizes[0]}
        config |= {_DIVISOR: (divisor := keys.count(_DIVISOR_KEY, 128)), "split_ngram_parts": gcd(divisor, 128)}
        config["eos_token_id"] = keys.count_or_zero(_END_KEY)
        # The first two become tensors. The rows' length follows from the width, and a text model has no pictures.
        for key in (_MULTIPLIERS_KEY, _OFFSETS_KEY, _ROW_KEY, _PICTURE_KEY):
            keys.get(key)


_QWEN3_5 = layout_of(qwen3_5.MOE)
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048, _RATIO: 4}
_TABLE = {"ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4, "ngram_vocab_size_base": 20_000_000}
_TABLE |= {_DIVISOR: 128, "split_ngram_parts": 512}
# The seed only makes the hashes' multipliers, which a checkpoint has. The last three are for the speculative head.
_UNUSED = "ple_embed_dim", "number_of_conv_states", "seed", "mtp", "num_mtp_layers", "mtp_layer_types"
_EXPERIMENTAL = qwen3_5.MOE._replace(
    model_type="qwen4_exp_text",
    model_class="Qwen4ExpForCausalLM",
    layer=_layer,
    outer=_outer,
    defaults={**qwen3_5.MOE.defaults, **_TABLE, "num_experts": 512, "num_experts_per_tok": 10}
    | {"partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320, "output_gate_type": "silu"},
    fallbacks={**qwen3_5.MOE.fallbacks, "ple_embed_dim": lambda config: config.count("hidden_size")},
    spellings={**qwen3_5.MOE.spellings, r"^(?=hyper_connection_mixer\.)": "model."},
    in_memory=_in_memory,
    folding=None,
    layouts=[
        _QWEN3_5._replace(
            name="qwen4exp",
            steps=[*_QWEN3_5.steps, _Indexer(), _Table(), NeedsNewerBuild("qwen4exp")],
            counts={**_QWEN3_5.counts, "hyper_connection.count": "hc_count", "hyper_connection.low_rank": "hc_lowrank"}
            | {"attention.indexer.head_count": "indexer_n_heads", "attention.indexer.key_length": "indexer_head_dim"}
            | {INDEXED_KEY: "indexer_budget"},
            assumed={**_QWEN3_5.assumed, "output_gate_type": ["sigmoid"], "indexer_kv_heads": [1]},
            unused=[*_QWEN3_5.unused, *_TABLE, *_UNUSED],
            names={**_QWEN3_5.names, **_NAMES},
            rules=_rules,
            unquantized=["indexer."],
            in_keys=_in_keys,
            speculative=SpeculativeHead(),
        )
    ],
)
_MOE = _EXPERIMENTAL._replace(
    model_type="qwen4_moe_text", model_class="Qwen4MoeForCausalLM", defaults={**_EXPERIMENTAL.defaults, **_INDEXER}
)

FAMILIES = (_EXPERIMENTAL, _MOE, qwen3_5.with_vision(_EXPERIMENTAL), qwen3_5.with_vision(_MOE))
