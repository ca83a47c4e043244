"""One conversion: its plans and its layout, the writing of them, and the report."""

from collections.abc import Iterator
from contextlib import closing

from weightcast.common.globs import unmatched_warnings
from weightcast.common.reports import checked_and_unchecked_bytes
from weightcast.engine.pipeline import Pipeline
from weightcast.execution.report import (
    ConversionReport,
    ConvertedTensor,
    WrittenFile,
    describe_cast_losses,
    refuse_overflow,
)
from weightcast.execution.write_file import bytes_to_write, copy_file, write_shard
from weightcast.formats.common.errors import Error, OptionError, UnsupportedError, located
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.scratch import Scratch
from weightcast.formats.ops.cast import Losses
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.discovery import Component
from weightcast.models.open import Source
from weightcast.places.base import StagedFile
from weightcast.planning.files import Content, Copy, Layout, lay_out
from weightcast.planning.options import Recipe
from weightcast.planning.plan import Plan, Shard, Step, make_plan
from weightcast.transforms.quantization.fp8 import Quantisation, may_need_config
from weightcast.transforms.select import Selection


class Conversion:
    def __init__(self, source: Source, selection: Selection, recipe: Recipe) -> None:
        self._source = source
        self._selection = selection
        self._recipe = recipe
        self._target = recipe.target
        self._is_folder = recipe.writes_folder(source_is_folder=source.is_model_folder)
        self._ensure_apart()
        self._ensure_shape_fits()
        self._parts = list(self._plan_components())
        self._steps = [step for _, _, plan in self._parts for step in plan.steps]
        if not self._steps:
            raise UnsupportedError(
                "there are no tensors to convert",
                " ".join(selection.notes) or "`weightcast inspect --all` shows what the source holds.",
            )
        if self._is_folder:
            self._layout = lay_out(source, recipe, self._parts)
        else:
            self._layout = Layout({self._target.split()[1]: self._parts[0][2].shards[0]})
        self._losses: dict[Step, Losses] = {}
        self._sizes = {name: _least_size(content) for name, content in self._layout.files.items()}

    def _ensure_apart(self) -> None:
        source, target = self._source, self._target
        inputs = [source.folder.child(file) for file in source.weight_files()]
        inside = (source.is_folder or (source.is_model_folder and self._is_folder)) and source.folder.holds(target)
        if inside or any(target.holds(place) or place.holds(target) for place in (source.place, *inputs)):
            raise UnsupportedError(
                "the destination is the source, holds it or lies inside it",
                "Write beside the source, and move the result afterwards.",
                path=target.path,
            )

    def _ensure_shape_fits(self) -> None:
        folders = [component.folder or "." for component in self._source.components]
        if len(folders) > 1 and not self._is_folder:
            raise UnsupportedError(
                f"the folder has {counted(len(folders), 'component')}, which one file can't hold: {listed(folders)}",
                "Convert it to a folder, or convert one component's own file.",
            )
        if folders != ["."] and self._selection.key is not None:
            raise OptionError("--key can't choose within a folder of components", "Use --include, or name one file.")

    def _plan_components(self) -> Iterator[tuple[Component, Config | None, Plan]]:
        source, selection = self._source, self._selection
        for component, index in zip(source.components, source.indexes, strict=True):
            names = (
                selection.candidates if len(source.indexes) == 1 else [component.folder + t.name for t in index.tensors]
            )
            candidates = {name: selection.candidates[name] for name in names}
            wants_config = source.is_model_folder or may_need_config(candidates)
            config = Config.read(source.folder.child(component.folder + CONFIG_NAME)) if wants_config else None
            quantisation = Quantisation(candidates, config.quantisation if config else None)
            tensors = [selection.tensors[name] for name in candidates if name in selection.tensors]
            plan = make_plan(
                self._recipe, tensors, component.folder, quantisation, config, index.metadata, sharded=self._is_folder
            )
            if not plan.steps and selection.tensors and component.folder:
                plan.warnings.append(f"No tensor of {quoted(component.folder)} is left, so its weights file is empty.")
            yield component, config, plan

    def check_destination(self, overwrite: bool) -> None:
        size = sum(size or 0 for size in self._sizes.values())
        if self._is_folder:
            self._target.check_folder_destination(size, self._layout, overwrite=overwrite)
        else:
            self._target.check_file_destination(size, overwrite=overwrite)

    def write(self, pipeline: Pipeline, *, overwrite: bool, fsync: bool) -> None:
        with closing(Scratch(pipeline.scratch_dir)) as self._scratch:
            self._write_files(pipeline, overwrite, fsync)

    def _write_files(self, pipeline: Pipeline, overwrite: bool, fsync: bool) -> None:
        files = self._layout.files
        pipeline.expect(sum(_work(content, self._recipe.verify) for content in files.values()))
        if self._is_folder:
            with self._target.stage_folder(self._layout, overwrite=overwrite, fsync=fsync) as folder:
                for number, name in enumerate(files, start=1):
                    with folder.stage_file(name) as staged:
                        self._fill(name, staged, pipeline)
                        # In object storage it is the last file that makes the model loadable.
                        if number == len(files):
                            self._approve(pipeline)
                        staged.publish()
                with located(path=self._target.path):
                    folder.publish()
        else:
            with self._target.stage_file(overwrite=overwrite, fsync=fsync) as staged:
                self._fill(next(iter(files)), staged, pipeline)
                self._approve(pipeline)
                staged.publish()

    def _fill(self, name: str, staged: StagedFile, pipeline: Pipeline) -> None:
        content = self._layout.files[name]
        if isinstance(content, bytes):
            staged.write(content)
        elif isinstance(content, Copy):
            with closing(content.source.open()) as file:
                copy_file(file, staged, pipeline)
        else:
            try:
                findings = write_shard(content, staged, pipeline, self._scratch, verify=self._recipe.verify)
            except Error as error:
                self._name_as_in_source(content, error)
                raise
            for step in self._steps_of(content):
                if losses := findings.get(step.output.owner, Losses):
                    self._losses[step] = losses
        self._sizes[name] = staged.size

    def _steps_of(self, shard: Shard) -> list[Step]:
        return [step for _, _, plan in self._parts if any(shard is own for own in plan.shards) for step in plan.steps]

    def _name_as_in_source(self, shard: Shard, error: Error) -> None:
        """The pipeline knows only the new name, and only that of whichever tie it came to first."""
        steps = self._steps_of(shard)
        for failed in (step.source for step in steps if step.output.name == error.tensor):
            error.tensor = failed.owner
            if ties := [step.source.name for step in steps if step.source.tied_to == failed.owner]:
                error.cause += f" (also in {listed(ties)}, tied to it)"
            return

    def _approve(self, pipeline: Pipeline) -> None:
        self._source.ensure_unchanged()
        if self._recipe.casting.converter.on_overflow == "error":
            refuse_overflow({step: self._losses[step] for step in self._steps if step in self._losses})
        pipeline.advance(0)

    def report(self, *, dry_run: bool, seconds: float) -> ConversionReport:
        recipe, selection, layout = self._recipe, self._selection, self._layout
        file_names = {id(content): name for name, content in layout.files.items()}
        tensors: list[ConvertedTensor] = []
        for _, _, plan in self._parts:
            homes = {tensor.name: file_names[id(shard)] for shard in plan.shards for tensor in shard.tensors}
            tensors += [
                ConvertedTensor.of(step, homes.get(step.output.name), self._losses.get(step, Losses()))
                for step in plan.steps
            ]
        checked, unchecked = checked_and_unchecked_bytes(
            storage for step in self._steps for storage in step.output.values.find_storages()
        )
        patterns = (*selection.patterns, *recipe.casting.counts(), *recipe.renaming.counts())
        notes = [*selection.notes, *(note for _, _, plan in self._parts for note in plan.notes), *layout.notes]
        if self._source.is_model_folder and not self._is_folder:
            notes.append("Only the weights were written. Name a folder as the destination to carry the other files.")
        warnings = [*unmatched_warnings(patterns), *(text for _, _, plan in self._parts for text in plan.warnings)]
        if recipe.dequantize and not any(plan.dequantised for _, _, plan in self._parts):
            warnings.append("--dequantize found no scaled FP8 weights.")
        sizes = self._sizes.values()
        return ConversionReport(
            source=self._source.place.path,
            source_format=self._source.index.format,
            destination=self._target.path,
            format=recipe.writer.format,
            dry_run=dry_run,
            verified=recipe.verify and not dry_run,
            tensors=tuple(tensors),
            files=tuple(WrittenFile(name, size) for name, size in self._sizes.items()),
            checked_bytes=checked,
            unchecked_bytes=unchecked,
            output_bytes=None if None in sizes else sum(size or 0 for size in sizes),
            overflowed=sum(tensor.overflowed for tensor in tensors),
            flushed=sum(tensor.flushed for tensor in tensors),
            key=selection.key,
            left_out=selection.left_out,
            left_out_files=tuple(layout.left_out),
            patterns=patterns,
            notes=tuple(dict.fromkeys(notes)),
            warnings=(*dict.fromkeys(warnings), *describe_cast_losses(tensors, recipe.casting.converter.on_overflow)),
            seconds=seconds,
        )


def _least_size(content: Content) -> int | None:
    return len(content) if isinstance(content, bytes) else content.size


def _work(content: Content, verify: bool) -> int:
    """How many bytes of it will pass through the pipeline."""
    if isinstance(content, Shard):
        return bytes_to_write(content) + verify * sum(tensor.nbytes for tensor in content.tensors)
    return content.size if isinstance(content, Copy) else 0
