"""Embedders and rerankers for llama.cpp: what follows the last layer, in place of a head over the vocabulary.

That ending is taken off the Model, the trunk is laid out as any other, and the ending is added in llama.cpp's form.
`from_gguf.py` does the reverse.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightcast.common.globs import flags_for
from weightcast.families.family import Fields, Spec
from weightcast.families.inventory import with_shape
from weightcast.families.rules import beside_zeros
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.algebra import stack
from weightcast.formats.core.roles import TIE_KEY, Kind, Role
from weightcast.formats.core.tensor import Tensor, origin_of, renamed
from weightcast.formats.gguf.metadata import U32, Array
from weightcast.models.config import CONFIG_NAME, Config, config_or_empty
from weightcast.models.file_names import MODULES_NAME
from weightcast.models.model import Model
from weightcast.models.module_list import module_list
from weightcast.models.tokenizers.settings import TOKENIZER_CONFIG
from weightcast.runtimes.llama_cpp.catalog import family_as_run
from weightcast.runtimes.llama_cpp.embedders.rerank_template import is_for_pairs, plain_template
from weightcast.runtimes.llama_cpp.embedders.sentence_modules import POOLINGS, Modules, read_modules
from weightcast.runtimes.llama_cpp.keys import NOT_IN_GGUF_REMEDY, POOLING_KEY, computes_otherwise
from weightcast.runtimes.llama_cpp.language.to_gguf import for_llama_cpp
from weightcast.runtimes.llama_cpp.layout import EMBEDDING, HEAD, as_float, layout_of
from weightcast.runtimes.llama_cpp.settings.description import ensure_assumed
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import PREFIX, TEMPLATE_KEY, WORDPIECE
from weightcast.runtimes.llama_cpp.tokenizers.wordpiece import LOWERCASE_KEY
from weightcast.runtimes.strictness import note_left_out
from weightcast.transforms.base import PlanContext
from weightcast.transforms.ties import with_ties_restored

RANKING, SCORES, LABELS_KEY = 4, "cls.output.weight", "classifier.output_labels"
# llama.cpp has this among the tokenizer's keys, and a family's table among those of its architecture.
TYPE_COUNT_KEY = "token_type_count"
DENSE_NAMES, DENSE_WEIGHT = ("dense_2", "dense_3"), "linear.weight"
# llama.cpp reads neither of these, which serve the way back. The first is JSON, with the fields of RECORDED.
MODULES_KEY, LABEL_COUNT_KEY = "sentence_transformers.modules", "transformers.num_labels"
RECORDED = ("normalizes", "answers", "settings", "longest_text", "lowers_case", "is_chat")
CLASSIFIER = "ForSequenceClassification"

_TASK_HEAD = re.compile(r"(score|classifier|qa_outputs)\.")
_PAIR_TEMPLATE = f"{TEMPLATE_KEY}.rerank"
_PAIR_REMEDY = (
    "Write its prompt as plain text, with {query} and {document} in their places, into "
    "additional_chat_templates/rerank.jinja."
)


def joined(models: Sequence[Model]) -> Sequence[Model]:
    """One Model of a sentence-transformers folder, in which each module's tensors have their folder before them."""
    everything = replace(
        models[0], folder="", files={path: file for each in models for path, file in each.files.items()}
    )
    folders = [folder for _, folder in module_list(everything.readable_files()[MODULES_NAME])]
    trunk = next((each for each in models if [each.folder] == folders[:1]), None)
    if trunk is None or trunk.folder + CONFIG_NAME not in trunk.files:
        return models
    tensors = {
        each.folder + name: renamed(tensor, each.folder + name)
        for each in models
        for name, tensor in each.tensors.items()
        if each is not trunk
    }
    # In the oldest folders the transformer has a subfolder too, and its config must not be taken for that at the top.
    files = {path: file for path, file in everything.files.items() if path != CONFIG_NAME or not trunk.folder}
    return [replace(trunk, tensors={**trunk.tensors, **tensors}, files=files)]


