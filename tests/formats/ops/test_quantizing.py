"""The kernels that quantize, and their nodes."""

import struct

import numpy as np
import pytest

from support import LABELS
from support.nodes import Collecting, Leaves, NodeContract, run
from support.quantizing import BF16, SCHEMES, reference, weights
from weightcast import DType, DTypeConverter, Tensor
from weightcast.engine.pipeline import Pipeline
from weightcast.formats import native
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import QuantizedPart
from weightcast.formats.ops.quantization.quantize import nvfp4_global_scale, quantized
from weightcast.formats.streaming.values import Constant
from weightcast.transforms.quantization.presets import PRESETS

PARTS = {"": QuantizedPart.CODES, "_packed": QuantizedPart.CODES, "_zero_point": QuantizedPart.ZERO_POINTS}
PARTS |= {"_scale": QuantizedPart.SCALES, "_scale_inv": QuantizedPart.SCALES}
TYPES = [BF16, np.float16, np.float32]


@pytest.fixture(params=["fastest", "c", "portable"])
def any_kernel(request, monkeypatch):
    if request.param != "fastest" and (native.BUILT or request.param == "portable"):
        monkeypatch.setenv("WEIGHTCAST_KERNEL", request.param)


def node(leaves, scheme, weight, suffix, group_size=None):
    preset, dtype = PRESETS[scheme], DType(LABELS[weight.dtype])
    grid = preset._replace(width=group_size or preset.width).grid(dtype, weight.shape[1])
    overall = nvfp4_global_scale([(leaves.values(weight), dtype)], "x") if scheme == "nvfp4a16" else None
    return overall if suffix == "_global_scale" else quantized(leaves.values(weight), grid, "x", overall)[PARTS[suffix]]


def distortion(scheme, weight, **tuning):
    values = node(Leaves(), scheme, weight, "")
    tensor = Tensor("t", DType.U8, (values.size,), (1,), values)
    return Pipeline.of(**tuning).run([tensor], Collecting()).get("t", Distortion)


def assert_as_the_reference(scheme, weight, group_size=None):
    for suffix, expected in reference(scheme, weight, group_size=group_size or 128).tensors.items():
        if suffix != "_shape":
            assert run(node(Leaves(), scheme, weight, suffix, group_size))[0] == expected.tobytes(), suffix


class TestQuantizedNodes(NodeContract):
    @pytest.fixture(
        params=[
            *((scheme, "_packed" if "a16" in scheme else "") for scheme in SCHEMES),
            *(("fp8_dynamic", "_scale"), ("fp8_deepseek", "_scale_inv"), ("mxfp4a16", "_scale")),
            *(("w4a16_asym", "_zero_point"), ("nvfp4a16", "_scale"), ("nvfp4a16", "_global_scale")),
        ],
        ids="".join,
    )
    def case(self, request):
        scheme, suffix = request.param
        weight = weights(131 if PRESETS[scheme].height > 1 else 19, 128)
        return lambda leaves: (node(leaves, scheme, weight, suffix), reference(scheme, weight).tensors[suffix])


def narrowed(leaves, array):
    return cast(leaves.values(array), DType.F32, DType.F16, DTypeConverter("saturate"))


class TestUnreported(NodeContract):
    @pytest.fixture
    def case(self):
        array = weights(9, 30, np.float32, powers=(-12, 0))
        return lambda leaves: (unreported(narrowed(leaves, array)), array.astype(np.float16))

    def test_it_hides_the_losses_of_its_input(self):
        values = narrowed(Leaves(), np.array([1e9, 1e-12], np.float32))
        assert run(values)[1].overflowed == 1
        assert run(unreported(values))[1] is None


