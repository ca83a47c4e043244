"""The steps that several families need, between a config of transformers and one that mlx-lm reads rightly."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightcast.families.attention import (
    FULL,
    SLIDING,
    ensure_base_not_lost,
    listed_kind,
    longrope_attention,
    pattern,
    yarn_attention,
)
from weightcast.families.family import Fields
from weightcast.families.settings import Settings, is_positive_real
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.remarks import warning
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.mlx.record import NOT_IN_MLX_REMEDY, Draft, mlx_differs

SCALINGS = ("linear", "dynamic", "yarn", "llama3", "longrope")
# These place the tokens of a picture, and change nothing for text.
PICTURE_ROPE_FIELDS = ("mrope_section", "mrope_interleaved")
_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"


@dataclass(frozen=True)
class MlxRope:
    """Most of mlx-lm's models read rope as transformers 4 spells it, and some as 5 does, so both are written."""

    # The kinds of scaling that mlx-lm applies in this family.
    types: Sequence[str] = SCALINGS
    # Older names for them.
    spellings: Mapping[str, str] = field(default_factory=lambda: {"mrope": "default"})
    may_be_partial: bool = False
    # Whether the layers with a sliding window have a base of their own, and no scaling.
    has_local_base: bool = False
    # Further fields of the section that mlx-lm insists on, with their usual values.
    reads: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, fields: Fields, draft: Draft) -> None:
        both, older = fields.within("rope_parameters"), fields.section("rope_scaling")
        given = {**both.section(FULL), **older} if self.has_local_base else older or fields.section("rope_parameters")
        rope = Settings(given, CONFIG_NAME, "rope_scaling." if older else "rope_parameters.")
        base = rope.real("rope_theta", fields.real("rope_theta"))
        if older and not self.has_local_base:
            ensure_base_not_lost(both, base)
        written = {**given, **self._scaling(rope, fields, draft), "rope_theta": base}
        written |= {name: rope.get(name) or usual for name, usual in self.reads.items()}
        share = rope.real(_SHARE, fields.real(_SHARE, 1.0))
        if self.may_be_partial:
            draft.config[_SHARE] = written[_SHARE] = share
        elif share != 1:
            raise mlx_differs(rope if rope.get(_SHARE) else fields, _SHARE, "rotates the whole of each head")
        harmless = (*PICTURE_ROPE_FIELDS, "max_position_embeddings", "finetuned", "attn_factor")
        if unknown := [name for name, value in rope.unread().items() if value is not None and name not in harmless]:
            raise mlx_differs(rope, unknown[0], "has no such setting")
        written = {name: value for name, value in written.items() if value is not None}
        scaling = None if written["rope_type"] == "default" else written
        draft.config.update(rope_theta=base, rope_scaling=scaling, rope_parameters=written)
        if self.has_local_base:
            local = both.within(SLIDING)
            if local.get("rope_type", local.get("type", "default")) != "default":
                raise mlx_differs(local, "rope_type", "never scales the layers with a sliding window")
            base = local.real("rope_theta", fields.real("rope_local_base_freq"))
            sections = {FULL: written, SLIDING: {"rope_type": "default", "rope_theta": base}}
            draft.config.update(rope_local_base_freq=base, rope_parameters=sections)

    def _scaling(self, rope: Settings, fields: Fields, draft: Draft) -> dict[str, Any]:
        older, newer = rope.get("type"), rope.get("rope_type")
        kind = self.spellings.get(kind := str(newer or older or "default"), kind)
        if kind not in ("default", *self.types):
            instead = (
                f"scales this family only by {', '.join(self.types)}" if self.types else "never scales this family"
            )
            raise mlx_differs(rope, "rope_type" if newer else "type", instead)
        length = fields.count("max_position_embeddings")
        # A value at the top of the config wins, as it does in transformers.
        original = fields.count(_ORIGINAL, rope.count(_ORIGINAL, length))
        written: dict[str, Any] = {"rope_type": kind} | ({"type": kind} if older or kind == "longrope" else {})
        if kind in ("linear", "dynamic", "llama3"):
            written["factor"] = rope.real("factor")
        if kind == "llama3":
            written |= {name: rope.real(name) for name in ("low_freq_factor", "high_freq_factor")}
        elif kind == "yarn":
            written |= _yarn(rope, rope.real("factor", length / original), draft)
        elif kind == "longrope":
            _ensure_longrope_suits(rope, length, original, draft)
        return written | ({_ORIGINAL: original} if self.reads or kind in ("llama3", "yarn", "longrope") else {})


