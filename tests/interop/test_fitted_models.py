"""What --fit writes, in llama.cpp and in mlx-lm."""

import numpy as np
import pytest

import weightcast
from support.catalogue import tiny_folder
from support.tiny_models import error, llama_cpp_logits

FAMILIES = ["llama3", "deepseek-v3", "qwen3.5-moe", "gpt-oss", "granite4-h", "gpt2"]
TOKENS = list(range(5, 21))


def between(source, destination, share, **options):
    """Fits the model to a size that lies so far from the least towards that of 8 bits for each weight."""
    with pytest.raises(weightcast.UnsupportedError, match="can't be made to fit") as refusal:
        weightcast.convert(source, destination, fit=1, **options)
    least = int(refusal.value.remedy.split()[2])
    scheme = "8bit" if options else "q8_0"
    most = sum(each.size for each in weightcast.convert(source, destination, quantize=scheme, **options).files)
    size = least + int(share * (most - least))
    report = weightcast.convert(source, destination, fit=size, overwrite=True, **options)
    assert sum(each.size for each in report.files) <= size
    assert len({each.quantized for each in report.tensors if each.quantized}) > 1


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_runs_it_as_it_does_the_decoded_weights(tmp_path, name):
    between(tiny_folder(name), fitted := tmp_path / "fitted.gguf", 0.5)
    weightcast.convert(fitted, decoded := tmp_path / "decoded.gguf", dequantize=True, dtype="f32")
    # llama.cpp also rounds the inputs of quantized matrices.
    assert error(llama_cpp_logits(fitted)[1], llama_cpp_logits(decoded)[1]) < 0.5


def test_mlx_lm_runs_it_as_it_does_the_decoded_weights(tmp_path, mlx_lm):
    for name, share in zip(FAMILIES, (0.05, *[0.5] * 5), strict=True):
        between(tiny_folder(name), tmp_path / name, share, runtime="mlx", dtype="f32")
        weightcast.convert(tmp_path / name, tmp_path / f"{name}-back", runtime="mlx", dequantize=True, dtype="f32")
    for folder in (tmp_path / f"{name}{end}" for name in FAMILIES for end in ("", "-back")):
        assert mlx_lm("logits", folder, TOKENS, f"{folder}.npy") == []
    for name in FAMILIES:
        assert error(np.load(tmp_path / f"{name}.npy"), np.load(tmp_path / f"{name}-back.npy")) < 0.01, name
