"""The kernels that quantize, built for 64-bit Arm and run under qemu-user."""

import subprocess

import numpy as np
import pytest

from support import FLOATS
from support.arm import build_for_arm
from support.quantizing import SCHEMES, weights
from weightcast import DType
from weightcast.formats.ops.quantization import portable_quantize as portable
from weightcast.formats.ops.quantization.grid import QuantizedPart
from weightcast.transforms.quantization.presets import PRESETS


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_for_arm(tmp_path_factory, "quantizing_driver.c", "quantizing.c")


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantizing_gives_the_portable_bytes_and_error(program, scheme, dtype):
    weight = weights(139, 384, FLOATS[dtype], powers=(-9, 3) if dtype == "F16" else (-44, 3))
    grid, overall = PRESETS[scheme].grid(DType(dtype), 384), np.float32(0.75)
    for part in QuantizedPart if scheme == "w4a16_asym" else (QuantizedPart.CODES, QuantizedPart.SCALES):
        out = memoryview(bytearray(grid.nbytes(part, len(weight))))
        sums = memoryview(bytearray(16 * -(-len(weight) // grid.band_rows) if part is QuantizedPart.CODES else 0))
        largest = portable.quantize_rows(out, sums, memoryview(weight.tobytes()), grid, part, overall.tobytes())
        job = [*FLOATS].index(dtype), int(grid.method), int(part), grid.columns, grid.height, grid.width, overall
        command = ["qemu-aarch64", program, *map(str, job)]
        result = subprocess.run(command, input=weight.tobytes(), capture_output=True, check=True)
        assert result.stdout == bytes(out) + bytes(sums)
        assert list(map(float.fromhex, result.stderr.decode().split())) == [largest, largest]
