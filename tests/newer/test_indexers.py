"""DeepSeek V3.2 and GLM-5, in a llama.cpp that attends only to the tokens that their indexers choose."""

import pytest

import weightcast
from support.routed_models import GLM_5, YARN
from support.tiny_models import check_both_ways, error, llama_cpp_logits, logits, saved, tiny_model

# With many heads, no two tokens share a score of zero, between which the choice would be arbitrary.
FEW_CHOSEN = GLM_5 | {"index_topk": 48, "index_n_heads": 32}
SCALED = {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "n_group": 4, "topk_group": 2}


@pytest.mark.parametrize("changes", [GLM_5, FEW_CHOSEN | SCALED], ids=["all tokens", "chosen tokens"])
def test_deepseek_v32_gives_the_logits_of_transformers_both_ways(changes, tmp_path):
    check_both_ways(tiny_model("deepseek_v32", changes), tmp_path)


@pytest.mark.parametrize("pattern", ["FF", "FS"])
def test_glm_5_is_right_beyond_the_limit_of_its_context(pattern, tmp_path):
    model = tiny_model("glm_moe_dsa", FEW_CHOSEN | {"index_topk_pattern": pattern})
    path = tmp_path / "model.gguf"
    weightcast.convert(saved(model, tmp_path / "source"), path, metadata={"glm-dsa.context_length": "1024"})
    tokens, found = llama_cpp_logits(path)
    assert len(tokens) > FEW_CHOSEN["index_topk"]
    assert error(found, logits(model, tokens)) < 2e-4
