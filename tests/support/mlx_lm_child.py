"""Runs in the environment that has mlx-lm. Each line of its input is a job, which it answers with a line of JSON."""

# ruff: noqa: E402

import contextlib
import json
import sys
from pathlib import Path

# transformers would import these for a tokenizer, which is slow, and the torchvision here needs CUDA.
sys.modules.update(torch=None, torchvision=None)

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

# The last tokens come one at a time, as in generation, which takes other paths through most models.
SINGLE_TOKENS = 3


def logits(folder, tokens, destination):
    """Also gives the stored tensors that mlx-lm had to rename or reshape."""
    model, _ = mlx_lm.load(folder)
    held = {name: value.shape for name, value in tree_flatten(model.parameters())}
    stored = {name: value.shape for name, value in _stored(folder).items()}
    model.set_dtype(mx.float32)
    cache, ids = make_prompt_cache(model), mx.array([tokens])
    pieces = mx.split(ids, list(range(len(tokens) - SINGLE_TOKENS, len(tokens))), axis=1)
    mx.save(destination, mx.concatenate([model(piece, cache=cache)[0] for piece in pieces]))
    return sorted({name for name, _ in held.items() ^ stored.items()})


def weight_error(folder, dense):
    """The root of the summed squares, over all quantised tensors. They must have groups of 64."""
    found, wanted, total = _stored(folder), _stored(dense), 0.0
    for module in (name.removesuffix(".scales") for name in found if name.endswith(".scales")):
        codes, weight = found[f"{module}.weight"], wanted[f"{module}.weight"]
        grids = (found[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        values = mx.dequantize(codes, *grids, group_size=64, bits=32 * codes.shape[-1] // weight.shape[-1])
        total += mx.square(values - weight).sum().item()
    return total**0.5


def _stored(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in mx.load(file).items()}


def convert(source, destination, **options):
    mlx_lm.convert(source, destination, **options)


for line in sys.stdin:
    job, arguments, options = json.loads(line)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            answer = {
                "result": {"logits": logits, "weight_error": weight_error, "convert": convert}[job](
                    *arguments, **options
                )
            }
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer), flush=True)
