"""Writes deltas in memory with their Writer, and puts damaged or hostile ones together by hand."""

import io
import struct

import cbor2
import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest

from support import LABELS
from support.delta_reference import digest
from support.plain_files import Generation2
from weightcast import DType, Tensor
from weightcast.engine.pipeline import Pipeline
from weightcast.formats import Storage
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.registry import parsing
from weightcast.formats.streaming.view import Whole
from weightcast.formats.ztensor.delta import bound
from weightcast.formats.ztensor.delta_file import Base, DeltaWriter


class MemorySink(io.BytesIO):
    @property
    def size(self):
        return self.tell()


def values_of(data, path="base"):
    return Whole(Storage(MemorySource(bytes(data), path), 0, len(data)))


def tensor_of(array, name="w"):
    return Tensor(name, DType(LABELS[array.dtype]), array.shape, (), values_of(array.tobytes()))


def written(tensors, bases, **tuning):
    """`bases` has the bytes or the `Base` for each name that has one."""
    bases = {name: base if isinstance(base, Base) else Base(name, values_of(base)) for name, base in bases.items()}
    writer = DeltaWriter({}, bases=bases)
    arranged = writer.arrange(tensors)
    writer.start(sink := MemorySink())
    Pipeline.of(**{"threads": 1} | tuning).run([each for each in arranged if each.tied_to is None], writer)
    writer.finish()
    return sink.getvalue()


def delta_of(new, old, **tuning):
    return written([tensor_of(new)], {} if old is None else {"w": old.tobytes()}, **tuning)


def parsed(file, path="delta"):
    return parsing.parse(MemorySource(file, path))


def chained(base, files):
    """The values of the first tensor after all of these deltas, which are named delta-0 and so on."""
    for number, file in enumerate(files):
        base = bound(parsed(file, f"delta-{number}").tensors[0].values, base, "base")
    return base


def stepped(array, share, seed=0, most=3):
    """A copy in which this share of the words has moved by a few steps."""
    generator, words = np.random.default_rng(seed), array.copy().reshape(-1).view(f"u{min(array.itemsize, 8)}")
    places = generator.choice(len(words), round(share * len(words)), replace=False)
    words[places] += (generator.integers(1, most + 1, len(places)) * generator.choice([-1, 1], len(places))).astype(
        words.dtype
    )
    return words.view(array.dtype).reshape(array.shape)


def assembled(index, frames, metadata=None):
    """A delta with this index, as entries or as CBOR, and these bytes as its part."""
    index = index if isinstance(index, bytes) else cbor2.dumps(index, canonical=True)
    file, attributes = Generation2(), {"index": zstandard.compress(index), "index_length": len(index)}
    found = {"shape": [], "layout": "weightcast.delta/1", "parts": {"frames": file.part("u8", frames)}}
    return file.to_bytes(
        {"weightcast.delta/1": found | {"attributes": attributes}}, **({"attributes": metadata} if metadata else {})
    )


def with_frame(stored, old, new, kind="BF16"):
    """A delta of one frame whose hashes and digests are right for these arrays, whatever is stored."""
    before, after = old.tobytes(), new.tobytes()
    segment = stored + struct.pack("<IQQ", len(stored), xxh3_64_intdigest(before), xxh3_64_intdigest(after))
    entry = {"name": "w", "type": kind, "shape": [old.size], "length": len(segment)}
    return assembled([entry | {"digest": digest(after), "base_digest": digest(before)}], segment)
