"""Each architecture has a quantized file in golden/frozen/, which must keep coming back as the model that it holds."""

import pytest

import weightcast
from support import GOLDEN
from support.adapters import config_in
from support.language_models import arrays_in, assert_close, stored_weights

# Towers, embedders and Qwen4's hashes have tests of their own.
OTHERS = ("mmproj", "bert", "modernbert", "embeddinggemma", "qwen4")
FILES = [path for path in sorted((GOLDEN / "frozen").glob("*-q[48]_0.gguf")) if not path.name.startswith(OTHERS)]
# The other files are named for the model type that they come back as.
MODEL_TYPES = {"granite": "granitemoehybrid", "falcon-h1": "falcon_h1", "kimi-linear": "kimi_linear"}
MODEL_TYPES |= {"granitehybrid": "granitemoehybrid", "lfm2moe": "lfm2_moe", "nemotron_h_moe": "nemotron_h"}
MODEL_TYPES |= {"qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}
# This share of a tensor's largest value covers the rounding.
TOLERANCES = {"q8_0": 1 / 100, "q4_0": 1 / 7}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_stored_file_comes_back_with_the_seeded_values_that_it_was_made_from(path, tmp_path):
    stem, _, mix = path.stem.rpartition("-")
    weightcast.convert(path, tmp_path / "back", dequantize=True, strict=True)
    config, found = config_in(tmp_path / "back"), arrays_in(tmp_path / "back")
    assert config["model_type"] == MODEL_TYPES.get(stem, stem)
    assert_close(found, stored_weights(config), TOLERANCES[mix])
