"""Carries metadata into GGUF, where each key has a type, and out of it."""

import io
import json
from collections.abc import Mapping
from typing import Any, cast

from weightcast.formats.common import limits
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.tensor import origin_of
from weightcast.formats.core.writer import Sink, Writer
from weightcast.formats.gguf.keys import describe, expected_type, fitted, is_alignment, plain, usual_type
from weightcast.formats.gguf.metadata import ALIGNMENT_KEY, FILE_TYPE_KEY, Array, file_type_of
from weightcast.formats.gguf.splits import SPLIT_KEYS
from weightcast.formats.gguf.writer import GgufWriter
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext


def typed_as_given(given: Mapping[str, Any], existing: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own metadata, each value in the type of its key."""
    return {key: _typed_as_given(key, value, existing.get(key)) for key, value in given.items()}


def _typed_as_given(key: str, value: object, existing: object) -> Any:
    if key in SPLIT_KEYS:
        raise OptionError(
            f"the metadata {quoted(key)} follows from how the file is split, and can't be set",
            "Leave it out. --max-shard-size writes split files.",
        )
    expected = expected_type(key, existing) if isinstance(key, str) else None
    if expected is None:
        return value
    try:
        result = fitted(key, value, existing)
    except ValueError:
        kind, is_array = expected
        example = '["a", "b"] or [1, 2]' if is_array else "true or false" if kind is bool else "1"
        hint = "Give it as text." if expected == (str, False) else f"Give a value that fits, written like {example}."
        raise OptionError(
            f"the metadata {quoted(key)} is {describe(*expected)}, which can't be {quoted(value)}",
            f"{hint} For another type than the source's, also drop the key with --drop-metadata."
            if expected != usual_type(key)
            else hint,
        ) from None
    if key == ALIGNMENT_KEY and not is_alignment(result):
        remedy = f"Give a power of two up to {limits.GGUF_ALIGNMENT.most:,}."
        raise OptionError(f"the metadata {quoted(key)} can't be {quoted(value)}", remedy)
    return result


def into_gguf(model: Model, kept: Mapping[str, Any], context: PlanContext) -> dict[str, Any]:
    """Other formats may have a number as text, which would stop llama.cpp from loading the file."""
    metadata = _with_true_file_type(model, kept)
    if model.index.format == "gguf":
        return metadata
    # In safetensors, this names the framework that saved the file.
    if metadata.get("format") == "pt":
        del metadata["format"]
    unfit = []
    for key, value in metadata.items():
        if isinstance(value, str) and isinstance(key, str):
            try:
                metadata[key] = fitted(key, value)
            except ValueError:
                unfit.append(key)
    if unfit:
        context.warn(
            "metadata-lost",
            f"Left out metadata whose text doesn't fit the type that GGUF has for it: {listed(unfit, 6)}.",
            keys=unfit,
        )
    return {key: value for key, value in metadata.items() if key not in unfit}


def out_of_gguf(model: Model, kept: Mapping[str, Any], writer: Writer) -> dict[str, Any]:
    """Where the format holds only text, a number becomes text. An array does not, since it may be a vocabulary."""
    metadata = {}
    for key, value in _with_true_file_type(model, kept).items():
        is_single = not isinstance(value, Array | str)
        value = plain(value)
        if key != ALIGNMENT_KEY and key not in SPLIT_KEYS:
            needs_text = is_single and not writer.holds_metadata(key, value)
            metadata[key] = json.dumps(value) if needs_text else value
    return metadata


def as_header(
    planned: Mapping[str, Any], stored: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[bytes, dict[str, Any]]:
    """Undo `out_of_gguf`, for a delta. Give a GGUF file with only the keys, and then those that it can't hold."""
    keys = {key: value for key, value in stored.items() if key in planned or key == ALIGNMENT_KEY}
    keys |= {key: value for key, value in planned.items() if key not in stored or plain(stored[key]) != value}
    writer = GgufWriter(keys | typed_as_given(given, stored))
    writer.arrange([])
    writer.start(cast(Sink, file := io.BytesIO()))
    return file.getvalue(), {key: value for key, value in planned.items() if key not in writer.metadata}


def _with_true_file_type(model: Model, kept: Mapping[str, Any]) -> dict[str, Any]:
    """The key names the type of most weights, so a cast makes it stale. Quantizing sets it for itself."""
    metadata, tensors = dict(kept), model.tensors.values()
    is_sources = FILE_TYPE_KEY in metadata and metadata[FILE_TYPE_KEY] is model.index.metadata.get(FILE_TYPE_KEY)
    is_cast = any(each.dtype is not origin_of(each).dtype for each in tensors)
    if is_sources and is_cast and not any(each.block_type for each in tensors):
        metadata[FILE_TYPE_KEY] = file_type_of(tensors)
        if metadata[FILE_TYPE_KEY] is None:
            del metadata[FILE_TYPE_KEY]
    return metadata
