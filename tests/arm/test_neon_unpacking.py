"""The kernel that unpacks quantized weights, built for 64-bit Arm and run under qemu-user."""

import io
import struct
import subprocess

import pytest

from support.arm import build_for_arm
from support.unpacking import authoritative, random_call


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_for_arm(tmp_path_factory, "unpacking_driver.c", "unpacking.c", "casts.c")


def encoded(vector, size, arguments):
    *buffers, layout, block, formula, result = arguments
    sizes = [len(each or b"") for each in buffers]
    header = struct.pack("<21q2d3q", vector, size, *sizes, *layout, *block, *formula, *result)
    return header + b"".join(filter(None, buffers))


@pytest.mark.parametrize("vector", [True, False])
def test_it_gives_the_bytes_and_counts_of_numpy(program, vector):
    calls = [random_call(seed) for seed in range(400)]
    data = b"".join(encoded(vector, *call) for call in calls)
    output = io.BytesIO(subprocess.run(["qemu-aarch64", program], input=data, capture_output=True, check=True).stdout)
    for seed, call in enumerate(calls):
        expected, counts = authoritative(*call)
        assert output.read(len(expected)) == expected, seed
        assert struct.unpack("<2Q", output.read(16)) == counts, seed
