"""The manual's examples, the files that they expect, and running them."""

import json
import os
import re
import shutil
import subprocess

import numpy as np

import weightcast
from support import GOLDEN, ROOT, normal
from support import torch_files as pt
from support.adapters import lora, save_adapter
from support.language_models import HEAD, HEADS, HIDDEN, save_language_model, weights
from support.tiny_wan import save_wan, wan_weights
from support.training_files import save_zero

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
EXAMPLES = {name: re.findall(r"```(sh|python|toml)\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}

BASE = weights()
TRAINED = {
    step: {name: array + np.float32(step / 8000) for name, array in weights("f4").items()} for step in (400, 500)
}
ADAPTED = "model.layers.0.self_attn.q_proj"
ADAPTER, UPDATE = lora(ADAPTED, HIDDEN, HIDDEN)


def save_meta_ranks(folder, arrays, count, embedding_axis):
    """A Llama's weights as Meta's code holds them: each rotated pair of rows lies together, and a rank has a slice."""
    places = {"embed_tokens": ("tok_embeddings", embedding_axis), "norm": ("norm", None), "lm_head": ("output", 0)}
    places |= {"input_layernorm": ("attention_norm", None), "post_attention_layernorm": ("ffn_norm", None)}
    places |= {f"{letter}_proj": (f"attention.w{letter}", int(letter == "o")) for letter in "qkvo"}
    places |= {f"{word}_proj": (f"feed_forward.w{n + 1}", n % 2) for n, word in enumerate(("gate", "down", "up"))}
    ranks = [{"rope.freqs": normal(HEAD // 2)} for _ in range(count)]
    for name, array in arrays.items():
        kind, axis = places[name.split(".")[-2]]
        if kind in ("attention.wq", "attention.wk"):
            array = array[[row - row % HEAD + row % HEAD // 2 + row % 2 * HEAD // 2 for row in range(len(array))]]
        layer = "".join(re.findall(r"layers\.\d+\.", name))
        for rank, part in zip(ranks, [array] * count if axis is None else np.split(array, count, axis), strict=True):
            rank[f"{layer}{kind}.weight"] = np.ascontiguousarray(part)
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps({"dim": HIDDEN, "n_heads": HEADS}))
    for number, rank in enumerate(ranks):
        pt.save(folder / f"consolidated.{number:02}.pth", pt.tensors(rank))
    return folder


def meta_script():
    """The manual's function that joins them."""
    [code] = [code for _, code in EXAMPLES["library.md"] if "def join_meta_ranks" in code]
    exec(code.rpartition("join_meta_ranks(")[0], names := {})
    return names["join_meta_ranks"]


def make_inputs(folder):
    (folder / "runs").mkdir(parents=True)
    for name in ("model.pt", "runs/first.pt", "runs/second.pt"):
        shutil.copy(GOLDEN / "model.pt", folder / name)
    weightcast.convert(GOLDEN / "model.pt", folder / "model", max_shard_size="10kB")
    (folder / "model/config.json").write_text('{"dtype": "float32"}')
    save_language_model(folder / "base", BASE, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    # A config can be worked out only for heads of the published width.
    save_wan(folder, wan_weights(width=128))
    save_meta_ranks(folder / "meta", BASE, 2, embedding_axis=0)
    save_adapter(folder / "run/lora", ADAPTER)
    for step, arrays in TRAINED.items():
        save_zero(folder / f"run/checkpoint-{step}", [arrays], 3, 2)
    wrapped = pt.tensors({f"module.{name}": array for name, array in TRAINED[500].items()})
    pt.save(folder / "run/last.pt", {"model": wrapped, "optimizer": {"state": {0: pt.tensors({"exp_avg": normal(3)})}}})


def run_examples(page, folder, programs):
    """The `sh` and then the `python` examples run in order, with the programs in the folder `programs`.

    A `toml` example is saved under the name in its first line. A command must succeed, unless its comment gives the
    status that it exits with. The result is what they print on standard error.
    """
    scripts = {"sh": "", "python": ""}
    for language, code in EXAMPLES[page]:
        if language == "toml":
            (folder / code.split()[1]).write_text(code)
        else:
            scripts[language] += re.sub(r"  # exits with (\d)", r" && exit 1 || test $? = \1", code)
    environment, errors = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}, ""
    for command in (["sh", "-ec", scripts["sh"]], [programs / "python", "-c", scripts["python"]]):
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        errors += result.stderr
    return errors
