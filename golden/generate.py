"""Regenerates the files that cases.toml lists, and expected.json. An argument names another folder for them."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

GOLDEN = Path(__file__).resolve().parent


def make(case: dict, folder: Path) -> dict:
    library, version = case["library"].split("==")
    python = GOLDEN.parent / f".venv-only-{library}-{version}" / "bin" / "python"
    command = [python, "-B", GOLDEN / "makers" / f"{library}_maker.py"]
    output = subprocess.run(command, input=json.dumps(case), cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(output.stdout)


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else GOLDEN
    cases = tomllib.loads((GOLDEN / "cases.toml").read_text(encoding="utf-8"))
    expected = {}
    for case in cases["file"]:
        (folder / case["name"]).unlink(missing_ok=True)
        tensors = [tensor for name in case["sets"] for tensor in cases["sets"][name]]
        expected[case["name"]] = make({**case, "tensors": tensors}, folder)
    files = [
        f" {json.dumps(file)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in tensors.items())
        for file, tensors in expected.items()
    ]
    (folder / "expected.json").write_text("{\n" + "\n },\n".join(files) + "\n }\n}\n")


if __name__ == "__main__":
    main()
