"""Ctrl-C while threads work."""

import itertools
import sys
import time
from contextlib import closing

import pytest

from weightcast.common import stopping


def sleep_until_stopped():
    while not stopping.is_requested():
        time.sleep(0.001)


@pytest.mark.parametrize("moment", range(20))
def test_ctrl_c_stays_ctrl_c_wherever_it_finds_the_wait_for_threads(monkeypatch, moment):
    monkeypatch.setattr(stopping, "POLL_SECONDS", 0.001)
    returns = itertools.count()

    def press(frame, event, argument):
        if event in ("call", "c_return") and next(returns) == moment:
            raise KeyboardInterrupt

    def wait(threads):
        sys.setprofile(press)
        try:
            threads.wait()
        finally:
            sys.setprofile(None)

    with closing(stopping.Threads()) as threads:
        threads.start(sleep_until_stopped)
        with pytest.raises(KeyboardInterrupt):
            wait(threads)
