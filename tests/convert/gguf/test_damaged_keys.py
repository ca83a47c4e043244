"""Stored models of the newer architectures, with keys or tensors that are damaged or left out."""

import json
import math

import pytest

import weightcast
from support import GOLDEN
from support.fuzzing_gguf_keys import restored

APERTUS = GOLDEN / "frozen/apertus-q8_0.gguf"


def back_with(path, changes):
    return restored(path, {**weightcast.inspect(path).metadata, **changes})[0]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3n_text-q4_0", "gemma3n.activation_sparsity_scale", 0.5),
        ("mistral4-q8_0", "mistral4.rope.scaling.yarn_log_multiplier", math.nan),
        ("apertus-q8_0", "xielu.beta", [0.5]),
        ("qwen4_exp_text-q8_0", "qwen4exp.ple.layer_multipliers", [-1, -1, -1]),
    ],
)
def test_a_damaged_key_is_refused_by_its_name(name, key, value):
    with pytest.raises((weightcast.DamagedError, weightcast.UnsupportedError), match=f"the file has '{key}' as"):
        back_with(GOLDEN / f"frozen/{name}.gguf", {key: value})


@pytest.mark.parametrize("temperature", [1e300, math.nan])
def test_a_temperature_that_means_nothing_does_not_come_back(temperature):
    files = back_with(APERTUS, {"general.sampling.temp": temperature, "general.sampling.top_k": 20}).files
    assert json.loads(files["generation_config.json"]).keys() & {"temperature", "top_k"} == {"top_k"}


def test_the_keys_of_an_activation_may_not_be_dropped(output):
    with pytest.raises(weightcast.UnsupportedError, match=r"without the metadata 'xielu\.beta'"):
        weightcast.convert(APERTUS, output, drop_metadata=["xielu.beta"])


def test_a_tensor_without_an_ending_may_not_be_left_out(output):
    with pytest.raises(weightcast.UnsupportedError, match=r"the result lacks 'blk\.0\.ssm_a'"):
        weightcast.convert(GOLDEN / "frozen/falcon-h1-q8_0.gguf", output, exclude=["blk.0.ssm_a"])
