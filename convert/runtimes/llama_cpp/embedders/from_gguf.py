"""Turns an embedder or a reranker in a GGUF file back into a folder for transformers and sentence-transformers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightcast.families.family import Fields
from weightcast.families.settings import Settings
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.strict_json import parse_object
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.roles import TIE_KEY
from weightcast.formats.core.tensor import Tensor, listed_as, origin_of, renamed
from weightcast.models.config import CONFIG_NAME, parse_config
from weightcast.models.file_names import has_checkpoint_suffix
from weightcast.models.model import Model
from weightcast.runtimes.llama_cpp.catalog import families_run_as, family_as_run
from weightcast.runtimes.llama_cpp.embedders.sentence_modules import (
    INPUT_SETTINGS,
    MODEL_SETTINGS,
    POOLINGS,
    Dense,
    Modules,
    module_files,
)
from weightcast.runtimes.llama_cpp.embedders.to_gguf import (
    CLASSIFIER,
    DENSE_NAMES,
    DENSE_WEIGHT,
    LABEL_COUNT_KEY,
    LABELS_KEY,
    MODULES_KEY,
    RANKING,
    SCORES,
    TYPE_COUNT_KEY,
)
from weightcast.runtimes.llama_cpp.keys import POOLING_KEY, SINGLE_FILE_REMEDY, Keys, not_in_transformers
from weightcast.runtimes.llama_cpp.language.from_gguf import for_transformers, take_shaped
from weightcast.runtimes.llama_cpp.layout import HEAD, as_float, layout_of
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import PREFIX
from weightcast.transforms.base import PlanContext

_ENDING_TENSORS = ("cls.", *DENSE_NAMES)
_ENDING_KEYS = (POOLING_KEY, "classifier.", MODULES_KEY, LABEL_COUNT_KEY, *DENSE_NAMES)
_MODULE_FOLDER = r"\d+_[^/]*/"
_HEAD_POOLING_KEY = "classifier.pooling_type"


def restored(model: Model, architecture: str, context: PlanContext) -> Sequence[Model]:
    """As `for_transformers`, and after that Model comes one for each Dense module."""
    keys = Keys(model.metadata, str(architecture))
    families = families_run_as(architecture)
    is_encoder = any(layout_of(family).is_encoder for family in families)
    if not (families and (is_encoder or keys.get(POOLING_KEY) is not None or SCORES in model.tensors)):
        return [for_transformers(model, architecture, context)]
    ending = {name: as_float(each) for name, each in model.tensors.items() if name.startswith(_ENDING_TENSORS)}
    has_head = HEAD in model.tensors
    trunk = for_transformers(_trunk_of(model, architecture, ending), architecture, context)
    family = family_as_run(trunk.config)
    assert family
    fields = Fields(trunk.config or {}, family)
    modules = _modules_in(keys, is_scoring=SCORES in ending)
    stem = re.sub("(ForCausalLM|LMHeadModel|Model)$", "", family.model_class or "")
    dense: list[Model] = []
    if modules.answers:
        del ending[SCORES]
    elif SCORES in ending:
        trunk = _as_classifier(trunk, fields, ending, keys, stem + CLASSIFIER)
    elif not has_head:
        # A model without a head is saved without the trunk's name.
        short = {
            name.removeprefix(family.layer_prefix.partition(".")[0] + "."): tensor
            for name, tensor in trunk.tensors.items()
        }
        trunk = replace(trunk, tensors={name: renamed(tensor, name) for name, tensor in short.items()})
        trunk = trunk.with_config(
            {**fields.whole, "architectures": [stem + "Text" * family.model_type.endswith("_text") + "Model"]}
        )
    width = fields.count("hidden_size")
    for name in (name for name in DENSE_NAMES if modules.pooling and f"{name}.weight" in ending):
        inputs = modules.dense[-1].outputs if modules.dense else width
        each = Dense(f"{len(dense) + 2}_Dense/", inputs, keys.count(f"{name}_feat_out", width))
        modules = modules._replace(dense=[*modules.dense, each])
        dense.append(_component(trunk, each.folder, _take(ending, f"{name}.weight", (each.outputs, inputs))))
    if ending:
        raise UnsupportedError(f"transformers has no place for {quoted(next(iter(ending)))}", SINGLE_FILE_REMEDY)
    # llama.cpp's script leaves Dense modules out unless it is told not to, and --include-files can bring them back.
    has_lent_weights = any(re.match(_MODULE_FOLDER, path) and has_checkpoint_suffix(path) for path in trunk.files)
    if (not modules.pooling and keys.get(MODULES_KEY) is None) or (has_lent_weights and not dense):
        return [trunk]
    if dense:
        context.remarks.withdraw("component-missing")
    files = module_files(modules, width)
    dense = [replace(each, config=parse_config(files[each.folder + CONFIG_NAME])[0]) for each in dense]
    # The modules follow from the file. Only the settings beside them may come from --files-from.
    lent = {path: each for path, each in trunk.files.items() if not re.match(_MODULE_FOLDER, path)}
    own = {
        path: each for path, each in files.items() if path not in lent or path not in (MODEL_SETTINGS, INPUT_SETTINGS)
    }
    return [replace(trunk, files=lent | own), *dense]


def _trunk_of(model: Model, architecture: str, ending: Mapping[str, Tensor]) -> Model:
    spent = tuple(f"{architecture}.{key}" for key in _ENDING_KEYS)
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(spent)}
    if "token_types.weight" in model.tensors:
        metadata[f"{architecture}.{TYPE_COUNT_KEY}"] = metadata.get(PREFIX + TYPE_COUNT_KEY)
    tensors = {name: each for name, each in model.tensors.items() if name not in ending}
    trunk = replace(model, tensors=tensors, metadata=metadata)
    # A lent config may have a head of its own that the embedder never had.
    is_untied = trunk.config is not None and trunk.config.get(TIE_KEY) is False and HEAD not in tensors
    return trunk.with_config({**(trunk.config or {}), TIE_KEY: True}) if is_untied else trunk


def _modules_in(keys: Keys, is_scoring: bool) -> Modules:
    """llama.cpp's programs normalise, so a file that records nothing comes back doing that."""
    pooling = next((name for name, number in POOLINGS.items() if number == keys.get(POOLING_KEY)), None)
    if not pooling and keys.get(POOLING_KEY) not in (None, 0, *[RANKING] * is_scoring):
        raise not_in_transformers(keys, POOLING_KEY)
    if not isinstance(text := keys.get(MODULES_KEY, "{}"), str):
        raise keys.invalid(MODULES_KEY, "a JSON object")
    recorded = Settings(parse_object(text, quoted(MODULES_KEY)), quoted(MODULES_KEY))
    answers = recorded.get("answers") or []
    if not isinstance(answers, list) or any(type(each) is not int for each in answers):
        raise recorded.invalid("answers", "a list of token ids")
    return Modules(
        pooling=None if is_scoring else pooling,
        normalizes=bool(recorded.get("normalizes", True)),
        answers=answers if is_scoring else (),
        settings=recorded.section("settings"),
        longest_text=recorded.count_or_zero("longest_text") or keys.count("context_length"),
        lowers_case=bool(recorded.get("lowers_case")),
        is_chat=bool(recorded.get("is_chat")),
    )


