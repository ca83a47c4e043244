"""Takes what a run has saved about its model: the tokenizer, the chat template, the end token and the config.

An adapter learns to answer in its run's template, and to stop with its run's end token. With the base's, the merged
model loads without an error, and then can't chat or never stops.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from weightcast.formats.common.errors import UnsupportedError, located
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import GENERATING_CLASS
from weightcast.models.config import CONFIG_NAME, Config, config_in, editable_copy, json_bytes
from weightcast.models.config_fields import ROPE, differences, in_layout_of, with_rope_of
from weightcast.models.model import Model
from weightcast.models.side_file_rules import is_tokenizer_file
from weightcast.models.tokenizers.settings import (
    DEFAULT_TEMPLATE,
    GENERATION_CONFIG,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    Settings,
    templates_in,
)
from weightcast.models.tokenizers.vocabularies import (
    VOCABULARY_FILES,
    WHOLE_TOKENIZER,
    Tokens,
    is_other_vocabulary,
    read_sound_tokens,
    read_tokens,
)
from weightcast.places.base import Place
from weightcast.transforms.adapters.folder import VERL_ADAPTER_FOLDER, Adapter
from weightcast.transforms.adapters.settings import HEAD_TASKS
from weightcast.transforms.adapters.weights import CHECK_THE_BASE
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import takes_side_files
from weightcast.transforms.side_files import SideFiles

_VERL_SIDE_FOLDER = "huggingface/"
_ANY_TEMPLATE = r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
_OTHER_FILE = rf"{GENERATION_CONFIG}|((video_)?pre)?processor_config\.json|tokenization_\w+\.py"
# Loaders let these override the tokenizer's settings, so the base's must not stay beside the run's settings.
_OVERRIDING = ("added_tokens.json", "special_tokens_map.json")
# Wherever a template has one of these, it ends the model's turn.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")
_END_KEY = "eos_token_id"
# The fields that a run may set as it loads the base, since no weights depend on them.
_RUN_FIELDS = re.compile(
    r"rope_.*|max_position_embeddings|(use_)?sliding_window|layer_types|is_causal|use_bidirectional_attention"
)
_LABEL_FIELDS = ("id2label", "label2id", "problem_type", "pad_token_id")


class Embedding(NamedTuple):
    """The merged model's input embedding."""

    # None if it was not found.
    rows: int | None
    # The old and the new number of rows, if the adapter has changed that.
    resized: tuple[int, int] | None
    # Whether the adapter changes it. Then the run's tokenizer need not agree with the base's.
    is_trained: bool


def with_run_files(
    model: Model, config: Config, adapter: Adapter, embedding: Embedding, context: PlanContext
) -> tuple[Model, Config]:
    """`config` is the base's, as the adapter's own tensors have changed it."""
    files = _run_files(adapter, context)
    config = _with_run_config(config, files, adapter.settings.task_type in HEAD_TASKS, context)
    has_tokenizer = any(map(is_tokenizer_file, files))
    if not takes_side_files(context):
        if has_tokenizer:
            text = "One file can't hold the run's tokenizer. Use the one beside the adapter, and not the base's."
            context.note("adapter-files-left-out", text, files=list(files))
        return model, config
    if (resized := embedding.resized) and not has_tokenizer:
        context.warn(
            "adapter-lacks-tokenizer",
            f"The adapter resizes the vocabulary from {resized[0]:,} to {resized[1]:,} tokens, but has no tokenizer. "
            "Save the one from training into the adapter's folder.",
        )
    model, ends = _with_tokenizer(model, files, embedding, context)
    return _with_generation_ends(model, ends, context), _with_end_tokens(config, ends)


def judge_run_files(adapter: Adapter, base: Place, config: Config, remedy: str, context: PlanContext) -> None:
    """An adapter that stays unmerged runs with the base's config and tokenizer, whatever the run had."""
    run = _run_files(adapter, context)
    if (changed := _with_run_config(config, run, False, context)) != config:
        fields = [name for name in {**config, **changed} if config.get(name) != changed.get(name)]
        raise UnsupportedError(
            f"the run's config differs from the base's in {listed(fields)}, which would be lost", remedy
        )
    patterns = context.earlier(SideFiles)
    run = {name: context.use(place) for name, place in run.items() if not patterns.excludes(name)}
    if TOKENIZER_CONFIG not in run and not any(re.fullmatch(_ANY_TEMPLATE, name) for name in run):
        return
    own = {
        name: base.child(name) for name in base.files() if is_tokenizer_file(name) or re.fullmatch(_ANY_TEMPLATE, name)
    }
    if TOKENIZER_CONFIG not in own:
        return
    old, new = Settings(own, {}), Settings(run, {})
    old_templates, added = templates_in(own, old), {token.text for token in old.added}
    differs = {
        "chat template": templates_in(run, new) not in ({}, old_templates),
        "end token": new.named.get("eos") not in (None, old.named.get("eos")),
        "added tokens": bool(added) and any(token.text not in added for token in new.added),
    }
    if parts := [part for part, is_different in differs.items() if is_different]:
        context.warn(
            "adapter-files-left-out",
            f"The run has its own {' and '.join(parts)}, which an unmerged adapter can't bring along. Give the runtime "
            f"the same. {remedy}",
            files=list(run),
        )


