"""The modules that most families are made of, each as the tensors that it has."""

from collections.abc import Iterator, Sequence

from weightcast.families.family import COMPUTED, EXPERT, Family, Fields, Folding, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Regroup, Rule, Split

_QKV, _GATE_AND_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_MLP_NAMES = (*_GATE_AND_UP, "down_proj")


def norm(module: str, size: int) -> Spec:
    return Spec(f"{module}.weight", (size,), Role(Kind.NORM))


def linear(module: str, outputs: int, inputs: int, kind: Kind = Kind.LINEAR, fused: tuple[str, ...] = ()) -> Spec:
    return Spec(f"{module}.weight", (outputs, inputs), Role(kind, fused))


def bias(weight: Spec) -> Spec:
    outputs = weight.shape[-1 if weight.role.kind is Kind.CONV1D else 0]
    return Spec(weight.name.removesuffix("weight") + "bias", (outputs,), weight.role)


def embedding_and_head(config: Fields) -> Iterator[Spec]:
    tokens, hidden = config.counts("vocab_size", "hidden_size")
    yield linear("model.embed_tokens", tokens, hidden, Kind.EMBEDDING)
    yield norm("model.norm", hidden)
    yield linear("lm_head", tokens, hidden, Kind.HEAD)


def frame(config: Fields, second_norm: str = "post_attention_layernorm") -> list[Spec]:
    """The norm before attention, its last matrix, and the norm before the feed-forward network."""
    hidden, heads, head = config.counts("hidden_size", "num_attention_heads", "head_dim")
    return [
        norm("input_layernorm", hidden),
        linear("self_attn.o_proj", hidden, heads * head),
        norm(second_norm, hidden),
    ]


def queries_keys_values(config: Fields) -> list[Spec]:
    hidden, heads, key_heads, head = config.counts(
        "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    )
    counts = zip(_QKV, (heads, key_heads, key_heads), strict=True)
    return [linear(f"self_attn.{name}", count * head, hidden, fused=_QKV) for name, count in counts]


def head_norms(config: Fields) -> list[Spec]:
    return [norm(f"self_attn.{name}_norm", config.count("head_dim")) for name in "qk"]


def mlp(config: Fields, inner: int | None = None, module: str = "mlp", names: Sequence[str] = _MLP_NAMES) -> list[Spec]:
    """A gated feed-forward network. `names` are those of its gate, its way up and its way down."""
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size") if inner is None else inner
    inward = [linear(f"{module}.{name}", inner, hidden, fused=tuple(names[:2])) for name in names[:2]]
    return [*inward, linear(f"{module}.{names[2]}", hidden, inner)]


def experts(config: Fields, inner: int, module: str = "mlp", names: Sequence[str] = _MLP_NAMES) -> Iterator[Spec]:
    """A router, and a gated network for each of its experts."""
    count = config.count("num_local_experts")
    yield linear(f"{module}.gate", count, config.count("hidden_size"), Kind.ROUTER)
    for spec in mlp(config, inner, f"{module}.experts.{EXPERT}", names):
        yield Spec(spec.name, (count, *spec.shape), spec.role._replace(kind=Kind.EXPERT))


def stacked_experts(
    inner: int, module: str = "mlp", names: Sequence[str] = _MLP_NAMES, held: str = "mlp"
) -> list[Rule]:
    """transformers 5 holds a layer's experts in two stacks, in `held`. The first has each gate above its way up."""
    gate, up, down = (f"{module}.experts.{EXPERT}.{name}.weight" for name in names)
    return [
        Rule(f"{held}.experts.gate_up_proj", [gate, up], [Split(1, [inner, inner])]),
        Rule(f"{held}.experts.down_proj", down),
    ]


def stacks_of_experts(config: Fields) -> list[Rule]:
    """`stacked_experts` as most families have them."""
    return stacked_experts(config.count("moe_intermediate_size"))


def paired_rows(config: Fields, module: str = "self_attn") -> Iterator[Rule]:
    """transformers rotates each row of a head with the row half a head further on, and llama.cpp with the next row."""
    for name in ("q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias"):
        yield Rule(f"{module}.{name}", operations=[Regroup(0, 2, config.count("head_dim") // 2)])


def folding(attention: Sequence[str] = ("self_attn",), network: Sequence[str] = ("mlp",)) -> Folding:
    """For a layer in which the two norms of `frame` come before these modules."""
    return Folding({"input_layernorm": attention, "post_attention_layernorm": network})


# What Llama and its descendants have in common. A family is this with its own fields replaced.
DECODER = Family(
    "",
    None,
    layer=lambda config, number: [*frame(config), *queries_keys_values(config), *mlp(config)],
    outer=embedding_and_head,
    defaults={"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False},
    fallbacks={
        "head_dim": lambda config: config.count("hidden_size") // config.count("num_attention_heads"),
        "num_key_value_heads": lambda config: config.count("num_attention_heads"),
    },
    # A model that was saved without its head lacks the trunk's name.
    spellings={r"^(?=(embed_tokens|layers|norm)\.)": "model."},
    ignored={r"\.rotary_emb\.inv_freq$": COMPUTED},
)
ENCODER_TASKS = ("ForMaskedLM", "ForPreTraining", "ForQuestionAnswering", "ForMultipleChoice")
EXPERT_ALIASES = {"num_experts": "num_local_experts"}
