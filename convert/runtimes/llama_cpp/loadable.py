"""Refuses a GGUF file that llama.cpp would not load, or would run as another model, unless bare tensors were asked for.

This looks at the result, after --metadata, because that option can supply what the source lacks.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightcast.common.globs import Globs
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import TOKEN_EMBEDDINGS, is_weight_of
from weightcast.formats.gguf.metadata import ARCHITECTURE_KEY
from weightcast.models.config import CONFIG_NAME
from weightcast.models.file_names import ADAPTER_STEM
from weightcast.models.model import Model
from weightcast.models.open import GIVEN_FORMAT
from weightcast.runtimes.llama_cpp.catalog import architectures, families_run_as
from weightcast.runtimes.llama_cpp.keys import BARE_REMEDY, CAUSAL_KEY, XIELU_PREFIX
from weightcast.runtimes.llama_cpp.layout import GGUF, USUAL_NAMES, architecture_of, is_diffusion_model, layout_of
from weightcast.runtimes.llama_cpp.settings.attention import FULL_LENGTH_KEY, INDEXED_KEY, WINDOW_KEY
from weightcast.transforms.base import PlanContext
from weightcast.transforms.metadata import EditMetadata
from weightcast.transforms.runtime import source_layout
from weightcast.transforms.side_files import SideFiles

# What the file of an unknown denoiser needs. BF16 loads only in some layers.
OWN_DENOISER = f"--dtype f16 and --metadata {ARCHITECTURE_KEY}=NAME"
_TOKENS, _END_TOKEN = "tokenizer.ggml.tokens", "tokenizer.ggml.eos_token_id"
_TOKENIZER_KEYS = [f"tokenizer.ggml.{key}" for key in ("model", "tokens", "token_type", "merges", "scores")]
_TOKENIZER_KEYS += ["tokenizer.ggml.token_type_count"]
_ADAPTER_KEYS = ("adapter.type", "adapter.lora.alpha")
# A layer of a language model, in the spellings of transformers, Meta and llama.cpp.
_LANGUAGE_LAYER = re.compile(r"(^|model\.)layers\.\d+\.(self_attn|attention)\.|transformer\.h\.\d+\.|^blk\.\d+\.attn_")
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def ensure_loadable(model: Model, context: PlanContext) -> None:
    is_bare, given = asks_for_bare(model, context), context.earlier(EditMetadata).metadata
    if architecture_of(model) is None:
        if model.index.format != GGUF and model.tensors:
            _judge_bare(model, is_bare or ARCHITECTURE_KEY in given, context)
    elif architecture_of(model) in architectures() and not is_bare:
        if source_layout(model) is not None:
            _judge_lost_tensors(model, context)
        else:
            from weightcast.runtimes.llama_cpp.tokenizers.wordpiece import ensure_newer_build_meant

            _ensure_end_token(model.metadata)
            ensure_newer_build_meant(model.metadata, given)
        _ensure_layer_count(model, given)
        _judge_context_length(model, given, context)


def ensure_keys_kept(model: Model, metadata: Mapping[str, Any], context: PlanContext) -> None:
    """`metadata` will be written in place of the Model's."""
    layouts = [layout_of(family) for family in families_run_as(architecture_of(model))]
    if not layouts or model.metadata.keys().isdisjoint((_TOKENS, *_ADAPTER_KEYS)) or asks_for_bare(model, context):
        return
    own = {key for each in layouts for key in (*each.counts, *each.reals, "rope.freq_base", CAUSAL_KEY)}
    needed = {ARCHITECTURE_KEY, *_TOKENIZER_KEYS, *(f"{architecture_of(model)}.{key}" for key in own - {"vocab_size"})}
    needed |= {key for key in model.metadata if str(key).startswith(XIELU_PREFIX)}
    if _TOKENS not in model.metadata:
        needed |= {"general.type", *_ADAPTER_KEYS}
    if model.metadata.get("tokenizer.ggml.model") == "gpt2":
        needed.add("tokenizer.ggml.pre")
    if lost := [key for key in model.metadata if key in needed and key not in metadata]:
        raise UnsupportedError(
            f"without the metadata {listed(lost)}, llama.cpp would either refuse the file or run a different model",
            f"Change --drop-metadata so that those keys stay. {BARE_REMEDY}",
        )


def asks_for_bare(model: Model, context: PlanContext) -> bool:
    """Leaving out the config is the request. It holds for a source without one too, and then counts as a match."""
    globs, config = context.earlier(SideFiles).exclude_files, model.folder + CONFIG_NAME
    asking = [pattern for pattern in globs.patterns if Globs([pattern], globs.option).matches(config)]
    context.remarks.patterns = [
        replace(count, matches=count.matches or 1)
        if count.option == "--exclude-files" and count.pattern in asking
        else count
        for count in context.remarks.patterns
    ]
    return bool(asking)


