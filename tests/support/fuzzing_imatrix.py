"""The fuzzing target for importance matrices, in both of their formats."""

from support import GOLDEN
from support.imatrix_files import legacy_bytes
from weightcast.formats.gguf import imatrix
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.registry import parsing


class MemoryMatrix:
    def __init__(self, data):
        self.data = data

    def parse(self):
        source = MemorySource(self.data, "imatrix")
        index = imatrix.parse_legacy(source) if imatrix.is_legacy(source) else parsing.parse(source)
        imatrix.entries_of(index)
        return index


def seeds():
    figures = {"blk.0.attn_q.weight": [1, 2, 3, 4], "blk.0.ffn_up_exps.weight": [[1, 2], [0, 0]]}
    present = (GOLDEN / "joint/llama-imatrix/imatrix.gguf").read_bytes()
    return [legacy_bytes(figures), legacy_bytes(figures, dataset=None), present]


TARGETS = {"imatrix": (seeds, MemoryMatrix)}
