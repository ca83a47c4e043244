"""Weights that are hard to quantize, and a decoder of GGUF's blocks that finds each value by its own formula."""

import numpy as np

from support import FLOATS
from weightcast.formats import native
from weightcast.formats.dtypes import blocks as types

K_TYPES = (types.Q4_K, types.Q5_K, types.Q6_K)
SIMPLE_TYPES = tuple(block_type for block_type in types.ENCODABLE if block_type not in K_TYPES)
C_CODECS = native.kernels.block_codecs() if native.BUILT else ()

# These are recorded from llama.cpp 9222, and tests/interop/test_gguf_blocks.py checks them against it.
# The CRC-32 of what ggml makes of `hard_weights()`.
GGML_CHECKSUMS = {"Q8_0": 0x59C25F00, "Q4_0": 0xA1EE4E6C, "Q4_1": 0xB803B083, "Q5_0": 0xF8643893, "Q5_1": 0xC8D3D41D}
# ggml's RMS error for each of `distributions(1 << 16)`, as Q4_K, Q5_K and Q6_K.
GGML_ERRORS = {
    "normal": (0.002132, 0.001081, 0.0005335),
    "heavy tails": (0.003203, 0.001649, 0.0009071),
    "outliers": (0.007016, 0.004221, 0.002805),
    "positive": (0.001275, 0.0006246, 0.0005328),
    "near one": (0.01845, 0.009249, 0.008255),
    "near minus one": (0.002557, 0.001482, 0.008258),
    "uniform": (0.03156, 0.01593, 0.007657),
    "sparse": (0.001001, 0.0006042, 0.0002053),
    "small": (3.219e-06, 6.958e-06, 2.954e-05),
    "large": (213.2, 108, 53.33),
}


def distributions(count):
    """`count` F32 weights of each of several shapes. RandomState promises the same numbers in every numpy."""
    random = np.random.RandomState(0)
    normal, chance = random.standard_normal(count) * 0.03, random.random_sample(count)
    shapes = {
        "normal": normal,
        "heavy tails": random.standard_t(3, count) * 0.02,
        "outliers": normal * np.where(chance < 0.004, 40, 1),
        "positive": np.abs(normal),
        "near one": 1 + normal,
        "near minus one": normal - 1,
        "uniform": 2 * chance - 1,
        "sparse": normal * (chance < 0.3),
        "small": normal * 1e-3,
        "large": normal * 1e5,
    }
    return {name: weights.astype(np.float32) for name, weights in shapes.items()}


def hard_weights(dtype="F32"):
    """Finite weights that every type can hold, with ties, both zeros, constant runs and subnormals."""
    random = np.random.RandomState(1)
    halves = random.randint(-254, 255, (64, 32)) / 2
    halves[:, 5] = 127
    parts = [
        *distributions(1024).values(),
        halves,
        random.randint(-16, 17, 2048) / 2,
        random.randint(0, 63, 1024) / 2,
        random.choice([0.0, -0.0], 512),
        random.choice([0.0, -0.0, 1.0], 512),
        random.choice([0.0, -0.0, -1.0], 512),
        np.repeat([0.0, -0.0, 1.0, -1.0, 0.3, -0.3], 256),
        np.repeat(random.standard_normal(32), 32),
        np.eye(32) * random.standard_normal(32),
        random.standard_normal((44, 256)) * 2.0 ** np.arange(-152, -20, 3)[:, None],
        random.standard_normal((160, 32)) * 2.0 ** random.randint(-149, 10, (160, 1)),
    ]
    return np.concatenate([part.ravel() for part in parts]).astype(np.float32).astype(FLOATS[dtype])


def unfit_weights():
    """F32 weights among which are NaN, infinities and values of every size that is too large."""
    weights = np.random.RandomState(2).standard_normal((64, 256)).astype(np.float32)
    weights[:56, 40] = 2.0 ** np.arange(16, 128, 2) * (-1) ** np.arange(56)
    weights[56:60, 7] = np.nan, np.inf, -np.inf, -np.nan
    weights[60] = np.finfo(np.float32).max * (-1) ** np.arange(256)
    return weights.ravel()


