"""The commands and their options. Each option is passed on as the keyword of the same name.

A command imports its work only when it runs, so that `--help` and small jobs start quickly.
"""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import click

from weightcast import __version__
from weightcast.cli import streams
from weightcast.cli.parameters import (
    CommandWithTopics,
    DiscreetGroup,
    LazyCommand,
    click_flag,
    click_options,
    click_value,
)
from weightcast.cli.running import FAILED, WRONG_USAGE, run
from weightcast.cli.summaries import (
    batch_failures,
    batch_summary,
    calibration_summary,
    conversion_summary,
    doctor_summary,
    verification_summary,
)
from weightcast.common.arguments import STANDARD_OUTPUT
from weightcast.common.options import declared
from weightcast.formats.common.wording import printable


def _output_options() -> list[click.Option]:
    """What every command prints. These are no keywords of the library."""
    return [
        click_flag("--json", "Print the report as one JSON document."),
        click.Option(["-q", "--quiet"], is_flag=True, help="Print only warnings and errors."),
    ]


def _reading_options(*transforms: type) -> list[click.Option]:
    """The options of a command that opens a source, applies these transforms, and reads the tensors."""
    from weightcast.engine.pipeline import Tuning
    from weightcast.models.open import OpeningOptions

    return [*click_options(declared((OpeningOptions, *transforms, Tuning))), *_output_options()]


@click.group(cls=DiscreetGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="weightcast %(version)s")
def weightcast() -> None:
    """Turn a training run's checkpoint into a model for transformers, vLLM, llama.cpp, MLX, diffusers or ComfyUI.

    In one pass it joins ranks, merges adapters, casts, quantizes or dequantizes, or stores only what a step changed. It
    needs no torch, keeps memory flat, and refuses a result that would be wrong.

    \b
    Examples:
      weightcast inspect run/checkpoint-500
      weightcast convert base served --adapter run/lora --quantize fp8
      weightcast convert base model.gguf --quantize q4_k_m
    """


def _convert_options() -> list[click.Option]:
    from weightcast.planning.plan import convert_options

    return [*click_options(convert_options()), *_output_options()]


@weightcast.command(cls=CommandWithTopics, options=_convert_options)
@click.argument("source")
@click.argument("destination")
def convert(**arguments: Any) -> None:
    """Convert a checkpoint or a model folder.

    The suffix of DESTINATION gives its format: .safetensors, .gguf, .zt, or .pt, .pth, .bin and .ckpt. Without one, or
    with a slash at its end, it is a model folder.

    A DESTINATION of - is standard output, and needs --to. The report then goes to standard error. If the command
    fails, discard what it has written.

    \b
    Examples:
      weightcast convert model.pt model.safetensors --dtype bf16
      weightcast convert run/checkpoint-500 release --files-from base
      weightcast convert base served --adapter lora --quantize fp8_dynamic
      weightcast convert base model.gguf --quantize q4_k_m
    """
    from weightcast.api.convert import convert

    is_piped = arguments["destination"] == STANDARD_OUTPUT
    if is_piped and streams.would_mix():
        raise click.UsageError("Standard error would end up in the checkpoint. Redirect it to another place.")
    with redirect_stdout(sys.stderr if is_piped else sys.stdout):
        run(convert, arguments, conversion_summary, label="Converting")


def _inspect_options() -> list[click.Option]:
    from weightcast.transforms.rename import Rename
    from weightcast.transforms.select import Select

    return [
        click_flag("--hash", "Add the SHA-256 of each tensor's values."),
        click_flag("--stats", "Add range, mean, NaN, inf and zero counts, and what F16 and FP8 would lose."),
        click_flag("--unfold", "List repeated layers one by one."),
        *_reading_options(Select, Rename),
    ]


@weightcast.command(cls=LazyCommand, options=_inspect_options)
@click.argument("source")
def inspect(unfold: bool, **arguments: Any) -> None:
    """List the tensors of a checkpoint or a model folder."""
    from weightcast.api.inspect import inspect
    from weightcast.cli.listing import listing

    run(inspect, arguments, lambda report: listing(report, unfold), label="Reading")


def _verify_options() -> list[click.Option]:
    from weightcast.models.open import SumsOption

    return _reading_options(SumsOption)


@weightcast.command(cls=LazyCommand, options=_verify_options)
@click.argument("path", metavar="SOURCE")
def verify(**arguments: Any) -> None:
    """Check the structure, stored checksums and SHA-256 sums."""
    from weightcast.api.verify import verify

    run(verify, arguments, verification_summary, label="Verifying")


