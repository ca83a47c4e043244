"""DeepSeek V3's layers of experts, which GLM, Kimi and others have taken over.

The first layers are dense. In the others a router scores each expert, chooses some groups and then some experts within
those, and a shared expert serves every token.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from weightcast.families import parts
from weightcast.families.family import Block, Fields, Spec
from weightcast.families.roles import Kind, Role
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import (
    SILU,
    SINGLE_FILE_REMEDY,
    Architecture,
    Description,
    Keys,
    ReadVector,
    SpeculativeHead,
    computes_otherwise,
)
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs

_BIAS, _KINDS, _DENSE_LAYERS = "mlp.gate.e_score_correction_bias", "mlp_layer_types", "first_k_dense_replace"
_FUNCTION_KEY, _DENSE_KEY = "expert_gating_func", "leading_dense_block_count"
_HEAD_NORMS = "enorm", "hnorm", "shared_head.norm"
# llama.cpp's numbers for the functions that turn a router's outputs into scores.
_FUNCTIONS = {"softmax": 1, "sigmoid": 2}

COUNTS = {"expert_count": "n_routed_experts", "expert_used_count": "num_experts_per_tok"}
COUNTS |= {"expert_feed_forward_length": "moe_intermediate_size", "expert_shared_count": "n_shared_experts"}
REALS = {"expert_weights_scale": "routed_scaling_factor"}
NAMES = {_BIAS: "exp_probs_b.bias"}
# transformers takes the last three for granted, and the makers' own code reads them.
ASSUMED: dict[str, Sequence[Any]] = {
    **SILU,
    "scoring_func": ["sigmoid"],
    "topk_method": ["noaux_tc"],
    "moe_layer_freq": [1],
}
UNUSED = ["num_nextn_predict_layers", "ep_size", "aux_loss_alpha", "seq_aux", "moe_router_dtype"]
# A family is this with its own fields replaced. A default for `mlp_layer_types` says that its class heeds that list.
DECODER = parts.DECODER._replace(
    defaults={**parts.DECODER.defaults, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True},
    aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    speculative_mark="eh_proj.weight",
    in_memory=parts.stacks_of_experts,
    folding=parts.folding(),
)


def published_fields(config: Fields) -> dict[str, Any]:
    """Without these, vLLM's DeepSeek takes the softmax, and has no place for the router's bias."""
    return {name: ASSUMED[name][0] for name in ("scoring_func", "topk_method")}


def is_dense(config: Fields, number: int) -> bool:
    kinds = _kinds(config)
    return kinds[number] != "sparse" if kinds else number < config.count_or_zero(_DENSE_LAYERS)


def feed_forward(config: Fields, number: int) -> Iterator[Spec]:
    yield from parts.mlp(config) if is_dense(config, number) else experts(config)


def experts(config: Fields) -> Iterator[Spec]:
    yield from parts.experts(config, config.count("moe_intermediate_size"))
    yield Spec(_BIAS, (config.count("n_routed_experts"),), Role(Kind.ROUTER))
    yield from shared_experts(config)


def shared_experts(config: Fields) -> list[Spec]:
    inner = config.count("moe_intermediate_size") * config.count_or_zero("n_shared_experts")
    return parts.mlp(config, inner, "mlp.shared_experts")


def with_speculative_head(architecture: Architecture, attention: Callable[[Fields], Iterable[Spec]]) -> Architecture:
    """The head is one more layer with experts, which takes a token's embedding beside the model's state before it.

    Some checkpoints also repeat the embedding and the model's head there. llama.cpp takes the model's own instead.
    """

    def head(config: Fields) -> Iterator[Block]:
        number, hidden = config.counts("num_hidden_layers", "hidden_size")
        own = [parts.linear("eh_proj", hidden, 2 * hidden), *(parts.norm(name, hidden) for name in _HEAD_NORMS)]
        yield Block(number, f"{config.family.layer_prefix}{number}.", [*attention(config), *experts(config), *own])

    names = {name: "nextn." + name.replace(".", "_") for name in ("eh_proj", *_HEAD_NORMS)}
    return architecture._replace(
        names={**architecture.names, **names},
        speculative=SpeculativeHead(head, is_run=True, field="num_nextn_predict_layers"),
    )


def _kinds(config: Fields) -> list[Any] | None:
    return config.per_layer(_KINDS, is_lenient=True) if _KINDS in config.family.defaults else None


class Scoring(NamedTuple):
    """The function that turns a router's outputs into scores."""

    function: str = "sigmoid"
    # Whether llama.cpp takes this function for a file that names none.
    is_implied: Callable[[Keys], bool] = lambda keys: True

    def to_keys(self, fields: Fields, description: Description) -> None:
        description.keys[_FUNCTION_KEY] = U32(_FUNCTIONS[self.function])

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        named = keys.get(_FUNCTION_KEY)
        if named != _FUNCTIONS[self.function] and (named or not self.is_implied(keys)):
            cause = f"the file's routers don't use the {self.function}, as those of a {config['model_type']} model do"
            raise UnsupportedError(cause, SINGLE_FILE_REMEDY)


