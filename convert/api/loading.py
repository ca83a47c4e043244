"""A conversion whose destination is a program's memory: the work behind `weightcast.torch.load_file`."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from weightcast.api.files_read import FilesRead
from weightcast.common.arguments import SourceLike
from weightcast.common.logs import log_remarks
from weightcast.common.options import from_keywords
from weightcast.common.reports import Strictness
from weightcast.common.stopping import cancellable
from weightcast.engine.consumers import Filling
from weightcast.engine.pipeline import Pipeline
from weightcast.execution.run import input_checks
from weightcast.formats.common.errors import explaining_shortages, located
from weightcast.formats.common.remarks import texts
from weightcast.formats.core.tensor import Tensor, as_numbers, origin_of, unreadable
from weightcast.models.model import Model
from weightcast.models.open import OpeningOptions, SumsOption
from weightcast.planning.plan import ConsumedInputs
from weightcast.transforms.driver import Driver, configured
from weightcast.transforms.order import TRANSFORMS


def load(
    source: SourceLike, keywords: Mapping[str, Any], make_room: Callable[[Mapping[str, Tensor]], Filling]
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Make every check that a conversion makes, and return the tensors' descriptors and the warnings.

    `keywords` are those of `convert`. `make_room` is given the tensors that are not ties, before any is read.
    """
    transforms = configured((kind for kind in TRANSFORMS if not kind.needs_output), keywords)
    pipeline, strictness = Pipeline.of(**keywords), from_keywords(Strictness, keywords)
    opening = from_keywords(OpeningOptions, keywords)
    with (
        cancellable(keywords.get("cancel")),
        explaining_shortages(),
        closing(Driver(source, opening.variant, opening.base, loads=True)) as driver,
        located(path=driver.source.place.path),
    ):
        driver.apply(transforms)
        driver.models = [_as_numbers(model) for model in driver.models]
        tensors, context = driver.tensors(), driver.context
        consumed = ConsumedInputs(context.opened, driver.models, {})
        sums, remarks = input_checks(consumed, from_keywords(SumsOption, keywords))
        context.remark(remarks)
        strictness.refuse_warnings(driver.remarks.all())
        owners = {name: tensor for name, tensor in tensors.items() if tensor.tied_to is None}
        consumer = make_room(owners)
        pipeline.expect(sum(tensor.nbytes for tensor in owners.values()))
        if sums:
            sums.follow(pipeline)
        findings = pipeline.run(owners.values(), consumer)
        if sums:
            sums.finish(pipeline, downloads=False)
            context.remark(sums.describe())
        for opened in context.opened:
            # A remote file that was read out of order is still unchecked.
            FilesRead(opened).add_paths(sums.paths(checked=False) if sums else ())
        driver.ensure_unchanged()
        context.remark(driver.review(findings, pipeline.scratch_dir))
        strictness.refuse_warnings(driver.remarks.all())
    log_remarks(driver.remarks.all())
    return tensors, texts(driver.remarks.all(), "warning")


def _as_numbers(model: Model) -> Model:
    """Decode GGUF's blocks, as `read_tensor` does, and refuse what can't be read at all."""
    for tensor in model.tensors.values():
        if refusal := unreadable(tensor):
            raise refusal.at(tensor=origin_of(tensor).name)
    return replace(model, tensors={name: as_numbers(tensor) for name, tensor in model.tensors.items()})
