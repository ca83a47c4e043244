"""Reads and writes the files in which sentence-transformers says what follows a model's last layer.

Only the chains that llama.cpp can compute are read, and any other is refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightcast.families.settings import Settings
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.models.config import CONFIG_NAME, config_in, json_bytes
from weightcast.models.file_names import MODULES_NAME
from weightcast.models.module_list import module_list
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp.keys import NOT_IN_GGUF_REMEDY, computes_otherwise

MODEL_SETTINGS, INPUT_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
# llama.cpp's number for each way of pooling that it has.
POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}

# Before release 5.4, each way of pooling had a flag of its own, after `pooling_mode_`.
_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
_FLAGS |= {"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean"}
# What may follow each module.
_NEXT = {
    "": ("Transformer",),
    "Transformer": ("Pooling", "LogitScore"),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
}
_IDENTITY = ("torch.nn.modules.linear.Identity", "torch.nn.Identity")
# What a caller needs to know, and the way back restores.
_KEPT = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim", "activation_fn")
# The input's settings, and those within them, that leave the model's computation as it is.
_HARMLESS = {"transformer_task", "module_output_name", "unpad_inputs", "backend", "query_length", "document_length"}
_HARMLESS |= {"padding_side", "trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "chat_template"}


class Dense(NamedTuple):
    # With its slash.
    folder: str
    inputs: int
    outputs: int


class Modules(NamedTuple):
    # One of POOLINGS, or None where the model scores texts or gives a vector for each token.
    pooling: str | None = None
    dense: Sequence[Dense] = ()
    normalizes: bool = False
    # For a reranker that answers with a token: that for yes, and that for no if it has one.
    answers: Sequence[int] = ()
    # The entries of _KEPT that are set.
    settings: Mapping[str, Any] = {}
    longest_text: int = 0
    lowers_case: bool = False
    # Whether each text goes through the chat template.
    is_chat: bool = False

    @property
    def prompts(self) -> Mapping[str, Any]:
        return {name: text for name, text in Settings(self.settings, MODEL_SETTINGS).section("prompts").items() if text}

    @property
    def default_prompt(self) -> str:
        return str(self.prompts.get(str(self.settings.get("default_prompt_name")), ""))


def read_modules(files: Mapping[str, Place]) -> Modules:
    """`files` are those of the whole folder, which has a list of modules."""
    chain = list(_chain(files[MODULES_NAME]))
    whole = _settings_in(files, MODEL_SETTINGS)
    found = Modules(
        normalizes=any(kind == "Normalize" for kind, _ in chain),
        settings={name: whole.get(name) for name in _KEPT if whole.get(name)},
    )
    for kind, folder in chain:
        path = folder + (INPUT_SETTINGS if kind == "Transformer" else CONFIG_NAME)
        if path not in files and kind not in ("Transformer", "Normalize"):
            cause = f"{MODULES_NAME} lists a {kind} module, but there is no {quoted(path)}"
            raise DamagedError(cause, "Copy the model's folder again, with its subfolders.")
        settings = _settings_in(files, path)
        if kind == "Transformer":
            found = _with_input(found, settings)
        elif kind == "LogitScore":
            names = ["true_token_id", *["false_token_id"] * (settings.get("false_token_id") is not None)]
            if settings.get(names[0]) is None:
                raise settings.invalid(names[0], "the id of a token")
            found = found._replace(answers=[settings.count_or_zero(name) for name in names])
        elif kind == "Pooling":
            found = found._replace(pooling=_pooling(settings, path, found.normalizes))
        else:
            for name in ("module_input_name", "module_output_name"):
                if settings.get(name) not in (None, "sentence_embedding"):
                    raise computes_otherwise(settings, name, "applies this module to the pooled vector")
            if kind == "Dense":
                found = found._replace(dense=[*found.dense, _dense(settings, folder)])
    return found


def module_files(modules: Modules, width: int) -> dict[str, bytes]:
    """An embedder's files have the older spellings, which every release reads."""
    if modules.answers:
        return _answering_files(modules)
    files: dict[str, object] = {}
    chain = [("Transformer", "")]
    if modules.pooling:
        chain += [("Pooling", "1_Pooling"), *(("Dense", each.folder[:-1]) for each in modules.dense)]
        chain += [("Normalize", f"{len(chain)}_Normalize")] * modules.normalizes
        flags = {f"pooling_mode_{flag}": mode == modules.pooling for flag, mode in _FLAGS.items()}
        files[f"1_Pooling/{CONFIG_NAME}"] = {"word_embedding_dimension": width, **flags}
    for folder, inputs, outputs in modules.dense:
        sizes = {"in_features": inputs, "out_features": outputs}
        files[folder + CONFIG_NAME] = sizes | {"bias": False, "activation_function": _IDENTITY[0]}
    task = {} if modules.pooling else {"transformer_task": "sequence-classification"}
    files[INPUT_SETTINGS] = {"max_seq_length": modules.longest_text, "do_lower_case": modules.lowers_case, **task}
    if modules.is_chat:
        names = ("last_hidden_state", "token_embeddings") if modules.pooling else ("logits", "scores")
        files[INPUT_SETTINGS] = _chat_input(modules, *names) | task
    listed = [(f"sentence_transformers.models.{kind}", path) for kind, path in chain]
    return _encoded(files, listed, modules)


