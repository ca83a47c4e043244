"""Dense folders that vLLM would not load as transformers saves them. tests/interop/test_vllm.py runs its loader."""

import numpy as np
import pytest

from support import normal
from support.adapters import config_in, save_model
from support.language_models import CONFIG, GEMMA, HIDDEN, arrays_in, save_language_model
from support.remedies import follow, refusal, succeed, warning

EXPERTS = "model.language_model.layers.0.mlp.experts"


@pytest.fixture
def untied(tmp_path):
    return save_language_model(tmp_path / "untied", **GEMMA, tie_word_embeddings=False)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def test_an_average_that_unties_gemma_2_is_only_for_transformers(untied, output, tmp_path):
    arguments = "convert", save_language_model(tmp_path / "tied", **GEMMA), output, "--average", untied
    assert "a head of its own" in refusal(*arguments)
    follow("--runtime", *arguments)
    assert config_in(output)["tie_word_embeddings"] is False


@pytest.mark.parametrize("options", [["--quantize", "fp8"], ["--runtime", "vllm"]])
def test_an_untied_source_is_not_made_ready_for_vllm(options, untied, output):
    assert "a head of its own" in refusal("convert", untied, output, *options)


def test_an_untied_source_can_still_be_cast(untied, output):
    assert "Only transformers runs it" in warning("convert", untied, output, "--dtype", "f16")
    succeed("convert", untied, output, "--dtype", "f16", "--runtime", "transformers", "--overwrite")


@pytest.mark.parametrize(
    ("inner", "runtime", "is_turned"),
    [
        (8, [], True),
        (8, ["--runtime", "transformers"], False),
        (HIDDEN, [], False),
        (HIDDEN, ["--runtime", "vllm"], True),
    ],
)
def test_the_stacks_of_qwen3_vl_are_turned_unless_transformers_needs_them(inner, runtime, is_turned, output, tmp_path):
    stacks = {f"{EXPERTS}.gate_up_proj": normal(2, 2 * inner, HIDDEN), f"{EXPERTS}.down_proj": normal(2, HIDDEN, inner)}
    text = CONFIG | {"model_type": "qwen3_vl_moe_text", "num_experts": 2, "moe_intermediate_size": inner}
    source = save_model(tmp_path / "source", stacks, model_type="qwen3_vl_moe", text_config=text)
    is_in_doubt = inner == HIDDEN and not runtime
    (warning if is_in_doubt else succeed)("convert", source, output, "--allow-partial", *runtime)
    for name, found in arrays_in(output).items():
        assert np.array_equal(found, stacks[name].swapaxes(1, 2) if is_turned else stacks[name])
