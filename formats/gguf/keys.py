"""Gives values the types that their keys need, and turns them to text and back. llama.cpp stops at a wrong type."""

import json
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import F32, F64, I32, I64, STRUCT_CODES, U32, U64, VALUE_TYPES, Array, kind_name

# The keys of an architecture, which follow its name and a dot.
_COUNTS = (
    r"(block|leading_dense_block|expert|expert_used|expert_shared|expert_group|expert_group_used)_count"
    r"|(context|embedding|features|(expert_(shared_)?)?feed_forward)_length|vocab_size|pooling_type|expert_gating_func"
    r"|decoder_start_token_id|nextn_predict_layers|full_attention_interval"
    r"|attention\.(head_count(_kv)?|(key|value)_length(_mla|_swa)?|sliding_window(_pattern)?|(q|kv)_lora_rank"
    r"|relative_buckets_count)|rope\.(dimension_count(_swa)?|scaling\.original_context_length)"
    r"|ssm\.(conv_kernel|inner_size|state_size|time_step_rank|group_count)"
)
_REALS = (
    r"(attn|final|router)_logit_softcapping|(logit|residual|embedding|expert_weights)_scale"
    r"|attention\.(layer_norm(_rms)?_epsilon|group_norm_epsilon|max_alibi_bias|clamp_kqv|scale)"
    r"|rope\.(freq_base(_swa)?|scale_linear|scaling\.(factor|attn_factor|yarn_(?!truncate)\w+))"
)
_FLAGS = (
    r"use_parallel_residual|expert_weights_norm|attention\.causal|rope\.scaling\.(finetuned|yarn_truncate)"
    r"|ssm\.dt_b_c_rms"
)
_ARCHITECTURE = r"(?!general\.|tokenizer\.)[\w-]+\."

# A pattern for the key, the type, and whether the value is an array of that type.
_WELL_KNOWN: tuple[tuple[str, type, bool], ...] = (
    (r"general\.(alignment|file_type|quantization_version|(base_model|dataset)\.count)", U32, False),
    (r"general\.sampling\.(top_k|penalty_last_n|mirostat)", I32, False),
    (
        r"general\.sampling\.(top_p|min_p|temp|xtc_\w+|penalty_repeat|mirostat_(tau|eta))|adapter\.lora\.alpha",
        F32,
        False,
    ),
    (r"general\.(tags|languages|datasets)|tokenizer\.(chat_templates|ggml\.(tokens|merges))", str, True),
    (r"general\.(architecture|name|type|version)|tokenizer\.(chat_template(\..+)?|ggml\.(model|pre))", str, False),
    (r"tokenizer\.ggml\.(\w+_token_id|token_type_count)", U32, False),
    (r"tokenizer\.ggml\.(add_(bos|eos|sep)_token|add_space_prefix|remove_extra_whitespaces)", bool, False),
    (r"tokenizer\.ggml\.eos_token_ids", I32, True),
    (r"tokenizer\.ggml\.scores", F32, True),
    (rf"tokenizer\.ggml\.token_type|comfy\.gguf\.orig_shape\..+|{_ARCHITECTURE}rope\.dimension_sections", I32, True),
    (f"{_ARCHITECTURE}({_COUNTS})", U32, False),
    (f"{_ARCHITECTURE}({_REALS})", F32, False),
    (f"{_ARCHITECTURE}({_FLAGS})", bool, False),
)


def usual_type(key: str) -> tuple[type, bool] | None:
    """The type that llama.cpp expects of a key, and whether it expects an array of that."""
    return next(((kind, is_array) for pattern, kind, is_array in _WELL_KNOWN if re.fullmatch(pattern, key)), None)


def type_for_each_layer(key: str) -> type | None:
    """Some keys that are usually one number may also be an array of this type."""
    if re.fullmatch(rf"{_ARCHITECTURE}(attention\.head_count(_kv)?|feed_forward_length)", key):
        return U32
    return bool if re.fullmatch(rf"{_ARCHITECTURE}attention\.sliding_window_pattern", key) else None


