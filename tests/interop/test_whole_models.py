"""What transformers saves, or holds in memory, passes the whole-model check, and loads again with nothing missing."""

import runpy

import pytest
import torch
import transformers
from safetensors import safe_open

import weightcast
from support import SAMPLES
from weightcast.torch import save_file

SMALL = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2}


def small(model_type, **fields):
    return lambda: transformers.AutoConfig.for_model(model_type, **SMALL | fields)


MODELS = {
    **{
        f"{model_type}-{task}": (f"AutoModel{task}", small(model_type))
        for model_type in ("llama", "gpt2")
        for task in ("", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
    },
    **{name: ("AutoModelForCausalLM", small(name, **EXPERTS)) for name in ("mixtral", "minimax_m2")},
}
# Where the samples are beside the checkout, so is a tiny model of each popular family.
if (FAMILIES := SAMPLES.parent / "tools/families.py").exists():
    MODELS |= runpy.run_path(str(FAMILIES))["FAMILIES"]
# Qwen and Mistral publish the stacks. The others have tensors that are more than renamed or stacked on loading.
LEFT_AS_IN_MEMORY = {"qwen3.5-moe", "qwen4-moe", "mistral4", "deepseek-v4", "glm5-next", "kimi-k2.5"}
RESPELLED_FOR_VLLM = {"gemma3", "kimi-k2.5", "kimi-linear"}


def names_in(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        # save_pretrained leaves a tied head out.
        return {name for name in file.keys() if not name.endswith("lm_head.weight")}  # noqa: SIM118


def assert_loads_as(model, folder):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True, dtype=model.dtype)
    assert not info["missing_keys"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_passes_as_a_folder_and_as_a_state_dict(tmp_path, name):
    loader, config = MODELS[name]
    model = getattr(transformers, loader).from_config(config(), dtype=torch.float32)
    model.save_pretrained(saved := tmp_path / "saved")
    weightcast.convert(saved, copy := tmp_path / "copy", runtime="transformers", strict=True, fsync=False)
    assert names_in(copy) == names_in(saved)
    weightcast.convert(saved, for_both := tmp_path / "for-both", strict=True, fsync=False)
    assert (names_in(for_both) == names_in(saved)) == (name not in RESPELLED_FOR_VLLM)
    state = {f"module.{key}": tensor for key, tensor in model.state_dict().items()}
    save_file(state, out := tmp_path / "out", files_from=saved, strict=True, fsync=False)
    assert (names_in(out) == names_in(for_both)) == (name not in LEFT_AS_IN_MEMORY)
    assert_loads_as(model, out)
    assert_loads_as(model, for_both)


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    ],
)
def test_a_real_model_passes_as_a_folder_and_as_a_state_dict(tmp_path, hub_folder, name, loader):
    model = getattr(transformers, loader).from_pretrained(folder := hub_folder(name))
    weightcast.convert(folder, tmp_path / "copy", strict=True, dry_run=True)
    save_file(model.state_dict(), tmp_path / "out", files_from=folder, strict=True, fsync=False)
    assert_loads_as(model, tmp_path / "out")


def test_a_resized_model_loads_with_the_config_that_it_began_with(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(small("olmo2")())
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(136, mean_resizing=False)
    save_file(model.state_dict(), tmp_path / "out", files_from=tmp_path / "base", strict=True)
    assert_loads_as(model, tmp_path / "out")
