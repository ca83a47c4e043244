"""The fuzzing targets for a delta's index, and for its frames, which are applied to a fixed base."""

import struct
from contextlib import closing
from dataclasses import replace
from functools import cache

import cbor2
import ml_dtypes
import numpy as np

from support import delta_files, delta_reference, normal
from support.delta_files import stepped, tensor_of, values_of
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.core.writer import Consumer
from weightcast.formats.ztensor import cbor
from weightcast.formats.ztensor.delta import Rebuilt, bound
from weightcast.formats.ztensor.manifest import required
from weightcast.models.deltas.source import open_delta
from weightcast.models.open import NO_BASES, GivenSource

BASES = [
    ("BF16", normal(600, dtype=ml_dtypes.bfloat16)),
    ("F64", normal(200, dtype=np.float64)),
    ("F8_E4M3", normal(600, dtype=ml_dtypes.float8_e4m3fn)),
    ("U8", np.arange(600).astype(np.uint8)),
]


@cache
def sound_index_and_frames():
    old = BASES[0][1]
    tensors = [tensor_of(stepped(old, 0.1)), tensor_of(normal(2, 3), "new"), tensor_of(normal(0), "empty")]
    tensors.append(replace(tensors[0], name="tie", tied_to="w", attributes={"a": 1}))
    return delta_reference.split(delta_files.written(tensors, {"w": old.tobytes()}))


class MemoryIndex:
    def __init__(self, data):
        self.data = data

    def parse(self):
        index = delta_files.parsed(delta_files.assembled(self.data, sound_index_and_frames()[1]))
        base = values_of(BASES[0][1].tobytes())
        assert all(isinstance(each.values, Rebuilt) for each in index.tensors)
        return replace(
            index, tensors=[replace(each, values=bound(each.values, base, "base")) for each in index.tensors]
        )


class MemoryFrame:
    """The first byte chooses the base and the result, and the rest is the stored frame."""

    def __init__(self, data):
        self.choice, self.stored = data[0] if data else 0, data[1:]

    def parse(self):
        kind, old, new = case(self.choice % 16)
        file = delta_files.with_frame(self.stored, old, new, kind)
        index = delta_files.parsed(file)
        # The second link makes the decoder mend the order that the first has left.
        values = delta_files.chained(values_of(old.tobytes()), [file, onward(self.choice % 16)])
        Pipeline.of(threads=1).run([replace(index.tensors[0], values=values)], Consumer())
        return replace(index, tensors=[])


@cache
def case(choice):
    kind, old = BASES[choice % 4]
    return (
        kind,
        old,
        [stepped(old, 0.02), stepped(old, 0.2, most=100), stepped(old, 1), np.zeros_like(old)][choice // 4],
    )


@cache
def onward(choice):
    new = case(choice)[2]
    return delta_files.delta_of(stepped(new, 0.1), new)


def frame_seeds():
    files = (delta_files.delta_of(new, old) for _, old, new in map(case, range(16)))
    return [bytes([choice]) + delta_reference.split(file)[1][:-20] for choice, file in enumerate(files)]


class MemoryFolder:
    """The input is the record of a delta's folder, and the names of its tensors and side files."""

    def __init__(self, data):
        self.data = data

    def parse(self):
        root = cbor.decode(self.data, deterministic=False)
        entries, frames = sound_index_and_frames()
        names = [name for name in required(root, "names", list) if isinstance(name, str)]
        entries = [*entries, *({"name": name, "tied_to": "new"} for name in names)]
        index = delta_files.parsed(delta_files.assembled(entries, frames))
        file = GivenSource(replace(index, metadata={"weightcast.folder": root}))
        with closing(open_delta(file, NO_BASES, needs_values=False)) as source:
            for path in source.list_files():
                assert not {"", ".", ".."} & set(path.split("/"))
                with closing(source.folder.child(path).open()) as side_file:
                    side_file.read(0, side_file.size)
            return source.index


def folder_seeds():
    components = [{"stem": "model", "entry": "model.zt"}, {"folder": "vae/", "stem": "model", "metadata": {"a": "b"}}]
    names = ["vae/w", "weightcast.file/vae/config.json"]
    gguf = b"GGUF" + struct.pack("<IQQQ1sII", 3, 0, 1, 1, b"a", 4, 7)
    records = {"components": components, "variant": "fp16", "names": names}, {"gguf": gguf, "names": []}
    return list(map(cbor2.dumps, records))


TARGETS = {
    "delta-folder": (folder_seeds, MemoryFolder),
    "delta-index": (lambda: [cbor2.dumps(sound_index_and_frames()[0], canonical=True)], MemoryIndex),
    "delta-frame": (frame_seeds, MemoryFrame),
}
