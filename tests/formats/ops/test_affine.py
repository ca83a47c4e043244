"""MLX's affine codes, and the nodes that share their scales through the scratch file."""

from contextlib import closing

import numpy as np
import pytest

from support import LABELS
from support.mlx_codes import affine_values, rounded_as_mlx_does
from support.nodes import Collecting, Leaves, NodeContract, run
from support.quantizing import BF16, weights
from weightcast import DType, DTypeConverter, Tensor
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.ops.quantization import affine as affine_module
from weightcast.formats.ops.quantization.affine import affine
from weightcast.formats.ops.quantization.affine_grid import AffineGrid
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.streaming.read_pass import Scratch

TYPES = [BF16, np.float16, np.float32]


def nodes(leaves, weight, bits, width=64):
    grid = AffineGrid(DType(LABELS[weight.dtype]), weight.shape[1], width, bits)
    return affine(leaves.values(weight), grid, "x", DTypeConverter())


def parts_of(weight, bits, width=64):
    codes, *grids = (run(each)[0] for each in nodes(Leaves(), weight, bits, width))
    return np.frombuffer(codes, np.uint32), *(np.frombuffer(each, weight.dtype) for each in grids)


def restored(weight, bits, width=64):
    return affine_values(*parts_of(weight, bits, width), bits).reshape(weight.shape)


def rms(values):
    return np.sqrt(np.square(values.astype(np.float64)).mean())


def distortion(weight, bits, **tuning):
    codes = nodes(Leaves(), weight, bits)[0]
    return (
        Pipeline.of(**tuning)
        .run([Tensor("t", DType.U8, (codes.size,), (1,), codes)], Collecting())
        .get("t", Distortion)
    )


class TestAffineNodes(NodeContract):
    @pytest.fixture(params=[(4, 0), (3, 2)], ids=str)
    def case(self, request):
        (bits, part), weight = request.param, weights(19, 64)
        expected = parts_of(weight, bits)[part]
        return lambda leaves: (nodes(leaves, weight, bits)[part], expected)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("bits", "width"), [(3, 64), (4, 32), (4, 64), (4, 128), (5, 32), (6, 128), (8, 64)])
def test_the_error_is_less_than_that_of_mlxs_rounding_and_is_reported(dtype, bits, width):
    weight = (np.random.default_rng(0).standard_t(8, (67, 512)) / 50).astype(dtype)
    error = rms(restored(weight, bits, width) - weight)
    assert error < rms(rounded_as_mlx_does(weight, bits, width) - weight)
    if width == 64:
        assert distortion(weight, bits).relative_rms == pytest.approx(error / rms(weight), rel=1e-2)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("bits", [4, 5])
def test_every_kernel_gives_the_same_bytes_and_error(monkeypatch, dtype, bits):
    weight, results = weights(27, 256, dtype, powers=(-9, 3)), set()
    weight[3], weight[4, :64], weight[5] = 0, -0.0, np.abs(weight[5])
    for kernel in DTypeConverter.kernels():
        monkeypatch.setenv("WEIGHTCAST_KERNEL", kernel)
        for tuning in ({}, {"chunk_bytes": 4096, "threads": 3}):
            results.add((*(each.tobytes() for each in parts_of(weight, bits)), distortion(weight, bits, **tuning)))
    assert len(results) == 1


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_come_back_as_zeros(dtype, bits):
    assert not restored(np.zeros((3, 64), dtype), bits).any()


@pytest.mark.parametrize("dtype", TYPES)
def test_equal_weights_come_back_exactly(dtype):
    weight = np.repeat(np.array([[0], [1], [-0.375], [2**-12]], dtype), 128, axis=1)
    assert (restored(weight, 8) == weight).all()


@pytest.mark.parametrize("offset", [-1, 1])
@pytest.mark.parametrize("bits", [3, 5])
def test_no_level_is_wasted_on_a_group_of_one_sign(bits, offset):
    weight = (np.random.default_rng(0).uniform(-0.1, 0.1, (8, 128)) + offset).astype(np.float16)
    assert np.abs(restored(weight, bits) - weight).max() < 0.11 / (2**bits - 1)


@pytest.mark.parametrize("bits", [4, 6])
@pytest.mark.parametrize(("value", "is_finite"), [(np.nan, False), (-np.inf, False), (40000, True)])
def test_what_cannot_be_quantized_is_found(bits, value, is_finite):
    weight = weights(9, 64, np.float16)
    weight[8, 5] = value
    found = distortion(weight, bits)
    assert found.is_not_finite != is_finite
    assert found.is_not_finite or found.is_too_large


@pytest.mark.parametrize("threads", [1, 3])
def test_scales_and_biases_are_not_computed_again_after_the_codes(monkeypatch, threads):
    weight, sizes, rounding = weights(40, 128), [], affine_module.round_to_nibbles
    expected, parts = parts_of(weight, 4), nodes(Leaves(), weight, 4)
    monkeypatch.setattr(
        affine_module, "round_to_nibbles", lambda *given: sizes.append(len(given[1])) or rounding(*given)
    )
    pipeline = Pipeline.of(chunk_bytes=4096, threads=threads)
    with closing(Scratch()) as scratch:
        for values, array in zip(parts, expected, strict=True):
            pipeline.run(
                [Tensor("t", DType.U8, (values.size,), (1,), values)], collected := Collecting(), scratch=scratch
            )
            assert collected.data == array.tobytes()
    assert sum(sizes) == weight.nbytes
