"""What the runtimes with a layout of their own share: each tensor and each field must be accounted for.

`loader` is the name of the program that will run the model.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from math import prod

from weightcast.common.globs import flags_for
from weightcast.families.family import COMPUTED, SPECULATIVE, UNUSED, Family, Fields
from weightcast.families.inventory import Inventory
from weightcast.formats.common.errors import Error, UnsupportedError
from weightcast.formats.common.remarks import Remark, warning
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import GENERATING_CLASS
from weightcast.formats.core.tensor import Tensor, computed, origin_of, origins_of, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.ops.merging.checks import Disagreement, first_of
from weightcast.formats.streaming.values import Constant
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.config_fields import COMPUTING, HARMLESS
from weightcast.models.model import Model
from weightcast.transforms.base import Outcome, PlanContext

# The model computes the same without the tensors that have these purposes.
NOT_MISSED = {COMPUTED: "that {loader} computes for itself", SPECULATIVE: f"for {SPECULATIVE}"}
NOT_MISSED[UNUSED] = "that the model never uses"
_TIE_TOPIC = "tied head"
_TIE_REMEDY = (
    f"If the head was trained by itself, set tie_word_embeddings to false in {CONFIG_NAME}. "
    "To use the embedding for both, add --exclude '*lm_head.weight'."
)


def is_tied(inventory: Inventory, config: Fields) -> bool:
    # transformers 5 saves Mistral 3 as tied whatever its language model says, and then loads a stored head as it is.
    is_whole = all(spec.name in inventory.left for spec in config.family.outer(config))
    return config.is_tied and not (config.family.wrapped_type and is_whole)


def ensure_all_placed(inventory: Inventory, family: Family) -> None:
    if unknown := [origin_of(tensor).name for tensor in inventory.left.values()]:
        flags = flags_for("--exclude", unknown[:6])
        raise UnsupportedError(
            f"a {quoted(family.model_type)} model of this config has no place for {listed(unknown)}",
            f"If the model runs rightly without {'it' if len(unknown) == 1 else 'them'}, add {flags}"
            + (" and so on." if len(unknown) > 6 else "."),
        )


def as_one(embedding: Tensor, head: Tensor | None = None) -> Tensor:
    """Where a checkpoint stores both sides of the tie, they are compared while one is written."""
    if head is None:
        return embedding
    if head.dtype is not embedding.dtype:
        cause = f"{CONFIG_NAME} ties it to the embedding, but it is {head.dtype} and that is {embedding.dtype}"
        raise UnsupportedError(cause, _TIE_REMEDY, tensor=origin_of(head).name)
    values = first_of([embedding.values, head.values], _TIE_TOPIC)
    return computed(embedding, values, readable_dtype(embedding), rounds_to=embedding.rounds_to)


def refuse_broken_tie(outcome: Outcome) -> None:
    if any(_TIE_TOPIC in finding.topics for finding in outcome.found(Disagreement).values()):
        cause = f"{CONFIG_NAME} ties the head to the embedding, but the checkpoint has different values for the two"
        raise UnsupportedError(cause, _TIE_REMEDY)


def zeros(name: str, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    """One row is repeated, so that the tensor is never held whole."""
    row = Constant(bytes(dtype.nbytes(shape[-1])), name)
    values = reindex(row, dtype.itemsize, (prod(shape[:-1]), shape[-1]), (0, 1))
    return Tensor(name, dtype, shape, dense_strides(shape), values)


def describe_ignored(
    ignored: Mapping[str, Sequence[Tensor]],
    projectors: Sequence[Model],
    context: PlanContext,
    is_explained: bool,
    loader: str,
) -> None:
    taken = {each.name for part in projectors for tensor in part.tensors.values() for each in origins_of(tensor)}
    for purpose, tensors in ignored.items():
        if not (names := [name for tensor in tensors if (name := origin_of(tensor).name) not in taken]):
            continue
        # A tower may have layers that its projector never uses.
        if reason := NOT_MISSED.get(purpose, f"for {purpose}" if is_explained or len(names) < len(tensors) else None):
            note_left_out(names, reason.format(loader=loader), context)
        else:
            context.remarks.left_out += names
            amount = counted(len(names), "tensor")
            written = "and its vision part are" if projectors else "is"
            text = f"Only the language model {written} written. Left out {amount} for {purpose}: {listed(names, 2)}."
            context.warn("text-only", text, tensors=names)


def doubts_about_class(config: Config, loader: str) -> Iterator[Remark]:
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and not re.search(GENERATING_CLASS, str(classes[0])):
        yield warning(
            "not-a-generator",
            f"The model was saved as {quoted(classes[0])}, but {loader} will run it as one that generates text.",
        )


def judge_unread(
    fields: Fields, known: Collection[str], loader: str, refusal: Callable[[Fields, str, str], Error]
) -> Iterator[Remark]:
    """Yields warnings, or refuses. A field that is false, zero, empty or null turns nothing on."""
    own_code = _own_code(fields)
    unknown = [name for name, value in fields.unread().items() if value and name not in known]
    unknown = [name for name in unknown if not HARMLESS.fullmatch(name)]
    # A field that decides which tensors a layer has is sure to matter, so removing it is no remedy.
    list(fields.family.layer(fields, 0))
    for name in unknown:
        if name not in fields.unread():
            raise refusal(fields, name, "has no such setting for this architecture")
        if own_code or COMPUTING.search(name):
            raise UnsupportedError(
                f"{fields.describe(name)}, which {loader} would ignore, so it might compute a different model",
                f"If the model's code reads that field, write it for transformers instead. Only if nothing does, "
                f"remove it from {CONFIG_NAME}.",
            )
    if unknown:
        yield warning(
            "unknown-fields",
            f"{CONFIG_NAME} has fields that neither transformers nor {loader} is known to use: {listed(unknown, 6)}.",
            keys=unknown,
        )
    if own_code:
        yield warning(
            "own-code",
            f"{CONFIG_NAME} names code of its own, {quoted(own_code)}. {loader} will run the model as a plain "
            f"{fields.family.model_type}, without anything that this code does differently.",
        )


def _own_code(fields: Fields) -> str | None:
    """The class that the config has in place of transformers' own. A repository's name may stand before it."""
    classes = fields.section("auto_map")
    name = classes.get("AutoModelForCausalLM") or classes.get("AutoModel")
    return str(name) if name and str(name).rpartition("--")[2] != fields.family.adopted_code else None


def note_left_out(names: Sequence[str], reason: str, context: PlanContext) -> None:
    if names:
        context.remarks.left_out += names
        text = f"Left out {counted(len(names), 'tensor')} {reason}: {listed(names, 2)}."
        context.note("tensors-left-out", text, tensors=names)