def _yarn(rope: Settings, factor: float, draft: Draft) -> dict[str, Any]:
    """mlx-lm knows no attention_factor, and heeds an mscale that stands alone. So mscale is set to give the factor."""
    if factor < 1:
        raise rope.invalid("factor", "at least 1")
    if rope.get("extrapolation_factor") not in (None, 1):
        raise mlx_differs(rope, "extrapolation_factor", "always takes 1")
    if rope.get("truncate") is False:
        text = "mlx-lm rounds yarn's range all the same, so its results drift from transformers' as a text gets longer."
        draft.remarks.append(warning("rope-approximated", f"{rope.describe('truncate')}. {text}"))
    own, whole = (rope.real(name) if rope.get(name) else 0 for name in ("mscale", "mscale_all_dim"))
    divisor = yarn_attention(factor, whole)
    implied = yarn_attention(factor, own) / divisor if own and whole else yarn_attention(factor)
    wanted = rope.real("attention_factor", implied)
    written = {"factor": factor, "beta_fast": rope.real("beta_fast", 32), "beta_slow": rope.real("beta_slow", 1)}
    if math.isclose(wanted, yarn_attention(factor, own or 1) / divisor):
        return written | {"mscale": own or None}
    if factor == 1:
        raise mlx_differs(rope, "attention_factor", "takes 1 where the factor is 1")
    return written | {"attention_factor": wanted, "mscale": (wanted * divisor - 1) / (yarn_attention(factor) - 1)}


def _ensure_longrope_suits(rope: Settings, length: int, original: int, draft: Draft) -> None:
    for name in ("short_factor", "long_factor"):
        if not (isinstance(divisors := rope.get(name), list) and all(map(is_positive_real, divisors))):
            raise rope.invalid(name, "a list of positive numbers")
    wanted = rope.real("attention_factor", longrope_attention(rope.real("factor", length / original), original))
    if not math.isclose(wanted, longrope_attention(length / original, original), rel_tol=1e-6):
        name = "attention_factor" if rope.get("attention_factor") else "factor"
        raise mlx_differs(rope, name, "works that out from the two lengths of context")
    if rope.get("short_factor") != rope.get("long_factor"):
        text = "With 'longrope' scaling, mlx-lm always takes the long factors, so its results differ from transformers'"
        draft.remarks.append(warning("rope-approximated", f"{text} for texts of up to {original:,} tokens."))


@dataclass(frozen=True)
class MlxWindow:
    """mlx-lm lets every layer see the whole text. That is right until a text outgrows the window."""

    # The field that turns the window on, where the model has one.
    switch: str | None = None
    # Whether it does give a window to the layers that `layer_types` names, so long as some layer has none.
    heeds_kinds: bool = False

    def __call__(self, fields: Fields, draft: Draft) -> None:
        kinds = {listed_kind(fields, number) for number in range(fields.count("num_hidden_layers"))}
        if not kinds <= {None, FULL, SLIDING}:
            raise mlx_differs(fields, "layer_types", "knows only full and sliding attention in this family")
        is_on = not self.switch or fields.get(self.switch) or (self.heeds_kinds and SLIDING in kinds)
        window = fields.count_or_zero("sliding_window") if is_on else 0
        if window and self.heeds_kinds and kinds == {FULL, SLIDING}:
            return
        if self.heeds_kinds and SLIDING in kinds:
            del draft.config["layer_types"]
        if 0 < window < fields.count("max_position_embeddings") and kinds != {FULL}:
            text = f"mlx-lm ignores the model's sliding window, so its results are wrong beyond {window:,} tokens."
            draft.remarks.append(warning("window-ignored", text, window=window))


@dataclass(frozen=True)
class MlxLayers:
    """For a mix of full attention and one other kind of layer, of which mlx-lm needs both."""

    # Where a config lists no kinds, every `period`-th layer has full attention. Or else this tells a layer's kind.
    period: int | Callable[[Fields, int], str]
    other: str = SLIDING
    # The field that has the period, where mlx-lm reads that in place of the list.
    period_field: str | None = None

    def __call__(self, fields: Fields, draft: Draft) -> None:
        layers = fields.count("num_hidden_layers")
        if callable(self.period):
            kinds = [self.period(fields, number) for number in range(layers)]
        else:
            usual = pattern(
                fields.count(self.period_field, self.period) if self.period_field else self.period, layers, self.other
            )
            kinds = [listed_kind(fields, number) or kind for number, kind in enumerate(usual)]
        if not set(kinds) <= {FULL, self.other}:
            raise mlx_differs(fields, "layer_types", f"knows only {FULL} and {self.other} in this family")
        ensure_has_layers(kinds, FULL, *([] if self.period_field else [self.other]))
        if self.other == SLIDING and SLIDING in kinds:
            fields.count("sliding_window")
        draft.config["layer_types"] = kinds
        if self.period_field:
            period = draft.config[self.period_field] = kinds.index(FULL) + 1
            if kinds != pattern(period, layers, self.other):
                raise mlx_differs(fields, "layer_types", "spaces the layers with full attention evenly")


def ensure_has_layers(kinds: Sequence[str], *needed: str) -> None:
    if missing := [kind for kind in needed if kind not in kinds]:
        cause = f"by its {CONFIG_NAME}, no layer of the model has {missing[0]}, and mlx-lm fails on that"
        raise UnsupportedError(cause, NOT_IN_MLX_REMEDY)


def heads_fill_width(fields: Fields, draft: Draft) -> None:
    if fields.count("head_dim") * fields.count("num_attention_heads") != fields.count("hidden_size"):
        raise mlx_differs(fields, "head_dim", "takes the hidden size over the number of heads")
