import itertools
import shutil
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import FLOATS
from support.floats import cast_samples
from weightcast import DType, DTypeConverter
from weightcast.formats.dtypes.converter import cast_into

PAIRS = list(itertools.permutations(FLOATS, 2))
PLAIN_NANS = {"F64": 0x7FF8 << 48, "F32": 0x7FC00000, "F16": 0x7E00, "BF16": 0x7FC0, "F8_E4M3": 0x7F, "F8_E5M2": 0x7E}


@cache
def reference(source, target, policy):
    """ml_dtypes for values in range, and the design's rules for the rest."""
    values = cast_samples(source)
    kind = np.dtype(FLOATS[target])
    with np.errstate(all="ignore"):
        exact, result = values.astype(np.float64), values.astype(kind)
        overflows = ~np.isfinite(result) & ~np.isnan(exact) & (result.astype(np.float64) != exact)
        flushed = int(((exact != 0) & (result.astype(np.float64) == 0)).sum())
        if policy == "saturate":
            result[overflows] = np.copysign(float(ml_dtypes.finfo(kind).max), exact[overflows])
        bits = result.view(f"u{kind.itemsize}")
        signs = np.signbit(exact).astype(bits.dtype) << (8 * kind.itemsize - 1)
        bits[np.isnan(result)] = (signs | PLAIN_NANS.get(target, 0x80))[np.isnan(result)]
    return result.tobytes(), int(overflows.sum()), flushed


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_kernel_matches_ml_dtypes_and_counts_what_is_lost(source, target):
    data = cast_samples(source).tobytes()
    for policy, kernel in itertools.product(("ieee", "saturate"), DTypeConverter.kernels()):
        expected, *counts = reference(source, target, policy)
        out = memoryview(bytearray(len(expected)))
        found = cast_into(out, memoryview(data), DType(source), DType(target), kernel, policy == "saturate")
        assert out == expected, (policy, kernel)
        assert list(found) == counts, (policy, kernel)


@pytest.mark.parametrize("target", ["F16", "BF16"])
def test_one_odd_value_among_ordinary_ones_leaves_the_quick_path(target):
    edges = [0x00008000, 0x00008001, 0x33000000, 0x33000001, 0x477FEFFF, 0x477FF000, 0x7F7F7FFF, 0x7F7F8000]
    for bits, kernel in itertools.product([*edges, 0x7F800000, 0x7F800001, 0xFFFFFFFF, 0], DTypeConverter.kernels()):
        values = np.ones(2048, np.float32)
        values.view(np.uint32)[1500] = bits
        results = []
        for name in (kernel, "portable"):
            out = memoryview(bytearray(4096))
            counts = cast_into(out, values.data.cast("B"), DType.F32, DType(target), name, saturate=True)
            results.append((bytes(out), counts))
        assert results[0] == results[1], (hex(bits), kernel)


@pytest.mark.parametrize("kernel", DTypeConverter.kernels())
def test_any_length_at_any_address(kernel):
    values = np.linspace(-3, 3, 1100, dtype=np.float32)
    for count, shift in itertools.product((0, 1, 7, 8, 9, 1023, 1025, 1100), (0, 1, 3)):
        data = memoryview(bytes(shift) + values[:count].tobytes())[shift:]
        assert DTypeConverter(kernel=kernel).convert(data, "f32", "f16") == values[:count].astype(np.float16).tobytes()


@pytest.mark.parametrize("kernel", DTypeConverter.kernels())
def test_f64_is_rounded_once(kernel):
    just_above_a_tie = 1 + Fraction(1, 2**8) + Fraction(1, 2**40)
    result = DTypeConverter(kernel=kernel).convert(np.float64(just_above_a_tie).tobytes(), "f64", "bf16")
    assert result == bytes([0x81, 0x3F])


@pytest.mark.skipif(not shutil.which("cc"), reason="without a compiler there are no C kernels")
def test_the_c_kernels_were_built():
    assert "c" in DTypeConverter.kernels()


def test_the_environment_turns_the_c_kernels_off(monkeypatch):
    monkeypatch.setenv("WEIGHTCAST_KERNEL", "portable")
    assert DTypeConverter.default().kernel == "portable"
    monkeypatch.setenv("WEIGHTCAST_KERNEL", "abacus")
    with pytest.raises(weightcast.OptionError, match="no kernel 'abacus'"):
        DTypeConverter.default()


def test_overflow_is_refused_by_default_but_infinity_is_kept_where_it_exists():
    converter = DTypeConverter.default()
    assert converter.convert(np.float32([np.inf, 65519]).tobytes(), "f32", "f16") == bytes.fromhex("007cff7b")
    for value, target in ((65520, "f16"), (np.inf, "f8_e4m3")):
        with pytest.raises(weightcast.CastOverflowError, match=f"1 value would overflow {target.upper()}"):
            converter.convert(np.float32(value).tobytes(), "f32", target)


def test_the_same_type_is_copied_with_its_nan_payloads():
    assert DTypeConverter.default().convert(bytes.fromhex("0100807f"), "f32", "float") == bytes.fromhex("0100807f")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((b"abc", "f32", "f16"), "3 bytes are not a whole number of F32 values"),
        ((b"abcd", "i32", "f16"), "I32 values can't be cast"),
        ((b"a", "e8m0", "f16"), "F8_E8M0 values can't be cast"),
        ((b"", "x", "f16"), "unknown dtype 'x'"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(weightcast.OptionError, match=cause):
        DTypeConverter.default().convert(*arguments)


@pytest.mark.parametrize(
    ("spelling", "label"),
    [
        ("bf16", "BF16"),
        ("torch.bfloat16", "BF16"),
        ("FP16", "F16"),
        ("Half", "F16"),
        ("float8_e4m3fn", "F8_E4M3"),
        (np.float32, "F32"),
        (np.dtype("complex128"), "C128"),
        (ml_dtypes.float8_e5m2, "F8_E5M2"),
    ],
)
def test_dtypes_parse_from_any_usual_spelling(spelling, label):
    assert DType(spelling) == f"{DType(spelling)}" == label
