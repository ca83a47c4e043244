"""The search for scales, where codes, scales and offsets are tensors of their own."""

import ml_dtypes
import numpy as np
import pytest

from support import FLOATS
from support.gguf_blocks import distributions
from support.mlx_codes import affine_values, rounded_as_mlx_does
from support.nodes import Collecting, Leaves, NodeContract, run
from weightcast import DType, Tensor
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import Grid, Method
from weightcast.formats.ops.quantization.importance import Importance
from weightcast.formats.ops.quantization.quantize import nvfp4_global_scale, quantized
from weightcast.formats.ops.quantization.search import groups
from weightcast.formats.ops.quantization.search.nodes import Weights
from weightcast.formats.ops.quantization.search.parts import NVFP4_TOP_SCALE, searched_affine, searched_grid

ROWS, COLUMNS = 19, 384
WEIGHTS = distributions(ROWS * COLUMNS)["heavy tails"].reshape(ROWS, COLUMNS)
FIGURES = np.exp(2 * np.random.RandomState(3).standard_normal(COLUMNS)).astype(np.float32)
WIDTHS = {Method.FP8: COLUMNS, Method.INT8: COLUMNS, Method.UINT8: 128, Method.UINT4: 8, Method.UINT4_ASYMMETRIC: 128}
WIDTHS |= {Method.NVFP4: 16, Method.MXFP4: 32}
every_dtype = pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])


def given(leaves, dtype, weights=WEIGHTS):
    values = leaves.values(weights.astype(FLOATS[dtype]))
    return Weights(values, DType(dtype), weights.shape, Importance(leaves.values(FIGURES[: weights.shape[-1]])))


def run_together(parts, **options):
    """The bytes of each part, and the distortion of the first."""
    tensors = [Tensor(str(number), DType.U8, (each.size,), (1,), each) for number, each in enumerate(parts)]
    findings = Pipeline.of(**{"threads": 1} | options).run(tensors, consumer := Collecting())
    ends = np.cumsum([each.size for each in parts])
    return np.split(np.frombuffer(bytes(consumer.data), np.uint8), ends[:-1]), findings.get("0", Distortion)


def values_of(grid, codes, scales, zeros=None, overall=1):
    """By the formulas of compressed-tensors."""
    if grid.method.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=1)
    kinds = {Method.FP8: ml_dtypes.float8_e4m3fn, Method.INT8: np.int8}
    kinds |= dict.fromkeys((Method.NVFP4, Method.MXFP4), ml_dtypes.float4_e2m1fn)
    levels = codes.view(kinds.get(grid.method, np.uint8)).astype(float).reshape(-1, grid.across, grid.width)
    if zeros is not None:
        words = zeros.view("<u4").reshape(-1, 1, grid.across) >> np.arange(0, 32, 4)[:, None] & 15
        levels -= words.reshape(-1, grid.across, 1)[: len(levels)]
    elif grid.method not in kinds:
        levels -= 2 ** (grid.method.bits - 1)
    scales = 2.0 ** (scales - 127.0) if grid.method is Method.MXFP4 else scales.view(grid.scale_dtype.to_numpy())
    assert (scales > 0).all()
    return (levels * scales.astype(float).reshape(-1, grid.across, 1) / overall).reshape(-1, grid.columns)


def weighted_error(found, dtype):
    return (np.square(found.reshape(WEIGHTS.shape) - WEIGHTS.astype(FLOATS[dtype]).astype(float)) * FIGURES).sum()


class TestContract(NodeContract):
    @pytest.fixture(params=[0, 2])
    def case(self, request):
        def part(leaves):
            return searched_affine(given(leaves, "BF16", WEIGHTS[:, :64]), 3, 32, "layer")[request.param]

        wanted = np.frombuffer(run(part(Leaves()))[0], np.uint8)
        return lambda leaves: (part(leaves), wanted)


@every_dtype
@pytest.mark.parametrize("method", WIDTHS, ids=lambda method: method.name)
def test_each_scheme_errs_less_than_its_usual_rounding_and_reports_its_error(method, dtype):
    weights, grid = given(Leaves(), dtype), Grid(method, DType(dtype), COLUMNS, 1, WIDTHS[method])
    ours = usual = None
    if method is Method.NVFP4:
        ours, usual = (nvfp4_global_scale([weights[:2]], "layer", top) for top in (NVFP4_TOP_SCALE, None))
    overall = [np.frombuffer(run(each)[0], np.float32) if each else 1 for each in (ours, usual)]
    parts, distortion = run_together(searched_grid(weights, grid, "layer", ours))
    found = values_of(grid, *parts, overall=overall[0])
    rounded = run_together(quantized(weights.values, grid, "layer", usual))
    # A whole row in 8 bits, or a power of two, leaves little choice.
    most = 0.98 if method in (Method.INT8, Method.MXFP4) else 0.9
    assert weighted_error(found, dtype) < most * weighted_error(values_of(grid, *rounded[0], overall=overall[1]), dtype)
    exact = WEIGHTS.astype(FLOATS[dtype]).astype(float)
    assert distortion.relative_rms == pytest.approx(np.linalg.norm(found - exact) / np.linalg.norm(exact), rel=1e-3)


@every_dtype
@pytest.mark.parametrize(("bits", "width"), [(3, 128), (4, 64), (5, 32), (6, 64), (8, 64)])
def test_affine_codes_err_far_less_than_those_of_mlx(bits, width, dtype):
    (codes, *grids), _ = run_together(searched_affine(given(Leaves(), dtype), bits, width, "layer"))
    found = affine_values(codes, *(each.view(FLOATS[dtype]) for each in grids), bits)
    theirs = rounded_as_mlx_does(WEIGHTS.astype(FLOATS[dtype]), bits, width)
    assert weighted_error(found, dtype) < 0.7 * weighted_error(theirs, dtype)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_the_parts_are_searched_once_and_are_the_same_in_any_order(order, monkeypatch):
    grid = Grid(Method.UINT4_ASYMMETRIC, DType.BF16, COLUMNS, 1, 128)
    alone = [run(each)[0] for each in searched_grid(given(Leaves(), "BF16"), grid, "layer")]
    searched, search = [], groups.search

    def counting(values, *arguments):
        searched.append(values.size)
        return search(values, *arguments)

    monkeypatch.setattr(groups, "search", counting)
    parts = searched_grid(given(Leaves(), "BF16"), grid, "layer")
    found, _ = run_together([parts[number] for number in order], chunk_bytes=1000)
    assert [each.tobytes() for each in found] == [alone[number] for number in order]
    assert sum(searched) == WEIGHTS.size


def test_a_row_of_any_length_and_one_of_zeros_get_a_scale():
    weights, grid = WEIGHTS[:, :37].copy(), Grid(Method.INT8, DType.F32, 37, 1, 37)
    weights[5] = 0
    parts, _ = run_together(searched_grid(given(Leaves(), "F32", weights), grid, "layer"))
    np.testing.assert_allclose(values_of(grid, *parts), weights, atol=np.abs(weights).max() / 100)


@pytest.mark.parametrize(("value", "faults"), [(np.nan, (True, False)), (40000, (False, True))])
def test_a_weight_that_would_not_come_back_is_reported(value, faults):
    weights = WEIGHTS.copy()
    weights[17, 3] = value
    assert run_together(searched_affine(given(Leaves(), "F16", weights), 4, 64, "layer"))[1][2:] == faults
