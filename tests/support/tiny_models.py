"""Tiny random models from transformers, and comparing what it and llama.cpp compute with them."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import weightcast
from support import llama_cpp
from support.tokenizer_files import write_tokenizer

PROMPT = "the rain in spain and the hell on a tin roof, at noon, is a long way from here. " * 2
SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}


def tiny_model(model_type, changes):
    settings = SIZES | json.loads(json.dumps(changes))
    if model_type == "gpt2":
        settings = {name: value for name, value in settings.items() if not name.startswith(("inter", "num_key"))}
    return randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)))


def randomized(model):
    """Norms and biases get random values too, or swapping two of them would go unnoticed."""
    torch.manual_seed(0)
    choices = [buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")]
    for parameter in (*model.parameters(), *choices):
        parameter.data = parameter.data * (parameter.ndim == 1) + 0.15 * torch.randn_like(parameter)
    return model.eval()


def saved(model, folder):
    model.save_pretrained(folder)
    return write_tokenizer(folder)


def llama_cpp_logits(path, *options):
    """The prompt's tokens, and the logits after its last one."""
    folder = path.with_suffix(".logits")
    exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", 256, "-t", 1, "--no-warmup", "--fit", "off", *options)
    llama_cpp.run("llama-debug", "-m", path, "-p", PROMPT, "--save-logits", "--logits-output-dir", folder, *exact)
    tokens = np.fromfile(folder / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    return tokens.tolist(), np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)


def logits(model, tokens):
    if isinstance(model, Path):
        model, loading = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
        assert not any(loading.values()), loading
    # Only this implementation applies Gemma 2's cap on attention.
    model.set_attn_implementation("eager")
    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens])).logits[0, -1].numpy()


def error(found, expected):
    return np.abs(found - expected).max() / expected.std()


def check_both_ways(model, folder, tolerance=2e-4):
    """llama.cpp must compute the model's logits from its GGUF file, and so must transformers after the way back."""
    weightcast.convert(saved(model, folder / "source"), folder / "model.gguf")
    tokens, found = llama_cpp_logits(folder / "model.gguf")
    assert 64 < len(tokens) < 256
    expected = logits(model, tokens)
    assert (there := error(found, expected)) < tolerance, there
    weightcast.convert(folder / "model.gguf", folder / "back", strict=True, runtime="transformers")
    assert (back := error(logits(folder / "back", tokens), expected)) < 2e-4, back


def gguf_types(path):
    reader = gguf.GGUFReader(path)
    return {tensor.name: tensor.tensor_type.name for tensor in reader.tensors} | {
        "file type": reader.fields["general.file_type"].contents()
    }


def check_mixes(model, folder, mixes, make_imatrix=None):
    """Each of the mixes must choose the types that llama-quantize does. Returns our file and its file for each.

    `make_imatrix` is given the model's folder, and returns the path of an importance matrix for both programs.
    """
    source = saved(model, folder / "source")
    imatrix = make_imatrix and make_imatrix(source)
    weightcast.convert(source, folder / "f32.gguf")
    files = {mix: (folder / f"{mix}.gguf", folder / f"{mix}-theirs.gguf") for mix in mixes.split()}
    for mix, (ours, theirs) in files.items():
        weightcast.convert(source, ours, quantize=mix, imatrix=imatrix)
        llama_cpp.run(
            "llama-quantize", *(("--imatrix", imatrix) if imatrix else ()), folder / "f32.gguf", theirs, mix, 1
        )
        assert not (differing := gguf_types(ours).items() ^ gguf_types(theirs).items()), (mix, sorted(differing))
    return files