def random_blocks(block_type, count):
    """Any bytes are a block. One scale in 32 is infinite or NaN."""
    return np.random.RandomState(3).randint(0, 256, count * block_type.nbytes).astype(np.uint8)


class _Blocks:
    def __init__(self, data, block_type):
        self.rows, self.i = np.frombuffer(data, np.uint8).reshape(-1, block_type.nbytes), np.arange(block_type.values)

    def half(self, at):
        return self.rows[:, at : at + 2].copy().view(np.float16).astype(np.float32)

    def bits(self, byte, first=0, width=8):
        return (self.rows[:, byte] >> np.asarray(first, np.uint8) & (1 << width) - 1).astype(np.int16)

    def signed(self, byte):
        return self.rows[:, byte].astype(np.int8)

    def nibble(self, at, run=16):
        return self.bits(at + self.i // (2 * run) * run + self.i % run, self.i // run % 2 * 4, 4)

    def two(self, at):
        return self.bits(at + self.i // 128 * 32 + self.i % 32, self.i // 32 % 4 * 2, 2)

    def top(self, at):
        return self.bits(at + self.i % 32, self.i // 32, 1)

    def five(self, at):
        return self.nibble(at + 4) + 16 * self.bits(at + self.i // 8, self.i % 8, 1)

    def with_drops(self, codes):
        g = self.i // 32
        s = np.where(g < 4, self.bits(4 + g, 0, 6), self.bits(8 + g, 0, 4) + 16 * self.bits(g, 6, 2))
        t = np.where(g < 4, self.bits(8 + g, 0, 6), self.bits(8 + g, 4, 4) + 16 * self.bits(4 + g, 6, 2))
        return self.half(0) * s * codes - self.half(2) * t


_IQ4 = np.int8([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_FP4 = np.int8([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
# Each takes the blocks, and the number of each value's group of 16 and of 32.
_FORMULAS = {
    "Q8_0": lambda b, g, h: b.half(0) * b.signed(2 + b.i),
    "Q4_0": lambda b, g, h: b.half(0) * (b.nibble(2) - 8),
    "Q4_1": lambda b, g, h: b.half(0) * b.nibble(4) + b.half(2),
    "Q5_0": lambda b, g, h: b.half(0) * (b.five(2) - 16),
    "Q5_1": lambda b, g, h: b.half(0) * b.five(4) + b.half(2),
    "Q2_K": lambda b, g, h: b.half(80) * b.bits(g, 0, 4) * b.two(16) - b.half(82) * b.bits(g, 4, 4),
    "Q3_K": lambda b, g, h: (
        b.half(108)
        * (b.bits(96 + g % 8, g // 8 * 4, 4) + 16 * b.bits(104 + g % 4, g // 4 * 2, 2) - 32)
        * (b.two(32) + 4 * b.top(0) - 4)
    ),
    "Q4_K": lambda b, g, h: b.with_drops(b.nibble(16, 32)),
    "Q5_K": lambda b, g, h: b.with_drops(b.nibble(48, 32) + 16 * b.top(16)),
    "Q6_K": lambda b, g, h: b.half(208) * b.signed(192 + g) * (b.nibble(0, 64) + 16 * b.two(128) - 32),
    "IQ4_NL": lambda b, g, h: b.half(0) * _IQ4[b.nibble(2)],
    "IQ4_XS": lambda b, g, h: (
        b.half(0) * (b.bits(4 + h // 2, h % 2 * 4, 4) + 16 * b.bits(2 + h // 4, h % 4 * 2, 2) - 32) * _IQ4[b.nibble(8)]
    ),
    "MXFP4": lambda b, g, h: 2.0 ** (b.bits([0]) - 128.0).astype(np.float64) * _FP4[b.nibble(1)],
}


def exact_values(data, block_type):
    """The values as F64, in which those of MXFP4 don't overflow. Every NaN is the plain one."""
    blocks = _Blocks(data, block_type)
    with np.errstate(all="ignore"):
        values = _FORMULAS[block_type.name](blocks, blocks.i // 16, blocks.i // 32).astype(np.float64).ravel()
    return np.where(np.isnan(values), np.nan, values)


def rms_error(data, block_type, weights):
    return float(np.sqrt(np.mean((exact_values(data, block_type) - weights.astype(np.float64).ravel()) ** 2)))
