"""Floats turned into GGUF's blocks by the search for scales."""

import subprocess
import sys

import numpy as np
import pytest

from support import FLOATS, LABELS
from support.gguf_blocks import distributions, exact_values, hard_weights
from support.nodes import Collecting, Leaves, NodeContract
from weightcast import DType, Tensor
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.dtypes.blocks import DECODABLE, ENCODABLE, IQ4_XS, MXFP4, Q2_K, Q4_0, Q4_K, Q5_1
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.gguf_blocks import encoded
from weightcast.formats.ops.quantization.importance import UNKNOWN, Importance
from weightcast.formats.ops.quantization.search import samples
from weightcast.formats.ops.quantization.search.nodes import Weights, searched_blocks
from weightcast.formats.ops.quantization.search.recipes import BLOCKS

every_type = pytest.mark.parametrize("block_type", DECODABLE, ids=str)
WEIGHTS = distributions(3 * 8 * 768)["heavy tails"].reshape(3, 8, 768)
FIGURES = np.exp(2 * np.random.RandomState(3).standard_normal((3, 768))).astype(np.float32)


def node(leaves, weights, block_type, figures=None):
    importance = UNKNOWN if figures is None else Importance(leaves.values(figures))
    given = Weights(leaves.values(weights), DType(LABELS[weights.dtype]), weights.shape, importance)
    return searched_blocks(given, block_type)


def run(values, chunk_bytes=1 << 20, threads=1):
    consumer, pipeline = Collecting(), Pipeline.of(threads=threads, chunk_bytes=chunk_bytes)
    findings = pipeline.run([Tensor("t", DType.U8, (values.size,), (1,), values)], consumer)
    return bytes(consumer.data), findings.get("t", Distortion)


def restored(weights, block_type, figures=None):
    return exact_values(run(node(Leaves(), weights, block_type, figures))[0], block_type).reshape(weights.shape)


class TestContract(NodeContract):
    @pytest.fixture
    def case(self):
        weights = WEIGHTS[:, :3].astype(FLOATS["BF16"])
        wanted = np.frombuffer(run(node(Leaves(), weights, Q2_K, FIGURES))[0], np.uint8)
        return lambda leaves: (node(leaves, weights, Q2_K, FIGURES), wanted)


@every_type
def test_the_blocks_decode_to_what_a_sample_foretells(block_type):
    foretold = samples.restored(WEIGHTS[0], BLOCKS[block_type], FIGURES[0])
    np.testing.assert_allclose(restored(WEIGHTS[0], block_type, FIGURES[:1]), foretold, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("block_type", ENCODABLE, ids=str)
def test_the_weighted_error_is_far_below_that_of_the_usual_rounding(block_type):
    usual = exact_values(run(encoded(Leaves().values(WEIGHTS), DType.F32, block_type))[0], block_type)
    errors = (
        np.square(each.reshape(WEIGHTS.shape) - WEIGHTS) for each in (restored(WEIGHTS, block_type, FIGURES), usual)
    )
    ours, theirs = ((each * FIGURES[:, None]).sum() for each in errors)
    assert ours < 0.7 * theirs


@pytest.mark.parametrize("block_type", [Q4_0, Q4_K], ids=str)
def test_each_matrix_of_a_stack_is_weighed_by_its_own_figures(block_type):
    apart = b"".join(run(node(Leaves(), WEIGHTS[each], block_type, FIGURES[each]))[0] for each in range(3))
    assert run(node(Leaves(), WEIGHTS, block_type, FIGURES), chunk_bytes=999)[0] == apart


@every_type
def test_the_distortion_is_that_of_the_decoded_values_however_they_are_cut(block_type):
    weights = hard_weights()[: 120 * 256].reshape(-1, 256)
    data, found = run(node(Leaves(), weights, block_type))
    errors = exact_values(data, block_type) - weights.ravel().astype(np.float64)
    assert found.relative_rms == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(weights.astype(float)), rel=1e-4)
    assert run(node(Leaves(), weights, block_type), chunk_bytes=700, threads=3) == (data, found)


@every_type
@pytest.mark.parametrize("figures", [0, 1e-40, 3e38])
def test_figures_that_are_all_alike_count_alike_whatever_their_size(block_type, figures):
    wanted = restored(WEIGHTS[0, :2], block_type, np.ones(768, np.float32))
    got = restored(WEIGHTS[0, :2], block_type, np.full(768, figures, np.float32))
    assert np.square(got - WEIGHTS[0, :2]).sum() == pytest.approx(np.square(wanted - WEIGHTS[0, :2]).sum(), rel=0.01)


@every_type
def test_one_column_that_outweighs_all_others_does_not_ruin_them(block_type):
    figures = np.where(np.arange(768) % 32 == 5, 1e12, 1).astype(np.float32)
    error = np.square(restored(WEIGHTS[0], block_type, figures) - WEIGHTS[0]).sum()
    assert error < 16 * np.square(restored(WEIGHTS[0], block_type) - WEIGHTS[0]).sum()


@every_type
@pytest.mark.parametrize("value", [0, 1, -0.375])
def test_a_constant_comes_back(block_type, value):
    weights = np.full((1, 256), value, np.float32)
    np.testing.assert_allclose(restored(weights, block_type), weights, rtol=2e-3)


@pytest.mark.parametrize("block_type", [Q5_1, IQ4_XS, MXFP4], ids=str)
@pytest.mark.parametrize(
    ("value", "faults"), [(np.nan, (True, False)), (-np.inf, (True, False)), (1e38, (False, True))]
)
def test_a_weight_that_no_block_can_hold_is_reported(block_type, value, faults):
    weights = WEIGHTS[0].copy()
    weights[3, 77] = value
    assert run(node(Leaves(), weights, block_type))[1][2:] == faults
    assert samples.weighted_error(weights, BLOCKS[block_type]) == np.inf


@every_type
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_weight_that_is_not_reported_comes_back(block_type, sign):
    weights = WEIGHTS[0, :1].copy()
    weights[0, 77] = sign * BLOCKS[block_type].largest
    assert restored(weights, block_type)[0, 77] == pytest.approx(weights[0, 77], rel=0.02)


def test_a_tensor_without_values_encodes_to_nothing():
    assert run(node(Leaves(), np.zeros((0, 256), np.float32), Q2_K))[0] == b""


def test_planning_imports_neither_numba_nor_numpy():
    code = "import sys, weightcast.formats.ops.quantization.search.nodes; print({'numba', 'numpy'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
