"""Tied weights, which an adapter may change together or pull apart, and the size of the vocabulary that they share.

peft leaves a tied tensor shared, and adds an update to the output of one layer only. So a merge that is faithful has to
write both tensors, and tell the config. Files often store a tie once, and then the other name has to be worked out.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from weightcast.families.model_types import is_tied
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import ANY_EMBEDDINGS, GENERATING_CLASS, TIE_KEY, Kind, is_weight_of, tie_flag
from weightcast.models.config import CONFIG_NAME
from weightcast.transforms.adapters.settings import HEAD_TASKS, Settings
from weightcast.transforms.adapters.weights import Weights
from weightcast.transforms.base import Outcome
from weightcast.transforms.merge.operands import disagreeing, further_tensor
from weightcast.transforms.ties import recorded_ties, ties_in

TOPIC = "tie"
_FILLS_MASKS = re.compile("ForMaskedLM|ForPreTraining")


class Ties:
    """The groups of names that share a tensor in the loaded model. Names that the file leaves out are added."""

    def __init__(self, weights: Weights, settings: Settings, adapted: Iterable[str]) -> None:
        """`adapted` has the names of the tensors that the adapter is about."""
        self._weights = weights
        self._groups: dict[str, list[str]] = {}
        self._left_out: list[str] = []
        # The groups that the config's flag ties.
        self._by_config: list[str] = []
        self._parted: set[str] = set()
        self._head_is_unknown = False
        # safetensors files record the names that they leave out in their metadata.
        recorded = recorded_ties(replace(weights.model, tensors=weights.tensors))
        for name, kept in (ties_in(weights.tensors) | recorded).items():
            self._join(kept, name)
        # The tensors that have one row for each token, as far as the model has them.
        self.embedding = _find_embedding(weights)
        self.head, self.biases = self._tie_vocabulary(settings, {weights.names.common_form(name) for name in adapted})
        self._token_counts = self._count_tokens()
        if self._left_out:
            weights.names = weights.current_names()

    def group_of(self, name: str) -> list[str]:
        return self._groups.get(name, [name])

    def part(self, names: Iterable[str]) -> None:
        """Record that the adapter has changed these tensors, and not those that they are tied to."""
        self._parted.update(names)

    def new_size(self) -> tuple[int, int] | None:
        """The old and the new size of the vocabulary, if it has changed."""
        before, after = self._token_counts, self._count_tokens()
        if (grown := next((name for name in before if before[name] != after[name]), None)) is None:
            return None
        for name, count in after.items():
            if count != after[grown]:
                raise UnsupportedError(
                    f"the adapter resizes {quoted(grown)} to {after[grown]:,} tokens, but {quoted(name)} has {count:,}",
                    "Add both layers to `modules_to_save`, so that peft saves them.",
                )
        return before[grown], after[grown]

    def settle(self) -> tuple[list[str], bool]:
        """Remove the added names whose tie still holds. Return the untied names, and whether the config must say so."""
        weights, embedding = self._weights, self.embedding
        untied = [name for name, group in self._groups.items() if self._parted.intersection(group)]
        unties_config = any(name in untied for name in self._by_config)
        if (unties_config and weights.facts.is_always_tied) or (self._head_is_unknown and embedding in self._parted):
            raise UnsupportedError(
                f"the adapter changes one side of the tie of {quoted(embedding)}, and weightcast can't untie a model "
                f"of the type {quoted(weights.model_type)}",
                "Load the adapter with peft, unmerged. peft's own merge would change both sides, which is wrong.",
            )
        for name in self._left_out:
            if name not in untied and not (unties_config and name in self._by_config):
                del weights.tensors[name]
        return untied, unties_config

    def _count_tokens(self) -> dict[str, int]:
        axes = dict.fromkeys(filter(None, (self.embedding, self.head)), 0) | dict.fromkeys(self.biases, -1)
        return {name: shape[axis] for name, axis in axes.items() if (shape := self._weights.tensors[name].shape)}

    def _join(self, first: str, other: str, *, by_config: bool = False) -> None:
        if other not in self._weights.tensors:
            self._weights.tensors[other] = further_tensor(self._weights.tensors[first], other, self._weights.model)
            self._left_out.append(other)
        group = self._groups.setdefault(first, [first])
        if (joining := self.group_of(other)) is not group:
            group += joining
            self._groups.update(dict.fromkeys(joining, group))
        if by_config:
            self._by_config += [first, other]

    def _tie_vocabulary(self, settings: Settings, adapted: set[str]) -> tuple[str | None, list[str]]:
        """Return the head and its biases."""
        weights, names, embedding = self._weights, self._weights.names, self.embedding
        module = (weights.roles.name_of(Kind.HEAD) or weights.facts.head).removesuffix(".weight")
        spelled = [f"{module}.weight", names.spellings.in_memory(f"{module}.weight")]
        head = next(filter(None, map(names.find, spelled)), None)
        # BERT's head has a bias under two names, which the same flag ties.
        bias_names = [f"{module.removesuffix('.decoder')}.bias", f"{module}.bias", "final_logits_bias"]
        biases, flag = list(filter(None, map(names.find, bias_names))), tie_flag(weights.config)
        if embedding is None or flag is False:
            return head, biases
        if head is None:
            classes = f"{weights.config.get('architectures') or ''} {settings.model_class}"
            is_expected = _has_head(classes, flag, settings)
            if not adapted.isdisjoint(map(names.common_form, spelled)) or is_expected:
                self._head_is_unknown = module == "lm_head" and bool(_FILLS_MASKS.search(classes))
                # The files of multimodal models may keep the whole language model, with its head, under one name.
                prefix = "language_model." if embedding.startswith("language_model.model.") else ""
                head = None if self._head_is_unknown else f"{prefix}{module}.weight"
                flag = True
        # A model with several parts may store a head of its own, although its class ties by default.
        is_default = "text_config" not in weights.config and is_tied(weights.config)
        if head and (flag or head in self.group_of(embedding) or is_default):
            self._join(embedding, head, by_config=True)
            if module.endswith(".decoder") and (bias := names.find(bias_names[0])):
                self._join(bias, names.find(bias_names[1]) or bias_names[1], by_config=True)
        if embedding.endswith("shared.weight"):
            prefix = embedding.removesuffix("shared.weight")
            for side in ("encoder", "decoder"):
                if any(name.startswith(f"{prefix}{side}.") for name in weights.tensors):
                    self._join(embedding, f"{prefix}{side}.embed_tokens.weight", by_config=True)
        return head, biases


def refuse_broken_ties(outcome: Outcome) -> None:
    if names := disagreeing(outcome, TOPIC):
        raise UnsupportedError(
            f"the adapter holds different values for {listed(names)} and a tensor that the source ties to it",
            f"It was trained on an untied model. Set {TIE_KEY} to false in the source's {CONFIG_NAME}.",
        )


def _has_head(classes: str, flag: bool | None, settings: Settings) -> bool:
    """Whether the loaded model has an output layer over the vocabulary, although the file has none."""
    if settings.task_type in HEAD_TASKS:
        return False
    generates = settings.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM") or re.search(GENERATING_CLASS, classes)
    return bool(generates or _FILLS_MASKS.search(classes) or (flag and not classes.strip()))


def _find_embedding(weights: Weights) -> str | None:
    if (name := weights.roles.name_of(Kind.EMBEDDING)) in weights.tensors:
        return name
    for module in ANY_EMBEDDINGS:
        found = [name for name, tensor in weights.tensors.items() if tensor.ndim == 2 and is_weight_of(name, [module])]
        if found:
            return min(found, key=lambda name: len(weights.names.common_form(name)))
    return None
