"""Plans the one file of --delta-from: the tensors of all components and the side files, each beside its base."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from weightcast.formats.common import limits
from weightcast.formats.common.errors import Error, UnsupportedError, is_circumstantial
from weightcast.formats.common.wording import byte_size, counted, listed, quoted
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor, listed_as, origin_of
from weightcast.formats.dtypes.dtype import WIDE_FLOATS, DType
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Values, peek
from weightcast.formats.ztensor.delta import BesideBase
from weightcast.formats.ztensor.delta_file import Base, DeltaWriter
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME
from weightcast.models.deltas.carried import FILE_PREFIX, FOLDER_KEY, CarriedComponent, FolderRecord, checked_path
from weightcast.models.deltas.chain import digest_as, rebuilt
from weightcast.models.deltas.exact import ExactBase
from weightcast.models.deltas.matching import BaseTensors, paired_bytes, values_like
from weightcast.models.model import Model
from weightcast.models.open import GIVEN_FORMAT, GivenSource, Source, variant_in
from weightcast.places import place_at
from weightcast.places.base import Place
from weightcast.planning.weights import WeightsFile, describe_losses, written_by
from weightcast.transforms.base import PlanContext
from weightcast.transforms.metadata import EditMetadata
from weightcast.transforms.runtime import runtime_for, runtime_of

# With less of its data found in the base, a delta is refused, or gets a warning.
_LEAST_SHARE, _LEAST_USUAL_SHARE = 0.01, 0.5


class _SideFiles(GivenSource):
    """The side files that the delta reads. As one of the plan's inputs, they are watched for changes, and closed."""

    ensure_unchanged = Source.ensure_unchanged

    def as_tensor(self, name: str, content: Place | bytes) -> Tensor:
        file = MemorySource(content, name) if isinstance(content, bytes) else self._files.open(content.path, content)
        return Tensor.of_bytes(name, Storage(file, 0, file.size))


def plan_delta(models: Sequence[Model], given: str | Source, context: PlanContext) -> WeightsFile:
    """The file's Model has the tensors of all `models`, each under its folder."""
    for model in models:
        runtime_for(context).ensure_loadable(model, context)
    base = _open_base(given, context)
    model = _joined(models, context)
    tensors = list(model.tensors.values())
    if taken := next((name for name in model.tensors if name.startswith(FILE_PREFIX)), None):
        cause = f"a delta keeps the names that begin with {quoted(FILE_PREFIX)} for side files"
        raise UnsupportedError(cause, "Change the name with --rename.", tensor=taken)
    context.opened.append(files := _SideFiles(Index(GIVEN_FORMAT, [])))
    pairing: Mapping[str, Tensor]
    if isinstance(base, ExactBase):
        pairing = base.pairing(tensors)
    else:
        config = files.as_tensor(CONFIG_NAME, model.files[CONFIG_NAME]).values if CONFIG_NAME in model.files else None
        pairing = _best_pairing(tensors, BaseTensors(base, context.bases), config, context.source)
        _judge(pairing, [tensor for tensor in tensors if tensor.tied_to is None], base, context)
    bases = {name: Base(other.name, values_like(other, model.tensors[name])) for name, other in pairing.items()}
    for path, content in sorted(model.files.items()):
        tensors.append(file := files.as_tensor(FILE_PREFIX + checked_path(path), content))
        # With its config always at hand, a delta can be inspected by itself, and read with bare weights as its base.
        if path.rpartition("/")[2] != CONFIG_NAME and (theirs := _namesake(base, path)):
            other = files.as_tensor(file.name, theirs)
            # The difference from a file that is not the same could give away what the user has removed from it.
            if _are_equal(file.values, other.values):
                bases[file.name] = Base(file.name, other.values)
    limits.TENSORS.enforce_on_output(len(tensors), limits.FEWER_TENSORS)
    planned = written_by(DeltaWriter(model.metadata, None, bases), model, tensors)
    if FOLDER_KEY in model.metadata and FOLDER_KEY not in planned.template.metadata:
        raise UnsupportedError("a delta can't hold the metadata of a component", "Leave it out with --drop-metadata.")
    context.remark(describe_losses(planned.template, model, model.metadata, tensors))
    return planned


