"""Files from the formats' own libraries, and from our own earlier selves."""

import json
import re

import pytest

import weightcast
from support import GOLDEN, SAMPLES, contents, expected_hashes, hashes, listing, run, sha256
from weightcast.formats.registry import formats

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not beside the checkout")
OWN = expected_hashes(GOLDEN) | expected_hashes(GOLDEN / "frozen")
SAMPLE_FOLDERS = [SAMPLES / name for name in ("real", "made", "ztensor", "frameworks") if SAMPLES.is_dir()]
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
    for to in (each.name for each in formats.BUILT_IN if each.writer):
        for compress in ("", *(f"-{name}" for name in formats.named(to).load_writer().compressions)):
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
    assert sum(map(len, files)) < 7_000_000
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
    assert result.returncode == 1
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 2
    assert listing(tmp_path) == []


@needs_samples
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("bad/tensor_parallel.nemo", "split among parallel ranks"),
        ("bad/void_fp8.npz", "raw bytes"),
        ("not-read/flax.msgpack", "Flax"),
        ("not-read/keras3.keras", "Keras"),
        ("not-read/keras3.weights.h5", "HDF5"),
        ("not-read/raw.onnx", "ONNX"),
    ],
)
def test_other_frameworks_samples_are_refused_by_name(tmp_path, file, cause):
    with pytest.raises(weightcast.UnsupportedError) as caught:
        weightcast.convert(SAMPLES / "frameworks" / file, tmp_path / "out.safetensors")
    assert cause in caught.value.cause


@needs_samples
@pytest.mark.parametrize("name", ["plain_pickle", "numpy_pickle", "joblib_dump", "unzipped"])
def test_reported_files_give_their_tensors(tmp_path, name):
    case = json.loads((SAMPLES / "reported/cases.json").read_text())[name]
    weightcast.convert(SAMPLES / "reported" / case["convert"][0], tmp_path / "out.safetensors")
    expected = {name: (each["dtype"], each["shape"], each["sha256"]) for name, each in case["tensors"].items()}
    assert hashes(tmp_path / "out.safetensors") == expected


# The corpus says only at which stage a file must fail. These are the causes that it must fail for.
DAMAGED = {
    r"attribute-key-.*": "name .* of an attribute",
    r"(object-)?attributes-not-a-map": "'attributes' must be a map",
    r"blob-array-with-three-elements|schema-blob-arity": "blob must be an offset and a length",
    r"(blob|manifest)-misaligned": "4,100 is not a multiple of 4096",
    r"blob-offset-zero|(blob|manifest)-out-of-bounds": "bytes at offset .* are out of range",
    r"(shard-)?blob-partial-overlap": "'a' and 'b' overlap",
    r"bool-invalid-byte": "BOOL values are neither 0 nor 1",
    r"cbor-(depth|duplicate-key|indefinite)": "not valid CBOR",
    r"cbor-(non-shortest|tag|trailing-bytes|unsorted-keys)": "not in the deterministic CBOR form",
    r"csr-index-out-of-cols": "sparse index 5 is out of range",
    r"csr-indptr-count": "2 sparse pointers",
    r"csr-indptr-not-zero-based": "pointers must rise from 0",
    r"csr-missing-part": "needs .*'indptr'",
    r"csr-row-not-increasing": "don't strictly ascend",
    r"csr-signed-indices": "must all be u32 or all be u64",
    r"csr-values-size": "2 sparse values for 3 entries",
    r"data-shard-nonzero-offset": "the manifest .* a length of zero",
    r"dense-extra-part": "needs .*'data'.*'extra'",
    r"dense-(f4-)?size-mismatch": r"values need \d+ bytes",
    r"f4-(nonzero-odd-nibble|packed-odd-count)": "unused half of its last F4 byte",
    r"file-too-small": "only 10 bytes",
    r"footer-magic": "no footer",
    r"(manifest-hash|verify-digest)-mismatch": "XXH3 checksum mismatch",
    r"name-(empty|nul|too-long)": "name .* of an object",
    r".*encoding-without-decoded-length": "encoding and decoded_length",
    r"schema-digest-uppercase-hex": "digest .* is malformed",
    r"schema-ltype-dtype-mismatch": "must have the dtype u8",
    r"schema-missing-objects": "lacks 'objects'",
    r"schema-unknown-dtype": "'f4' is not a zTensor dtype",
    r"shape-product-overflow": "fit 63 bits",
    r"shard-name-.*": "shard name .* is not allowed",
    r"shard-ref-not-in-table": "shard 'base' is not declared",
    r"shard-table-key-not-text": "name of a shard .* is not text",
}
UNSUPPORTED = {
    r".*encoding-refused": "can't interpret its encoding",
    r"header-magic": "the format is unknown",
    r"manifest-too-large": "size of the index .* over the limit",
    r"shape-rank-65": "dimensions is 65",
    r"version-unsupported": "generation 3",
}


def expected_refusal(path):
    [(kind, cause)] = [
        (kind, cause)
        for kind, causes in ((weightcast.DamagedError, DAMAGED), (weightcast.UnsupportedError, UNSUPPORTED))
        for stems, cause in causes.items()
        if re.fullmatch(stems, path.stem)
    ]
    return pytest.raises(kind, match=cause)


@needs_samples
@pytest.mark.parametrize(("file", "outcome"), OUTCOMES)
def test_the_conformance_corpus(file, outcome):
    path = CASES.parent / file
    if outcome == "fails at open":
        with expected_refusal(path):
            weightcast.open(path)
        return
    weightcast.open(path).close()
    action = weightcast.verify if "verify" in outcome else contents if "read" in outcome else None
    if action and re.search("fails|refused", outcome):
        with expected_refusal(path):
            action(path)
    elif action:
        assert action(path)
