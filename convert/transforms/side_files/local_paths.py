"""Removes the paths of the machine that a model was trained on from its settings, its model card and its metadata.

Libraries record where they loaded something from. That shows a user's name and projects, and means nothing elsewhere.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from weightcast.common.globs import shell_pattern
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.models.config import CONFIG_NAME, QUANTIZATION_KEYS, json_bytes, parse_config
from weightcast.models.model import Model
from weightcast.models.model_card import HUB_ID, MODEL_CARD, cached_hub_id, entry_in, header_of
from weightcast.models.side_file_rules import is_settings_file
from weightcast.places.base import Place
from weightcast.transforms.base import PlanContext

# What a line of the card's YAML header may have on either side of a value.
_AROUND_A_VALUE = " \t\r\n-'\""
_LARGEST_BYTES = 16 << 20
_LONGEST_PATH = 4096
_ABSOLUTE = r"(/[^/\s]+/|~\w*/|[A-Za-z]:[/\\]|\\\\\w|file://).*"
# A label or a token may begin with a slash too, so under a key that we don't know only these count as paths.
_PLAINLY_LOCAL = (
    r"(/(home|Users|Volumes|root|mnt|media|scratch|workspace|content|kaggle|tmp|opt|data|gpfs|lustre|nfs|fsx|raid)\d*/"
    r"|~/|[A-Za-z]:\\).+"
)

# Loaders replace these with the place that they load from.
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")
# No loader of a finished model follows these.
_UNUSED_KEYS = ("special_tokens_map_file", "tokenizer_file", "cache_dir", "output_dir", "logging_dir")
_BASE_KEY = "base_model_name_or_path"
_METADATA_KEY = r"(?!tokenizer\.).*(path|file|dir|folder|dataset|name|model|source|url|config)"
# llama.cpp knows some tokenizers only by these words in `general.name`.
_TELLING_NAME = r"(?i)phi-?3|modern-bert"


def without_local_paths(model: Model, context: PlanContext, is_kept: Callable[[str], bool] = lambda _: False) -> Model:
    """`is_kept` tells the files that the user wants as they are."""
    paths = [path for path in model.files if _may_record_paths(path) and not is_kept(path)]
    contents = model.place.map(_read, [model.files[path] for path in paths])
    files, config = dict(model.files), model.config
    for path, data in zip(paths, contents, strict=True):
        if path.endswith(MODEL_CARD):
            edited, keys = _edited_card(data)
        else:
            edited, keys = _edited_settings(path, data, files, context)
        if not keys:
            continue
        files[path] = edited
        if path == model.folder + CONFIG_NAME and config is not None:
            config = parse_config(edited)[0]
        for stale in [each for each in files if re.fullmatch(rf"{re.escape(path)}\.(sha\d+|md5)\w*", each)]:
            del files[stale]
            context.remarks.leave_out_file(stale)
        if context.publishes:
            context.note("local-paths-removed", _describe(path, keys), file=path, keys=keys)
    return replace(model, files=files, config=config)


def metadata_without_local_paths(model: Model, among: Iterable[str], context: PlanContext) -> Model:
    """`among` are the keys that may be changed."""
    keys = [
        key
        for key in among
        if _is_short_text(value := model.metadata[key])
        and re.fullmatch(_ABSOLUTE, value)
        and value not in model.tensors
        if re.fullmatch(_METADATA_KEY, str(key)) or re.fullmatch(_PLAINLY_LOCAL, value)
    ]
    if not keys:
        return model
    metadata = {key: value for key, value in model.metadata.items() if key not in keys or key == "general.name"}
    if "general.name" in keys:
        path = metadata["general.name"]
        telling = [part for part in re.split(r"[/\\]", path) if re.search(_TELLING_NAME, part)]
        metadata["general.name"] = cached_hub_id(path) or _last_name(telling[-1] if telling else path)
    context.note("local-paths-removed", f"Removed local paths from the metadata: {listed(keys, 6)}.", keys=keys)
    return replace(model, metadata=metadata)


def _may_record_paths(path: str) -> bool:
    file = path.rpartition("/")[2]
    return file == MODEL_CARD or is_settings_file(file)


def _read(content: Place | bytes) -> bytes:
    if isinstance(content, bytes):
        return content
    with closing(content.open()) as file:
        return file.read(0, file.size) if file.size <= _LARGEST_BYTES else b""


def _describe(path: str, keys: list[str]) -> str:
    text = f"Removed local paths from {quoted(path)}: {listed(keys, 6)}."
    if _BASE_KEY in keys:
        text += f" For a loader that finds the base model by that path, add --include-files {shell_pattern(path)}."
    return text


def _edited_settings(path: str, data: bytes, files: Collection[str], context: PlanContext) -> tuple[bytes, list[str]]:
    """The file's new bytes, and the keys that were changed."""
    try:
        document = parse_config(data)[0]
    except (DamagedError, UnsupportedError):
        return data, []
    folder, slash, file = path.rpartition("/")
    changed, kept = [], []
    for start, section in _objects(document):
        for key, value in list(section.items()):
            if not _is_short_text(value):
                continue
            is_absolute = re.fullmatch(_ABSOLUTE, value)
            is_local = re.fullmatch(_PLAINLY_LOCAL, value) or (is_absolute and key.endswith(("_path", "_dir", "_file")))
            # A quantizer's settings only record how it was run, and a tokenizer finds its own files by their names.
            is_needless = (
                start.startswith(QUANTIZATION_KEYS)
                or file == "quantize_config.json"
                or (file == "tokenizer_config.json" and folder + slash + _last_name(value) in files)
            )
            if key.endswith("name_or_path") and (hub_id := cached_hub_id(value)):
                section[key] = hub_id
            elif is_local and key == _BASE_KEY and file == "adapter_config.json":
                section[key] = None
            elif _is_only_a_record(key, value) or (is_local and is_needless):
                del section[key]
            else:
                kept += [start + key] if is_local else []
                continue
            changed.append(start + key)
    if kept and context.publishes:
        context.warn(
            "local-path-kept",
            f"{quoted(path)} has a local path that a loader may need, so it was kept: {listed(kept, 6)}. "
            "Before you publish the result, replace it with a Hub id or remove it.",
            file=path,
            keys=kept,
        )
    return json_bytes(document) if changed else data, changed


