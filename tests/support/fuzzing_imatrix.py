"""The fuzzing target for legacy importance matrices. The present format is a GGUF file, which has its own."""

from support.imatrix_files import legacy_bytes
from weightcast.formats.gguf import imatrix
from weightcast.formats.io.byte_source import MemorySource


class MemoryMatrix:
    def __init__(self, data):
        self.data = data

    def parse(self):
        index = imatrix.parse_legacy(MemorySource(self.data, "imatrix.dat"))
        imatrix.entries_of(index)
        return index


def seeds():
    figures = {"blk.0.attn_q.weight": [1, 2, 3, 4], "blk.0.ffn_up_exps.weight": [[1, 2], [0, 0]]}
    return [legacy_bytes(figures), legacy_bytes(figures, dataset=None)]


TARGETS = {"imatrix": (seeds, MemoryMatrix)}
