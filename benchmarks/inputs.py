"""Makes the benchmarks' inputs when they are first needed, each in a process of its own: `inputs.py NAME PATH`."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parent / "build" / "bench"


def declared(table: str) -> dict:
    """The `CASES` or the `INPUTS` of all features."""
    found = {}
    for path in sorted((HERE / "features").glob("[!_]*.py")):
        entries = getattr(importlib.import_module(f"features.{path.stem}"), table, {})
        if twice := found.keys() & entries.keys():
            sys.exit(f"{path.name} repeats these names of another feature's {table}: {sorted(twice)}")
        found |= entries
    return found


def files_of(path: Path) -> list[Path]:
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def input_path(name: str) -> Path:
    """An input that is made from another one calls this too."""
    path = FOLDER / "inputs" / name
    if not path.exists():
        partial = path.with_name(f"partial-{name}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        delete(partial)
        subprocess.run([sys.executable, HERE / "inputs.py", name, partial], check=True, stdout=sys.stderr)
        partial.rename(path)
        os.sync()
    return path


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    declared("INPUTS")[sys.argv[1]](Path(sys.argv[2]))