def _is_only_a_record(key: str, value: str) -> bool:
    if key in _ORIGIN_KEYS:
        return not re.fullmatch(HUB_ID, value)
    return key in _UNUSED_KEYS and _last_name(value) != value


def _objects(document: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object at any depth, with what the dotted names of its keys begin with."""
    pending = [("", document)]
    for start, value in pending:
        if isinstance(value, dict):
            yield start, value
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        pending += [(f"{start}{key}.", each) for key, each in members if isinstance(each, dict | list)]


def _edited_card(data: bytes) -> tuple[bytes, list[str]]:
    """peft and the Trainer name the base model in the card's header, where the Hub accepts only an id, and below it."""
    text = data.decode(errors="surrogateescape")
    header = header_of(text)
    entry = entry_in(header, "base_model")
    values = [line.removeprefix("base_model:").strip(_AROUND_A_VALUE) for line in entry.splitlines()]
    paths = [value for value in values if _is_short_text(value) and re.fullmatch(_ABSOLUTE, value)]
    if not paths:
        return data, []
    unnamed = [path for path in paths if not cached_hub_id(path)]
    is_emptied = all(value in unnamed for value in values if value)
    lines = (header.replace(entry, "") if is_emptied else header).splitlines(keepends=True)
    # These are the items of a list of base models, and tags such as `base_model:adapter:PATH`.
    kept = (line for line in lines if line.strip(_AROUND_A_VALUE).removeprefix("base_model:adapter:") not in unnamed)
    text = "".join(kept) + text[len(header) :]
    for path in paths:
        text = text.replace(path, cached_hub_id(path) or _last_name(path))
    return text.encode(errors="surrogateescape"), ["base_model"]


def _is_short_text(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _LONGEST_PATH


def _last_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
