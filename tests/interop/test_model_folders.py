"""Converted folders load, and give the very outputs that their sources do."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

import weightcast
from support import listing, run
from support.references import torch_described

TOKENS = torch.tensor([[5, 17, 42, 99]])
MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, {"input_ids": TOKENS}),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, {"input_ids": TOKENS, "decoder_input_ids": TOKENS}),
    "openai/whisper-tiny": (
        transformers.AutoModelForSpeechSeq2Seq,
        {"input_features": torch.linspace(-1, 1, 240_000).view(1, 80, 3000).bfloat16(), "decoder_input_ids": TOKENS},
    ),
}


@torch.no_grad()
def logits(name, folder, **options):
    kind, inputs = MODELS[name]
    model, loading = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not loading["missing_keys"]
    return model(**inputs).logits


@pytest.mark.parametrize("origin", ["hub cache", "sharded bin"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_loading_the_source_as_bf16(tmp_path, hub_folder, name, origin):
    source = hub_folder(name)
    if origin == "sharded bin":
        state = MODELS[name][0].from_pretrained(source).state_dict()
        source = shutil.copytree(source, tmp_path / "in", ignore=shutil.ignore_patterns("*.safetensors"))
        save_torch_state_dict(state, source, safe_serialization=False, max_shard_size="60MB")
        assert (source / "pytorch_model.bin.index.json").exists()
    result = run("convert", source, tmp_path / "out", "--dtype", "bf16", "--max-shard-size", "50MB", "--no-fsync")
    assert result.returncode == 0, result.stderr
    assert "model.safetensors.index.json" in listing(tmp_path / "out")
    found = logits(name, tmp_path / "out")
    assert found.dtype == torch.bfloat16
    assert torch.equal(found, logits(name, source, dtype=torch.bfloat16))


@pytest.mark.parametrize("options", [{"to": "pytorch", "max_shard_size": "100MB"}, {"tied": "first"}], ids=str)
def test_ties_load_from_bin_shards_and_from_the_first_name_alone(tmp_path, hub_folder, distilgpt2, options):
    name = "distilbert/distilgpt2"
    weightcast.convert(distilgpt2, tmp_path / "out", fsync=False, **options)
    shutil.copy(f"{hub_folder(name)}/config.json", tmp_path / "out")
    assert torch.equal(logits(name, tmp_path / "out"), logits(name, hub_folder(name)))


def test_sentence_embeddings_survive_a_change_of_sharding(tmp_path, hub_folder):
    source = hub_folder("sentence-transformers/all-MiniLM-L6-v2")
    weightcast.convert(source, tmp_path / "out", max_shard_size="20MB", fsync=False)
    assert {"model.safetensors.index.json", "1_Pooling/config.json"} <= set(listing(tmp_path / "out"))
    before, after = (
        SentenceTransformer(str(path)).encode(["A checkpoint.", "Größe"]) for path in (source, tmp_path / "out")
    )
    assert before.tobytes() == after.tobytes()


def test_a_block_fp8_llama_dequantizes_to_transformers_values(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes)).bfloat16().save_pretrained(
        tmp_path / "in"
    )
    state = load_file(tmp_path / "in/model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        blocks = state[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        state[name] = (blocks / scales).reshape(state[name].shape).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(state, tmp_path / "in/model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "in/config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    weightcast.convert(tmp_path / "in", tmp_path / "out", dequantize=True, dtype="bf16")
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = load(
        tmp_path / "in", dtype=torch.bfloat16, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert torch_described(load(tmp_path / "out").state_dict()) == torch_described(theirs.state_dict())


def test_a_model_on_the_hub_converts_to_a_folder_that_loads(tmp_path, hub_folder):
    name = "distilbert/distilgpt2"
    assert run("convert", f"hf://{name}", tmp_path / "out", "--dtype", "bf16", "--no-fsync").returncode == 0
    assert torch.equal(logits(name, tmp_path / "out"), logits(name, hub_folder(name), dtype=torch.bfloat16))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("Hello").input_ids == [15496]
    assert weightcast.inspect(f"hf://{name}@main/model.safetensors").format == "safetensors"
