"""`convert`: the keywords of a conversion. Each is declared, with its meaning, by the step that it belongs to."""

import threading
from typing import TYPE_CHECKING

from weightcast.common.arguments import (
    CompressionName,
    DestinationLike,
    DTypeName,
    FormatName,
    Numbers,
    OverflowPolicy,
    PathLike,
    Paths,
    Patterns,
    Rules,
    SchemeName,
    SourceLike,
    TiePolicy,
)
from weightcast.common.stopping import cancellable
from weightcast.engine.pipeline import Progress
from weightcast.execution.report import ConversionReport
from weightcast.execution.run import run_conversion
from weightcast.formats.common.errors import explaining_shortages
from weightcast.places.base import Place
from weightcast.planning.plan import parse_options

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client


def convert(
    source: SourceLike,
    destination: DestinationLike | Place,
    *,
    dtype: DTypeName | None = None,
    keep: Patterns = None,
    cast: Rules = None,
    on_overflow: OverflowPolicy = "error",
    dequantize: bool = False,
    average: Paths = None,
    average_weights: Numbers = None,
    adapter: Paths = None,
    adapter_scale: Numbers = None,
    quantize: SchemeName | None = None,
    group_size: int | None = None,
    imatrix: PathLike | None = None,
    tune: bool = False,
    fit: int | str | None = None,
    runtime: str | None = None,
    key: str | None = None,
    all: bool = False,
    ema: bool = False,
    variant: str | None = None,
    base: Paths = None,
    include: Patterns = None,
    exclude: Patterns = None,
    allow_partial: bool = False,
    strip_prefix: Patterns = None,
    rename: Rules = None,
    to: FormatName | None = None,
    compress: CompressionName | None = None,
    level: int | None = None,
    delta_from: PathLike | None = None,
    tied: TiePolicy = "copy",
    max_shard_size: int | str | None = None,
    save_variant: str | None = None,
    files_from: PathLike | None = None,
    exclude_files: Patterns = None,
    include_files: Patterns = None,
    text_only: bool = False,
    metadata: Rules = None,
    drop_metadata: Patterns = None,
    overwrite: bool = False,
    resume: bool = False,
    verify: bool = False,
    checksums: bool = False,
    ignore_sums: bool = False,
    strict: bool = False,
    allow: Patterns = None,
    fsync: bool = True,
    dry_run: bool = False,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    scheduler: str | None = None,
    executor: "Executor | Client | None" = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> ConversionReport:
    """Convert a checkpoint or a model folder, and report what was done.

    `source` is a weights file, an index or a model folder: a local path, or one that begins with s3://, gs://, az:// or
    hf://. The suffix of `destination` chooses the format of a single file. Without one, it is a model folder.

    The source may also be a seekable binary file object. The destination may be a writable one, or "-" for standard
    output; `to` then names the format, and after an error whatever was written there must be discarded.

    Every other keyword is the command's option of the same name. Where the command repeats an option, pass one value or
    several; `cast`, `rename` and `metadata` also take a mapping. `progress(done, total)` is called with byte counts,
    from a worker thread. Setting `cancel` stops the conversion with CancelledError. `executor` writes the shards as
    `scheduler` does, but on any concurrent.futures.Executor or Dask client.

    Whatever is refused raises a subclass of `weightcast.Error`, and leaves a destination path as it was.

    File objects are never closed. They may be called from a worker thread, but never from two at once, and nor is
    `progress`. A source needs `read`, `seek` and `tell`. The whole object is the checkpoint, wherever its position is,
    and that position may move. It is read out of order, so copy one that seeks slowly, such as a GzipFile, to a file
    first. It can't be a shard index, or be given to an `executor`.

    A file object as the destination needs `write`, and also `to` unless its `name` has a format's suffix. The file is
    appended at its position, and flushed. It can't be a terminal, or take shards, variants, `verify` or `checksums`.
    The last 128 KiB are held back until every check has passed, so a failed output is cut short.

    The files that a conversion uses are checked against the SHA-256 sums beside them, and against the Hub's, mostly in
    the reads that it makes anyway. A local file that is read out of order is read once more. A remote one is not, and
    is listed in `sums_not_checked`. Sums of `*.md` and `.gitattributes` don't count, since those are often edited
    later.

    Warnings are in the report, and don't go to Python's `warnings` module. With `strict` they raise UnsupportedError.
    The logger "weightcast" is silent until it or the root logger has a handler. It gets each warning at WARNING; each
    source, note, repeated request and published output at INFO; and the plan and each written file at DEBUG.

    On an `executor`, a lost task is tried three times in all, but a ProcessPoolExecutor takes no more tasks once a
    worker has died. Outside Dask, tasks learn of `cancel` through a file beside a local destination, or else in the
    temporary folder. One that can't see that file runs to its end, and may leave its shard in an object store.
    """
    keywords, spreading = dict(locals()), None
    with cancellable(cancel), explaining_shortages():
        if scheduler is not None or executor is not None:
            from weightcast.execution.spread import Spreading

            spreading = Spreading(executor, keywords)
            keywords = spreading.keywords
        return run_conversion(parse_options(source, destination, keywords), progress, cancel, spreading)
