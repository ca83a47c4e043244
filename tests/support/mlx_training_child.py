"""Runs in the environment that has mlx-lm, to quantise and train. Each line of its input is a job, as JSON."""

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
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, load_model


def dequantize(folder, destination, exactly=False):
    """Unless it is to be exact, MLX rounds each step to the type of the scales."""
    model, _ = load_model(Path(folder))
    if exactly:
        model.set_dtype(mx.float32)
    mx.save_safetensors(destination, dict(tree_flatten(dequantize_model(model).parameters())))


def logits(folder, tokens, destination, adapter=None):
    model, _ = mlx_lm.load(folder, adapter_path=adapter)
    model.set_dtype(mx.float32)
    mx.save(destination, model(mx.array([tokens]))[0])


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


JOBS = {job.__name__: job for job in (dequantize, logits, answer, random_adapter, command, mlx_lm.convert)}
for line in sys.stdin:
    job, arguments, options = json.loads(line)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            reply = {"result": JOBS[job](*arguments, **options)}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(reply), flush=True)
