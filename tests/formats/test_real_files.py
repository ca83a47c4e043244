"""Files from the formats' own libraries, and from our own earlier selves."""

import json
import re

import pytest

import weightcast
from support import GOLDEN, SAMPLES, contents, expected_hashes, hashes, listing, run, sha256
from weightcast.formats.registry import formats

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not beside the checkout")
OWN = expected_hashes(GOLDEN) | expected_hashes(GOLDEN / "frozen")
SAMPLE_FOLDERS = [SAMPLES / name for name in ("real", "made", "ztensor") if SAMPLES.is_dir()]
SAMPLED = {
    path: each
    for folder in SAMPLE_FOLDERS
    for file in folder.rglob("expected.json")
    for path, each in expected_hashes(file.parent).items()
}
CASES = SAMPLES / "ztensor-conformance" / "cases.md"
OUTCOMES = re.findall(r"^\| (\S+\.zt) \| (.*?) \|", CASES.read_text(), re.MULTILINE) if CASES.exists() else []


@pytest.mark.parametrize("path", OWN, ids=lambda path: path.name)
def test_golden_and_frozen_files_open_whole(path):
    assert hashes(path) == OWN[path]
    assert weightcast.verify(path).tensor_count == len(OWN[path])


def test_every_format_and_encoding_that_we_write_has_a_frozen_file():
    for to in formats.WRITERS:
        for compress in ("", *(f"-{name}" for name in formats.writer_named(to).compressions)):
            assert [path for path in OWN if path.parent.name == "frozen" and path.stem == to + compress]


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_casts_give_torchs_bits(tmp_path, dtype):
    weightcast.convert(GOLDEN / "model.pt", tmp_path / "out.safetensors", dtype=dtype)
    expected = json.loads((GOLDEN / "expected.json").read_text())["model.pt"]
    found = {name: sha256(data) for name, (_, _, data) in contents(tmp_path / "out.safetensors").items()}
    assert found == {name: each.get(dtype, each["sha256"]) for name, each in expected.items()}


def test_golden_is_small_and_free_of_machine_paths():
    files = [path.read_bytes() for path in GOLDEN.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert sum(map(len, files)) < 2_000_000
    assert not any(re.search(rb"/(home|root|tmp|Users|work)/", data) for data in files)


@needs_samples
@pytest.mark.parametrize("path", SAMPLED, ids=lambda path: path.name)
def test_samples_match_their_expected_values(path):
    found = hashes(path)
    may_hold_more = "module" in path.name or path.suffix == ".jit"
    assert ({name: found.get(name) for name in SAMPLED[path]} if may_hold_more else found) == SAMPLED[path]


@needs_samples
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("flipped_bit.pt", "CRC-32"),
        ("html_page.pth", "web page"),
        ("lfs_pointer.safetensors", "Git LFS"),
        ("meta_tensor.pt", "meta tensor"),
        ("name_collision.pt", "collide"),
        ("trailing_bytes.safetensors", "16 trailing bytes"),
        ("truncated.safetensors", "20 bytes are missing"),
        ("truncated_zip.pt", "bytes are missing"),
    ],
)
def test_bad_samples_are_refused_with_cause_and_remedy(tmp_path, file, cause):
    result = run("convert", SAMPLES / "made" / "bad" / file, tmp_path / "out.safetensors")
    assert (result.returncode, cause in result.stderr, len(result.stderr.splitlines())) == (1, True, 2)
    assert listing(tmp_path) == []


@needs_samples
@pytest.mark.parametrize(("file", "outcome"), OUTCOMES)
def test_the_conformance_corpus(file, outcome):
    path = CASES.parent / file
    if outcome == "fails at open":
        with pytest.raises(weightcast.Error):
            weightcast.open(path)
        return
    weightcast.open(path).close()
    action = weightcast.verify if "verify" in outcome else contents if "read" in outcome else None
    if action and re.search("fails|refused", outcome):
        with pytest.raises(weightcast.UnsupportedError if "refused" in outcome else weightcast.DamagedError):
            action(path)
    elif action:
        assert action(path)