def _diff_options() -> list[click.Option]:
    from weightcast.api.diff.sides import conversion_options
    from weightcast.transforms.rename import Rename
    from weightcast.transforms.select import Select

    return [
        click_value("--atol", "NUMBER", "Absolute tolerance, as in numpy.isclose.  [default: 0]", float),
        click_value("--rtol", "NUMBER", "Tolerance relative to A's value.  [default: 0]", float),
        click_value("--tolerances", "FILE.toml", "Tolerances by name pattern and by dtype."),
        click_flag("--ignore-extra", "Let B hold tensors that A lacks."),
        click_flag("--files", "Count any side file that differs, even the model card."),
        click_flag("--unfold", "List every tensor that differs."),
        *click_options(conversion_options()),
        *_reading_options(Select, Rename),
    ]


@weightcast.command(cls=CommandWithTopics, options=_diff_options)
@click.argument("a")
@click.argument("b")
def diff(unfold: bool, **arguments: Any) -> None:
    """Compare B with the reference A, or prove a conversion.

    Give it the options that convert was given, to prove that B is bit for bit what converting A gives. They apply to A,
    and --dequantize to both. The exit status is 0 if they are equal, 1 if not, 2 if one can't be read.

    \b
    Examples:
      weightcast diff model.pt model.safetensors --dtype bf16
      weightcast diff model model-q4.gguf --dequantize
    """
    from weightcast.api.diff import diff
    from weightcast.cli.differences import difference_summary

    summary = partial(difference_summary, unfold=unfold)
    if not run(diff, arguments, summary, label="Comparing", failure_status=WRONG_USAGE).equal:
        raise SystemExit(FAILED)


def _calibrate_options() -> list[click.Option]:
    from weightcast.calibration import Calibration

    return [*click_options(declared([Calibration])), *_output_options()]


@weightcast.command(cls=LazyCommand, options=_calibrate_options)
@click.argument("model")
@click.argument("text")
@click.argument("output")
def calibrate(**arguments: Any) -> None:
    """Measure which weights matter, for convert's --imatrix.

    It runs TEXT through MODEL with transformers, and writes an importance matrix that llama-quantize also accepts. TEXT
    is plain text, or JSON Lines with "messages", "conversations" or "text" in each line.

    \b
    Example:
      weightcast calibrate model sample.txt model.imatrix.gguf
      weightcast convert model model.gguf --imatrix model.imatrix.gguf --fit 4.5GB
    """
    from weightcast.calibration import calibrate

    if arguments["output"] == STANDARD_OUTPUT:
        raise click.UsageError("OUTPUT must be a file.")
    run(calibrate, arguments, calibration_summary, label="Tokens", unit_is_bytes=False)


def _batch_options() -> list[click.Option]:
    return [
        click_value("--workers", "N", "How many jobs run at once.  [default: one a core, up to 4]", int),
        click_value("--scheduler", "ADDRESS", "Run the jobs on this Dask scheduler."),
        click_value("--log", "FILE.jsonl", "Append a record of each job."),
        click_value("--state", "FILE", "Where finished jobs are recorded.  [default: beside JOBS.toml]"),
        click_flag("--dry-run", "Show the plan, and write nothing."),
        *_output_options(),
    ]


@weightcast.command(cls=LazyCommand, options=_batch_options, context_settings={"allow_extra_args": True})
@click.argument("jobs", metavar="JOBS.toml")
def batch(**arguments: Any) -> None:
    """Run many conversions. Running it again resumes.

    A job takes the options of convert, with underscores for hyphens. Its source may be a glob, and its destination may
    use the source's {stem}, {name} and {parent}, and {match} for the names that its wildcards match. Paths start from
    the folder of JOBS.toml. A list for quantize gives an output for each scheme, named with {quantize}. With
    chain = true, each source becomes a delta from the one before.

    \b
    Example of JOBS.toml:
      [defaults]
      dtype = "bf16"
      [[job]]
      source = "runs/*.pt"
      destination = "release/{stem}.safetensors"
      keep = ["*.bias"]
    """
    from weightcast.batches.running import batch

    # A shell expands `batch runs/*.pt`, and click's own error would not say what is wanted instead.
    if extra := click.get_current_context().args:
        from weightcast.batches.suggestions import jobs_file_for

        raise click.UsageError(f"batch takes one jobs file. {printable(jobs_file_for([arguments['jobs'], *extra]))}")
    if run(batch, arguments, batch_summary, label="Jobs", unit_is_bytes=False, failures=batch_failures).failed:
        raise SystemExit(FAILED)


@weightcast.command(cls=LazyCommand, options=_output_options)
def doctor(**arguments: Any) -> None:
    """Show the kernel, formats, plug-ins and extras in use."""
    from weightcast.api.doctor import doctor

    run(doctor, arguments, doctor_summary)