def without_numpy(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def is_alignment(value: object) -> bool:
    if not isinstance(value, int) or isinstance(value, bool):
        return False
    return 0 < value <= limits.GGUF_ALIGNMENT.most and value.bit_count() == 1


def typed(key: str, value: object) -> Any:
    """A value that has a type keeps it, and a plain one gets one. This raises ValueError if GGUF can't hold it."""
    if isinstance(value, VALUE_TYPES):
        return value
    usual, value = usual_type(key), without_numpy(value)
    if isinstance(value, list | tuple):
        kind = type_for_each_layer(key) or (usual and usual[0])
        return as_array(kind, value) if kind else _guessed_array(value, 1)
    return as_scalar(usual[0] if usual and not usual[1] else _guessed_type([value]), value)


def as_scalar(kind: type, value: object) -> Any:
    """This raises ValueError if the value doesn't fit the type. A real number may be rounded."""
    return kind(as_array(kind, [value])[0])


def as_array(kind: type, items: Sequence[Any]) -> Array:
    if kind is Array:
        return _guessed_array(items, 1)
    wanted = kind if kind in (str, bool) else (int, float) if issubclass(kind, float) else int
    for each in set(map(type, items)):
        if not issubclass(each, wanted) or (each is bool and kind is not bool):
            raise ValueError(each)
    if kind is str:
        return Array(str, items)
    layout = f"<{len(items)}{STRUCT_CODES[kind]}"
    try:
        return Array(kind, struct.unpack(layout, struct.pack(layout, *items)))
    except (struct.error, OverflowError) as error:
        raise ValueError(error) from None


def _guessed_array(items: Sequence[Any], depth: int) -> Array:
    if not items or not all(isinstance(item, list | tuple) for item in items):
        return as_array(_guessed_type(items), items)
    if depth == limits.GGUF_NESTING.most:
        raise ValueError(depth)
    return Array(Array, [item if isinstance(item, Array) else _guessed_array(item, depth + 1) for item in items])


def _guessed_type(items: Sequence[Any]) -> type:
    """The first of llama.cpp's usual types that holds every item exactly."""
    for kind in (str, bool, U32, I32, I64, U64, F32):
        with suppress(ValueError):
            held = as_array(kind, items)
            if kind is not F32 or (held == list(items) and any(isinstance(item, float) for item in items)):
                return kind
    if any(isinstance(item, float) for item in items):
        return F64
    raise ValueError(items)


# An f32 has at most this many significant digits.
_F32_DIGITS = 9


def expected_type(key: str, existing: object) -> tuple[type, bool] | None:
    """As `usual_type`, but a key that is there already keeps its type."""
    usual = usual_type(key)
    if isinstance(existing, Array):
        return existing.item_type, True
    # Text under a key that llama.cpp reads as a number is a mistake, which a new value should be able to mend.
    if type(existing) in VALUE_TYPES and not (isinstance(existing, str) and usual):
        return type(existing), False
    return usual


def describe(kind: type, is_array: bool) -> str:
    return f"an array of {kind_name(kind)}" if is_array else f"of type {kind_name(kind)}"


def fitted(key: str, value: object, existing: object = None) -> Any:
    """The value in the type that is expected of this key. Text is read as JSON unless the key holds text.

    This raises ValueError if the value doesn't fit.
    """
    expected = expected_type(key, existing)
    if expected is None or (isinstance(value, VALUE_TYPES) and not isinstance(value, str | bool)):
        return typed(key, value)
    kind, is_array = expected
    if isinstance(value, str) and (is_array or kind is not str):
        value = _parsed(value, kind)
    value = without_numpy(value)
    if not is_array and isinstance(value, list | tuple) and (item_type := type_for_each_layer(key)):
        return as_array(item_type, value)
    if not is_array:
        return as_scalar(kind, value)
    if not isinstance(value, list | tuple):
        raise ValueError(value)
    return as_array(kind, value)


def _parsed(text: str, kind: type) -> object:
    try:
        return json.loads(text.lower() if kind is bool else text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError(text) from None


def _finite(text: str) -> float:
    if (number := float(text)) - number != 0:
        raise ValueError(text)
    return number


def plain(value: Any) -> Any:
    """The value in Python's own types. An f32 gets the fewest digits that give it back, as in 1e-05."""
    if isinstance(value, Array):
        return list(map(plain, value)) if value.item_type is Array else list(value)
    if isinstance(value, F32):
        for digits in range(1, _F32_DIGITS):
            with suppress(ValueError):
                if as_scalar(F32, short := float(f"{value:.{digits}g}")) == value:
                    return short
        return float(f"{value:.{_F32_DIGITS}g}")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if isinstance(value, int) else float(value)
    return value
