"""What every command does around its library call: progress, errors, and one report."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from weightcast.formats.errors import Error, OptionError
from weightcast.formats.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from weightcast.reports import Report

FAILED = 1
WRONG_USAGE = 2
_INTERRUPTED = 130
# A job that ends sooner is done before a bar could be read, and rich takes a tenth of a second to load.
_BAR_DELAY_SECONDS = 0.5

_Report = TypeVar("_Report", bound="Report")


class _Bar:
    def __init__(self, label: str, unit_is_bytes: bool) -> None:
        self._label = label
        self._unit_is_bytes = unit_is_bytes
        self._due = time.monotonic() + _BAR_DELAY_SECONDS
        self._display: Progress | None = None

    def update(self, done: int, total: int) -> None:
        if self._display is None and time.monotonic() >= self._due:
            from rich import progress
            from rich.console import Console

            amount: list[progress.ProgressColumn] = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
            self._display = progress.Progress(
                self._label,
                progress.BarColumn(),
                *(amount if self._unit_is_bytes else [progress.MofNCompleteColumn()]),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
            )
            self._task = self._display.add_task("", total=total, completed=done)
            self._display.start()
        if self._display is not None:
            self._display.update(self._task, completed=done, total=total)

    def close(self) -> None:
        if self._display is not None:
            self._display.stop()


def run(
    function: Callable[..., _Report],
    arguments: dict[str, Any],
    render: Callable[[_Report], Iterable[str]],
    *,
    label: str | None = None,
    unit_is_bytes: bool = True,
    failure_status: int = FAILED,
) -> _Report:
    """A `label` asks for a progress bar."""
    as_json = arguments.pop("json")
    bar = _Bar(label or "", unit_is_bytes)
    if label and sys.stderr.isatty():
        arguments["progress"] = bar.update
    try:
        try:
            report = function(**arguments)
        finally:
            bar.close()
    except Error as error:
        click.echo(f"error: {error}".replace("\n", "\n  "), err=True)
        if as_json:
            _print_json({"error": error.to_dict()})
        raise SystemExit(WRONG_USAGE if isinstance(error, OptionError) else failure_status) from None
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        raise SystemExit(_INTERRUPTED) from None
    if as_json:
        _print_json(report.to_dict())
    else:
        click.echo("\n".join(printable(line) for line in render(report)))
    for warning in getattr(report, "warnings", ()):
        click.echo(f"warning: {printable(warning)}", err=True)
    return report


def _print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2 if sys.stdout.isatty() else None, allow_nan=False))
