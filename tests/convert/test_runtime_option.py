"""--runtime says what will load the result."""

import pytest

import weightcast
from support.language_models import save_language_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("runtime") / "source")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out", {"runtime": "ollama"}, "unknown runtime 'ollama'.*vllm"),
        ("out.gguf", {"runtime": "vllm"}, "vllm is for safetensors or pytorch files, and this is gguf"),
        ("out", {"runtime": "llama.cpp"}, "--to gguf"),
        ("out", {"runtime": "vllm", "quantize": "q8_0"}, "not of vllm.*--runtime llama.cpp, with --to gguf"),
        ("out.gguf", {"quantize": "w4a16"}, "not of llama.cpp.*--runtime transformers or vllm.*q4_k_m"),
    ],
)
def test_a_contradiction_is_refused(source, tmp_path, name, options, message):
    with pytest.raises(weightcast.OptionError, match=f"(?s){message}"):
        weightcast.convert(source, tmp_path / name, **options)


def test_a_conversion_for_a_runtime_can_be_proved(source, tmp_path):
    weightcast.convert(source, tmp_path / "out", runtime="vLLM", quantize="fp8")
    assert weightcast.diff(source, tmp_path / "out", runtime="vllm", quantize="fp8").equal
