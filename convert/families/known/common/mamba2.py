"""The mixer of Mamba 2, which Granite 4, Nemotron-H and Falcon-H1 share. Each has its own names for its settings."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, NegatedExponential, Rule, Unflatten
from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import Description, Keys, ReadVector, computes_otherwise, not_in_transformers
from weightcast.runtimes.llama_cpp.settings.recurrent import ensure_convolves
from weightcast.runtimes.mlx.record import Draft

INNER_KEY = "ssm.inner_size"
# JSON has no infinity, so some configs have a number that no time step reaches.
_UNREACHED = 1e20
# Granite and Falcon-H1 have these defaults.
DEFAULTS = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2}
DEFAULTS |= {"mamba_conv_bias": True}


def expanded_width(config: Fields) -> int:
    return config.count("mamba_expand") * config.count("hidden_size")


def limits_steps(bounds: object) -> bool:
    match bounds:
        case None | [0, {"__float__": "Infinity"}]:
            return False
        case [0, int(highest) | float(highest)]:
            return highest < _UNREACHED
    return True


class Mamba2(NamedTuple):
    """The mixer's tensors and rules, and the step for its keys. Most attributes name a field of the config."""

    # The width of all its heads together.
    inner: Callable[[Fields], int]
    module: str = "mamba"
    heads: str = "mamba_n_heads"
    head: str = "mamba_d_head"
    groups: str = "mamba_n_groups"
    state: str = "mamba_d_state"
    kernel: str = "mamba_d_conv"
    convolution_bias: str = "mamba_conv_bias"
    inward_bias: str = "mamba_proj_bias"
    outward_bias: str = "mamba_proj_bias"
    # Where the norm is optional, the field that turns it on.
    norm_switch: str | None = None

    @property
    def counts(self) -> dict[str, str]:
        sizes = {"conv_kernel": self.kernel, "state_size": self.state}
        sizes |= {"group_count": self.groups, "time_step_rank": self.heads}
        return {f"ssm.{key}": name for key, name in sizes.items()}

    @property
    def names(self) -> dict[str, str]:
        names = {"in_proj": "ssm_in", "conv1d": "ssm_conv1d", "dt_bias": "ssm_dt.bias", "A_log": "ssm_a", "D": "ssm_d"}
        names |= {"norm": "ssm_norm", "out_proj": "ssm_out"}
        return {f"{self.module}.{name}": theirs for name, theirs in names.items()}

    def inward_rows(self, config: Fields) -> list[int]:
        """The first matrix gives the gate, the values, B, C and the time steps, in that order."""
        inner, states = self.inner(config), config.count(self.groups) * config.count(self.state)
        return [inner, inner, states, states, config.count(self.heads)]

    def _channels(self, config: Fields) -> int:
        """The values, B and C pass through the convolution."""
        return sum(self.inward_rows(config)[1:4])

    def tensors(self, config: Fields) -> Iterator[Spec]:
        module, inner, role = self.module, self.inner(config), Role(Kind.MIXER)
        hidden, heads, kernel = config.counts("hidden_size", self.heads, self.kernel)
        weights = (
            (parts.linear(f"{module}.in_proj", sum(self.inward_rows(config)), hidden, Kind.MIXER), self.inward_bias),
            (Spec(f"{module}.conv1d.weight", (self._channels(config), 1, kernel), role), self.convolution_bias),
            (parts.linear(f"{module}.out_proj", hidden, inner, Kind.MIXER), self.outward_bias),
        )
        for weight, switch in weights:
            yield from (weight, parts.bias(weight)) if config.get(switch) else (weight,)
        yield from (Spec(f"{module}.{name}", (heads,), role) for name in ("dt_bias", "A_log", "D"))
        if self.norm_switch is None or config.get(self.norm_switch):
            yield parts.norm(f"{module}.norm", inner)

    def rules(self, config: Fields) -> Iterator[Rule]:
        as_column = Unflatten(0, config.count(self.heads))
        yield Rule(f"{self.module}.conv1d.weight", operations=[Inverse(Unflatten(1, 1))])
        yield Rule(f"{self.module}.A_log", operations=[NegatedExponential(), as_column])
        yield Rule(f"{self.module}.D", operations=[as_column])
        yield Rule(f"{self.module}.norm.weight", operations=[Unflatten(0, config.count(self.groups))])

    def for_mlx(self, fields: Fields, draft: Draft) -> None:
        inner, heads = self.inner(fields), fields.count(self.heads)
        if inner % heads or fields.get(self.head, "auto") not in ("auto", inner // heads):
            raise fields.invalid(self.heads, f"the mixer's width of {inner} over {self.head}")
        draft.config[self.head] = inner // heads
        # Where a config has no limit, mlx-lm takes one of its own for Granite.
        draft.config["time_step_limit"] = fields.get("time_step_limit") or [0.0, {"__float__": "Infinity"}]

    def to_keys(self, fields: Fields, description: Description) -> None:
        inner, (heads, groups, state) = self.inner(fields), fields.counts(self.heads, self.groups, self.state)
        if inner % heads or fields.get(self.head, "auto") not in ("auto", inner // heads):
            raise fields.invalid(self.heads, f"the mixer's width of {inner} over {self.head}")
        if heads % groups:
            raise fields.invalid(self.groups, f"a divisor of the mixer's {heads} heads")
        if inner % state:
            raise computes_otherwise(fields, self.state, f"needs a divisor of the mixer's width of {inner}")
        ensure_convolves(fields, self.kernel)
        if limits_steps(fields.get("time_step_limit")):
            raise computes_otherwise(fields, "time_step_limit", "never limits the time steps")
        for name in (self.inward_bias, self.outward_bias):
            if fields.get(name):
                raise computes_otherwise(fields, name, "gives the mixer's matrices no bias")
        description.keys[INNER_KEY] = U32(inner)
        if not fields.get(self.convolution_bias):
            # llama.cpp loads a file without these, and then crashes.
            blocks = (block for block in fields.blocks() if any(spec.name.endswith(".A_log") for spec in block.specs))
            limits.TENSORS.enforce(channels := self._channels(fields))
            description.vectors |= {f"blk.{block.number}.ssm_conv1d.bias": [0.0] * channels for block in blocks}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config[self.head], rest = divmod(keys.count(INNER_KEY), config[self.heads])
        if rest or config[self.heads] % config[self.groups]:
            raise not_in_transformers(keys, INNER_KEY if rest else "ssm.group_count")
        config[self.convolution_bias] = True
