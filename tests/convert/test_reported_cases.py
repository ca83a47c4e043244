"""Each of the sample inputs of the kinds that users report gives its stated result on the command line."""

import json
from fnmatch import fnmatchcase

import pytest

import weightcast
from support import SAMPLES, hashes, listing
from support.remedies import attempt

CASES = {
    f"{folder.name}/{name}": (folder, case)
    for folder in sorted(SAMPLES.glob("reported*"))
    for name, case in json.loads((folder / "cases.json").read_text()).items()
}
FIELDS = {"convert", "tensors", "may_differ", "warns", "refused", "or_refused", "metadata_not", "no_file_says"}
FIELDS |= {"why", "gguf_keys", "json", "files", "same_file", "no_name_has"}


def unmentioned(words, text):
    return [word for word in words if word not in text]


def fixed(tensors, case):
    free = case.get("may_differ", [])
    return {name: each for name, each in tensors.items() if not any(fnmatchcase(name, glob) for glob in free)}


def check_files(output, folder, case):
    assert unmentioned(case.get("files", []), listing(output) if output.is_dir() else []) == []
    for name, original in case.get("same_file", {}).items():
        assert (output / name).read_bytes() == (folder / original).read_bytes()
    for name, values in case.get("json", {}).items():
        assert values.items() <= json.loads((output / name).read_text()).items()
    if "no_file_says" in case:
        assert [file for file in listing(output) if case["no_file_says"].encode() in (output / file).read_bytes()] == []


@pytest.mark.skipif(not CASES, reason="the sample files are not beside the checkout")
@pytest.mark.parametrize("name", CASES)
def test_reported_case(tmp_path, monkeypatch, name):
    folder, case = CASES[name]
    assert set(case) <= FIELDS
    source, destination, *flags = case["convert"]
    output = tmp_path / destination
    monkeypatch.chdir(folder)
    result = attempt("convert", source, output, *flags)
    # Where the right result is given, a refusal is not good enough for the cases that weightcast can merge or unwrap.
    may_refuse = "or_refused" in case and "--adapter" not in flags and "no_name_has" not in case
    if "refused" in case or (may_refuse and result.exit_code):
        assert result.exit_code == 1, result.output
        assert unmentioned(case.get("refused") or case["or_refused"], result.stderr) == []
        assert listing(tmp_path) == []
        return
    assert result.exit_code == 0, result.output
    assert unmentioned(case.get("warns", []), result.stderr) == []
    if "tensors" in case:
        expected = {key: (each["dtype"], each["shape"], each["sha256"]) for key, each in case["tensors"].items()}
        assert fixed(hashes(output), case) == fixed(expected, case)
    if "no_name_has" in case:
        assert [name for name in hashes(output) if case["no_name_has"] in name] == []
    for key, value in case.get("metadata_not", {}).items():
        assert weightcast.inspect(output).metadata.get(key) != value
    if "gguf_keys" in case:
        assert case["gguf_keys"].items() <= weightcast.inspect(output).metadata.items()
    check_files(output, folder, case)
