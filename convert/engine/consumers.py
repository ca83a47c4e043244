"""Consumers that several commands share."""

from collections.abc import Callable
from typing import Any, Protocol

from weightcast.formats.core.cursor import Work
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer, Sink


class Hash(Protocol):
    def update(self, data: memoryview, /) -> None: ...

    def digest(self) -> bytes: ...


class Copying(Consumer):
    """Writes the bytes to a sink, with nothing around them."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self._sink.write(data)


class Hashing(Consumer):
    """Hashes each tensor on its way to another consumer."""

    def __init__(self, new_hash: Callable[[], Hash], inner: Consumer) -> None:
        self._new_hash = new_hash
        self._inner = inner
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
