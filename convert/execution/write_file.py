"""Writes one planned file to its staging place, and proves it there if asked."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import DamagedError, Error
from weightcast.formats.core.cursor import Work
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer, Sink
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import formats
from weightcast.places.base import StagedFile
from weightcast.planning.plan import Shard

_VERIFY_REMEDY = "Nothing was published. Check the disk and the memory, then try again."


def bytes_to_write(shard: Shard) -> int:
    return sum(tensor.nbytes for tensor in shard.tensors if tensor.tied_to is None)


def write_shard(shard: Shard, staged: StagedFile, pipeline: Pipeline, *, verify: bool = False) -> None:
    staged.expect(shard.size or 0, shard.size or bytes_to_write(shard))
    shard.writer.start(staged)
    witness = _Digesting(shard.writer) if verify else None
    pipeline.run([tensor for tensor in shard.tensors if tensor.tied_to is None], witness or shard.writer)
    shard.writer.finish()
    if witness:
        with closing(staged.reread()) as written:
            _prove(written, shard.tensors, witness.digests, pipeline)


def copy_file(source: ByteSource, staged: StagedFile, pipeline: Pipeline) -> None:
    staged.expect(source.size, source.size)
    pipeline.run([Tensor.of_bytes("", Storage(source, 0, source.size))], Copying(staged))
    source.ensure_unchanged()


class Copying(Consumer):
    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self._sink.write(data)


class _Digesting(Consumer):
    """Hashes each tensor on its way to another consumer."""

    def __init__(self, inner: Consumer) -> None:
        import xxhash

        self._inner = inner
        self._state = xxhash.xxh3_128()
        self.digests: dict[str, bytes] = {}

    def frame_bytes(self, tensor: Tensor) -> int | None:
        return self._inner.frame_bytes(tensor)

    def prepare(self, tensor: Tensor, data: memoryview, work: Work) -> Any:
        return self._inner.prepare(tensor, data, work)

    def begin(self, tensor: Tensor) -> None:
        self._state.reset()
        self._inner.begin(tensor)

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self._state.update(data)
        self._inner.write(tensor, data, prepared)

    def end(self, tensor: Tensor) -> None:
        self.digests[tensor.name] = self._state.digest()
        self._inner.end(tensor)


def _prove(written: ByteSource, meant: Sequence[Tensor], digests: dict[str, bytes], pipeline: Pipeline) -> None:
    rereading = _Digesting(Consumer())
    try:
        found = formats.parse(written, as_shard=True).tensors
        pipeline.run(found, rereading)
    except DamagedError as error:
        raise _failure(written, error.cause).at(tensor=error.tensor) from None
    described = {tensor.name: (tensor.dtype, tensor.shape, rereading.digests[tensor.name]) for tensor in found}
    for tensor in meant:
        if described.get(tensor.name) != (tensor.dtype, tensor.shape, digests[tensor.owner]):
            raise _failure(written, "it is not what was meant to be written").at(tensor=tensor.name)
    if len(found) != len(meant):
        raise _failure(written, f"it has {len(found):,} tensors, and should have {len(meant):,}")


def _failure(written: ByteSource, cause: str) -> Error:
    return DamagedError(f"the output fails verification: {cause}", _VERIFY_REMEDY, path=written.path)
