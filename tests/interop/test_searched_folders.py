"""Folders whose scales were searched for, in vLLM's loader and in transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightcast
from support.catalogue import tiny_folder
from support.imatrix_files import figures_for, save_imatrix
from support.tiny_models import saved, tiny_model


@pytest.mark.parametrize("scheme", ["w4a16", "w4a16_asym", "w8a16", "w8a8", "nvfp4a16", "mxfp4a16", "fp8_dynamic"])
def test_both_loaders_hold_the_values_that_we_read(scheme, vllm_faults, tmp_path):
    source = saved(tiny_model("llama", {"hidden_size": 128, "intermediate_size": 256}).bfloat16(), tmp_path / "source")
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", figures_for(source))
    weightcast.convert(source, usual := tmp_path / "usual", quantize=scheme)
    weightcast.convert(source, output := tmp_path / "out", quantize=scheme, imatrix=imatrix, verify=True)
    weightcast.convert(output, dense := tmp_path / "dense", dequantize=True)
    assert not weightcast.diff(usual, output).equal
    assert vllm_faults(output, like=dense) == {output: []}
    found, wanted = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.bfloat16) for each in (output, dense))
    # transformers restores the weights when it first runs.
    found(torch.tensor([[1, 2]]))
    name = "model.layers.1.mlp.down_proj.weight"
    torch.testing.assert_close(found.state_dict()[name], wanted.state_dict()[name], rtol=0.01, atol=0)


def test_the_stacks_of_gpt_oss_are_searched_in_its_own_layout(vllm_faults, tmp_path):
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", figures_for(source := tiny_folder("gpt-oss")))
    weightcast.convert(source, usual := tmp_path / "usual", quantize="mxfp4a16")
    weightcast.convert(source, output := tmp_path / "out", quantize="mxfp4a16", imatrix=imatrix)
    assert not weightcast.diff(usual, output).equal
    assert vllm_faults(output) == {output: []}
