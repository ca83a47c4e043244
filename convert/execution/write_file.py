"""Writes one planned file to its staging place, and proves it there if asked."""

from collections.abc import Sequence
from contextlib import closing

from weightcast.engine.consumers import Copying, Hashing
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import DamagedError, Error
from weightcast.formats.core.findings import Findings
from weightcast.formats.core.scratch import Scratch
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import formats
from weightcast.places.base import StagedFile
from weightcast.planning.plan import Shard

_VERIFY_REMEDY = "Nothing was published. Check the disk and the memory, then try again."


def bytes_to_write(shard: Shard) -> int:
    return sum(tensor.nbytes for tensor in shard.tensors if tensor.tied_to is None)


def write_shard(
    shard: Shard, staged: StagedFile, pipeline: Pipeline, scratch: Scratch | None = None, *, verify: bool = False
) -> Findings:
    staged.expect(shard.size or 0, shard.size or bytes_to_write(shard))
    shard.writer.start(staged)
    hashing = _hashing(shard.writer) if verify else None
    findings = pipeline.run(
        [tensor for tensor in shard.tensors if tensor.tied_to is None], hashing or shard.writer, scratch
    )
    shard.writer.finish()
    if hashing:
        with closing(staged.reread()) as written:
            _prove(written, shard.tensors, hashing.digests, pipeline)
    return findings


def copy_file(source: ByteSource, staged: StagedFile, pipeline: Pipeline) -> None:
    staged.expect(source.size, source.size)
    pipeline.run([Tensor.of_bytes("", Storage(source, 0, source.size))], Copying(staged))
    source.ensure_unchanged()


def _hashing(consumer: Consumer) -> Hashing:
    import xxhash

    return Hashing(xxhash.xxh3_128, consumer)


def _prove(written: ByteSource, meant: Sequence[Tensor], digests: dict[str, bytes], pipeline: Pipeline) -> None:
    rereading = _hashing(Consumer())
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