def _answering_files(modules: Modules) -> dict[str, bytes]:
    files: dict[str, object] = {
        INPUT_SETTINGS: _chat_input(modules, "logits", "causal_logits") | {"transformer_task": "text-generation"},
        f"1_LogitScore/{CONFIG_NAME}": dict(zip(("true_token_id", "false_token_id"), modules.answers, strict=False)),
    }
    listed = [("sentence_transformers.base.modules.transformer.Transformer", "")]
    listed += [("sentence_transformers.cross_encoder.modules.logit_score.LogitScore", "1_LogitScore")]
    return _encoded(files, listed, modules)


def _chat_input(modules: Modules, taken: str, given: str) -> dict[str, Any]:
    """The module takes that output of the model, and gives it on under the other name."""
    method = {"method": "forward", "method_output_name": taken}
    kinds = {"text": method} | ({"message": method | {"format": "flat"}} if modules.is_chat else {})
    return {"max_seq_length": modules.longest_text, "modality_config": kinds, "module_output_name": given}


def _encoded(files: dict[str, object], listed: Sequence[tuple[str, str]], modules: Modules) -> dict[str, bytes]:
    entries = [{"idx": at, "name": str(at), "path": path, "type": kind} for at, (kind, path) in enumerate(listed)]
    settings = {"model_type": "SentenceTransformer" if modules.pooling else "CrossEncoder", **modules.settings}
    return {
        name: json_bytes(each) for name, each in (files | {MODULES_NAME: entries, MODEL_SETTINGS: settings}).items()
    }


def _chain(place: Place) -> Iterator[tuple[str, str]]:
    last = ""
    for name, folder in module_list(place):
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None
        if kind == "Dropout":
            continue
        if kind is None or kind not in _NEXT.get(last, ()):
            where = f"after {last}" if last else "first"
            cause = f"{MODULES_NAME} has the module {quoted(name)} {where}, which llama.cpp can't compute"
            raise UnsupportedError(cause, NOT_IN_GGUF_REMEDY)
        yield (last := kind), folder


def _settings_in(files: Mapping[str, Place], path: str) -> Settings:
    return Settings((path in files and config_in(files[path])) or {}, quoted(path))


def _with_input(found: Modules, settings: Settings) -> Modules:
    kinds = settings.section("modality_config")
    text = Settings(kinds, INPUT_SETTINGS).section("text")
    if text.get("method_output_name") not in (None, "last_hidden_state", "logits"):
        raise computes_otherwise(settings, "modality_config", "takes the output of the last layer")
    found = found._replace(
        longest_text=settings.count_or_zero("max_seq_length"),
        lowers_case=bool(settings.get("do_lower_case")),
        is_chat="message" in kinds,
    )
    for name, value in settings.unread().items():
        if value and not (value.keys() if isinstance(value, dict) else {name}) <= _HARMLESS:
            raise computes_otherwise(settings, name, "has no such setting")
    return found


def _pooling(settings: Settings, path: str, normalizes: bool) -> str:
    flagged = [mode for flag, mode in _FLAGS.items() if settings.get(f"pooling_mode_{flag}")]
    given = settings.get("pooling_mode") or flagged or "mean"
    mode = " and ".join(map(str, given)) if isinstance(given, list) else str(given)
    # It differs from the mean only in its length.
    mode = "mean" if mode == "mean_sqrt_len_tokens" and normalizes else mode
    if mode not in POOLINGS:
        cause = f"{quoted(path)} pools by {quoted(mode)}, but llama.cpp takes only one of {', '.join(POOLINGS)}"
        raise UnsupportedError(cause, NOT_IN_GGUF_REMEDY)
    if not settings.get("include_prompt", True) and mode != "lasttoken":
        raise computes_otherwise(settings, "include_prompt", "pools the prompt with the text")
    return mode


def _dense(settings: Settings, folder: str) -> Dense:
    if settings.get("activation_function") not in _IDENTITY:
        raise computes_otherwise(settings, "activation_function", "applies no activation there")
    for name, default in (("bias", True), ("use_residual", False)):
        if settings.get(name, default):
            raise computes_otherwise(settings, name, "only multiplies by the module's matrix")
    return Dense(folder, settings.count("in_features"), settings.count("out_features"))