def ensure_base_is_kept(target: Place, delta: WeightsFile, given: str | Source, context: PlanContext) -> None:
    """For --overwrite. A batch's chain keeps its own bases."""
    if isinstance(given, ExactBase) or target.is_stream or not target.is_file():
        return
    if isinstance(given, GivenSource):
        raise UnsupportedError(
            "this file may hold the values of `delta_from` or of an earlier step, which the delta would need",
            "Save each step under a new name, or give `delta_from` the path of the earlier checkpoint.",
            path=target.path,
        )
    needed = [
        replace(each, values=each.values.base)
        for each in delta.arranged
        if isinstance(each.values, BesideBase) and not each.name.startswith(FILE_PREFIX)
    ]
    try:
        with closing(Source(target)) as existing:
            is_base = _holds(existing, needed, context)
    except Error as error:
        if is_circumstantial(error):
            raise
        return
    if is_base:
        raise UnsupportedError(
            "this file holds the very values that the delta is made from, and may become their only copy",
            "Write each step under a new name.",
            path=target.path,
        )


def _holds(existing: Source, needed: Sequence[Tensor], context: PlanContext) -> bool:
    """The smallest tensors come first, so a file with other values is hardly read."""
    needed = sorted(needed, key=lambda each: each.nbytes)
    if existing.is_delta:
        # It holds only what it has changed. The rest is its own base's.
        links = {each.name: rebuilt(each).links[0] for each in existing.index.tensors}
        own = [(each, link) for each in needed if (link := links.get(each.name)) and link.digest != link.base_digest]
        return bool(own) and all(link.digest == digest_as(each, each) for each, link in own)
    return any(
        all(each.name in pairing and digest_as(pairing[each.name], each) == digest_as(each, each) for each in needed)
        for pairing in BaseTensors(existing, context.bases).pairings(needed, None, [each.name for each in needed])
    )


def _open_base(given: str | Source, context: PlanContext) -> Source:
    if isinstance(given, Source):
        return given
    return context.open(given, variant_in(place_at(given), context.source.variant))


def _joined(models: Sequence[Model], context: PlanContext) -> Model:
    is_one = len(models) == 1
    files = {path: content for model in models for path, content in model.files.items()}
    components = [
        CarriedComponent(each.folder, each.stem, _entry(each, context.source), None if is_one else each.metadata)
        for each in models
    ]
    is_folder = context.output and context.output.is_folder
    record = FolderRecord(components if is_folder else (), context.source.variant)
    metadata = {key: value for key, value in models[0].metadata.items() if key != FOLDER_KEY} if is_one else {}
    if not is_folder:
        given = context.earlier(EditMetadata).metadata
        header, metadata = runtime_of(models[0].index.format).split_off_header(models[0], metadata, given)
        record = record._replace(gguf=header)
    tensors = (
        listed_as(tensor, model.folder + name, tensor.tied_to and model.folder + tensor.tied_to)
        for model in models
        for name, tensor in model.tensors.items()
    )
    joined = {tensor.name: tensor for tensor in tensors}
    return replace(models[0], tensors=joined, metadata=metadata | record.as_metadata(), folder="", files=files)


def _entry(model: Model, source: Source) -> str:
    """The name of the weights file, only where it tells which library loads the folder."""
    entry = source.entry_of(model)
    return entry if entry in file_names.OPEN_CLIP_FILES.values() or entry.startswith("consolidated.safe") else ""


def _best_pairing(
    tensors: Sequence[Tensor], base: BaseTensors, config: Values | None, source: Source
) -> Mapping[str, Tensor]:
    """A base that was saved like the source has its names. One that was converted like it has the new names."""
    stored = {id(each.values): each.name for each in reversed(source.index.tensors)}
    as_stored = [stored.get(id(origin_of(each).values), each.name) for each in tensors]
    pairings = base.pairings(tensors, config, as_stored, [each.name for each in tensors])
    by_name = {tensor.name: tensor for tensor in tensors}
    useful = (
        {name: other for name, other in pairing.items() if _is_comparable(other, by_name[name])} for pairing in pairings
    )
    return max(useful, key=partial(paired_bytes, wanted=tensors), default={})


