"""ggml's own encoders and decoders, from the llama.cpp that `make interop` installs."""

import ctypes
from functools import cache

import numpy as np

from support import llama_cpp
from weightcast.formats.dtypes.blocks import TYPES

NUMBERS = {block_type: number for number, block_type in TYPES.items()}


@cache
def _library():
    return ctypes.CDLL(str(next((llama_cpp.folder() / "lib").glob("libggml-base.*"))))


def encode(weights, block_type, importance=None):
    """`importance` has an F32 for each column."""
    weights = np.ascontiguousarray(weights, np.float32)
    out = np.zeros(weights.size // block_type.values * block_type.nbytes, np.uint8)
    columns, figures = (weights.size, None) if importance is None else (importance.size, importance.ctypes)
    first, rows, columns = map(ctypes.c_int64, (0, weights.size // columns, columns))
    _library().ggml_quantize_chunk(NUMBERS[block_type], weights.ctypes, out.ctypes, first, rows, columns, figures)
    return out


def decode(data, block_type):
    data = np.frombuffer(data, np.uint8)
    out = np.zeros(data.size // block_type.nbytes * block_type.values, np.float32)
    function = getattr(_library(), "dequantize_row_" + block_type.name.lower().replace("_k", "_K"))
    function(data.ctypes, out.ctypes, ctypes.c_int64(out.size))
    return out