def _judge_bare(model: Model, is_asked_for: bool, context: PlanContext) -> None:
    """Tensors that are no language model, and a program's own, were not meant for llama.cpp in the first place."""
    text = f"Without a {CONFIG_NAME}, the weights are written under their own names, and llama.cpp won't run them."
    is_language_model = model.stem == ADAPTER_STEM or any(
        is_weight_of(name, ("lm_head", *TOKEN_EMBEDDINGS[1:])) or _LANGUAGE_LAYER.search(name) for name in model.tensors
    )
    # Weights that once were a GGUF file may still have all that their loader needs.
    is_described = _TOKENS in model.metadata or model.metadata.get(ARCHITECTURE_KEY) not in (None, *architectures())
    if is_asked_for:
        context.note("gguf-bare-tensors", text)
    elif is_diffusion_model(model):
        context.warn(
            "gguf-bare-tensors",
            "This is not the whole denoiser of a known family, so its tensors are written as they are. "
            f"ComfyUI-GGUF may load it with {OWN_DENOISER}.",
        )
    elif is_described or model.index.format == GIVEN_FORMAT or not is_language_model:
        context.warn(
            "gguf-bare-tensors", f"{text} For that, name a folder with its config and tokenizer in --files-from."
        )
    elif model.stem == ADAPTER_STEM:
        raise UnsupportedError(
            "llama.cpp won't load an adapter that is converted alone",
            "For llama.cpp's --lora, name the model that it was trained on in --files-from. Or convert that model, and "
            f"name the adapter in --adapter. {BARE_REMEDY}",
        )
    else:
        raise UnsupportedError(
            f"there is no {CONFIG_NAME}, so llama.cpp won't load the result",
            f"Convert the model's folder, or name one with its config and tokenizer in --files-from. {BARE_REMEDY}",
        )


def _judge_lost_tensors(model: Model, context: PlanContext) -> None:
    """llama.cpp does without a head, a bias or the rope's factors in silence, and then computes something else."""
    layers = model.metadata.get(f"{architecture_of(model)}.block_count")
    lost = [
        tensor.name
        for tensor in model.index.tensors
        if tensor.name not in model.tensors
        # The last layers may be cut off, if the count is lowered with them.
        and not (isinstance(layers, int) and (found := _IN_LAYER.match(tensor.name)) and int(found[1]) >= layers)
    ]
    known = {
        *USUAL_NAMES.values(),
        *(name for each in families_run_as(architecture_of(model)) for name in layout_of(each).names.values()),
    }
    # A name is known by its module, or whole if it has no ending.
    needed = [name for name in lost if _IN_LAYER.sub("", name).rsplit(".", 1)[0] in known or name.startswith("rope_")]
    if needed and _TOKENS in model.metadata:
        raise UnsupportedError(
            f"the result lacks {listed(needed)}, so llama.cpp would either refuse it or compute a different model",
            f"Keep those tensors, under their names. {BARE_REMEDY}",
        )
    if lost:
        context.warn("tensors-missing", f"The result lacks {listed(lost)}, which llama.cpp may need.", tensors=lost)


def _ensure_layer_count(model: Model, given: Mapping[str, Any]) -> None:
    """llama.cpp refuses a file with a layer too few, and also one with a tensor that it has no use for."""
    key = f"{architecture_of(model)}.block_count"
    if key not in given or _TOKENS not in model.metadata:
        return
    layers = len({found[1] for name in model.tensors if (found := _IN_LAYER.match(name))})
    if model.metadata[key] != layers:
        raise UnsupportedError(
            f"{quoted(key)} would be {given[key]}, but the result has {counted(layers, 'layer')}, so llama.cpp won't "
            "load it",
            "Leave that key out of --metadata, or select as many layers as it says.",
        )


def _ensure_end_token(metadata: Mapping[str, Any]) -> None:
    """For SentencePiece, llama.cpp's default is the usual id."""
    if metadata.get("tokenizer.ggml.model") == "gpt2" and _END_TOKEN not in metadata:
        raise UnsupportedError(
            "nothing names the token that ends a text, so llama.cpp would stop at an ordinary token instead",
            f"Set eos_token in tokenizer_config.json, or give its id with --metadata {_END_TOKEN}=ID.",
        )


def _judge_context_length(model: Model, given: Mapping[str, Any], context: PlanContext) -> None:
    """Only a length that was limited to a window, or to an indexer's choice, has the full length beside it."""
    if f"{architecture_of(model)}.{INDEXED_KEY}" in model.metadata:
        limit, ignored = INDEXED_KEY, "Build 9222 of llama.cpp, unlike recent ones, ignores the model's indexer"
    else:
        limit, ignored = WINDOW_KEY, "llama.cpp ignores the model's sliding window"
    keys = [f"{architecture_of(model)}.{key}" for key in ("context_length", FULL_LENGTH_KEY, limit)]
    if not all(isinstance(model.metadata.get(key), int) for key in keys):
        return
    key, (length, full_length, window) = keys[0], (int(model.metadata[key]) for key in keys)
    if length > window and key in given:
        context.warn(
            "window-ignored",
            f"{ignored}, so its results are wrong beyond {window:,} tokens.",
            window=window,
        )
    elif length == window and source_layout(model) is None:
        context.note(
            "context-limited",
            f"{ignored}, so {quoted(key)} is limited to its {window:,} tokens. "
            f"To allow more, with other results, add --metadata {key}={full_length}.",
            window=window,
        )
