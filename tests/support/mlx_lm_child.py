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
from mlx.utils import tree_flatten, tree_map
from mlx_lm import fuse, lora
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, load_model

# The last tokens come one at a time, as in generation, which takes other paths through most models.
SINGLE_TOKENS = 3


def logits(folder, tokens, destination, adapter=None):
    """Also gives the stored tensors that mlx-lm had to rename or reshape."""
    model, _ = mlx_lm.load(folder, adapter_path=adapter)
    held = {name: value.shape for name, value in tree_flatten(model.parameters())}
    stored = {name: value.shape for name, value in _stored(folder).items()}
    model.set_dtype(mx.float32)
    cache, ids = make_prompt_cache(model), mx.array([tokens])
    pieces = mx.split(ids, list(range(len(tokens) - SINGLE_TOKENS, len(tokens))), axis=1)
    mx.save(destination, mx.concatenate([model(piece, cache=cache)[0] for piece in pieces]))
    return sorted({name for name, _ in held.items() ^ stored.items()})


def weight_error(folder, dense):
    """The root of the summed squares, over all quantized tensors. They must have groups of 64."""
    found, wanted, total = _stored(folder), _stored(dense), 0.0
    for module in (name.removesuffix(".scales") for name in found if name.endswith(".scales")):
        codes, weight = found[f"{module}.weight"], wanted[f"{module}.weight"]
        grids = (found[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        values = mx.dequantize(codes, *grids, group_size=64, bits=32 * codes.shape[-1] // weight.shape[-1])
        total += mx.square(values - weight).sum().item()
    return total**0.5


def _stored(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in mx.load(file).items()}


def dequantize(folder, destination, exactly=False):
    """Unless it is to be exact, MLX rounds each step to the type of the scales."""
    model, _ = load_model(Path(folder))
    if exactly:
        model.set_dtype(mx.float32)
    mx.save_safetensors(destination, dict(tree_flatten(dequantize_model(model).parameters())))


def answer(folder, messages):
    model, tokenizer = mlx_lm.load(folder)
    model.set_dtype(mx.float32)
    return mlx_lm.generate(
        model, tokenizer, tokenizer.apply_chat_template(messages, add_generation_prompt=True), max_tokens=8
    )


def random_adapter(base, destination, kind, with_vocabulary):
    """What a run of this kind saves, with random values for all that it trains."""
    model, _ = load_model(Path(base))
    model.freeze()
    parameters = {"rank": 3, "scale": 2.5, "dropout": 0.0}
    if kind == "full":
        for module in [model] if with_vocabulary else model.layers:
            module.unfreeze()
    else:
        linear_to_lora_layers(model, 0, parameters, kind == "dora")
        if with_vocabulary:
            within = {name for layer in model.layers for name, each in layer.named_modules() if "lora_a" in each}
            outer = [name for name, _ in model.named_modules() if name.endswith(("embed_tokens", "wte", "lm_head"))]
            linear_to_lora_layers(model, 0, parameters | {"keys": outer}, kind == "dora")
            parameters["keys"] = [*within, *outer]
    mx.random.seed(0)
    trained = tree_map(
        lambda each: each + mx.random.normal(each.shape, each.dtype) * 0.02, model.trainable_parameters()
    )
    Path(destination).mkdir()
    mx.save_safetensors(f"{destination}/adapters.safetensors", dict(tree_flatten(trained)))
    config = {"fine_tune_type": kind, "num_layers": 0, "lora_parameters": parameters}
    Path(destination, "adapter_config.json").write_text(json.dumps(config))


def command(name, *arguments):
    sys.argv = [name, *arguments]
    {"lora": lora, "fuse": fuse}[name].main()


JOBS = {
    job.__name__: job for job in (logits, weight_error, dequantize, answer, random_adapter, command, mlx_lm.convert)
}
for line in sys.stdin:
    job, arguments, options = json.loads(line)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            reply = {"result": JOBS[job](*arguments, **options)}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(reply), flush=True)
