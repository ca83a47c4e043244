"""The block types and mixes that need the search for scales."""

import shutil
import sys

import numpy as np
import pytest

import weightcast
from support import GOLDEN
from support.gguf_blocks import distributions
from support.language_models import decoded_arrays_in, metadata_in, save_language_model, types_in, weights
from support.remedies import follow, refusal

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def source(tmp_path):
    return save_language_model(tmp_path / "source")


@pytest.mark.parametrize(
    ("mix", "file_type", "down", "up"),
    [("q2_k", 10, "Q3_K", "Q4_0"), ("q3_k_l", 13, "Q5_K", "Q4_0"), ("iq4_xs", 30, "IQ4_XS", "IQ4_NL")],
)
def test_a_mix_names_itself_and_falls_back_for_short_rows(source, tmp_path, mix, file_type, down, up):
    weightcast.convert(source, output := tmp_path / "out.gguf", quantize=mix, verify=True)
    assert [types_in(output)[f"blk.0.ffn_{name}.weight"] for name in ("down", "up")] == [down, up]
    assert metadata_in(output)["general.file_type"] == file_type


@pytest.mark.parametrize("kind", ["q2_k", "q3_k", "iq4_nl", "iq4_xs", "mxfp4"])
def test_cast_makes_each_type_and_reports_its_error(source, tmp_path, kind):
    report = weightcast.convert(source, output := tmp_path / "out.gguf", cast={DOWN: kind})
    [entry] = [tensor for tensor in report.tensors if tensor.quantized]
    given, found = weights()[DOWN].astype(np.float64), decoded_arrays_in(output)[entry.name]
    assert entry.quantized == kind.upper()
    assert entry.relative_error == pytest.approx(np.linalg.norm(found - given) / np.linalg.norm(given), rel=1e-3)


def test_nan_is_refused_with_a_remedy_that_works(tmp_path):
    arrays = weights()
    arrays[DOWN][3, 5] = np.nan
    command = "convert", save_language_model(tmp_path / "source", arrays), tmp_path / "out.gguf", "--quantize", "iq4_xs"
    assert "NaN" in refusal(*command)
    follow("--keep", *command)
    assert types_in(tmp_path / "out.gguf")["blk.0.ffn_down.weight"] == "BF16"


def test_without_numba_only_the_search_is_refused_and_before_anything_is_read(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(weightcast.UnsupportedError, match="need numba, which is not installed") as caught:
        weightcast.convert(source, tmp_path / "out.gguf", quantize="q3_k_s", dry_run=True)
    assert "pip install 'numba>=" in caught.value.remedy
    weightcast.convert(source, tmp_path / "out.gguf", quantize="q4_k_m")


def test_the_frozen_blocks_still_open(tmp_path):
    shutil.copy(GOLDEN / "frozen/searched-blocks.gguf", path := tmp_path / "frozen.gguf")
    given = distributions(512)["normal"].reshape(2, 256)
    errors = {
        name: np.linalg.norm(each - given) / np.linalg.norm(given) for name, each in decoded_arrays_in(path).items()
    }
    assert types_in(path) == {name: name.upper() for name in errors}
    assert errors == pytest.approx(
        {"q2_k": 0.27, "q3_k": 0.145, "iq4_nl": 0.075, "iq4_xs": 0.075, "mxfp4": 0.11}, rel=0.1
    )
