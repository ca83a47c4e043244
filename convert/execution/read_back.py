"""--verify: reads a staged file back with its format's Reader, and compares it with what the Writer was given."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing

import xxhash

from weightcast.engine.consumers import Hashing
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import DamagedError, Error
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.registry import parsing
from weightcast.places.base import StagedFile


def hashing(consumer: Consumer) -> Hashing:
    return Hashing(xxhash.xxh3_128, consumer)


def ensure_reads_back(
    staged: StagedFile, meant: Sequence[Tensor], digests: Mapping[str, bytes], pipeline: Pipeline
) -> None:
    """`digests` are those of the bytes that went to the Writer."""
    reread = hashing(Consumer())
    with closing(staged.reread()) as file:
        try:
            found = parsing.parse(file, as_shard=True).tensors
            pipeline.run(found, reread)
        except DamagedError as error:
            raise _failure(file.path, error.cause).at(tensor=error.tensor) from None
    described = {tensor.name: _describe(tensor, reread.digests[tensor.name]) for tensor in found}
    for tensor in meant:
        if described.get(tensor.name) != _describe(tensor, digests[tensor.owner]):
            raise _failure(file.path, "it is not what was meant to be written").at(tensor=tensor.name)
    if len(found) != len(meant):
        raise _failure(file.path, f"it has {len(found):,} tensors, and should have {len(meant):,}")


def _describe(tensor: Tensor, digest: bytes) -> Hashable:
    return tensor.dtype, tensor.block_type, tensor.shape, digest


def _failure(path: str, cause: str) -> Error:
    remedy = "Nothing was published. Check the disk and the memory, then try again."
    return DamagedError(f"the output fails verification: {cause}", remedy, path=path)
