"""The manual's examples, the files that they expect, and running them."""

import doctest
import json
import os
import re
import shutil
import subprocess

import numpy as np

from support import GOLDEN, ROOT, normal
from support import torch_files as pt
from support.adapters import arrays_in, save_adapter
from support.language_models import HEAD, HEADS, HIDDEN, save_language_model, weights
from support.plain_files import save_safetensors
from support.tiny_wan import save_wan, wan_weights
from support.training_files import save_zero

PATHS = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("contributing/*.md"), ROOT / "golden/README.md"]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in PATHS}
EXAMPLES = {name: re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text) for name, text in PAGES.items()}
GUIDES = sorted(name for name in PAGES if name.startswith("docs/guides/"))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTED = "model.layers.0.self_attn.q_proj"
FACTORS = normal(2, 576, seed=1) / 16, normal(576, 2, seed=2) / 16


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
    [code] = [code for _, code in EXAMPLES["docs/guides/library.md"] if "def join_meta_ranks" in code]
    exec(code.rpartition("join_meta_ranks(")[0], names := {})
    return names["join_meta_ranks"]


def trained(arrays, step):
    """The F32 weights of a run, which moves one value in 97."""
    moved = {name: array.astype(np.float32) for name, array in arrays.items()}
    for array in moved.values():
        array.reshape(-1)[::97] *= 1 + step / 4000
    return moved


def make_inputs(folder, model):
    """`model` is the folder of MODEL."""
    (folder / "base").mkdir()
    for name in (
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        shutil.copy(os.path.join(model, name), folder / "base")
    arrays = arrays_in(folder / "base")
    save_adapter(
        folder / "run/lora", {f"{ADAPTED}.lora_{side}.weight": each for side, each in zip("AB", FACTORS, strict=True)}
    )
    for step in (400, 500):
        save_zero(folder / f"run/checkpoint-{step}", [trained(arrays, step)], 3, 2)
    for step in (100, 101, 102):
        saved = shutil.copytree(folder / "base", folder / f"run/step-{step}", ignore=shutil.ignore_patterns("model.*"))
        halves = {name: each.astype(arrays[name].dtype) for name, each in trained(arrays, 20 * step - 2000).items()}
        save_safetensors(saved / "model.safetensors", halves, {"format": "pt"})
    pt.save(folder / "run/last.pt", {"model": pt.tensors({f"module.{name}": each for name, each in arrays.items()})})
    shutil.copy(GOLDEN / "model.pt", folder)
    shutil.copy(ROOT / "LICENSE", folder / "sample.txt")
    # A config can be worked out only for heads of the published width.
    save_wan(folder, wan_weights(width=128))
    style = {"down": normal(2, 128), "up": normal(128, 2)}
    style = {f"lora_unet_blocks_0_self_attn_q.lora_{side}.weight": each for side, each in style.items()}
    save_safetensors(folder / "style.safetensors", style)
    save_meta_ranks(folder / "meta", weights(), 2, embedding_axis=0)
    save_language_model(folder / "meta-config", weights(), architectures=["LlamaForCausalLM"], dtype="bfloat16")


def run_examples(examples, folder, *programs):
    """Run them in order, with the folders `programs` first on the path.

    A `toml` example is saved under the name in its first line. The `python` examples are one program, which runs last.
    A command must succeed, unless its comment gives another status. In `console`, it must also print the lines below
    it, apart from its time and from what `...` stands for.
    """
    environment = os.environ | {"PATH": os.pathsep.join(map(str, (*programs, os.environ["PATH"])))}

    def output_of(*command, status=0):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(command, cwd=folder, env=environment, text=True, check=False, **streams)
        assert result.returncode == status, f"{command[-1]}\n{result.stdout}"
        return result.stdout

    for language, code in examples:
        if language == "toml":
            (folder / code.split()[1]).write_text(code)
        elif language == "sh":
            output_of("bash", "-eo", "pipefail", "-c", code)
        elif language == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", code):
                printed = output_of("bash", "-c", command, status=int(command.partition("# exits with ")[2] or 0))
                assert is_shown(printed, shown), f"$ {command}\n{printed}"
        else:
            assert language == "python"
    if program := "".join(code for language, code in examples if language == "python"):
        output_of("python", "-c", program)


def is_shown(printed, shown):
    expected = re.sub(r"\b\d+\.\d+ s\b", "... s", shown.strip())
    return doctest.OutputChecker().check_output(expected, printed.strip(), doctest.ELLIPSIS)
