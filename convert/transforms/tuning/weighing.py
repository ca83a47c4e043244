"""Carries what is known of each matrix's inputs from the importance matrix, through the folds, to its marks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

from weightcast.families.family import EXPERT, Fields, family_of
from weightcast.families.inventory import specs_in_memory
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.gguf import imatrix
from weightcast.formats.ops.quantization.figures import Figures, joined
from weightcast.formats.ops.quantization.importance import UNKNOWN, Importance
from weightcast.formats.streaming.values import Values
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.model import Model
from weightcast.transforms.runtime import runtime_named, runtime_of
from weightcast.transforms.tuning.columns import Link, Links, by_inputs, imatrix_links, links_of
from weightcast.transforms.tuning.matrix_file import MatrixFile, Measured

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Folded(NamedTuple):
    """What a matrix's columns were multiplied by, if anything, and a guess at its inputs' mean squares before that."""

    scales: Figures | None
    guess: Figures


class Weighing:
    """For one Model, whose config is taken before a runtime changes it."""

    def __init__(self, config: Config | None, file: MatrixFile | None) -> None:
        self.file = file
        self._config = config or {}
        # By the family's names, and in its order of columns.
        self.folded: dict[str, Folded] = {}
        self._measured: dict[str, Measured] | None = None if file else {}

    def squares_of(self, name: str) -> Figures | None:
        """Those of the inputs of one of the family's matrices, as they were measured."""
        found = self._pooled(by_inputs(self._imatrix_links.get(name, ()))) if self.file else None
        return found.squares if found else None

    def marks(self, model: Model) -> dict[str, Importance]:
        """For each matrix of the Model as it is laid out."""
        matrices = {name: tensor for name, tensor in model.tensors.items() if tensor.ndim > 1 and tensor.size}
        if model.is_projector or not (self.file or self.folded):
            known: Mapping[str, Importance] = {}
        elif model.layout is None:
            known = dict(self._for_own_layout(matrices))
        elif runtime_named(model.layout.runtime) is runtime_of(imatrix.FORMAT):
            known = self._for_same_names(model)
        else:
            known = dict(self._for_links(links_of(runtime_named(model.layout.runtime).placed_rules(self._config))))
        return {name: known.get(name, UNKNOWN) for name in matrices}

    @cached_property
    def _imatrix_links(self) -> Links:
        return imatrix_links(self._config)

    def _measures(self, model: Model | None = None) -> dict[str, Measured]:
        """The file is checked against all the names that the config gives, and those of a Model that has such names."""
        if self._measured is None:
            assert self.file
            shapes = {link.name: link.shape for links in self._imatrix_links.values() for link in links}
            tensors = {**model.unselected, **model.tensors} if model else {}
            shapes |= {name: tensor.shape for name, tensor in tensors.items() if tensor.ndim > 1 and tensor.size}
            if not shapes:
                model_type = self._config.get("model_type")
                subject = f"the model type {quoted(model_type)}" if model_type else f"a model without a {CONFIG_NAME}"
                raise UnsupportedError(
                    f"an importance matrix has llama.cpp's names, and those of {subject} are not known",
                    "Leave out --imatrix. --tune needs none.",
                )
            self._measured = self.file.measured(shapes)
        return self._measured

    def _for_same_names(self, model: Model) -> dict[str, Importance]:
        measures = self._measures(model)
        marks = {name: _importance(each, None) for name, each in measures.items()}
        for name, folded in self.folded.items():
            for link in by_inputs(self._imatrix_links.get(name, ())):
                marks[link.name] = _importance(measures.get(link.name), _in_order(folded, link))
        return marks

    def _for_links(self, links: Links) -> Iterator[tuple[str, Importance]]:
        for name, made in links.items():
            for link in made:
                ours, theirs = (
                    [each for each in among if (each.axis, each.shape[-1]) == (link.axis, link.shape[-1])]
                    for among in (made, self._imatrix_links.get(name, ()) if self.file else ())
                )
                # Where both runtimes cut a tensor alike, each part has its own figures.
                found = self._pooled([theirs[ours.index(link)]] if len(ours) == len(theirs) else theirs, link)
                folded = self.folded.get(name) if link in by_inputs(made) else None
                yield link.name, _importance(found, folded and _in_order(folded, link))

    def _for_own_layout(self, matrices: Mapping[str, Tensor]) -> Iterator[tuple[str, Importance]]:
        """The tensors are as the family has them, or are the stacks that transformers holds in memory."""
        self._measures()
        family = family_of(self._config)
        assert family
        fields = Fields(self._config, family)
        specs = {block.prefix + spec.name: spec for block in fields.blocks() for spec in block.specs}
        stand_ins = {
            block.prefix + spec.name: block.prefix + rule.outputs[0]
            for block in fields.blocks()
            for rule, held in specs_in_memory(fields, block)
            for spec in held
        }
        # All the experts of a layer share these.
        found: dict[str, Importance] = {}
        for name, tensor in matrices.items():
            usual = family.usual_name(name)
            expert = _EXPERT_NUMBER.search(usual)
            own = _EXPERT_NUMBER.sub(EXPERT, usual)
            if (own := own if own in specs else stand_ins.get(own, "")) and own not in found:
                links = by_inputs(self._imatrix_links.get(own, ())) if self.file else []
                found[own] = _importance(self._pooled(links, Link(own, specs[own].shape, None)), self.folded.get(own))
            if own:
                yield name, found[own].of_expert(int(expert[0]), tensor.shape[-1]) if expert else found[own]

    def _pooled(self, links: Sequence[Link], target: Link | None = None) -> Measured | None:
        """The figures of these tensors, which have the same inputs, in the target's order or else in the family's."""
        measures = self._measures()
        if not (links := [link for link in links if link.name in measures]):
            return None

        def carried(figures: Figures) -> Figures:
            fits = target is None or figures.rows == prod(target.shape[:-2])
            return (
                (figures if fits else figures.pooled()).reordered(links[0].way_back).reordered(target and target.order)
            )

        squares, sensitivity = measures[links[0].name]
        parts = [each for link in links if (each := measures[link.name].sensitivity)]
        if sensitivity and len(parts) > 1 and sensitivity.rows == 1:
            sensitivity = joined(parts).pooled()
        return Measured(carried(squares), sensitivity and carried(sensitivity))


def _in_order(folded: Folded, link: Link) -> Folded:
    return Folded(folded.scales and folded.scales.reordered(link.order), folded.guess.reordered(link.order))


def _importance(measured: Measured | None, folded: Folded | None) -> Importance:
    def scaled(figures: Figures) -> Values:
        return (figures.after_scaling(folded.scales) if folded and folded.scales else figures).values

    if measured is None:
        return Importance(scaled(folded.guess), is_guess=True) if folded else UNKNOWN
    return Importance(scaled(measured.squares), sensitivity=measured.sensitivity and scaled(measured.sensitivity))
