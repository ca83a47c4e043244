"""What the steps of --imatrix and --tune share in one conversion, and what they report."""

import re
from collections.abc import Sequence
from dataclasses import replace

from weightcast.common.globs import Globs
from weightcast.families.family import family_of
from weightcast.formats.common.errors import Error, OptionError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import Kind, guessed_role
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.gguf import imatrix
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization.quantize import Quantize
from weightcast.transforms.runtime import runtime_for, runtime_of_model, source_layout
from weightcast.transforms.tuning.folding import Result, folded, laid_out_again
from weightcast.transforms.tuning.matrix_file import MatrixFile
from weightcast.transforms.tuning.weighing import Weighing

# llama-imatrix measures neither these, nor anything outside the layers.
_NEVER_MEASURED = (Kind.EMBEDDING, Kind.POSITIONS, Kind.HEAD, Kind.TOWER)


class Tuner:
    def __init__(self, models: Sequence[Model], path: str | None, context: PlanContext) -> None:
        self._context = context
        self._file = None if path is None else MatrixFile(path, context)
        # Among several components, the importance matrix is that of the language model.
        described = next((model for model in models if family_of(model.config)), models[0])
        self._weighings = {
            model.folder: Weighing(model.config, self._file if model is described else None) for model in models
        }

    def folded(self, model: Model, keep: Globs) -> tuple[Model, bool, bool]:
        """Also says whether anything has changed, and whether only the weights decided how."""
        context, where = self._context, f" in {quoted(model.folder)}" if model.folder else ""
        is_laid_out = source_layout(model) and runtime_of_model(model) is runtime_for(context)
        if not is_laid_out:
            result = folded(model, keep, self._weighings[model.folder])
        else:
            try:
                result = self._folded_in_layout(model, keep)
            except Error as error:
                text = f"since its family's layout can't be restored: {error.cause}. The scales are still searched for."
                context.note("not-folded", f"Folded nothing{where}, {text}")
                return model, False, False
        if result.prevented:
            context.note("not-folded", f"Left out {counted(result.prevented, 'fold')}{where} for the sake of --keep.")
        if result.changed:
            context.note(
                "folded",
                f"Folded column scales into {counted(len(result.changed), 'tensor')}{where}. The model computes the "
                "same, but adapters for the original no longer fit it.",
            )
        elif not result.prevented:
            text = "since no place is known where that keeps this model's function. The scales are still searched for."
            context.note("not-folded", f"Folded nothing{where}, {text}")
        return result.model, bool(result.changed), not (self._file or result.prevented or is_laid_out)

    def _folded_in_layout(self, model: Model, keep: Globs) -> Result:
        """For a source that has its runtime's names already."""
        runtime = runtime_for(self._context)
        restored = runtime.restore(model, self._context.for_trial())[0]
        weighing = Weighing(restored.config, self._weighings[model.folder].file)
        result = laid_out_again(folded(restored, keep, weighing), model, runtime)
        self._weighings[model.folder] = weighing
        return result

    def marked(self, model: Model) -> Model:
        return model.with_marks("importance", self._weighings[model.folder].marks(model))

    def recorded(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        """--fit tries this step several times, each with a context of its own."""
        if not (any(map(_quantized, models)) or context.earlier(Quantize).fit):
            flag = "--imatrix" if self._file else "--tune"
            raise OptionError(
                f"{flag} improves quantization, and nothing is being quantized",
                f"Add a scheme, such as --quantize {runtime_for(context).usual_4_bit_scheme}, or leave out {flag}.",
            )
        return [self._with_file_recorded(model, context) if _quantized(model) else model for model in models]

    def _with_file_recorded(self, model: Model, context: PlanContext) -> Model:
        if not (file := self._weighings[model.folder].file) or model.is_projector:
            return model
        name = _last_part(file.place.split()[1])
        quantized = _quantized(model)
        weighed = {
            origin for origin, each in quantized.items() if (known := each.marks.importance) and not known.is_guess
        }
        context.note("imatrix-used", f"Weighed the errors of {counted(len(weighed), 'tensor')} by {name}.")
        if lacking := [origin for origin, each in quantized.items() if origin not in weighed and _is_measurable(each)]:
            text = f"The importance matrix lacks {counted(len(lacking), 'tensor')}, quantized without it"
            context.warn("imatrix-lacks-tensors", f"{text}: {listed(lacking, 2)}.", tensors=lacking)
        if file.unseen:
            experts = {(stack.split(".")[1], row): None for stack, rows in file.unseen.items() for row in rows}
            named = listed([f"{row} in layer {layer}" for layer, row in experts], 3)
            context.warn(
                "imatrix-unseen-experts",
                f"The text of the importance matrix never reached {counted(len(experts), 'expert')}, whose columns "
                f"all count alike: {named}. A longer or more varied text reaches more.",
                experts=file.unseen,
            )
        datasets, chunks = file.metadata.get(imatrix.DATASETS_KEY), file.metadata.get(imatrix.CHUNKS_KEY)
        dataset = _last_part(str(datasets[0])) if isinstance(datasets, list) and datasets else ""
        chunks = chunks if isinstance(chunks, int) and 0 < chunks < 2**32 else 0
        keys = runtime_for(context).imatrix_keys(name, dataset, len(file.entries), chunks)
        return replace(model, metadata={**model.metadata, **keys})


def _quantized(model: Model) -> dict[str, Tensor]:
    """One tensor for each of the source's that this conversion has quantized."""
    made = (tensor for tensor in model.tensors.values() if tensor.marks.scheme and tensor.marks.importance)
    return {origin_of(tensor).name: tensor for tensor in made}


def _is_measurable(tensor: Tensor) -> bool:
    role = tensor.role or guessed_role(tensor.name, tensor.shape)
    return role.kind not in _NEVER_MEASURED and bool(re.search(r"\.\d+\..+\.", tensor.name))


def _last_part(path: str) -> str:
    """A file's name without the folders of whoever made it, or a signature."""
    return re.split(r"[/\\]", path.partition("?")[0])[-1]