def _as_classifier(trunk: Model, fields: Fields, ending: dict[str, Tensor], keys: Keys, name_of_class: str) -> Model:
    readout = layout_of(fields.family).readout
    labels = keys.get(LABELS_KEY) or ["LABEL_0"]
    if not isinstance(labels, list) or not all(isinstance(each, str) for each in labels):
        raise keys.invalid(LABELS_KEY, "a list of names")
    specs = readout.classifier(fields, len(labels)) if readout.classifier else ()
    tensors = {spec.name: _take(ending, name, spec.shape) for name, spec in specs}
    if keys.get(LABEL_COUNT_KEY) == 1:
        labels, tensors = labels[:1], {name: tensor[:1] for name, tensor in tensors.items()}
    config: dict[str, Any] = {**fields.whole, **{name: values[0] for name, values in readout.assumed.items()}}
    config |= {"architectures": [name_of_class], "id2label": {str(at): label for at, label in enumerate(labels)}}
    config["label2id"] = {label: at for at, label in enumerate(labels)}
    if keys.get(_HEAD_POOLING_KEY) == POOLINGS["cls"]:
        config["classifier_pooling"] = "cls"
    if keys.get("classifier.activation", "gelu") != "gelu":
        raise not_in_transformers(keys, "classifier.activation")
    trunk_tensors = {name: each for name, each in trunk.tensors.items() if name != "lm_head.weight"}
    tensors = trunk_tensors | {name: renamed(tensor, name) for name, tensor in tensors.items()}
    return replace(trunk, tensors=tensors).with_config(config)


def _take(ending: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in ending:
        raise UnsupportedError(
            f"transformers' classifier needs {quoted(name)}, which the file lacks", SINGLE_FILE_REMEDY
        )
    return take_shaped(name, shape, ending)


def _component(trunk: Model, folder: str, weight: Tensor) -> Model:
    """A component's tensors are told from those of the others by the folder in their first origin's name."""
    origin = listed_as(origin_of(weight), folder + DENSE_WEIGHT)
    tensor = replace(renamed(weight, DENSE_WEIGHT), origins=(origin, origin_of(weight)))
    return replace(trunk, tensors={DENSE_WEIGHT: tensor}, folder=folder, files={}, unselected={})
