"""Each of the sample inputs of the kinds that users report gives its stated result on the command line."""

import json
from fnmatch import fnmatchcase

import pytest

import weightcast
from support import SAMPLES, hashes, listing
from support.remedies import attempt

FOLDER = SAMPLES / "reported"
CASES = json.loads((FOLDER / "cases.json").read_text()) if FOLDER.is_dir() else {}
FIELDS = {"convert", "tensors", "may_differ", "warns", "refused", "or_refused", "metadata_not", "no_file_says"}


def unmentioned(words, text):
    return [word for word in words if word not in text]


def fixed(tensors, case):
    free = case.get("may_differ", [])
    return {name: each for name, each in tensors.items() if not any(fnmatchcase(name, glob) for glob in free)}


@pytest.mark.skipif(not CASES, reason="the sample files are not beside the checkout")
@pytest.mark.parametrize("name", CASES)
def test_reported_case(tmp_path, name):
    case = CASES[name]
    assert set(case) <= FIELDS
    source, destination, *flags = case["convert"]
    output = tmp_path / destination
    result = attempt("convert", FOLDER / source, output, *flags)
    if "refused" in case or ("or_refused" in case and result.exit_code):
        assert result.exit_code == 1, result.output
        assert unmentioned(case.get("refused") or case["or_refused"], result.stderr) == []
        assert listing(tmp_path) == []
        return
    assert result.exit_code == 0, result.output
    assert unmentioned(case.get("warns", []), result.stderr) == []
    if "tensors" in case:
        expected = {key: (each["dtype"], each["shape"], each["sha256"]) for key, each in case["tensors"].items()}
        assert fixed(hashes(output), case) == fixed(expected, case)
    for key, value in case.get("metadata_not", {}).items():
        assert weightcast.inspect(output).metadata.get(key) != value
    if "no_file_says" in case:
        assert [file for file in listing(output) if case["no_file_says"].encode() in (output / file).read_bytes()] == []
