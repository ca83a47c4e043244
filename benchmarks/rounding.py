"""Prints the errors of GGUF's block types as a part of ggml's: the table of errors in docs/benchmarks.md.

The models and their importance matrices are those of divergence.py. ggml is called as the tests call it.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator

import gguf
import numpy as np
from divergence import ROOT, WINDOWS, Subject, add_subject_options, subjects_of

from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.ops.quantization.search import samples
from weightcast.formats.ops.quantization.search.recipes import BLOCKS

sys.path.insert(0, str(ROOT / "tests"))

from support import ggml

ROWS, COLUMNS = 8, 512


def sampled(subject: Subject) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some weights of each matrix that was measured, and the importance of their columns."""
    measured = {each.name: each.data.ravel() for each in gguf.GGUFReader(subject.their_matrix).tensors}
    for tensor in gguf.GGUFReader(subject.dense).tensors:
        if (sums := measured.get(f"{tensor.name}.in_sum2")) is not None:
            rows = gguf.dequantize(tensor.data[:: len(tensor.data) // ROWS][:ROWS], tensor.tensor_type)
            yield rows[:, :COLUMNS].copy(), sums[:COLUMNS] / measured[f"{tensor.name}.counts"]


def ratio(weights: np.ndarray, importance: np.ndarray, block_type: BlockType) -> float:
    ours = samples.restored(weights, BLOCKS[block_type], importance)
    theirs = ggml.decode(ggml.encode(weights, block_type, importance), block_type).reshape(weights.shape)
    our_error, their_error = ((np.square(each - weights) * importance).sum() for each in (ours, theirs))
    return float(our_error / their_error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_subject_options(parser, WINDOWS)
    matrices = [each for subject in subjects_of(parser.parse_args()).values() for each in sampled(subject)]
    types = sorted(BLOCKS, key=str)
    means = (statistics.geometric_mean(ratio(*each, block_type) for each in matrices) for block_type in types)
    print(f"{len(matrices)} matrices\n\n| {' | '.join(map(str, types))} |\n|{'--:|' * len(types)}")
    print(f"| {' | '.join(f'{each:.2f}' for each in means)} |")


if __name__ == "__main__":
    main()
