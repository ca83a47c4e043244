"""Regenerates what cases.toml lists, and each expected.json. An argument names another folder for them."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

GOLDEN = Path(__file__).resolve().parent
SETTINGS = {
    # Some libraries save a set as a list, in the order of its hashes.
    "PYTHONHASHSEED": "0",
    # torch's last bits otherwise depend on the CPU.
    "ATEN_CPU_CAPABILITY": "default",
    "OMP_NUM_THREADS": "1",
    "MLX_DISABLE_COMPILE": "1",
    "HF_HUB_OFFLINE": "1",
    "TQDM_DISABLE": "1",
}


def run_maker(environment: str, script: str, job: dict, folder: Path) -> dict:
    command = [GOLDEN.parent / environment / "bin" / "python", "-B", GOLDEN / "makers" / script]
    output = subprocess.check_output(command, input=json.dumps(job), cwd=folder, env=os.environ | SETTINGS, text=True)
    return json.loads(output)


def with_tensors(case: dict, cases: dict) -> dict:
    return {**case, "tensors": [tensor for name in case.get("sets", ()) for tensor in cases["sets"][name]]}


def save_expected(expected: dict, folder: Path) -> None:
    files = [
        f" {json.dumps(file)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in tensors.items())
        for file, tensors in expected.items()
    ]
    (folder / "expected.json").write_text("{\n" + "\n },\n".join(files) + "\n }\n}\n")


def make_files(cases: dict, folder: Path) -> None:
    expected = {}
    for case in cases["file"]:
        (folder / case["name"]).unlink(missing_ok=True)
        library, version = case["library"].split("==")
        environment = f".venv-only-{library}-{version}"
        expected[case["name"]] = run_maker(environment, f"{library}_maker.py", with_tensors(case, cases), folder)
    save_expected(expected, folder)


def make_joint(cases: dict, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    expected = {}
    for environment, libraries in cases["joint-libraries"].items():
        own = [with_tensors(case, cases) for case in cases["joint"] if case.get("in", "references") == environment]
        expected |= run_maker(f".venv-{environment}", "joint.py", {"libraries": libraries, "cases": own}, folder)
    save_expected(expected, folder)


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else GOLDEN
    cases = tomllib.loads((GOLDEN / "cases.toml").read_text(encoding="utf-8"))
    make_files(cases, folder)
    make_joint(cases, folder / "joint")


if __name__ == "__main__":
    main()
