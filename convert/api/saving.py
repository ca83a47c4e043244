"""Converts a program's own tensors. `create` and `weightcast.torch.save_file` both end here."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from weightcast.api.files_read import ReadCheck
from weightcast.common.arguments import DestinationLike
from weightcast.common.stopping import cancellable
from weightcast.engine.pipeline import Pipeline
from weightcast.execution.publish import check_destination
from weightcast.execution.report import ConversionReport
from weightcast.execution.run import run_conversion
from weightcast.execution.write_file import HeadStart
from weightcast.formats.common.errors import Error, explaining_shortages
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor
from weightcast.models.open import GIVEN_FORMAT, GIVEN_PATH, GivenSource, Source
from weightcast.places import is_url, place_at
from weightcast.places.local import LocalPlace
from weightcast.planning.destination import Destination
from weightcast.planning.plan import Options, Plan, ensure_apart, parse_options, plan
from weightcast.transforms.base import Transform
from weightcast.transforms.metadata import EditMetadata
from weightcast.transforms.runtime import runtime_of
from weightcast.transforms.side_files import SideFiles
from weightcast.transforms.tuning import Tune


class PendingConversion:
    """A conversion whose options are known, but whose tensors are still to come. `keywords` are those of `convert`."""

    def __init__(
        self, destination: DestinationLike, keywords: Mapping[str, Any], without: tuple[type[Transform], ...] = ()
    ) -> None:
        # The options are parsed only once, since an iterator gives its items only once.
        parsed = parse_options(GIVEN_PATH, place := place_at(destination, writing=True), keywords)
        self._place = place
        checks_reads = parsed.writing.checksums and not parsed.checking.ignore_sums
        self.read_check = ReadCheck(place.path) if checks_reads else None
        self._progress, self._cancel = keywords.get("progress"), keywords.get("cancel")
        self._files_from = next(each.files_from for each in parsed.transforms if isinstance(each, SideFiles))
        transforms = tuple(each for each in parsed.transforms if type(each) not in without)
        self._destination = partial(Destination, writing=parsed.writing, to_means_file=self._files_from is None)
        self.options = parsed._replace(transforms=transforms, destination=self._destination(place))
        is_relative = isinstance(place, LocalPlace) and not os.path.isabs(place.path)
        self._imatrix = next(each.imatrix for each in parsed.transforms if isinstance(each, Tune))
        has_paths = self._files_from or self._imatrix or keywords.get("scratch_dir") or parsed.writing.delta_from
        self._working_folder = os.getcwd() if is_relative or has_paths else None

    def check(self) -> Plan:
        """Raise what can be told without the tensors, so that a program learns of it before it computes them.

        Return the plan for no tensors.
        """
        options = self.options
        early = tuple(each for each in options.transforms if isinstance(each, SideFiles | EditMetadata))
        options.destination.place.recover()
        nothing = GivenSource(Index(GIVEN_FORMAT, []))
        with self._explaining(), plan(options._replace(source=nothing, transforms=early)) as planned:
            # Which files of a folder may be replaced depends on what the tensors will bring.
            if not (planned.guard and options.writing.overwrite):
                check_destination(planned)
        return planned

    def ensure_not_overwritten(self, lender: Source) -> None:
        """A path is replaced only at the end, but a file object is written where it lies."""
        if self._place.is_stream:
            ensure_apart(self._place, lender, writes_folder=False)

    def head_start(self, *, is_summed: bool) -> HeadStart:
        """Begin the destination, which must be one file."""
        destination, writing = self.options.destination, self.options.writing
        writer = destination.writer(self._metadata(), destination.compression)
        with self._explaining():
            staged = destination.place.stage_file(overwrite=writing.overwrite, fsync=writing.fsync)
        return HeadStart(writer, staged, is_summed=is_summed)

    def run(
        self, tensors: Sequence[Tensor], lenders: Sequence[Source] = (), head_start: HeadStart | None = None
    ) -> ConversionReport:
        options, index = self._as_meant_at_first(), Index(GIVEN_FORMAT, tensors)
        if own := runtime_of(options.destination.writer.format).as_source(tensors, self._metadata()):
            # The model is in its runtime's layout already, and gets the care that such a source gets, like F32 norms.
            index = own
            options = _changed(options, EditMetadata, metadata={})
        with self._explaining():
            checked: list[str] = []
            if self.read_check:
                remarks, checked = self.read_check.run(Pipeline(options.tuning, cancel=self._cancel))
                index = replace(index, notes=remarks)
            options = options._replace(source=GivenSource(index, lenders))
            report = run_conversion(options, self._progress, self._cancel, head_start=head_start)
        return replace(report, sums_checked=(*checked, *report.sums_checked))

    def _metadata(self) -> Mapping[str, Any]:
        return next(each.metadata for each in self.options.transforms if isinstance(each, EditMetadata))

    def _as_meant_at_first(self) -> Options:
        """The options, with relative paths made absolute if the program has changed its working folder since."""
        options, folder = self.options, self._working_folder
        if folder is None or folder == os.getcwd():
            return options
        if isinstance(self._place, LocalPlace):
            place = LocalPlace(os.path.join(folder, self._place.path))
            options = options._replace(destination=self._destination(place))
        if self._files_from and not is_url(self._files_from):
            options = _changed(options, SideFiles, files_from=os.path.join(folder, self._files_from))
        if self._imatrix and not is_url(self._imatrix):
            options = _changed(options, Tune, imatrix=os.path.join(folder, self._imatrix))
        if isinstance(base := options.writing.delta_from, str):
            paths = [each if is_url(each) else os.path.join(folder, each) for each in (base, *options.opening.base)]
            writing, opening = (
                replace(options.writing, delta_from=paths[0]),
                replace(options.opening, base=(*paths[1:],)),
            )
            options = options._replace(writing=writing, opening=opening)
        if scratch_dir := options.tuning.scratch_dir:
            options = options._replace(tuning=replace(options.tuning, scratch_dir=os.path.join(folder, scratch_dir)))
        return options

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with cancellable(self._cancel), explaining_shortages():
                yield
        except Error as error:
            if error.path in (None, GIVEN_PATH):
                error.path = self._place.path
            raise


def _changed(options: Options, kind: type[Transform], **fields: Any) -> Options:
    transforms = (replace(each, **fields) if isinstance(each, kind) else each for each in options.transforms)
    return options._replace(transforms=tuple(transforms))
