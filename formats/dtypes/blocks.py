"""Block types, whose values are stored in groups that share their scales, and GGUF's numbers for all types."""

from collections.abc import Mapping
from typing import NamedTuple

from weightcast.formats.dtypes.dtype import DType


class BlockType(NamedTuple):
    """For example, Q4_K stores 256 values in 144 bytes. Blocks run along a tensor's last axis."""

    name: str
    values: int
    nbytes: int

    def __str__(self) -> str:
        return self.name


Q4_0 = BlockType("Q4_0", 32, 18)
Q4_1 = BlockType("Q4_1", 32, 20)
Q5_0 = BlockType("Q5_0", 32, 22)
Q5_1 = BlockType("Q5_1", 32, 24)
Q8_0 = BlockType("Q8_0", 32, 34)
Q2_K = BlockType("Q2_K", 256, 84)
Q3_K = BlockType("Q3_K", 256, 110)
Q4_K = BlockType("Q4_K", 256, 144)
Q5_K = BlockType("Q5_K", 256, 176)
Q6_K = BlockType("Q6_K", 256, 210)
IQ4_NL = BlockType("IQ4_NL", 32, 18)
IQ4_XS = BlockType("IQ4_XS", 256, 136)
MXFP4 = BlockType("MXFP4", 32, 17)

ENCODABLE = (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K)
# Only the search for scales writes these.
SEARCHED = (Q2_K, Q3_K, IQ4_NL, IQ4_XS, MXFP4)
DECODABLE = (*ENCODABLE, *SEARCHED)

# The numbers that are missing here are retired, or belong to types that ggml only computes with.
TYPES: Mapping[int, DType | BlockType] = {
    0: DType.F32,
    1: DType.F16,
    2: Q4_0,
    3: Q4_1,
    6: Q5_0,
    7: Q5_1,
    8: Q8_0,
    10: Q2_K,
    11: Q3_K,
    12: Q4_K,
    13: Q5_K,
    14: Q6_K,
    16: BlockType("IQ2_XXS", 256, 66),
    17: BlockType("IQ2_XS", 256, 74),
    18: BlockType("IQ3_XXS", 256, 98),
    19: BlockType("IQ1_S", 256, 50),
    20: IQ4_NL,
    21: BlockType("IQ3_S", 256, 110),
    22: BlockType("IQ2_S", 256, 82),
    23: IQ4_XS,
    24: DType.I8,
    25: DType.I16,
    26: DType.I32,
    27: DType.I64,
    28: DType.F64,
    29: BlockType("IQ1_M", 256, 56),
    30: DType.BF16,
    34: BlockType("TQ1_0", 256, 54),
    35: BlockType("TQ2_0", 256, 66),
    39: MXFP4,
    40: BlockType("NVFP4", 64, 36),
    41: BlockType("Q1_0", 128, 18),
    42: BlockType("Q2_0", 64, 18),
    43: BlockType("F8_E4M3", 1, 1),
}
