"""Folding must keep each family's function, and llama-imatrix's files must reach the right columns in transformers."""

import numpy as np
import pytest
import torch

import weightcast
from support import llama_cpp
from support.catalogue import CATALOGUE, VARIANTS, loaded, tiny_folder
from support.imatrix_files import convert_unquantized, figures_for, marked_figures, save_imatrix
from support.tiny_models import error, llama_cpp_logits

TOKENS = [(7 * number * number + 3 * number) % 250 for number in range(5, 29)]
NOT_FOLDED = ("bert", "xlm-r", "roberta", "camembert", "qwen4", "glm5-next", "deepseek-v4")


def outputs(name, folder):
    with torch.no_grad():
        return loaded(name, folder)(input_ids=torch.tensor([TOKENS]))[0].numpy()


@pytest.mark.parametrize("name", [*CATALOGUE, *VARIANTS])
def test_folding_keeps_the_function(name, tmp_path):
    source = tmp_path / "source"
    weightcast.convert(tiny_folder(name), source, dtype="f32", fsync=False)
    # Random weights have even columns, so it takes uneven inputs to give scales that are far from 1.
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", figures) if (figures := figures_for(source)) else None
    report = convert_unquantized(source, tmp_path / "folded", imatrix=imatrix, tune=True)
    assert ("folded" in [each.code for each in report.remarks]) != name.startswith(NOT_FOLDED)
    found, expected = outputs(name, tmp_path / "folded"), outputs(name, source)
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma3-text", "deepseek-v3", "phi4", "gpt2", "falcon-h1"])
def test_folding_a_gguf_file_keeps_its_function_in_llama_cpp(name, tmp_path):
    weightcast.convert(tiny_folder(name), source := tmp_path / "source.gguf", dtype="f32", text_only=True)
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", figures_for(tiny_folder(name)))
    report = convert_unquantized(source, tmp_path / "folded.gguf", imatrix=imatrix, tune=True)
    assert "folded" in [each.code for each in report.remarks]
    assert error(llama_cpp_logits(tmp_path / "folded.gguf")[1], llama_cpp_logits(source)[1]) < 1e-3


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-moe", "deepseek-v3", "phi4", "gpt2", "granite4-h"])
def test_each_layer_gets_the_mean_squares_of_its_own_inputs(name, tmp_path):
    text = bytes(65 + (7 * number * number + number // 3) % 26 for number in range(128))
    (tmp_path / "text").write_bytes(text)
    weightcast.convert(tiny_folder(name), tmp_path / "model.gguf", dtype="f32", text_only=True)
    files = ("-m", tmp_path / "model.gguf", "-f", tmp_path / "text", "-o", tmp_path / "imatrix.gguf")
    llama_cpp.run("llama-imatrix", *files, "-c", 64, "-b", 64, "-t", 1, "--no-ppl")
    marked = marked_figures(tiny_folder(name), imatrix=tmp_path / "imatrix.gguf")

    model, measured = loaded(name), {}
    for module_name, module in model.named_modules():
        # llama.cpp applies kv_b_proj after attention, to other vectors.
        if f"{module_name}.weight" in marked and "kv_b" not in module_name:
            module.register_forward_pre_hook(
                lambda module, inputs, key=f"{module_name}.weight": measured.update({key: inputs[0].flatten(0, -2)})
            )
    with torch.no_grad():
        # The tokenizer numbers the printable characters from "!" on.
        model(input_ids=torch.tensor(list(text)).reshape(2, 64) - ord("!"))
    assert len(measured) >= 8
    for key, inputs in measured.items():
        np.testing.assert_allclose(marked[key][0], inputs.square().mean(dim=0), rtol=0.05, err_msg=key)
