"""Times every feature through the command, the library and a batch, and ranks them by their distance from a copy.

    survey.py [--cpu] [WORD...]

It prints a Markdown table of the jobs whose titles hold any of the words, or of all. A ratio is the time on an input of
about 200 MB over that of a plain conversion, done the same way, of as many bytes as the larger of the job's inputs and
output. The library's process has done the job before. `--cpu` goes by CPU time, for a busy machine.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from features.survey_inputs import GGUF_MIXES, PACKED_BY_OTHERS, PACKED_BY_US, survey_input
from inputs import FOLDER, delete, size_of

OUTPUTS = FOLDER / "survey"
FOR_VLLM = "fp8 fp8_dynamic fp8_block fp8_deepseek w8a8 w8a16 w4a16 w4a16_asym nvfp4a16 mxfp4a16"
FOR_GGUF = "q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k_m q4_k_m q5_k_m q6_k iq4_nl iq4_xs"
COPY = "convert <olmo >out"
# A job is a function, its paths and its keywords. `<name` is an input, `>name` is the output, and a bare key is true.
JOBS = [
    *(f"{COPY} {option}" for option in ("dtype=f16", "dtype=f32", "dtype=f8_e4m3", "checksums", "verify")),
    f"{COPY} resume max_shard_size=50MB",
    *(f"convert <olmo >out.{suffix}" for suffix in ("pt", "zt", "gguf", "zt compress=zstd", "zt compress=planes")),
    *(f"convert <{name} >out.safetensors" for name in ("olmo.pt", "olmo.npz", "zstd.zt", "planes.zt")),
    *(f"convert <{name} >out.safetensors" for name in ("dcp", "zero-3", "fsdp")),
    *(f"{COPY} adapter=<{name}" for name in ("lora", "lora-256", "dora")),
    "convert <glm >out adapter=<expert-lora",
    *(f"convert <wan >out adapter=<wan-{kind}.safetensors" for kind in ("dora", "loha", "lokr")),
    *(f"{COPY} average=<olmo-next{weights}" for weights in ("", " average_weights=3,1")),
    *(f"{COPY} quantize={scheme}" for scheme in FOR_VLLM.split()),
    *(f"{COPY}.gguf quantize={mix}" for mix in FOR_GGUF.split()),
    *(f"{COPY} quantize={scheme} runtime=mlx" for scheme in ("3bit", "4bit", "6bit", "8bit", "mxfp4")),
    *(f"{COPY}.gguf imatrix=<olmo-imatrix.gguf {how}" for how in ("quantize=q3_k_m", "quantize=q4_k_m", "fit=4.8bpw")),
    *(f"{COPY} imatrix=<olmo-imatrix.gguf tune quantize={scheme}" for scheme in ("w4a16", "4bit runtime=mlx")),
    "convert <glm >out.gguf imatrix=<glm-imatrix.gguf quantize=q4_k_m",
    *(f"convert <{name} >out.gguf quantize=q8_0" for name in ("granite", "glm", "gpt-oss", "gemma")),
    *(f"convert <{name} >out quantize=4bit runtime=mlx" for name in ("granite", "glm", "gpt-oss", "gemma")),
    *(f"convert <{name} >out quantize=fp8_dynamic" for name in ("glm", "gemma")),
    *(f"convert <{name} >out.gguf" for name in ("modernbert", "100k-tokens", "gpt-oss-mxfp4")),
    "convert <gpt-oss >out.gguf quantize=mxfp4_moe",
    *(f"convert <{name} >out dequantize" for name in (*PACKED_BY_US, *PACKED_BY_OTHERS, "gpt-oss-mxfp4")),
    *(f"convert <{name} >out dequantize runtime=transformers" for name in ("3bit", "4bit")),
    *(f"convert <{mix}.gguf >out dequantize dtype=bf16" for mix in GGUF_MIXES),
    *(f"convert <{name}.gguf >out" for name in ("granite", "glm", "gpt-oss", "100k-tokens")),
    *(f"convert <wan >out.{how}" for how in ("safetensors runtime=comfyui quantize=fp8", "gguf quantize=q4_k_m")),
    "convert <wan.safetensors >out.safetensors runtime=diffusers",
    "convert <olmo-next >out.zt delta_from=<olmo",
    "convert <delta.zt >out.safetensors base=<olmo",
    *("diff <olmo <olmo-next", "diff <olmo <olmo.pt", "diff <olmo <q4_k_m.gguf dequantize"),
    *("inspect <olmo stats", "inspect <olmo hash", "inspect <q4_k_m.gguf stats"),
    *("verify <olmo-with-sums", "verify <olmo.pt", "verify <planes.zt", "open <olmo.pt", "create <olmo >out.zt"),
]


class Call(NamedTuple):
    function: str
    paths: list[str]
    keywords: dict[str, object]
    input_bytes: int


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float = 0


def call_of(job: str, size: str) -> Call:
    def resolved(word: str) -> object:
        if word.startswith("<"):
            inputs.append(survey_input(size, word[1:]))
            return str(inputs[-1])
        return str(OUTPUTS / word[1:]) if word.startswith(">") else word or True

    (function, *words), inputs = job.split(), []
    paths = [resolved(word) for word in words if word[0] in "<>"]
    keywords = {key: resolved(text) for key, _, text in (word.partition("=") for word in words if word[0] not in "<>")}
    return Call(function, paths, keywords, sum(map(size_of, inputs)))


def run_command(*arguments: str) -> Cost:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-P", "-m", "weightcast", *arguments], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) > (arguments[0] == "diff"):
        sys.exit(f"failed: weightcast {' '.join(arguments)}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def through_command(call: Call) -> Cost:
    flags = [f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in call.keywords.items()]
    return run_command(call.function, *call.paths, *flags, *["--no-fsync", "--quiet"] * (call.function == "convert"))


def through_batch(call: Call) -> Cost:
    job = dict(zip(("source", "destination"), call.paths, strict=True), fsync=False, **call.keywords)
    (path := OUTPUTS / "jobs.toml").write_text(
        "[[job]]\n" + "".join(f"{key} = {json.dumps(job[key])}\n" for key in job)
    )
    return run_command("batch", str(path), "--quiet")


def through_library(call: Call) -> Cost:
    import weightcast

    started, cpu_started = time.perf_counter(), time.process_time()
    if call.function == "open":
        with weightcast.open(*call.paths) as checkpoint:
            for tensor in checkpoint:
                checkpoint.read_tensor(tensor, copy=True)
    elif call.function == "create":
        with weightcast.open(call.paths[0]) as checkpoint, weightcast.create(call.paths[1], fsync=False) as writer:
            for tensor in checkpoint:
                writer.add_tensor(tensor.name, checkpoint.read_tensor(tensor))
    else:
        unsynced = {"fsync": False} if call.function == "convert" else {}
        getattr(weightcast, call.function)(*call.paths, **call.keywords, **unsynced)
    return Cost(time.perf_counter() - started, time.process_time() - cpu_started)


class Run(NamedTuple):
    seconds: float
    mib: float
    size: int


def run(way: Callable[[Call], Cost], by_cpu: bool, job: str, size: str) -> Run:
    call = call_of(job, size)
    delete(OUTPUTS)
    OUTPUTS.mkdir(parents=True)
    cost = way(call)
    return Run(cost.cpu_seconds if by_cpu else cost.seconds, cost.mib, max(call.input_bytes, size_of(OUTPUTS)))


def copy_time(timed: Callable[[str, str], Run]) -> Callable[[int], float]:
    """The time of a copy by its bytes, on the line through the best times of the tiny and the large model."""
    tiny, large = (min(timed(COPY, size) for _ in range(4)) for size in ("tiny", "large"))
    return lambda size: tiny.seconds + (large.seconds - tiny.seconds) * (size - tiny.size) / (large.size - tiny.size)


def survey(jobs: list[str], by_cpu: bool, library_process: ProcessPoolExecutor) -> None:
    command, batch = partial(run, through_command, by_cpu), partial(run, through_batch, by_cpu)
    library = partial(run, lambda call: library_process.submit(through_library, call).result(), by_cpu)
    copies, rows = {way: copy_time(way) for way in (command, library, batch)}, []
    for job in jobs:
        print(job, file=sys.stderr)
        ways = {"convert": (command, library, batch), "open": (library,), "create": (library,)}
        # This loads the library's code, and brings the inputs into the system's cache.
        library(job, "large")
        runs = {way: way(job, "large") for way in ways.get(job.split()[0], (command, library))}
        ratios = {way: each.seconds / copies[way](each.size) for way, each in runs.items()}
        cells = [f"{ratios[way]:.1f}" if way in ratios else "" for way in copies]
        if command in runs:
            cells += [f"{runs[command].seconds:.2f}", f"{runs[command].mib:.0f}"]
            cells.append(f"{command(job, 'tiny').seconds:.2f}")
        else:
            cells += [""] * 3
        rows.append((ratios.get(command, ratios[library]), job.replace("<", "").replace(">", ""), cells))
    print("| Job | Command | Library | Batch | The command's seconds | Its peak MiB | Its seconds on a tiny input |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for _, title, cells in sorted(rows, reverse=True):
        print(f"| `{title}` | {' | '.join(cells)} |")
    seconds = [f"{copy(200_000_000):.2f}" for copy in copies.values()]
    print(f"\nA copy of 200 MB takes {', '.join(seconds)} s in those three ways{', of CPU time' * by_cpu}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("words", nargs="*", default=[""])
    given = parser.parse_args()
    # The library has a process of its own, because a command's peak memory starts at its parent's size.
    with ProcessPoolExecutor(1) as process:
        survey([job for job in JOBS if any(word in job for word in given.words)], given.cpu, process)
    delete(OUTPUTS)