def _run_files(adapter: Adapter, context: PlanContext) -> dict[str, Place]:
    """The files that may describe the run's model, by their names in a model folder. verl keeps them apart."""
    folder, paths = adapter.folder, adapter.files
    above, name = folder.split()
    if name == VERL_ADAPTER_FOLDER and TOKENIZER_CONFIG not in paths:
        folder, paths = above, above.files()
    prefix = _VERL_SIDE_FOLDER if any(path.startswith(_VERL_SIDE_FOLDER) for path in paths) else ""
    for expected in (TOKENIZER_CONFIG, TEMPLATE_FILE, CONFIG_NAME):
        if prefix + expected not in paths:
            context.miss(folder.child(prefix + expected))
    names = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    wanted = re.compile(f"{_ANY_TEMPLATE}|{_OTHER_FILE}|{CONFIG_NAME}")
    return {name: folder.child(prefix + name) for name in names if wanted.fullmatch(name) or is_tokenizer_file(name)}


def _with_run_config(config: Config, files: Mapping[str, Place], has_head: bool, context: PlanContext) -> Config:
    if not config or CONFIG_NAME not in files:
        return config
    place = context.use(files[CONFIG_NAME])
    run = config_in(place) or {}
    # A file of this name may also hold the settings of training.
    if "model_type" not in run:
        return config
    edited, _ = editable_copy(config)
    inner = edited.get("text_config")
    is_text_only = isinstance(inner, dict) and inner.get("model_type") == run["model_type"]
    root: Any = inner if is_text_only else edited
    run = in_layout_of(root, run)
    for difference in list(differences(root, run)):
        if _RUN_FIELDS.fullmatch(difference.field):
            _take(difference.section, difference.field, root, run)
        elif difference.changes_results:
            raise UnsupportedError(
                f"the run's config describes another model: {difference}",
                f"{CHECK_THE_BASE} If it is, correct that field, or move this file away.",
                path=place.path,
            )
        else:
            text = f"{place.path} has a field that weightcast doesn't know, and the source's is kept: {difference}."
            context.warn("configs-differ", text, field=difference.field)
    if has_head and len(run.get("id2label") or "") == len(edited.get("id2label") or run.get("id2label") or ""):
        return {**edited, **{field: run[field] for field in _LABEL_FIELDS if field in run}}
    return edited


def _take(path: Iterable[str], field: str, ours: Any, theirs: Any) -> None:
    """Set one field of a sub-config. Each one on the way is copied, since the base's config must not change."""
    for key in path:
        ours[key] = dict(ours[key])
        ours, theirs = ours[key], theirs[key]
    default = True if field == "is_causal" else None
    changed = with_rope_of(ours, theirs) if field == ROPE else {**ours, field: theirs.get(field, default)}
    ours.clear()
    ours.update(changed)


def _with_tokenizer(
    model: Model, files: Mapping[str, Place], embedding: Embedding, context: PlanContext
) -> tuple[Model, list[int]]:
    """Also return the ids of the tokens that end the run's answers."""
    patterns, base = context.earlier(SideFiles), model.readable_files()
    run = {
        name: context.use(place)
        for name, place in files.items()
        if name != CONFIG_NAME and not patterns.excludes(model.folder + name)
    }
    if not run:
        return model, []
    old_settings = Settings({name: place for name, place in base.items() if name == TOKENIZER_CONFIG}, {})
    old_tokens, old_templates = read_tokens(base), templates_in(base, old_settings)
    new_templates = templates_in(run, Settings(run, {}))
    stale = [name for name in base if new_templates and re.fullmatch(_ANY_TEMPLATE, name)]
    stale += _OVERRIDING if TOKENIZER_CONFIG in run else ()
    has_vocabulary = any(name in run for name in VOCABULARY_FILES)
    if has_vocabulary or _OVERRIDING[0] in run:
        # Loaders prefer this file to all others. The run's are enough, since transformers saved them as a set.
        stale += [WHOLE_TOKENIZER] * (has_vocabulary or sum(name in base for name in VOCABULARY_FILES) > 1)
    merged = {name: place for name, place in base.items() if name not in stale} | run
    settings, tokens = Settings(merged, {}), (read_sound_tokens if has_vocabulary else read_tokens)(merged)
    if tokens:
        with located(path=next(iter(run.values())).split()[0].path):
            if _is_new_vocabulary(tokens, old_tokens, embedding):
                stale += (*VOCABULARY_FILES, "merges.txt")
            _ensure_rows(tokens, old_tokens, settings, embedding, context)
    kept = {path: content for path, content in model.files.items() if path.removeprefix(model.folder) not in stale}
    taken: dict[str, Place | bytes] = {model.folder + name: place for name, place in run.items()}
    taken |= _template_mends(model.folder, merged, settings, old_templates, has_new=bool(new_templates))
    text = f"Took the run's own {listed(list(run), 6)}."
    if any(name not in base or not base[name].holds(place) for name, place in run.items()):
        context.note("adapter-files-taken", text, files=list(run))
    ends = [settings.named.get("eos", "")]
    new_text, old_text = ("\n".join(each.values()) for each in (new_templates, old_templates))
    ends += [end for end in _TURN_ENDS if end in new_text and end not in old_text]
    known = tokens or Tokens({}, {token.text: token.id for token in settings.added})
    ids = [index for end in ends if (index := known.id_of(end)) is not None]
    if ends[0] and known.id_of(ends[0]) is None and ends[0] != old_settings.named.get("eos"):
        raise UnsupportedError(
            f"the run's end token {quoted(ends[0])} is not in the vocabulary, so the model could not be made to stop",
            "Save the run's whole tokenizer into the adapter's folder, with `save_pretrained`.",
        )
    return replace(model, files=kept | taken), list(dict.fromkeys(ids))


