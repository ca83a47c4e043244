"""Lets a reader cut anywhere, although the node that it reads can only make whole grains."""

import threading

from weightcast.formats.core.cursor import POLL_SECONDS, Cursor, RunningPass, Work


class WholeGrainsCursor(Cursor):
    """Widens each request to whole grains, and copies out the part that was asked for.

    When reading in order, no grain may be made twice: a deflated stream can't go back, and checksums and findings would
    count it twice. So the piece in which a grain begins makes it, and leaves the rest of it for the pieces that follow.
    """

    def __init__(self, inner: Cursor, grain: int, size: int, read_pass: RunningPass, in_order: bool) -> None:
        self._inner = inner
        self._grain = grain
        self._size = size
        self._read_pass = read_pass
        self._in_order = in_order
        # By where a grain begins: its bytes, and how many of them no piece has taken yet.
        self._shared: dict[int, tuple[bytes, int]] = {}
        self._changed = threading.Condition()
        self.step = inner.step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        stop = start + len(out)
        first = self._round_up(start) if self._in_order else start - start % self._grain
        last = self._round_up(stop)
        if first < stop or not self._size:
            made = work.borrow(last - first)
            self._inner.fill(made, first, work)
            own = max(first, start)
            out[own - start :] = made[own - first : stop - first]
            if self._in_order and stop < last:
                begins = stop - stop % self._grain
                self._share(begins, bytes(made[begins - first :]), last - stop)
        if start < first and out:
            self._take(out[: first - start], start)

    def _round_up(self, position: int) -> int:
        return min(position + -position % self._grain, self._size)

    def _share(self, begins: int, grain: bytes, untaken: int) -> None:
        with self._changed:
            self._shared[begins] = grain, untaken
            self._changed.notify_all()

    def _take(self, out: memoryview, start: int) -> None:
        within = start % self._grain
        with self._changed:
            # If the worker that should make the grain has failed, it never comes.
            while not self._changed.wait_for(lambda: start - within in self._shared, POLL_SECONDS):
                self._read_pass.ensure_running()
            grain, untaken = self._shared.pop(start - within)
            if untaken > len(out):
                self._shared[start - within] = grain, untaken - len(out)
        out[:] = grain[within : within + len(out)]
