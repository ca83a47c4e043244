"""How well each scheme can use more cores: the share of its time that is serial, and what a second core gives."""

import os
import sys
import time

from case import Case, Figure, Result, report
from inputs import HERE

SERIAL = f"python {HERE / 'serial.py'}"
GGUF = {
    **{mix: f"<llama >out.gguf --quantize {mix}" for mix in ("q8_0", "q4_0", "q4_k_m", "q6_k")},
    **{
        f"{mix} --imatrix": f"<llama.gguf >out.gguf --quantize {mix} --imatrix <llama.imatrix"
        for mix in ("q4_k_m", "iq4_xs")
    },
}
FOLDERS = {
    **{
        scheme: f"<llama >out --quantize {scheme}"
        for scheme in ("fp8_dynamic", "fp8_block", "w8a8", "w4a16", "nvfp4a16", "mxfp4a16")
    },
    "MLX 4bit": "<llama >out --quantize 4bit --runtime mlx",
}
# As many as the engine writes at once. Each has its own turns, but they all share the GIL.
FILES = 8


def command(*arguments: str) -> None:
    """Run `convert` in this process, with all of its start-up outside the pipeline's runs."""
    from weightcast.cli import main

    if "--imatrix" in arguments:
        # The first worker would otherwise load the compiled search.
        from weightcast.formats.ops.quantization.search import groups

        groups._compiled_search()  # noqa: SLF001
    sys.argv[1:] = ["convert", *arguments, "--no-fsync", "--quiet"]
    try:
        main()
    except SystemExit as ending:
        if ending.code:
            raise


def on_cores(count: str, *arguments: str) -> None:
    from weightcast.engine.pipeline import Pipeline

    def timed(*given: object) -> object:
        started = time.perf_counter()
        found = run(*given)
        seconds.append(time.perf_counter() - started)
        return found

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(count)])
    seconds, run, Pipeline.run = [], Pipeline.run, timed
    command(*arguments)
    report("working", sum(seconds))


def shares(scheme: str) -> tuple[Figure, ...]:
    def share(gil: float, turn: float):
        return lambda results: gil * results[scheme].reported["gil"] + turn * results[scheme].reported["turn"]

    return (
        Figure(f"{scheme}, with the GIL", share(1, 0), "{:.1%}"),
        Figure(f"{scheme}, serial in all", share(1, 1), "{:.1%}", most=0.03),
        Figure(f"{scheme}, projected for {FILES} files at once", share(1, 1 / FILES), "{:.1%}", most=0.03),
    )


def error_of_the_method(results: dict[str, Result]) -> float:
    found = results["a known load"].reported
    return max(abs(found[name] - found[f"clocked {name}"]) for name in ("gil", "turn"))


def second_core(title: str, schemes: dict[str, str]) -> Case:
    def gain(scheme: str) -> Figure:
        def compute(results: dict[str, Result]) -> float:
            one, two = (results[f"{scheme} on {count}"].reported["working"] for count in (1, 2))
            return one / two

        return Figure(f"{scheme}, speed on two cores after start-up", compute, least=1.7)

    commands = {
        f"{scheme} on {count}": f"peer cores.on_cores {count} {arguments}"
        for scheme, arguments in schemes.items()
        for count in (1, 2)
    }
    return Case(f"1 GB Llama to {title}, on 1 core and 2", commands, figures=tuple(map(gain, schemes)))


CASES = {
    "serial": Case(
        "1 GB Llama, the serial share of quantizing",
        {"a known load": SERIAL} | {scheme: f"{SERIAL} {arguments}" for scheme, arguments in (GGUF | FOLDERS).items()},
        runs=3,
        figures=(
            Figure("The method's error on the known load", error_of_the_method, "{:.1%}", most=0.01),
            *(figure for scheme in GGUF | FOLDERS for figure in shares(scheme)),
        ),
    ),
    "second-core-gguf": second_core("GGUF", GGUF),
    "second-core": second_core("a folder", FOLDERS),
}