def _is_comparable(other: Tensor, tensor: Tensor) -> bool:
    """Codes mean nothing without their scales, so a cast does not bring them any closer to weights."""
    if (other.dtype, other.block_type) == (tensor.dtype, tensor.block_type):
        return True
    is_code = tensor.dtype not in WIDE_FLOATS and (tensor.marks.scheme or tensor.marks.pinned)
    return not is_code and (other.dtype in WIDE_FLOATS or other.block_type is not None)


def _judge(pairing: Mapping[str, Tensor], owners: Sequence[Tensor], base: Source, context: PlanContext) -> None:
    """Refuse a delta that would be about as large as its checkpoint, and say what else makes one large."""
    total, found = sum(tensor.nbytes for tensor in owners), paired_bytes(pairing, owners)
    whole = sorted((tensor for tensor in owners if tensor.name not in pairing), key=lambda tensor: -tensor.nbytes)
    names, size = [tensor.name for tensor in whole], byte_size(total - found)
    if recoded := _recoded_only_here(owners, pairing):
        raise UnsupportedError(
            f"it is not quantized as the result is, so the delta would hold {listed(recoded)} whole",
            "Convert it with the same options first, and name that with --delta-from. Or leave out --quantize and "
            "--dequantize here, and pass them when the delta is read.",
            path=base.place.path,
        )
    if found < total * _LEAST_SHARE:
        theirs = [tensor.name for tensor in sorted(base.index.tensors, key=lambda tensor: -tensor.nbytes)]
        raise UnsupportedError(
            f"a delta would save nothing, since this has no tensor with the name and shape of {listed(names, 2)}. "
            f"It has {listed(theirs, 2) or 'none'}",
            "Name an earlier checkpoint of the same model, or give the tensors its names with --rename. "
            "To store the checkpoint whole, leave out --delta-from.",
            path=base.place.path,
        )
    if whole:
        remark = context.warn if found < total * _LEAST_USUAL_SHARE else context.note
        text = f"Stored {counted(len(whole), 'tensor')} whole ({size}), for want of a match in the base: "
        remark("delta-stored-whole", f"{text}{listed(names)}.", tensors=names)
    if narrower := next(_narrower_types(pairing, owners), None):
        context.note(
            "delta-base-widened",
            f"The base has {narrower} where the result is wider, so the delta holds all the further bits. "
            f"With --dtype {narrower.lower()} it would be much smaller.",
        )


def _recoded_only_here(owners: Sequence[Tensor], pairing: Mapping[str, Tensor]) -> list[str]:
    """The tensors that this conversion quantizes or dequantizes, unless the base has some of them in that form."""
    recoded = [
        tensor.name
        for tensor in owners
        if tensor.marks.scheme or (tensor.dtype in WIDE_FLOATS and origin_of(tensor).dtype not in WIDE_FLOATS)
    ]
    return [] if any(name in pairing for name in recoded) else recoded


def _narrower_types(pairing: Mapping[str, Tensor], owners: Sequence[Tensor]) -> Iterator[DType]:
    for tensor in owners:
        other = pairing.get(tensor.name)
        if other and other.dtype and tensor.dtype and other.dtype.bits < tensor.dtype.bits:
            yield other.dtype


def _namesake(base: Source, path: str) -> Place | None:
    """The base's side file of this name. A lone weights file has none."""
    path = base.side_folder() + path
    return base.folder.child(path) if base.is_model_folder and path in base.list_files() else None


def _are_equal(one: Values, other: Values) -> bool:
    pairs = zip(peek(one, 1), peek(other, 1), strict=True)
    return one.size == other.size and all(bytes(ours) == bytes(theirs) for ours, theirs in pairs)
