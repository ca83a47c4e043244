"""The commands and their options. Each option is passed on as the keyword of the same name.

A command imports its work only when it runs, so that `--help` and small jobs start quickly.
"""

from collections.abc import Callable
from typing import Any

import click

from weightcast import __version__
from weightcast.cli.running import FAILED, WRONG_USAGE, run

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _options(*decorators: _Decorator) -> _Decorator:
    def apply(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _flag(name: str, text: str) -> _Decorator:
    return click.option(name, is_flag=True, help=text)


def _value(name: str, metavar: str, text: str, kind: type = str) -> _Decorator:
    return click.option(name, metavar=metavar, type=kind, help=text)


def _values(name: str, metavar: str, text: str) -> _Decorator:
    return click.option(name, metavar=metavar, multiple=True, help=f"{text} Repeatable.")


def _choice(name: str, choices: list[str], text: str) -> _Decorator:
    return click.option(name, type=click.Choice(choices), default=choices[0], show_default=True, help=text)


_json = _flag("--json", "Print the report as one JSON document.")
_variant = _value("--variant", "NAME", "Take this variant of a folder's weights, such as fp16.")
_selection = _options(
    _value("--key", "PATH", "Take this part of a nested checkpoint, such as ema."),
    _flag("--all", "Take every tensor, under its full name."),
    _variant,
    _values("--include", "GLOB", "Take only tensors that match."),
    _values("--exclude", "GLOB", "Leave out tensors that match."),
)
_renaming = _options(
    _values("--strip-prefix", "PREFIX", "Remove this from the start of names."),
    _values("--rename", "REGEX=NEW", "Replace matches in names; NEW may use \\1."),
)
_tuning = _options(
    _value("--threads", "N", "Worker threads.  [default: one a core, up to 8]", int),
    _value("--chunk-bytes", "SIZE", "How much a worker takes at a time.  [default: 1MiB]"),
    _value("--scratch-dir", "FOLDER", "Where to spill data that must be read more than once."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="weightcast %(version)s")
def weightcast() -> None:
    """Convert model checkpoints between formats and dtypes, without torch.

    \b
    Example:
      weightcast convert model.pt model.safetensors --dtype bf16
    """


@weightcast.command()
@click.argument("source")
@click.argument("destination")
@_options(
    _value("--dtype", "TYPE", "Cast float tensors: bf16, f16, f32, f64, f8_e4m3, f8_e5m2, ..."),
    _values("--keep", "GLOB", "Don't cast tensors that match."),
    _values("--cast", "GLOB=TYPE", "Cast tensors that match to their own type."),
    _choice("--on-overflow", ["error", "saturate", "ieee"], "For a value that the new type can't hold."),
    _flag("--dequantize", "Apply the scales of an FP8 checkpoint, and remove them."),
    _selection,
    _renaming,
    _value("--to", "FORMAT", "safetensors, pytorch, ztensor, ztensor-1.1 or ztensor-1.2."),
    _value("--compress", "zstd|planes", "zTensor only. planes is smaller, but only weightcast reads it."),
    _value("--level", "N", "The zstd level.  [default: 3]", int),
    _choice("--tied", ["copy", "first"], "For tied tensors in safetensors: copy them, or keep the first name."),
    _value("--max-shard-size", "SIZE", "Write a folder with shards of at most this size.  [default: 5GB]"),
    _values("--metadata", "KEY=VALUE", "Add to the metadata."),
    _flag("--overwrite", "Replace an existing destination."),
    _flag("--verify", "Read the output back and check it before publishing."),
    click.option("--no-fsync", "fsync", is_flag=True, flag_value=False, default=True, help="Don't wait for the disk."),
    _flag("--dry-run", "Show the plan, and write nothing."),
    _tuning,
    _json,
)
def convert(**arguments: Any) -> None:
    """Convert a checkpoint or a model folder.

    The suffix of DESTINATION gives its format: .safetensors, .zt or .pt. Without one it is a model folder.
    """
    from weightcast.api.convert import convert
    from weightcast.cli.summaries import conversion_summary

    run(convert, arguments, conversion_summary, label="Converting")


@weightcast.command()
@click.argument("source")
@_options(
    _flag("--hash", "Add the SHA-256 of each tensor's values."),
    _flag("--stats", "Add range, mean, NaN, inf and zero counts, and what F16 and FP8 would lose."),
    _flag("--unfold", "List repeated layers one by one."),
    _selection,
    _tuning,
    _json,
)
def inspect(unfold: bool, **arguments: Any) -> None:
    """List the tensors of a checkpoint or a model folder."""
    from weightcast.api.inspect import inspect
    from weightcast.cli.listing import listing

    run(inspect, arguments, lambda report: listing(report, unfold), label="Reading")


@weightcast.command()
@click.argument("path", metavar="SOURCE")
@_options(_variant, _tuning, _json)
def verify(**arguments: Any) -> None:
    """Check the structure and every stored checksum."""
    from weightcast.api.verify import verify
    from weightcast.cli.summaries import verification_summary

    run(verify, arguments, verification_summary, label="Verifying")


@weightcast.command()
@click.argument("a")
@click.argument("b")
@_options(
    _value("--atol", "NUMBER", "Absolute tolerance, as in numpy.isclose.  [default: 0]", float),
    _value("--rtol", "NUMBER", "Tolerance relative to A's value.  [default: 0]", float),
    _value("--tolerances", "FILE.toml", "Tolerances by name pattern and by dtype."),
    _flag("--ignore-extra", "Let B hold tensors that A lacks."),
    _selection,
    _renaming,
    _tuning,
    _json,
)
def diff(**arguments: Any) -> None:
    """Compare B with the reference A, by value.

    Selection and renaming apply to A. The exit status is 0 if they are equal, 1 if not, 2 if one can't be read.
    """
    from weightcast.api.diff.compare import diff
    from weightcast.cli.differences import difference_summary

    if not run(diff, arguments, difference_summary, label="Comparing", failure_status=WRONG_USAGE).equal:
        raise SystemExit(FAILED)


@weightcast.command()
@click.argument("jobs", metavar="JOBS.toml")
@_options(
    _value("--workers", "N", "How many jobs run at once.  [default: one a core, up to 4]", int),
    _value("--scheduler", "ADDRESS", "Run the jobs on this Dask scheduler."),
    _value("--log", "FILE.jsonl", "Append a record of each job."),
    _value("--state", "FILE", "Where finished jobs are recorded.  [default: beside JOBS.toml]"),
    _flag("--dry-run", "Show the plan, and write nothing."),
    _json,
)
def batch(**arguments: Any) -> None:
    """Run many conversions. Running it again resumes."""
    from weightcast.batches.running import batch
    from weightcast.cli.summaries import batch_summary

    if run(batch, arguments, batch_summary, label="Jobs", unit_is_bytes=False).failed:
        raise SystemExit(FAILED)


@weightcast.command()
@_json
def doctor(**arguments: Any) -> None:
    """Show the kernel, formats, plug-ins and extras in use."""
    from weightcast.api.doctor import doctor
    from weightcast.cli.summaries import doctor_summary

    run(doctor, arguments, doctor_summary)
