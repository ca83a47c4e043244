"""What MLX's affine codes stand for, and how MLX chooses them, in plain numpy."""

import numpy as np


def affine_values(codes, scales, biases, bits):
    """In F64, with a row for each group."""
    stream = np.unpackbits(np.frombuffer(codes.tobytes(), np.uint8), bitorder="little").reshape(scales.size, -1, bits)
    scales, biases = (each.astype(np.float64).reshape(-1, 1) for each in (scales, biases))
    return stream @ 2 ** np.arange(bits) * scales + biases


def rounded_as_mlx_does(weight, bits, width):
    """The larger extreme of a group and zero both get a level. The scale is rounded after the codes are chosen."""
    groups, top = weight.astype(np.float64).reshape(-1, width), 2**bits - 1
    least, most = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    edge = np.where(-least > most, least, most)
    scales = -edge / np.rint(np.abs(edge) * top / (most - least))
    codes = np.clip(np.rint((groups - edge) / scales), 0, top)
    return (codes * scales.astype(weight.dtype).astype(np.float64) + edge).reshape(weight.shape)
