"""conda-forge's build of llama.cpp, which `make interop` installs."""

import os
import shutil
import subprocess
from pathlib import Path

from support import ROOT

# These programs print from a thread that they don't wait for, so on a busy machine they may lose their last lines.
# A run is whole if it has these words, and is otherwise repeated.
LAST_WORDS = {"llama-completion": "total time", "llama-perplexity": "PPL = "}
ATTEMPTS = 10


def folder():
    """The installation, with the programs in bin/ and ggml in lib/. `make interop-newer` names another."""
    if other := os.environ.get("LLAMA_CPP_BUILD"):
        return Path(other)
    own = ROOT / ".venv-llama-cpp"
    return own if own.exists() else Path(shutil.which("llama-quantize") or own / "bin/llama-quantize").parents[1]


def run(program, *arguments, check=True):
    command = [folder() / "bin" / program, *map(str, arguments)]
    for _ in range(ATTEMPTS):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode or LAST_WORDS.get(program, "") in done.stdout + done.stderr:
            break
    assert not (check and done.returncode), done.stderr[-3000:]
    return done
