"""The steps for settings of the attention layers that llama.cpp has built in, rather than reading them from keys."""

from typing import Any, NamedTuple

from weightcast.families.attention import FULL, SLIDING, pattern
from weightcast.families.family import Fields
from weightcast.formats.common import limits
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.remarks import warning
from weightcast.formats.gguf.metadata import U32, Array
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import (
    MODEL_TYPE_KEY,
    NOT_IN_GGUF_REMEDY,
    Description,
    Keys,
    ReadVector,
    Step,
    computes_otherwise,
)

WINDOW_KEY, PERIOD_KEY = "attention.sliding_window", "attention.sliding_window_pattern"
# llama.cpp reads neither of these. They stand beside a window that it ignores, and serve the way back.
LAYER_TYPES_KEY = "transformers.layer_types"
FULL_LENGTH_KEY = "transformers.max_position_embeddings"
# How many tokens an indexer chooses for each query.
INDEXED_KEY = "attention.indexer.top_k"


class IgnoredWindow(NamedTuple):
    """llama.cpp lets every layer see the whole context. That is right until a text outgrows the window.

    So the file offers no longer context, and records the window and the model's own length.
    """

    # The field that turns the window on, where the model has one.
    switch: str | None = None
    # The field that has the number of the first layer with a window, where the earlier ones have none.
    first_layer: str | None = None
    # Whether the file has the window as a key even where it makes no difference.
    is_recorded: bool = False
    # Whether the layers that `layer_types` lists as sliding have the window even where the switch is off.
    list_overrules_switch: bool = False

    def to_keys(self, fields: Fields, description: Description) -> None:
        kinds, length = self._kinds(fields), fields.count("max_position_embeddings")
        is_listed = self.list_overrules_switch and kinds is not None
        is_on = not self.switch or fields.get(self.switch) or is_listed
        window = fields.count("sliding_window") if fields.get("sliding_window") and is_on else 0
        if self.is_recorded:
            description.keys[WINDOW_KEY] = U32(window)
        if 0 < window < length and (kinds is None or SLIDING in kinds):
            description.recorded |= {"context_length": U32(window), WINDOW_KEY: U32(window)}
            description.recorded |= {FULL_LENGTH_KEY: U32(length), MODEL_TYPE_KEY: fields.family.language_type}
            if kinds is not None and (FULL in kinds or is_listed):
                description.recorded[LAYER_TYPES_KEY] = Array(str, kinds)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        if self.is_recorded:
            config["sliding_window"] = keys.count(WINDOW_KEY) if keys.get(WINDOW_KEY) else None
        if keys.get(FULL_LENGTH_KEY) is None:
            return
        config["sliding_window"] = keys.count(WINDOW_KEY)
        config["max_position_embeddings"] = max(keys.count(FULL_LENGTH_KEY), config["max_position_embeddings"])
        if (kinds := keys.get(LAYER_TYPES_KEY)) is not None:
            is_whole = isinstance(kinds, list) and len(kinds) == config["num_hidden_layers"]
            if not is_whole or SLIDING not in kinds or any(kind not in (FULL, SLIDING) for kind in kinds):
                raise keys.invalid(LAYER_TYPES_KEY, "a list with the kind of each layer")
            config["layer_types"] = list(kinds)
        if self.switch:
            config[self.switch] = True
        if self.first_layer:
            config[self.first_layer] = kinds.index(SLIDING) if kinds else 0

    def _kinds(self, fields: Fields) -> list[str] | None:
        """None means that all layers are alike."""
        kinds, first = _layer_types(fields), self.first_layer
        if kinds is not None or not (first and self.switch and fields.get(self.switch) and fields.get(first)):
            return kinds
        limits.TENSORS.enforce(layers := fields.count("num_hidden_layers"))
        return [SLIDING if layer >= fields.count(first) else FULL for layer in range(layers)]


class IgnoredChunks(Step):
    """Some servers split a very long text into chunks, by a setting that transformers and llama.cpp both ignore."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        if fields.section("dual_chunk_attention_config"):
            description.remarks.append(
                warning(
                    "dual-chunk-ignored",
                    f"llama.cpp ignores the 'dual_chunk_attention_config' in {CONFIG_NAME}, so the model will do worse "
                    "on texts that are longer than those it was trained on.",
                )
            )


class SlidingLayers(NamedTuple):
    """Every `period`-th layer sees the whole context, and the others see a window."""

    period: int
    # The field in which transformers 4 has the period, where a model can choose it.
    field: str | None = None
    # What llama.cpp takes where a file names no window. Without this, it then lets every layer see the whole context.
    usual_window: int | None = None

    def to_keys(self, fields: Fields, description: Description) -> None:
        period = fields.count(self.field, self.period) if self.field else self.period
        if (kinds := _layer_types(fields)) is not None:
            period = period_of(fields, kinds, period)
        if period == 1:
            # llama.cpp aborts if a file has a window that no layer uses.
            if self.usual_window:
                raise computes_otherwise(fields, "layer_types", "gives some layers of this architecture a window")
            fields.get("sliding_window")
            return
        description.keys[WINDOW_KEY] = U32(fields.count("sliding_window"))
        if period > fields.count("num_hidden_layers"):
            raise UnsupportedError(
                f"by its {CONFIG_NAME}, every layer of the model has a sliding window, and llama.cpp aborts on that",
                NOT_IN_GGUF_REMEDY,
            )
        if period != self.period:
            description.keys[PERIOD_KEY] = U32(period)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        period = keys.count(PERIOD_KEY, self.period)
        if keys.get(WINDOW_KEY) or self.usual_window:
            config["sliding_window"] = keys.count(WINDOW_KEY, self.usual_window)
        else:
            period = 1
        config["layer_types"] = pattern(period, config["num_hidden_layers"])
        if self.field:
            config[self.field] = period


class QueryScale(NamedTuple):
    """llama.cpp divides Gemma's queries by the root of the head's size, except in the one size that it knows better."""

    by_width_with_layers: int

    def to_keys(self, fields: Fields, description: Description) -> None:
        assumed = self._assumed(fields.count)
        if fields.real("query_pre_attn_scalar") != assumed:
            raise computes_otherwise(fields, "query_pre_attn_scalar", f"takes {assumed} for a model of this size")

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["query_pre_attn_scalar"] = self._assumed(config.__getitem__)

    def _assumed(self, count: Any) -> int:
        if count("num_hidden_layers") == self.by_width_with_layers:
            return int(count("hidden_size") // count("num_attention_heads"))
        return int(count("head_dim"))


class HeadsFillWidth(Step):
    """llama.cpp loads this architecture only if its heads together are as wide as the model."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        if fields.count("head_dim") * fields.count("num_attention_heads") != fields.count("hidden_size"):
            raise computes_otherwise(fields, "head_dim", "takes the hidden size over the number of heads")


def period_of(fields: Fields, kinds: list[str], usual: int, other: str = SLIDING) -> int:
    for period in (usual, [*kinds, FULL].index(FULL) + 1):
        if kinds == pattern(period, len(kinds), other):
            return period
    raise computes_otherwise(fields, "layer_types", "spaces the layers with full attention evenly")


def _layer_types(fields: Fields) -> list[str] | None:
    kinds = fields.per_layer("layer_types")
    if any(kind not in (FULL, SLIDING) for kind in kinds or ()):
        raise computes_otherwise(fields, "layer_types", "knows only full and sliding attention in this architecture")
    return kinds
