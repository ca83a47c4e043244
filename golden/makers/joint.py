"""Makes an environment's `[[joint]]` cases in one process, since importing their libraries takes most of the time.

The cases come on stdin. `maker = "numpy_files.npz"` names a function of a module beside this one, which writes the
case into the working folder and returns the tensors that its library reads there.
"""

import json
import sys
import warnings
from contextlib import redirect_stdout
from importlib import import_module, metadata


def ensure_pinned(libraries: list[str]) -> None:
    for library in libraries:
        name, version = library.split("==")
        if (found := metadata.version(name).partition("+")[0]) != version:
            sys.exit(f"cases.toml asks for {library}, but the environment has {found}.")


def main() -> None:
    warnings.simplefilter("ignore")
    job, expected = json.load(sys.stdin), {}
    ensure_pinned(job["libraries"])
    for case in job["cases"]:
        module, function = case["maker"].split(".")
        with redirect_stdout(sys.stderr):
            expected[case["name"]] = getattr(import_module(module), function)(case)
    json.dump(expected, sys.stdout)


main()