def with_ending(model: Model, config: Config, context: PlanContext, text_only: bool) -> Sequence[Model]:
    """As `for_llama_cpp`, for a model that may do something else than to generate text."""
    family = family_as_run(config)
    ending = _Ending(with_ties_restored(model), Fields(config, family), context) if family else None
    if ending is None or not ending.is_wanted():
        return for_llama_cpp(model, config, context, text_only)
    trunk = ending.take_off()
    laid_out, *others = for_llama_cpp(trunk, trunk.config or {}, context, text_only)
    return [ending.added_to(laid_out), *others]


class _Ending:
    def __init__(self, model: Model, fields: Fields, context: PlanContext) -> None:
        self._model, self._fields, self._context = model, fields, context
        self._layout = layout_of(fields.family)
        self._files = replace(model, folder="").readable_files()
        self._modules = read_modules(self._files) if MODULES_NAME in self._files else Modules()
        classes = fields.get("architectures")
        self._class = str(classes[0]) if isinstance(classes, list) and classes else ""
        # The tensors that stay with the trunk, and the source's name of each by its usual one.
        self._left = dict(model.tensors)
        self._names = {fields.family.usual_name(name): name for name in model.tensors}
        # What the file gains. The keys lack the architecture's prefix.
        self._tensors: dict[str, Tensor] = {}
        self._keys: dict[str, Any] = {}

    def is_wanted(self) -> bool:
        is_trunk = re.search("(?<!Head)(?<!Heads)Model$", self._class)
        has_task = "For" in self._class and "CausalLM" not in self._class and bool(self._task_head())
        is_headless = is_trunk and self._spec_of(Kind.HEAD) not in self._names
        return bool(
            self._layout.is_encoder or self._modules.pooling or self._modules.answers or is_headless or has_task
        )

    def take_off(self) -> Model:
        """The trunk, with a config that passes for a generator's."""
        modules, readout = self._modules, self._layout.readout
        if modules.pooling:
            self._keys[POOLING_KEY] = U32(POOLINGS[modules.pooling])
            self._take_dense()
        elif modules.answers:
            self._ensure_ranks("a LogitScore module", readout.takes_softmax)
        elif self._task_head():
            self._take_classifier()
        else:
            self._assume_pooling()
        embedding, head = self._spec_of(Kind.EMBEDDING), self._spec_of(Kind.HEAD)
        # A file may have a tied embedding under the head's name alone.
        stand_in = head if self._fields.is_tied and embedding not in self._names else None
        spare = [name for usual, name in self._names.items() if re.match(readout.spare, usual) and usual != stand_in]
        left_out = [origin_of(self._left.pop(name)).name for name in spare if name in self._left]
        note_left_out(left_out, "of unused heads", self._context)
        config = {
            name: each for name, each in self._fields.whole.items() if not name.startswith(("sbert_", "sentence_"))
        }
        if self._names.get(head) not in self._left and not modules.answers:
            # llama.cpp builds a head even for an embedder, and takes the embedding where a file has none.
            if True in self._layout.assumed.get(TIE_KEY, [True]):
                config[TIE_KEY] = True
            elif embedding in self._names:
                self._left[head] = renamed(self._left[self._names[embedding]], head)
        return replace(self._model, tensors=self._left, config=config | {"architectures": None})

    def added_to(self, model: Model) -> Model:
        metadata, prefix = dict(model.metadata), self._layout.name + "."
        if prefix + TYPE_COUNT_KEY in metadata:
            metadata[PREFIX + TYPE_COUNT_KEY] = metadata.pop(prefix + TYPE_COUNT_KEY)
        if self._modules.answers:
            self._take_answers(model.tensors.get(HEAD, model.tensors[EMBEDDING]))
        if self._modules.lowers_case and not _lowers_case(metadata):
            cause = "sentence_bert_config.json has 'do_lower_case' as true, but llama.cpp keeps this tokenizer's case"
            raise UnsupportedError(cause, NOT_IN_GGUF_REMEDY)
        if SCORES in self._tensors:
            metadata |= self._pair_template(metadata)
        else:
            self._advise_on_vectors()
        modules = self._with_longest_text(metadata[prefix + "context_length"])
        if MODULES_NAME in self._files:
            self._keys[MODULES_KEY] = json.dumps({name: getattr(modules, name) for name in RECORDED})
        tensors = {**model.tensors, **{name: renamed(each, name) for name, each in self._tensors.items()}}
        return replace(
            model, tensors=tensors, metadata=metadata | {prefix + key: each for key, each in self._keys.items()}
        )

    def _spec_of(self, kind: Kind) -> str:
        return next((spec.name for spec in self._fields.family.outer(self._fields) if spec.role.kind is kind), "")

    def _task_head(self) -> list[str]:
        return [name for name in self._left if _TASK_HEAD.match(name)]

    def _take(self, spec: Spec, subject: str) -> Tensor:
        if (name := self._names.get(spec.name)) not in self._left:
            remedy = "Convert the whole folder of the model that was trained, and leave none of its tensors out."
            raise DamagedError(f"{subject} needs {quoted(spec.name)}", remedy)
        return with_shape(as_float(self._left.pop(name)), spec.shape, "its config")

    def _assume_pooling(self) -> None:
        self._keys[POOLING_KEY] = U32(POOLINGS["mean"])
        # A model that fills in masks was never trained for any way of pooling.
        remark = self._context.note if re.search("MaskedLM|PreTraining", self._class) else self._context.warn
        remark(
            "pooling-assumed",
            f"No {MODULES_NAME} says how the model pools its tokens, so the file takes their mean, as "
            f"sentence-transformers would. For the last token, add --metadata {self._layout.name}.{POOLING_KEY}=3, and "
            "for the first, 2.",
        )

    def _take_dense(self) -> None:
        dense, width = self._modules.dense, self._fields.count("hidden_size")
        if len(dense) > self._layout.readout.dense_modules:
            raise UnsupportedError(
                f"{MODULES_NAME} has the Dense module {quoted(dense[-1].folder)}, but llama.cpp applies "
                f"{self._layout.readout.dense_modules or 'no'} such modules in {self._layout.name}",
                NOT_IN_GGUF_REMEDY,
            )
        if dense and dense[-1].outputs != width:
            cause = f"{quoted(dense[-1].folder)} gives {dense[-1].outputs} values, but llama.cpp always returns {width}"
            raise UnsupportedError(cause, NOT_IN_GGUF_REMEDY)
        for name, (folder, _, outputs) in zip(DENSE_NAMES, dense, strict=False):
            spec = Spec(folder + DENSE_WEIGHT, (outputs, width), Role(Kind.HEAD))
            self._tensors[f"{name}.weight"] = self._take(spec, "a Dense module")
            self._keys |= {f"{name}_feat_in": U32(width), f"{name}_feat_out": U32(width := outputs)}

    def _ensure_ranks(self, subject: str, is_able: bool) -> None:
        if not is_able:
            remedy = NOT_IN_GGUF_REMEDY
            if head := self._task_head():
                remedy += f" To write the model without that head, add {flags_for('--exclude', head)}."
            cause = f"the model is saved with {subject}, whose head llama.cpp can't compute in {self._layout.name}"
            raise UnsupportedError(cause, remedy)
        self._keys[POOLING_KEY] = U32(RANKING)

    def _take_classifier(self) -> None:
        fields, readout = self._fields, self._layout.readout
        subject = f"the class {quoted(self._class)}" if self._class else "no class"
        self._ensure_ranks(subject, self._class.endswith(CLASSIFIER) and readout.classifier is not None)
        assert readout.classifier
        ensure_assumed(fields, readout.assumed)
        names = fields.section("id2label")
        count = len(names) or fields.count("num_labels", 2)
        self._tensors |= {name: self._take(spec, subject) for name, spec in readout.classifier(fields, count)}
        labels = [str(names.get(str(number), f"LABEL_{number}")) for number in range(count)]
        if count > 1:
            self._context.warn(
                "several-labels",
                f"The model has {count} labels, and llama-server ranks by the first, {quoted(labels[0])}. "
                "llama-embedding prints the score of each.",
            )
        elif readout.takes_softmax:
            # The softmax of one score is always 1. Beside a zero, it is that score's sigmoid.
            self._tensors[SCORES] = beside_zeros(self._tensors[SCORES], after=1)
            self._keys[LABEL_COUNT_KEY] = U32(1)
            labels.append(f"not {labels[0]}")
        self._keys[LABELS_KEY] = Array(str, labels)

    def _take_answers(self, head: Tensor) -> None:
        """The softmax of the two answers' logits is the sigmoid of their difference."""
        answers = self._modules.answers
        if max(answers) >= head.shape[0]:
            cause = f"the LogitScore module names the token {max(answers):,}, but the model has {head.shape[0]:,}"
            raise DamagedError(cause, "The modules and the weights must belong to the same model.")
        self._tensors[SCORES] = beside_zeros(stack([head[token] for token in answers]), after=2 - len(answers))
        self._keys[LABELS_KEY] = Array(str, ["yes", "no"])

    def _pair_template(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """The keys by which llama.cpp joins a query and a document as the model expects."""
        template, modules = metadata.get(TEMPLATE_KEY, ""), self._modules
        if _PAIR_TEMPLATE in metadata:
            return {}
        if is_for_pairs(template) or modules.answers:
            if (plain := plain_template(template, modules.default_prompt)) is None:
                cause = "llama.cpp needs a reranker's prompt as plain text, and the chat template does not give that"
                raise UnsupportedError(cause, _PAIR_REMEDY)
            names = Array(str, [*metadata.get(f"{TEMPLATE_KEY}s", ()), "rerank"])
            return {_PAIR_TEMPLATE: plain, f"{TEMPLATE_KEY}s": names}
        ends_in_padding = metadata.get(f"{PREFIX}eos_token_id") == self._fields.get("pad_token_id")
        if not self._layout.is_encoder and metadata.get(f"{PREFIX}add_eos_token") and ends_in_padding:
            raise computes_otherwise(self._fields, "pad_token_id", "scores the last token, which here is that one")
        if metadata.get(f"{PREFIX}model") == WORDPIECE and metadata.get(PREFIX + TYPE_COUNT_KEY, 0) > 1:
            self._context.warn(
                "token-types-ignored",
                "transformers gives the second text of a pair its own token type, and llama.cpp gives every token "
                "the first. So its scores for pairs are far from the model's, and it ranks worse. A reranker that is "
                "built on XLM-R, ModernBERT or Qwen3 has no token types.",
            )
        self._advise_on_prompts()
        return {}

    def _advise_on_vectors(self) -> None:
        modules = self._modules
        self._advise_on_prompts()
        if modules.pooling:
            # An embedder never stops at an end token, so only the one that is added to each text matters.
            self._context.remarks.withdraw("special-token-replaced")
        if modules.is_chat:
            text = "sentence-transformers puts each text into the chat template, and llama.cpp leaves that to you."
            self._context.warn("left-to-caller", text)
        if length := modules.settings.get("truncate_dim"):
            text = (
                f"sentence-transformers keeps the first {quoted(length)} values of a vector, and llama.cpp gives all."
            )
            self._context.warn("left-to-caller", text)
        if modules.pooling and not modules.normalizes:
            self._context.note(
                "left-to-caller",
                "The model does not normalise its vectors, and llama.cpp does unless it is given --embd-normalize -1.",
            )

    def _advise_on_prompts(self) -> None:
        if prompt := self._modules.default_prompt:
            text = f"sentence-transformers puts {quoted(prompt)} before each text, and llama.cpp leaves that to you."
            self._context.warn("left-to-caller", text)
        elif prompts := self._modules.prompts:
            text = f"Put the model's prompts before your texts yourself: {listed(list(prompts.values()))}."
            self._context.note("left-to-caller", text)

    def _with_longest_text(self, context_length: int) -> Modules:
        """Newer releases keep that length among the tokenizer's settings."""
        place = self._files.get(self._model.folder + TOKENIZER_CONFIG) if MODULES_NAME in self._files else None
        longest = self._modules.longest_text or (place and config_or_empty(place).get("model_max_length"))
        if type(longest) is not int or not 0 < longest < context_length:
            return self._modules._replace(longest_text=0)
        text = f"sentence-transformers cuts a text after {longest:,} tokens, and llama.cpp takes {context_length:,}."
        self._context.note("left-to-caller", text)
        return self._modules._replace(longest_text=longest)


def _lowers_case(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(f"{PREFIX}model") == WORDPIECE and metadata.get(PREFIX + LOWERCASE_KEY) is not False