def _with_end_tokens(config: Config, ids: list[int]) -> Config:
    """The old end tokens stay, since the base may still end a plain text with one."""
    edited, _ = editable_copy(config)
    sections: list[Any] = [each for each in (edited, edited.get("text_config")) if isinstance(each, dict)]
    generates = re.search(GENERATING_CLASS, str(config.get("architectures")))
    for section in [each for each in sections if each.get(_END_KEY) is not None] or sections[-1:] * bool(generates):
        _add_ends(section, ids)
    return edited


def _with_generation_ends(model: Model, ids: list[int], context: PlanContext) -> Model:
    place = model.readable_files().get(GENERATION_CONFIG)
    if not ids or place is None or (found := config_in(place)) is None or not _add_ends(settings := dict(found), ids):
        return model
    text = f"Changed {_END_KEY} to {settings[_END_KEY]} in {GENERATION_CONFIG}, so that the model stops as in training."
    context.note("config-changed", text, file=GENERATION_CONFIG, keys=[_END_KEY])
    return replace(model, files={**model.files, model.folder + GENERATION_CONFIG: json_bytes(settings)})


def _add_ends(settings: dict[str, Any], ids: list[int]) -> bool:
    value = settings.get(_END_KEY)
    old = value if isinstance(value, list) else [] if value is None else [value]
    new = [index for index in ids if index not in old]
    if new:
        settings[_END_KEY] = new + old if len(new + old) > 1 else new[0]
    return bool(new)


def _template_mends(
    folder: str, files: Mapping[str, Place], settings: Settings, old: Mapping[str, str], *, has_new: bool
) -> dict[str, bytes]:
    """Keep the base's template if the run has none, and otherwise leave no copy of it for a loader to find."""
    if not has_new and DEFAULT_TEMPLATE in old and not templates_in(files, settings):
        return {folder + TEMPLATE_FILE: old[DEFAULT_TEMPLATE].encode()}
    embedded = settings.tokenizer.get("chat_template")
    is_overridden = has_new and TEMPLATE_FILE in files
    if is_overridden and embedded and embedded != (new := templates_in(files, settings)[DEFAULT_TEMPLATE]):
        return {folder + TOKENIZER_CONFIG: json_bytes(settings.tokenizer | {"chat_template": new})}
    return {}


def _is_new_vocabulary(tokens: Tokens, old: Tokens | None, embedding: Embedding) -> bool:
    conflict = old and is_other_vocabulary(old, tokens)
    if conflict and not embedding.is_trained:
        raise UnsupportedError(
            f"the run's tokenizer has another vocabulary, though the adapter leaves the embedding alone: {conflict}",
            f"{CHECK_THE_BASE} If it is, move the tokenizer that training did not use out of the adapter's folder.",
        )
    return bool(conflict)


def _ensure_rows(
    tokens: Tokens, old: Tokens | None, settings: Settings, embedding: Embedding, context: PlanContext
) -> None:
    """Some published tokenizers have added tokens without a row, so only those count that the base's lacks."""
    if (rows := embedding.rows) is None:
        return
    new = tokens.missing_from(old) if old else {index: text for text, index in tokens.ordinary.items() if index >= rows}
    beyond = [text for index, text in sorted(new.items()) if index >= rows]
    if beyond == [settings.named.get("pad")] != [settings.named.get("eos")]:
        text = f"The run's padding token {quoted(beyond[0])} has no row in the embedding, so padded batches will fail."
        context.warn("tokens-without-rows", text, tokens=beyond)
    elif beyond:
        raise UnsupportedError(
            f"the run's tokenizer has {counted(len(beyond), 'token')} beyond the embedding's {rows:,} rows: "
            f"{listed(beyond)}",
            "If the vocabulary was resized for training, save the adapter with `save_embedding_layers=True`. If "
            "training did not use those tokens, move the tokenizer out of the adapter's folder.",
        )
