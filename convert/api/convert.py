"""`convert`: open the source, plan everything, write to a staging place, and publish."""

import threading
import time
from contextlib import closing

from weightcast.common.arguments import PathLike, Patterns, Rules
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.execution.report import (
    ConversionReport,
)
from weightcast.execution.run import Conversion
from weightcast.formats.common.errors import located
from weightcast.models.open import Source
from weightcast.places import place_at
from weightcast.places.base import Place
from weightcast.planning.options import Recipe
from weightcast.transforms.select import select


def convert(
    source: PathLike,
    destination: PathLike | Place,
    *,
    dtype: str | None = None,
    keep: Patterns = None,
    cast: Rules = None,
    on_overflow: str = "error",
    dequantize: bool = False,
    key: str | None = None,
    all: bool = False,
    variant: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    strip_prefix: Patterns = None,
    rename: Rules = None,
    to: str | None = None,
    compress: str | None = None,
    level: int | None = None,
    tied: str = "copy",
    max_shard_size: int | str | None = None,
    metadata: Rules = None,
    overwrite: bool = False,
    verify: bool = False,
    fsync: bool = True,
    dry_run: bool = False,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> ConversionReport:
    """Convert a checkpoint or a model folder. If this raises, the destination is as it was."""
    started = time.perf_counter()
    target = place_at(destination, writing=True)
    if not dry_run:
        target.recover()
    recipe = Recipe(
        target,
        dtype=dtype,
        keep=keep,
        cast=cast,
        on_overflow=on_overflow,
        dequantize=dequantize,
        strip_prefix=strip_prefix,
        rename=rename,
        to=to,
        compress=compress,
        level=level,
        tied=tied,
        max_shard_size=max_shard_size,
        metadata=metadata,
        verify=verify,
    )
    pipeline = Pipeline(
        threads=threads,
        chunk_bytes=chunk_bytes,
        scratch_dir=scratch_dir or target.scratch_dir(),
        progress=progress,
        cancel=cancel,
    )
    with closing(Source(place_at(source), variant)) as opened, located(path=opened.place.path):
        job = Conversion(opened, select(opened.index, key, all, include, exclude), recipe)
        with located(path=target.path):
            job.check_destination(overwrite)
        if not dry_run:
            job.write(pipeline, overwrite=overwrite, fsync=fsync)
        return job.report(dry_run=dry_run, seconds=time.perf_counter() - started)
