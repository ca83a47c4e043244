"""What llama.cpp's programs make of a Llama folder, which the gguf package first writes for them."""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import transformers
from arrays import make_array
from gguf_files import LLAMA_CPP, finish, values_in
from torch_maker import describe_tensors

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
CHUNK_SIZE, TOKENS = 512, 2048


def run(scratch: str, program: str, *arguments: str) -> None:
    subprocess.run([LLAMA_CPP / "bin" / program, *arguments], cwd=scratch, capture_output=True, check=True)


def name_in_gguf(name: str) -> str:
    return NAMES.get_name(name, try_suffixes=[".weight"])


def write_model(base: str, path: str) -> None:
    """The rows of Q and K stay in their order, so transformers' loader gives them back in another than the base's."""
    model, writer = transformers.AutoModelForCausalLM.from_pretrained(base), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(model.config.num_hidden_layers)
    writer.add_context_length(model.config.max_position_embeddings)
    writer.add_embedding_length(model.config.hidden_size)
    writer.add_feed_forward_length(model.config.intermediate_size)
    writer.add_head_count(model.config.num_attention_heads)
    writer.add_head_count_kv(model.config.num_key_value_heads)
    writer.add_rope_dimension_count(model.config.head_dim)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    tokens, scores, types = zip(*gguf.vocab.SentencePieceVocab(Path(base)).all_tokens(), strict=True)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores(scores)
    writer.add_token_types(types)
    writer.add_bos_token_id(model.config.bos_token_id)
    writer.add_eos_token_id(model.config.eos_token_id)
    for name, tensor in model.named_parameters():
        writer.add_tensor(name_in_gguf(name), tensor.detach().float().numpy())
    finish(writer)


def quantized(case: dict) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        write_model(case["base"], f"{scratch}/dense.gguf")
        run(scratch, "llama-quantize", "dense.gguf", str(Path(case["name"]).resolve()), case["mix"], "1")
    model = transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file=case["name"], dtype="float32")
    return describe_tensors(dict(model.named_parameters()))


def imatrix(case: dict) -> dict:
    """Measured figures would depend on the CPU, so llama-imatrix reads seeded ones and writes them in both formats.

    NAME.json has each weight's mean squares.
    """
    (folder := Path(case["name"])).mkdir()
    layers = transformers.AutoModelForCausalLM.from_pretrained(case["base"]).model.layers
    means = {
        name: make_array({"name": name, "dtype": "uint8", "shape": [1, each.shape[1]], "values": "bits"})
        / np.float32(16)
        for name, each in layers.named_parameters("model.layers")
        if each.ndim == 2
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_model(case["base"], f"{scratch}/dense.gguf")
        writer = gguf.GGUFWriter(f"{scratch}/seeded.gguf", "")
        writer.add_array(gguf.Keys.IMatrix.DATASETS, ["text.txt"])
        writer.add_uint32(gguf.Keys.IMatrix.CHUNK_COUNT, TOKENS // CHUNK_SIZE)
        writer.add_uint32(gguf.Keys.IMatrix.CHUNK_SIZE, CHUNK_SIZE)
        for name, figures in means.items():
            writer.add_tensor(f"{name_in_gguf(name)}.in_sum2", figures * TOKENS)
            writer.add_tensor(f"{name_in_gguf(name)}.counts", np.float32([[TOKENS]]))
        finish(writer)
        for kind in ("gguf", "dat"):
            output = "--output-format", kind, "-o", str(folder.resolve() / f"imatrix.{kind}")
            run(scratch, "llama-imatrix", "-m", "dense.gguf", "--in-file", "seeded.gguf", *output)
    folder.with_suffix(".json").write_text(json.dumps({name: each.tolist() for name, each in means.items()}) + "\n")
    return values_in([folder / "imatrix.gguf"])