class Groups:
    """How a router chooses among groups of experts, and weighs those that it has chosen."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        experts, used, groups, chosen = fields.counts(
            "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group"
        )
        if experts % groups or experts < 2 * groups:
            raise fields.invalid("n_group", "a divisor of the number of experts that leaves two or more in each group")
        if chosen > groups or used > chosen * experts // groups:
            raise fields.invalid("topk_group", f"at most n_group, and enough groups to hold {used} experts")
        if chosen == groups:
            # This is the same choice, and llama.cpp aborts on the other way to say it.
            groups = chosen = 1
        description.keys |= {"expert_group_count": U32(groups), "expert_group_used_count": U32(chosen)}
        description.keys["expert_weights_norm"] = bool(fields.get("norm_topk_prob"))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["n_group"] = keys.count_or_zero("expert_group_count") or 1
        config["topk_group"] = keys.count_or_zero("expert_group_used_count") or 1
        config["norm_topk_prob"] = bool(keys.get("expert_weights_norm"))


class Routing(Groups):
    """Also says how many layers are dense."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        super().to_keys(fields, description)
        dense = fields.count_or_zero(_DENSE_LAYERS)
        if kinds := _kinds(fields):
            dense = [*kinds, "sparse"].index("sparse")
            if any(kind != "sparse" for kind in kinds[dense:]):
                raise computes_otherwise(fields, _KINDS, "has dense layers only before the first one with experts")
        description.keys[_DENSE_KEY] = U32(dense)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        super().to_fields(keys, read_vector, config)
        config[_DENSE_LAYERS] = keys.count_or_zero(_DENSE_KEY)
        config["num_nextn_predict_layers"] = 0


def groups_for_mlx(fields: Fields, draft: Draft) -> None:
    if fields.count("num_experts_per_tok") == 1 and fields.get("norm_topk_prob"):
        raise mlx_differs(fields, "norm_topk_prob", "never normalises the weight of a single expert")
    if fields.count("n_group") == fields.count("topk_group"):
        draft.config.update(n_group=1, topk_group=1)


def routing_for_mlx(fields: Fields, draft: Draft) -> None:
    groups_for_mlx(fields, draft)
    if not fields.get("n_shared_experts"):
        raise mlx_differs(fields, "n_shared_experts", "needs a shared expert")
    dense = [is_dense(fields, number) for number in range(fields.count("num_hidden_layers"))]
    if dense != sorted(dense, reverse=True):
        raise mlx_differs(fields, _KINDS, "has dense layers only before the first one with experts")
    draft.config[_DENSE_LAYERS] = sum(dense)


MLX = MlxLayout([routing_for_mlx], needs_head=True, dense=("mlp.gate",), uncast=("e_score_correction_bias",))
