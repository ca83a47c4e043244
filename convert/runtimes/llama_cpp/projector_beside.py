"""An mmproj file beside a GGUF source. It suits its model in any type, so it is copied or named, and never changed."""

from dataclasses import replace

from weightcast.formats.common.wording import listed
from weightcast.formats.gguf.metadata import SUFFIX
from weightcast.formats.gguf.splits import set_of
from weightcast.models.folder_files import file_exists
from weightcast.models.model import Model
from weightcast.models.open import Source
from weightcast.places.base import PROJECTOR_PREFIX, Nowhere
from weightcast.transforms.base import PlanContext

# The folder of a lone file is never listed, so only these names are tried after the model's own.
_USUAL_NAMES = ("F16.gguf", "BF16.gguf", "model-f16.gguf")


def is_projector_file(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name.startswith(PROJECTOR_PREFIX) and name.lower().endswith(SUFFIX)


def without_projector_files(model: Model, context: PlanContext) -> Model:
    for path in filter(is_projector_file, model.files):
        context.remarks.leave_out_file(path)
    return replace(model, files={path: each for path, each in model.files.items() if not is_projector_file(path)})


def note_projector_left(advice: str, context: PlanContext) -> None:
    if context.publishes and (paths := _projectors_beside(context.source)):
        text = f"The result has no vision part. That of the source is in {listed(paths)}. {advice}"
        context.note("vision-part-left", text, files=paths)


def _projectors_beside(source: Source) -> list[str]:
    if isinstance(source.place, Nowhere) or any(map(is_projector_file, source.weight_files())):
        return []
    if source.is_listed:
        return list(filter(is_projector_file, source.list_files()))
    own = set_of(source.place.split()[1])[0]
    names = [PROJECTOR_PREFIX + name for name in dict.fromkeys((own, *_USUAL_NAMES))]
    found = source.folder.map(lambda name: file_exists(source.folder.child(name)), names)
    return [name for name, is_there in zip(names, found, strict=True) if is_there]
