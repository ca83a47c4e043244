"""Fuzzing targets for the layouts that are many files. An input replaces one file of a small, sound folder.

Its first byte chooses the file. For a torch.save file the rest is the pickle, so that the zip's CRC stays right.
"""

import io

import numpy as np

import weightcast
from support import normal
from support import torch_files as pt
from support import training_files as training
from support.dcp_files import with_adam
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.registry import formats, parsing

ARRAYS = {"w": normal(4, 3), "b": normal(1)}


class MemoryFolder:
    def __init__(self, contents, replaced):
        self.contents = contents
        self.replaced = replaced
        self.files = sorted(contents)

    def open(self, name):
        return MemorySource(self.contents[name], name)

    def path_of(self, name):
        return name

    def parse(self):
        """The replaced file is also parsed alone, which is how a piece of a model is recognised."""
        if self.replaced.endswith((".pt", ".safetensors")):
            parsing.parse(self.open(self.replaced))
        for reader in (each.load_folder_reader() for each in formats.with_folder_readers(self.files)):
            if claim := reader.claim(self):
                return reader.parse(self, claim)
        raise weightcast.UnsupportedError("no layout claims the folder")


def zero_folders():
    extras = {"frozen": {"f": normal(3)}, "buffers": {"n": np.int64([1])}, "ties": {"t": "w"}}
    return [training.zero_files([ARRAYS], 3, 2, **extras), training.zero_files([ARRAYS], 2, 2, gap=1, **extras)]


def rank_folders():
    def strided(rank):
        placements = [training.shard(0, 2), training.shard(0)]
        local = ARRAYS["w"][[rank % 2 * 2 + rank // 2]]
        return {"w": training.dtensor(ARRAYS["w"], local, training.mesh((2, 2), rank), placements)}

    return [
        {f"rank{rank}.pt": strided(rank) for rank in range(4)},
        {f"{rank}.pt": training.fsdp2_state(ARRAYS, 2, rank, "old") | {"step": 1} for rank in range(2)},
        {f"rank{rank}.pt": training.fsdp1_state(ARRAYS, 2, rank) | pt.tensors({"n": [1]}) for rank in range(2)},
    ]


def safetensors_folders():
    return [training.safetensors_files([ARRAYS], 2, axis=1)]


def dcp_folders():
    return [training.dcp_files(ARRAYS, 2, safetensors=True, metadata_per_rank=True), with_adam({"w": normal(4, 2)}, 2)]


def _zipped(records):
    return pt.write_zip(io.BytesIO(), records).getvalue()


def target(folders):
    choices = []
    for folder in folders:
        records = {name: pt.records(root) for name, root in folder.items() if not isinstance(root, bytes)}
        contents = folder | {name: _zipped(each) for name, each in records.items()}
        choices += [(contents, name, records.get(name)) for name in folder]

    def seeds():
        return [
            bytes([number]) + (records["data.pkl"] if records else contents[name])
            for number, (contents, name, records) in enumerate(choices)
        ]

    def as_folder(data):
        contents, name, records = choices[data[0] % len(choices) if data else 0]
        return MemoryFolder(contents | {name: _zipped(records | {"data.pkl": data[1:]}) if records else data[1:]}, name)

    return seeds, as_folder


TARGETS = {
    "deepspeed": target(zero_folders()),
    "pytorch-ranks": target(rank_folders()),
    "safetensors-ranks": target(safetensors_folders()),
    "dcp-ranks": target(dcp_folders()),
}
