"""What every command does around its library call: progress, errors, and one report."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

import click

from weightcast.cli import streams
from weightcast.common import logs
from weightcast.formats.common.errors import Error, OptionError, explaining_shortages
from weightcast.formats.common.wording import byte_size, printable

if TYPE_CHECKING:
    from weightcast.common.reports import Report

FAILED = 1
WRONG_USAGE = 2
_INTERRUPTED = 130
_REDRAW_SECONDS = 0.1
# In an outage many requests have the same to say.
_SECONDS_BETWEEN_NOTICES = 60

_Report = TypeVar("_Report", bound="Report")


class _Bar(ExitStack):
    def __init__(self, label: str, unit_is_bytes: bool) -> None:
        super().__init__()
        self._label = label
        self._amount: Callable[[int], str] = byte_size if unit_is_bytes else str
        self._bar: Any = None
        self._due = self._notice_due = 0.0

    def update(self, done: int, total: int) -> None:
        if time.monotonic() < self._due and done < total:
            return
        self._due = time.monotonic() + _REDRAW_SECONDS
        if self._bar is None:
            bar: Any = click.progressbar(
                (), total, self._label, item_show_func=lambda text: text, width=24, file=sys.stderr
            )
            self._bar = self.enter_context(bar)
        self._bar.update(done - self._bar.pos, f"{self._amount(done)} of {self._amount(total)}")

    def notice(self, text: str) -> None:
        if (now := time.monotonic()) >= self._notice_due:
            self._notice_due = now + _SECONDS_BETWEEN_NOTICES
            click.echo(("\n" if self._bar else "") + f"note: {printable(text)}", err=True)


def run(
    function: Callable[..., _Report],
    arguments: dict[str, Any],
    render: Callable[[_Report], Iterable[str]],
    *,
    label: str | None = None,
    unit_is_bytes: bool = True,
    failure_status: int = FAILED,
    failures: Callable[[_Report], Iterable[str]] | None = None,
) -> _Report:
    """A `label` asks for a progress bar.

    `failures` is for a report of several jobs, whose summary itself shows their errors and warnings. It gives those
    errors, which --quiet must still print.
    """
    as_json, quiet = arguments.pop("json"), arguments.pop("quiet")
    bar = _Bar(label or "", unit_is_bytes)
    is_watched = not quiet and sys.stderr.isatty()
    logs.listener = bar.notice if is_watched else None
    if label and is_watched:
        arguments["progress"] = bar.update
    try:
        with bar, explaining_shortages():
            report = function(**arguments)
    except Error as error:
        print_error(error)
        if as_json:
            _print_json({"error": error.to_dict()})
        raise SystemExit(WRONG_USAGE if isinstance(error, OptionError) else failure_status) from None
    except KeyboardInterrupt as interruption:
        click.echo(" ".join(["Interrupted.", *getattr(interruption, "__notes__", ())]), err=True)
        raise SystemExit(_INTERRUPTED) from None
    if as_json:
        _print_json(report.to_dict())
    elif not quiet:
        click.echo("\n".join(printable(line) for line in render(report)))
    for failure in failures(report) if failures and quiet else ():
        print_error(failure)
    has_shown_warnings = failures and not (as_json or quiet) and streams.share_a_file()
    codes = {remark.text: f"[{remark.code}] " for remark in getattr(report, "remarks", ())}
    for warning in () if has_shown_warnings else getattr(report, "warnings", ()):
        click.echo(f"warning: {codes.get(warning, '')}{printable(warning)}", err=True)
    if lost := streams.lost_output("The command did its work, and only its report is lost."):
        print_error(lost)
        raise SystemExit(failure_status)
    return report


def print_error(error: Error | str) -> None:
    click.echo("error: " + "\n  ".join(map(printable, str(error).split("\n"))), err=True)


def _print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2 if sys.stdout.isatty() else None, allow_nan=False))
