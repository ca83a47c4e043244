"""The cases of golden/joint, which the reference libraries wrote and gave the values of."""

import json
import tomllib

import pytest

import weightcast
from support import GOLDEN, expected_hashes, hashes
from support.imatrix_files import marked_figures
from weightcast.formats.dtypes.blocks import DECODABLE

JOINT = GOLDEN / "joint"
CASES = {case["name"]: case for case in tomllib.loads((GOLDEN / "cases.toml").read_text(encoding="utf-8"))["joint"]}
EXPECTED = expected_hashes(JOINT)
# golden/README.md says why these have none.
WITHOUT_GOLDEN_FILES = {"deepspeed", "nemo", "pytorch-tar"}


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("name", CASES)
def test_a_case_converts_to_the_values_of_its_own_library(tmp_path, name):
    source, options = JOINT / CASES[name].get("source", name), CASES[name].get("options", {})
    options = options | {key: JOINT / options[key] for key in ("adapter", "files_from") if key in options}
    destination = f"{tmp_path}/{CASES[name].get('destination', 'out.zt')}"
    weightcast.convert(source, destination, fsync=False, **options)
    assert hashes(destination) == EXPECTED[JOINT / name]


def facts_of(name):
    return json.loads((JOINT / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["tokenizers/byte-level", "tokenizers/sentencepiece", "sentence-transformers"])
def test_a_tokenizer_reaches_gguf_and_comes_back(tmp_path, name):
    weightcast.convert(JOINT / name, path := tmp_path / "out.gguf", fsync=False)
    weightcast.convert(path, tmp_path / "back", fsync=False)
    facts = facts_of(name)
    with weightcast.open(path) as checkpoint:
        assert {key: checkpoint.metadata[key] for key in facts["keys"]} == facts["keys"]
    vocabulary = json.loads((tmp_path / "back/tokenizer.json").read_bytes())["model"]["vocab"]
    assert vocabulary == {token: number for number, token in enumerate(facts["tokens"])}


@pytest.mark.parametrize("file", ["imatrix.gguf", "imatrix.dat"])
def test_an_importance_matrix_gives_the_figures_that_llama_imatrix_was_given(file):
    found = marked_figures(JOINT / CASES["llama-imatrix"]["base"], imatrix=JOINT / "llama-imatrix" / file)
    assert {name: each.tolist() for name, each in found.items()} == facts_of("llama-imatrix")


def test_every_block_type_that_is_decoded_has_a_golden_tensor():
    assert set(CASES["blocks.gguf"]["types"]) == set(map(str, DECODABLE))


def test_every_format_that_is_read_has_a_golden_file():
    paths = [*expected_hashes(GOLDEN), *expected_hashes(GOLDEN / "frozen"), *EXPECTED]
    # A file reports its own generation, and an index the format of its shards.
    found = {weightcast.verify(path).format.replace("ztensor-1.0", "ztensor-1") for path in paths}
    found |= {"index-json" for path in paths if list(path.glob("*.index.json"))}
    report = weightcast.doctor()
    assert set(report.reads) - {plugin.name for plugin in report.plugins} - found == WITHOUT_GOLDEN_FILES