def test_a_stored_shape_is_two_integers_and_is_never_tied_to_another_layers():
    assert (
        run(Constant(struct.pack("<2q", 3, 1 << 40), "a"), chunk_bytes=5)[0] == np.array([3, 1 << 40], "<i8").tobytes()
    )
    assert Constant(b"shape", "a") != Constant(b"shape", "b")


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
class TestArithmetic:
    def test_it_gives_the_references_bits_from_subnormals_to_the_largest_weights(self, scheme, dtype):
        ranges = [(-9, -4), (-8, -2.5), (-3, 3.7)] if dtype is np.float16 else [(-46, -36), (-9, 1), (20, 37)]
        for seed, powers in enumerate(ranges):
            assert_as_the_reference(scheme, weights(139, 384, dtype, seed, powers))

    def test_it_rounds_ties_as_the_reference_does(self, scheme, dtype):
        # The largest weight makes each scale 1, so the quotients are these values, which include every kind of tie.
        top = {"fp8": 448, "w8a": 127.5, "w4a": 7.5}.get(scheme[:3], 6)
        values = np.arange(1 << 16, dtype=np.uint16).view(BF16 if dtype is BF16 else np.float16)
        with np.errstate(invalid="ignore"):
            values = np.resize(values[np.abs(values) <= top], (3328, 15)).astype(dtype)
        assert_as_the_reference(scheme, np.pad(values, ((0, 0), (1, 0)), constant_values=top).reshape(-1, 128))

    def test_the_error_is_that_of_the_codes_times_their_scales(self, scheme, dtype):
        for powers in [(-3, 0)] if dtype is np.float16 else [(-3, 0), (-33, -30), (30, 33)]:
            weight = weights(139, 256, dtype, powers=powers)
            exact = weight.astype("f8")
            expected = np.linalg.norm(reference(scheme, weight).restored - exact) / np.linalg.norm(exact)
            assert distortion(scheme, weight).relative_rms == pytest.approx(expected, rel=1e-5)

    def test_weights_that_cannot_be_quantized_are_found(self, scheme, dtype):
        large = 2.0**15 if dtype is np.float16 else 2.0**127
        for value in (np.nan, np.inf, -np.inf, -large):
            weight = weights(139, 128, dtype)
            weight[138, 127] = value
            found = distortion(scheme, weight)
            assert found.is_too_large
            assert found.is_not_finite == (value != -large)


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("scheme", ["w8a16", "w4a16", "w4a16_asym"])
@pytest.mark.parametrize("group_size", [8, 16, 24, 32, 64, 264])
def test_any_group_size_gives_the_references_bits(scheme, dtype, group_size):
    assert_as_the_reference(scheme, weights(21, 5 * group_size, dtype), group_size)


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("columns", [1, 7, 255, 257, 1001])
def test_a_row_of_any_length_has_one_scale(columns):
    for scheme in ("fp8_dynamic", "w8a8"):
        assert_as_the_reference(scheme, weights(11, columns))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_error_is_the_same_for_any_kernel_chunk_size_and_thread_count(scheme, monkeypatch):
    weight = weights(531, 384)
    found = {distortion(scheme, weight, chunk_bytes=size, threads=count) for size, count in [(1, 3), (20_000, 2)]}
    for kernel in DTypeConverter.kernels():
        monkeypatch.setenv("WEIGHTCAST_KERNEL", kernel)
        found.add(distortion(scheme, weight, threads=1))
    assert len(found) == 1


def test_a_tensor_of_zeros_has_no_error():
    assert distortion("w4a16", np.zeros((8, 128), BF16)).relative_rms == 0


def test_one_large_matrix_is_cut_into_many_pieces_for_the_threads():
    weight = np.zeros((4096, 1024), BF16)
    for scheme, suffix in (("fp8_block", ""), ("fp8_dynamic", "_scale"), ("w4a16_asym", "_zero_point")):
        values, steps = node(Leaves(), scheme, weight, suffix), []
        pipeline = Pipeline.of(threads=2, progress=lambda done, total: steps.append(done))  # noqa: B023
        pipeline.run([Tensor("t", DType.U8, (values.size,), (1,), values)], Collecting())
        # A piece takes at most four chunks of input.
        assert len(steps) >= weight.nbytes // (4 * pipeline.chunk_bytes)


@pytest.mark.skipif(not native.BUILT, reason="without a compiler there are no C kernels")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": 0}, "no such type"),
        ({"method": 8}, "no such type or method"),
        ({"part": 2}, "no such part"),
        ({"width": 3}, "groups don't fit"),
        ({"width": 0}, "groups don't fit"),
        ({"height": 0}, "groups don't fit"),
        ({"method": 4, "columns": 1, "width": 1}, "groups don't fit"),
        ({"columns": 0}, "whole rows"),
        ({"columns": -4}, "whole rows"),
        ({"data": bytes(12)}, "whole rows"),
        ({"out": bytearray(7)}, "buffers don't match"),
        ({"sums": bytearray(8)}, "buffers don't match"),
        ({"method": 6}, "global scale"),
        ({"global_scale": struct.pack("f", 1)}, "global scale"),
    ],
)
def test_arguments_that_reach_outside_a_buffer_are_refused(change, cause):
    sound = {"out": bytearray(8), "sums": bytearray(16), "data": bytes(16), "dtype": 3, "method": 0, "part": 0}
    sound |= {"columns": 4, "height": 1, "width": 4, "global_scale": b"", "vector": True}
    assert native.kernels.quantize_rows(*sound.values()) == 0
    with pytest.raises(ValueError, match=cause):
        native.kernels.quantize_rows(*(sound | change).values())
