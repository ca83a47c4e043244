"""MXFP4's codes and exponents, joined into GGUF's blocks and parted again."""

import numpy as np
import pytest

from support import random_bits
from support.nodes import NodeContract
from weightcast.formats.ops.quantization import mxfp4

CODES, EXPONENTS = random_bits((9, 32), np.uint8, 1) % 16, random_bits((9, 1), np.uint8, 2) % 255
NEIGHBOURS = CODES[:, ::2] | CODES[:, 1::2] << 4
BLOCKS = np.hstack([EXPONENTS, CODES[:, :16] | CODES[:, 16:] << 4])
CASES = {
    "blocks": lambda leaves: (mxfp4.joined(leaves.values(NEIGHBOURS), leaves.values(EXPONENTS)), BLOCKS),
    "codes": lambda leaves: (mxfp4.parted(leaves.values(BLOCKS))[0], NEIGHBOURS),
}


class TestRepacking(NodeContract):
    @pytest.fixture(params=CASES)
    def case(self, request):
        return CASES[request.param]
