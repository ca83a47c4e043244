"""The one retry policy for object stores and the Hub, waits that can be stopped, and errors that are safe to show.

Give `retrying` a function that makes one request, with the client's own retries switched off. The function raises
`TransientError` if another attempt may succeed, and any other error if not. It may block: it runs in a thread of its
own, which is left behind if the caller is stopped. So it should return its result, and not write to the caller's
buffers.

Every wait here ends within a moment of Ctrl-C, or of a condition of `weightcast.common.stopping`. Start a thread that
makes requests with `stopping.inheriting(function)`, or nothing will stop it.

A test shortens the clock by replacing `POLICY`.
"""

import errno
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from weightcast.common import logs, stopping
from weightcast.common.logs import INFO, log
from weightcast.formats.common.errors import FileAccessError, OptionError
from weightcast.formats.streaming.cursor import POLL_SECONDS

_T = TypeVar("_T")
# The HTTP statuses with which a server says that it is busy or unwell, and not that the request is wrong.
TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_MOST_PATIENCE = 86_400
# A shorter delay is not worth a notice.
_SECONDS_BEFORE_NOTICE = 2
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS")
_SHORTEST_SECRET = 4
_LONGEST_TEXT = 300


@dataclass(frozen=True)
class Policy:
    """How long to wait, in seconds."""

    # A request is repeated for this long after its first failure.
    patience: float = 60
    # The pauses between attempts double from the first to the longest.
    first_pause: float = 0.1
    longest_pause: float = 4
    # A server that names a time to come back is obeyed for this long in all. The Hub's limits last five minutes.
    patience_when_asked: float = 330
    # A connection on which nothing moves for this long has stalled. Give this to the client as its time-out.
    stall: float = 30


POLICY = Policy()


class TransientError(FileAccessError):
    """One attempt failed, and another may succeed. `retrying` turns the first of these into a FileAccessError."""

    def __init__(
        self, cause: str, remedy: str | None = None, *, path: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(cause, remedy, path=path)
        # The seconds after which the server asked us to come back.
        self.retry_after = retry_after


def patience() -> float:
    """For how many seconds a request is repeated. The environment may override the policy."""
    text = os.environ.get("WEIGHTCAST_RETRY_SECONDS")
    try:
        seconds = float(text) if text else POLICY.patience
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _MOST_PATIENCE:
        raise OptionError(f"WEIGHTCAST_RETRY_SECONDS must be a number from 0 to {_MOST_PATIENCE}")
    return seconds


def retrying(attempt: Callable[[], _T]) -> _T:
    """Call `attempt` until it succeeds, fails for good, or has failed for as long as the policy allows."""
    policy, allowed = POLICY, patience()
    # A user who has shortened the patience does not want a server to lengthen it again.
    allowed_when_asked = allowed if allowed < policy.patience else max(allowed, policy.patience_when_asked)
    first: TransientError | None = None
    first_failed_at, obeyed, longest = 0.0, 0.0, policy.first_pause
    while True:
        try:
            return interruptibly(attempt)
        except TransientError as error:
            if first is None:
                first, first_failed_at = error, time.monotonic()
            asked = error.retry_after or 0
            log(INFO, "A request for %s failed: %s.", error.path, error.cause)
        elapsed = time.monotonic() - first_failed_at
        # A wait that the server has asked for leaves the patience with other faults as it was.
        if (elapsed + asked > allowed_when_asked) if asked else (elapsed - obeyed >= allowed):
            ending = f"the server asks for a wait of {asked:.0f} s" if asked else f"tried for {elapsed:.0f} s"
            outage = FileAccessError(f"{first.cause} ({ending})", first.remedy, path=first.path)
            outage.errno = errno.ETIMEDOUT
            raise outage
        if elapsed + asked >= _SECONDS_BEFORE_NOTICE:
            plan = f"Waiting {asked:.0f} s, as the server asks" if asked else f"Trying again for up to {allowed:.0f} s"
            logs.tell(f"{first.path}: {first.cause.rstrip('.')}. {plan}.")
        # The pauses vary, so that the requests that failed together don't all come back together.
        pause(max(asked, random.uniform(longest / 2, longest)))
        obeyed += asked
        longest = min(2 * longest, policy.longest_pause)


def interruptibly(call: Callable[[], _T]) -> _T:
    """Run a call that may block, and wait for it only until this thread is stopped."""
    stopping.check()
    results: list[_T] = []
    errors: list[BaseException] = []
    done, given_up = stopping.Latch(), stopping.Latch()

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    threading.Thread(target=stopping.inheriting(run, given_up.is_set), name="weightcast-request", daemon=True).start()
    try:
        stopping.wait_for(done.wait)
    finally:
        given_up.set()
    if errors:
        raise errors.pop()
    return results.pop()


def pause(seconds: float) -> None:
    """Sleep, unless this thread is stopped."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stopping.check()
        time.sleep(min(left, POLL_SECONDS))


def redacted(error: BaseException) -> str:
    """The error's first line and S3 error code, without query strings, response bodies or secrets from the environment.

    A signed URL carries credentials in its query, and S3 repeats the signed request in the body of its response.
    """
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", re.split(r"[<\n{]", text, maxsplit=1)[0]).rstrip(": ")
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name.upper()) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return text[:_LONGEST_TEXT] + (f" ({code[1]})" if code else "")
