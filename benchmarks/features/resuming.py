"""What --resume costs a run that is not disturbed, and what it saves one that is stopped at 90%."""

import contextlib
import time

from case import Case, Figure, ours, report

CAST = "--dtype bf16 --max-shard-size 50MB"


def stopped_and_resumed(source: str, destination: str) -> None:
    import weightcast

    def stop_at_90(done: int, total: int) -> None:
        if done >= 0.9 * total:
            raise KeyboardInterrupt

    options = {"quantize": "q4_k_m", "max_shard_size": "20MB", "fsync": False, "resume": True}
    with contextlib.suppress(KeyboardInterrupt):
        weightcast.convert(source, destination, to="gguf", progress=stop_at_90, **options)
    for name in ("resumed", "whole"):
        started = time.perf_counter()
        weightcast.convert(source, destination, to="gguf", overwrite=True, **options)
        report(name, time.perf_counter() - started)


CASES = {
    "resume": Case(
        "1.5 GB, F32 to BF16 in shards of 50 MB, with --resume",
        {"weightcast": ours("f32.pt", f"{CAST} --resume", "shards"), "without it": ours("f32.pt", CAST, "shards")},
        most_mib=64,
        figures=(Figure("Time over that without it", lambda by: by["weightcast"].seconds / by["without it"].seconds),),
        in_turns=True,
    ),
    "resume-at-90": Case(
        "A Llama of 1 GB to Q4_K_M in parts of 20 MB: stopped at 90%, resumed, and converted anew",
        {"weightcast": "peer resuming.stopped_and_resumed <llama >parts"},
        runs=3,
        figures=(
            Figure(
                "Resuming, as a share of a whole run",
                lambda by: by["weightcast"].reported["resumed"] / by["weightcast"].reported["whole"],
                "{:.0%}",
                most=0.35,
            ),
        ),
    ),
}
