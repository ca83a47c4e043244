import json
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightcast
from support import FLOATS, GOLDEN, flip_bit, normal, run
from support import torch_files as pt
from support.plain_files import save_safetensors


@pytest.fixture
def compare(tmp_path):
    def compare(a, b, **options):
        sides = [
            save_safetensors(tmp_path / name, side if isinstance(side, dict) else {"w": side})
            for name, side in (("a", a), ("b", b))
        ]
        return weightcast.diff(*sides, **options)

    return compare


@pytest.mark.parametrize("position", [0, 255, 256, 32_767, 32_768, 59_999])
@pytest.mark.parametrize("chunk_bytes", [16, 1024, 1 << 20])
def test_one_changed_element_of_a_strided_tensor_is_caught_and_located(tmp_path, position, chunk_bytes):
    stored = normal(200, 300)
    changed = stored.T.copy()
    changed.flat[position] = np.nextafter(changed.flat[position], np.float32(9))
    a = pt.save(tmp_path / "a.pt", {"w": pt.view(pt.Storage(stored.reshape(-1)), 0, (300, 200), (1, 300))})
    report = weightcast.diff(a, save_safetensors(tmp_path / "b", {"w": changed}), chunk_bytes=chunk_bytes)
    [tensor] = report.tensors
    assert report.equal is False
    assert tensor.failing == 1
    assert tensor.max_abs_index == divmod(position, 200)


@given(
    types=st.tuples(*[st.sampled_from(list(FLOATS.values()))] * 2),
    atol=st.sampled_from([0, 1e-3, 0.1]),
    rtol=st.sampled_from([0, 1e-3, 0.1]),
    chunk_bytes=st.sampled_from([1, 100, 9999]),
)
def test_tolerances_and_errors_agree_with_numpy(compare, types, atol, rtol, chunk_bytes):
    a, b = normal(13, 7).astype(types[0]), (normal(13, 7) * 1.05).astype(types[1])
    [found] = compare(a, b, atol=atol, rtol=rtol, chunk_bytes=chunk_bytes).tensors
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(abs(a - b) / abs(a), posinf=np.inf)
    assert found.failing == np.count_nonzero(~np.isclose(b, a, atol=atol, rtol=rtol))
    assert found.max_abs_error == abs(a - b).max()
    assert found.max_abs_index == divmod(abs(a - b).argmax(), 7)
    assert found.max_rel_error == ratios.max()
    assert found.max_rel_index == divmod(ratios.argmax(), 7)


def test_nan_equals_only_nan_and_infinity_only_itself(compare):
    a = np.float32([np.nan, np.inf, -0.0, np.nan, 1, np.inf, np.inf])
    b = np.float16([-np.nan, np.inf, 0.0, 1, np.nan, -np.inf, 65504])
    report = compare(a, b, atol=1e9, rtol=1e9)
    assert report.tensors[0].failing == 4
    assert report.tensors[0].max_abs_error == math.inf
    assert report.tensors[0].max_abs_index == (3,)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["tensors"][0]["max_abs_error"] == "inf"


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.int64([2**62 + 1]), np.int64([2**62]), 1),
        (np.int64([-1]), np.uint64([2**64 - 1]), 2**64),
        (np.int64([2**53 + 1]), np.float64([2**53]), 1),
        (np.uint64([2**63]), np.float32([2**63]), 0),
        (np.array([True]), np.int8([1]), 0),
        (np.complex64([3 + 4j]), np.float32([0]), 5),
    ],
)
def test_integers_compare_exactly_at_any_size(compare, a, b, error):
    report = compare(a, b)
    assert report.tensors[0].max_abs_error == error
    assert report.equal == (error == 0)


def test_integers_get_no_tolerance(compare):
    assert not compare(np.int32([1000]), np.int32([1001]), atol=5, rtol=0.5).equal


def test_names_shapes_and_order(compare):
    a = {
        "gone": normal(1),
        "flat": normal(6),
        "slight": np.float32([1]),
        "gross": np.float32([1]),
        "retyped": np.float32([2]),
    }
    b = {
        "new": normal(1),
        "flat": normal(2, 3),
        "slight": np.float32([2]),
        "gross": np.float32([9]),
        "retyped": np.float16([2]),
    }
    report = compare(a, b)
    assert report.missing == ("gone",)
    assert report.extra == ("new",)
    assert [each.name for each in report.shape_changes] == ["flat"]
    assert [(each.name, each.failing) for each in report.tensors] == [("gross", 1), ("slight", 1), ("retyped", 0)]
    assert compare(a, b, include="retyped", ignore_extra=True).equal
    assert compare({"module.w": normal(2), "x": normal(1)}, normal(2), exclude="x", strip_prefix="module.").equal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_name_beats_a_dtype_which_beats_the_options_and_the_defaults(tmp_path, compare, encoding):
    text = (
        '[defaults]\natol = 1\nrtol = 1\n[dtype.bfloat16]\nrtol = 3\n[name."*.LN_é"]\nrtol = 4\n[name.typo]\natol = 0\n'
    )
    (tmp_path / "t.toml").write_text(text, encoding=encoding, newline="\r\n")
    a = dict.fromkeys(("plain", "narrow", "h.ln_é"), normal(1))
    b = a | dict.fromkeys(("narrow", "h.ln_é"), normal(1, dtype=ml_dtypes.bfloat16))
    report = compare(a, b, rtol=2, tolerances=tmp_path / "t.toml")
    assert {each.name: (each.atol, each.rtol) for each in report.tensors} == {
        "plain": (1, 2),
        "narrow": (1, 3),
        "h.ln_é": (1, 4),
    }
    assert report.warnings == ("The tolerance pattern 'typo' matches no tensor.",)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("[defaults]\natoll = 1", r"\[defaults\] has the unknown key 'atoll'\nDid you mean 'atol'"),
        ('[dtype.f16]\nrtol = "1e-3"', r"rtol in \[dtype.'f16'\] must be a number"),
        ("[dtype.f17]\nrtol = 1", r"\[dtype.f17\] names no dtype"),
        ('[name."a*"]\natol = -1', r"atol in \[name.'a\*'\] must be finite"),
        ("[defaults]\natol = true", r"atol in \[defaults\] must be a number"),
        ("\natol = = 1", "not valid TOML.*line 2"),
    ],
)
def test_mistakes_in_the_file_name_their_place(tmp_path, compare, text, place):
    (tmp_path / "t.toml").write_text(text)
    with pytest.raises(weightcast.OptionError, match=rf"t\.toml: .*{place}"):
        compare(normal(1), normal(1), tolerances=tmp_path / "t.toml")


def test_the_exit_status_tells_equal_from_different_from_unreadable(tmp_path):
    weightcast.convert(GOLDEN / "model.pt", out := tmp_path / "out.zt", dtype="bf16")
    assert run("diff", GOLDEN / "model.pt", out, "--rtol", "0.004").returncode == 0
    different = run("diff", GOLDEN / "model.pt", out)
    assert different.returncode == 1
    assert "Different: 10 tensors compared; 9 with other values." in different.stdout
    flip_bit(out, 4096)
    result = run("diff", GOLDEN / "model.pt", out)
    assert result.returncode == 2
    assert "out.zt: tensor 'embed.weight': XXH3" in result.stderr
