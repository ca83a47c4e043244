"""Fuzzes the named targets, or all, with atheris. FUZZ_SECONDS sets the time for each; findings go to build/fuzz/."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

LIMITS = ["-rss_limit_mb=1024", "-malloc_limit_mb=512", "-timeout=20", "-max_len=16384"]


def fuzz_here(name, arguments):
    import atheris

    with atheris.instrument_imports(include=["weightcast"]):
        import pkgutil

        import weightcast

        # Most modules are imported lazily, and would miss their instrumentation. Some need an extra that is not here.
        for module in pkgutil.walk_packages(weightcast.__path__, "weightcast."):
            with suppress(ImportError):
                if not module.name.endswith("__main__"):
                    __import__(module.name)
    from support.fuzzing import TARGETS, exercise

    as_file = TARGETS[name][1]
    atheris.Setup([sys.argv[0], *arguments], lambda data: exercise(as_file(data)))
    atheris.Fuzz()


def fuzz(name, seeds, folder):
    (corpus := folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [*LIMITS, f"-max_total_time={os.environ.get('FUZZ_SECONDS', 600)}", f"-artifact_prefix={folder}/{name}-"]
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        command = [sys.executable, __file__, "--here", name, *options, corpus]
        status = subprocess.run(command, stdout=output, stderr=output, check=False).returncode
    print(f"{name}: {f'FAILED, see {log}' if status else log.read_text(errors='replace').splitlines()[-1]}", flush=True)
    return status


def main():
    if sys.argv[1:2] == ["--here"]:
        return fuzz_here(sys.argv[2], sys.argv[3:])
    from support import ROOT
    from support.fuzzing import TARGETS

    seeds = {name: TARGETS[name][0]() for name in sys.argv[1:] or TARGETS}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(any(list(pool.map(lambda name: fuzz(name, seeds[name], ROOT / "build/fuzz"), seeds))))


if __name__ == "__main__":
    sys.exit(main())
