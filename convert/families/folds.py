"""Where a layer's function is kept if some matrices' columns are scaled, and whatever makes their inputs is divided.

A family's `Folding` says which norms feed which modules. The rest follows from transformers' usual names for the parts
of a module. A module that has a matrix of any other name is left alone.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from weightcast.families.family import Fields, Folding, Spec
from weightcast.families.roles import Kind

# The parts that read their module's input, routers among them, and those that read what the module has made of it.
_INWARD = re.compile(
    r"([qkv]|qkv|q_a|[fg]_a|b|gate|up|gate_up|weights)_proj|kv_a_proj_with_mqa|in_proj(_\w+)?|c_attn|c_fc|Wqkv|Wi|wk"
    r"|w1|w3|input_linear|gate|shared_expert_gate|router(\.layer)?"
)
_INNER = re.compile(r"(o|out|down|c|q_b|kv_b|[fg]_b)_proj|Wo|wq_b|w2|output_linear|(\w+_)?conv(1d)?")
# The matrices whose last rows are attention's values. Those in `_WITH_QUERIES` have the queries and keys before them.
_WITH_QUERIES = ("qkv_proj", "c_attn", "Wqkv")
_VALUES = ("v_proj", *_WITH_QUERIES)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "c_proj", "Wo")
# The matrices whose last rows are multiplied by a gate, each with the gate's matrix and the product's reader.
_GATED = {
    "up_proj": ("gate_proj", "down_proj"),
    "w3": ("w1", "w2"),
    "gate_up_proj": ("gate_up_proj", "down_proj"),
    "input_linear": ("input_linear", "output_linear"),
    "Wi": ("Wi", "Wo"),
}


class Fold(NamedTuple):
    """The readers' columns are multiplied by scales. The last outputs of the maker, and of its bias, are divided."""

    maker: Spec
    bias: Spec | None
    readers: Sequence[Spec]
    # How many outputs those are. With fewer than the readers have inputs, heads of this size share them in groups.
    outputs: int
    head: int = 1

    @property
    def is_norm(self) -> bool:
        return self.maker.role.kind is Kind.NORM

    @property
    def feeds_attention(self) -> bool:
        return any(_leaf(reader) in _VALUES for reader in self.readers)


def inputs_of(spec: Spec) -> int:
    return spec.shape[0 if spec.role.kind is Kind.CONV1D else -1]


def folds_in(specs: Sequence[Spec], config: Fields) -> list[Fold]:
    """Those of one layer."""
    folding = config.family.folding
    if folding is None:
        return []
    named = {spec.name: spec for spec in specs}
    weights = {_module(spec): spec for spec in specs if not spec.name.endswith("bias")}
    found = [*_after_norms(weights, folding), *_after_gates(weights)]
    found += _after_values(weights, config) if folding.has_plain_values else ()
    return [
        fold._replace(bias=named.get(f"{_module(fold.maker)}.bias"))
        for fold in found
        if all(spec.shape[-1] and not spec.name.startswith(folding.untouched) for spec in (fold.maker, *fold.readers))
    ]


def _module(spec: Spec) -> str:
    return spec.name.removesuffix(".weight")


def _leaf(spec: Spec) -> str:
    return re.split(r"(?<!router)\.", _module(spec))[-1]


def _outputs_of(spec: Spec) -> int:
    return spec.shape[-1 if spec.role.kind is Kind.CONV1D else -2]


def _after_norms(weights: Mapping[str, Spec], folding: Folding) -> Iterator[Fold]:
    for name, modules in folding.norms.items():
        if norm := weights.get(name):
            parents = tuple(f"{module}." for module in modules)
            parts = [spec for module, spec in weights.items() if module.startswith(parents) and len(spec.shape) > 1]
            readers = [spec for spec in parts if not _INNER.fullmatch(_leaf(spec))]
            if all(_INWARD.fullmatch(_leaf(spec)) for spec in readers):
                readers += [weights[module] for module in modules if module in weights]
                if readers and all(norm.shape == (inputs_of(spec),) for spec in readers):
                    yield Fold(norm, None, readers, norm.shape[0])


def _after_gates(weights: Mapping[str, Spec]) -> Iterator[Fold]:
    """Without a gate, the activation itself lies between the two matrices, and no scale passes through it."""
    for module, maker in weights.items():
        parent, _, leaf = module.rpartition(".")
        if leaf in _GATED and all(f"{parent}.{each}" in weights for each in _GATED[leaf]):
            reader = weights[f"{parent}.{_GATED[leaf][1]}"]
            yield Fold(maker, None, [reader], inputs_of(reader))


def _after_values(weights: Mapping[str, Spec], config: Fields) -> Iterator[Fold]:
    for module, maker in weights.items():
        parent, _, leaf = module.rpartition(".")
        readers = [weights[name] for each in _ATTENTION_OUTPUTS if (name := f"{parent}.{each}") in weights]
        if leaf in _VALUES and readers:
            inputs, outputs = inputs_of(readers[0]), _outputs_of(maker)
            outputs = (outputs - inputs) // 2 if leaf in _WITH_QUERIES else outputs
            head = 1 if outputs == inputs else inputs // config.count("num_attention_heads")
            if outputs and inputs % outputs == outputs % head == 0:
                yield Fold(maker, None, readers, outputs, head)
