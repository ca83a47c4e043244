"""Consumers that several commands share."""

from collections.abc import Callable
from typing import Any, Protocol, final

from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer, Sink
from weightcast.formats.streaming.cursor import Work


class Hash(Protocol):
    def update(self, data: memoryview, /) -> None: ...

    def digest(self) -> bytes: ...


class Copying(Consumer):
    """Writes the bytes to a sink, with nothing around them."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self._sink.write(data)


@final
class Filling(Consumer):
    """Has the workers make each tensor's bytes straight in the caller's memory, with no copy at the commit."""

    def __init__(
        self, room: Callable[[Tensor, int, int], memoryview], on_end: Callable[[Tensor], None] | None = None
    ) -> None:
        # Gives the memory for a range of a tensor, by its start and length. Any worker may call it.
        self.room = room
        self._on_end = on_end

    def end(self, tensor: Tensor) -> None:
        if self._on_end:
            self._on_end(tensor)


class Hashing(Consumer):
    """Hashes each tensor on its way to another consumer."""

    def __init__(self, new_hash: Callable[[], Hash], inner: Consumer) -> None:
        self._new_hash = new_hash
        self._inner = inner
        self.is_heavy = inner.is_heavy
        self.digests: dict[str, bytes] = {}

    def frame_bytes(self, tensor: Tensor) -> int | None:
        return self._inner.frame_bytes(tensor)

    def prepare(self, tensor: Tensor, data: memoryview, work: Work) -> Any:
        return self._inner.prepare(tensor, data, work)

    def begin(self, tensor: Tensor) -> None:
        self._hash = self._new_hash()
        self._inner.begin(tensor)

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self._hash.update(data)
        self._inner.write(tensor, data, prepared)

    def end(self, tensor: Tensor) -> None:
        self.digests[tensor.name] = self._hash.digest()
        self._inner.end(tensor)
