"""The nodes for rows that are too wide, or adapters whose rank is too high, for the usual pieces."""

import numpy as np
import pytest

from support import LABELS, normal
from support.adapters import ordered_product
from support.nodes import Collecting, Leaves, NodeContract, run
from support.quantizing import BF16, reference, weights
from weightcast import DType, DTypeConverter, Tensor
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.ops.merging import low_rank
from weightcast.formats.ops.merging.checks import Spoiled, watched
from weightcast.formats.ops.merging.low_rank import Factors, Updates, multiplied, plus_product
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.quantize import quantized
from weightcast.formats.ops.quantization.wide_blocks import quantized_in_strips
from weightcast.transforms.quantization.presets import PRESETS

SUFFIXES = {"fp8_block": ("", "_scale"), "fp8_deepseek": ("", "_scale_inv")}


def parts(quantize, leaves, scheme, weight):
    return quantize(leaves.values(weight), PRESETS[scheme].grid(DType(LABELS[weight.dtype]), weight.shape[1]), "x")


def finding(values, kind):
    return Pipeline.of().run([Tensor("t", DType.U8, (values.size,), (1,), values)], Collecting()).get("t", kind)


class TestStrips(NodeContract):
    @pytest.fixture(params=[0, 1], ids=["codes", "scales"])
    def case(self, request):
        weight = weights(139, 256)
        expected = reference("fp8_block", weight).tensors[SUFFIXES["fp8_block"][request.param]]
        return lambda leaves: (parts(quantized_in_strips, leaves, "fp8_block", weight)[request.param], expected)


@pytest.mark.parametrize("kernel", ["", "portable"])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("scheme", SUFFIXES)
def test_strips_give_the_codes_and_scales_of_the_reference(scheme, dtype, kernel, monkeypatch):
    if kernel:
        monkeypatch.setenv("WEIGHTCAST_KERNEL", kernel)
    weight = weights(259, 384, dtype)
    weight[:128, :128] = 0
    made = [run(part)[0] for part in parts(quantized_in_strips, Leaves(), scheme, weight)]
    assert made == [reference(scheme, weight).tensors[suffix].tobytes() for suffix in SUFFIXES[scheme]]


def test_strips_report_the_distortion_of_the_matrix_alone():
    weight = normal(200, 256, dtype=BF16)
    ours, usual = (
        finding(parts(way, Leaves(), "fp8_block", weight)[0], Distortion) for way in (quantized_in_strips, quantized)
    )
    assert ours[:2] == pytest.approx(usual[:2], rel=1e-5)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_strips_report_a_weight_that_is_not_finite(value):
    weight = normal(200, 256, dtype=BF16)
    weight[150, 3] = value
    assert finding(parts(quantized_in_strips, Leaves(), "fp8_block", weight)[0], Distortion).is_not_finite


@pytest.fixture
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(low_rank, "_MOST_HELD_BYTES", 0)
    monkeypatch.setattr(low_rank, "_TILE_BYTES", 0)


def factors(leaves, left, right):
    right_values = watched(leaves.values(right), DType.F32)
    return Factors(leaves.values(left), right_values, left.shape[-2], right.shape[-1], right.shape[-2])


@pytest.mark.usefixtures("tiny_tiles")
class TestTiles(NodeContract):
    @pytest.fixture(params=[((), 48, True), ((3,), 37, True), ((2,), 50, False)], ids=["matrix", "stack", "alone"])
    def case(self, request):
        stack, columns, is_added = request.param
        weight = normal(*stack, 5, columns, dtype=BF16)
        left, right = normal(*stack, 5, 3, seed=1), normal(*stack, 3, columns, seed=2)

        def make(leaves):
            if not is_added:
                return multiplied(factors(leaves, left, right), DTypeConverter()), ordered_product(left, right, 1)
            added = plus_product(leaves.values(weight), DType.BF16, factors(leaves, left, right), 0.5, DTypeConverter())
            return added, weight + ordered_product(left, right, 0.5)

        return make


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("column", [0, 36])
def test_every_tile_counts_toward_the_findings(column):
    leaves, right = Leaves(), np.zeros((3, 37), np.float32)

    def merged():
        return plus_product(
            leaves.values(normal(5, 37)), DType.F32, factors(leaves, normal(5, 3), right), 1, DTypeConverter()
        )

    right[1, column] = 1
    assert finding(merged(), Updates).by_adapter[0].is_nonzero
    right = np.where(right, np.float32("nan"), right)
    assert finding(merged(), Spoiled)
