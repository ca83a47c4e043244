"""Whatever a Writer accepts, its Reader must open. The limits are lowered here, so that small files reach them."""

from bisect import bisect_left

import numpy as np
import pytest

import weightcast
from support import contents, described, listing
from support import torch_files as pt
from support.remedies import follow, refusal
from weightcast.formats.common import limits
from weightcast.formats.core.tensor import listed_as
from weightcast.formats.core.writer import Compression
from weightcast.formats.registry import formats
from weightcast.planning import weights

WRITERS = [
    (name, compress)
    for name in ("safetensors", "pytorch", "ztensor", "ztensor-1.1", "ztensor-1.2")
    for compress in (None, *formats.named(name).load_writer().compressions)
]
ARRAYS = {f"w{number}": np.float32([number, 1]) for number in range(12)}
LONGER = ["--rename", "^=" + "x" * 200]
SHARED = pt.tensor(np.arange(3))
AWKWARD = {
    "many": lambda: {str(number): pt.tensor(np.uint16([number])) for number in range(150)},
    "long names": lambda: {"\U0001f600" * 250 + str(number): pt.tensor(np.float32([1])) for number in range(9)},
    "escapes and ties": lambda: {"\x01\U0001f600" * 200 + str(number): SHARED for number in range(9)},
    "high rank": lambda: {str(number): pt.tensor(np.zeros([300] + [1] * 63, bool)) for number in range(9)},
}


def lower(monkeypatch, name, most):
    monkeypatch.setattr(limits, name, getattr(limits, name)._replace(most=most))


@pytest.mark.parametrize("limit", ["INDEX_BYTES", "PICKLE_MEMORY"])
@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize(("to", "compress"), WRITERS)
def test_a_file_opens_under_the_lowest_limit_that_its_writer_accepts(tmp_path, monkeypatch, to, compress, case, limit):
    source = pt.save(tmp_path / "in.pt", AWKWARD[case]())
    weightcast.convert(source, tmp_path / "out.file", to=to, compress=compress, fsync=False)
    expected, kind = contents(source), formats.named(to).load_writer()
    with weightcast.open(source) as checkpoint:
        tensors = [each if kind.holds_ties else listed_as(each, each.name) for each in checkpoint]

    def is_accepted(most):
        lower(monkeypatch, limit, most)
        try:
            kind({}, compress and Compression(compress)).arrange(tensors)
        except weightcast.UnsupportedError:
            return False
        return True

    lower(monkeypatch, limit, bisect_left(range(1 << 20), True, key=is_accepted))
    assert contents(tmp_path / "out.file") == expected


@pytest.fixture
def source(tmp_path):
    return pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS))


def renamed(names):
    return described({"x" * 200 + name: ARRAYS[name] for name in names})


@pytest.mark.parametrize("to", dict(WRITERS))
def test_an_index_that_is_too_large_is_refused_by_a_dry_run_and_fewer_tensors_fit(tmp_path, source, monkeypatch, to):
    lower(monkeypatch, "INDEX_BYTES", 2000)
    command = ["convert", source, tmp_path / "out.file", "--to", to, *LONGER]
    assert "could not be read back: the size of the index" in refusal(*command, "--dry-run")
    follow("--include", *command, value="w1*")
    assert contents(tmp_path / "out.file") == renamed(["w1", "w10", "w11"])


def test_smaller_shards_mend_an_index_that_is_too_large(tmp_path, source, monkeypatch):
    lower(monkeypatch, "INDEX_BYTES", 3200)
    follow("--max-shard-size", "convert", source, f"{tmp_path}/out/", "--to", "ztensor", *LONGER, value="32")
    assert contents(tmp_path / "out") == renamed(ARRAYS)


def test_a_shard_index_that_is_too_large_is_refused(tmp_path, source, monkeypatch):
    lower(monkeypatch, "INDEX_BYTES", 2000)
    follow("--include", "convert", source, f"{tmp_path}/out/", "--max-shard-size", "8", *LONGER, value="w1*")
    assert contents(tmp_path / "out") == renamed(["w1", "w10", "w11"])


def test_too_many_tensors_are_refused_even_in_shards(tmp_path, source, monkeypatch):
    """Only a transform that adds tensors, or a plug-in's Reader, can get this far."""
    lowered = type("Limits", (), vars(limits) | {"TENSORS": limits.TENSORS._replace(most=5)})
    monkeypatch.setattr(weights, "limits", lowered)
    follow("--include", "convert", source, f"{tmp_path}/out/", "--max-shard-size", "8", value="w1*")
    assert contents(tmp_path / "out") == described({name: ARRAYS[name] for name in ("w1", "w10", "w11")})


def test_a_tensor_too_large_to_decompress_is_not_compressed(tmp_path, source, monkeypatch):
    lower(monkeypatch, "DECODED_BYTES", 7)
    assert "Leave out --compress" in refusal("convert", source, tmp_path / "out.zt", "--compress", "zstd")
    weightcast.convert(source, tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described(ARRAYS)


@pytest.mark.parametrize("to", dict(WRITERS))
@pytest.mark.parametrize(("shape", "cause"), [((1, 1, 1), "dimensions is 3"), ((0, 1 << 60), "more elements")])
def test_a_shape_that_no_reader_takes_is_refused(tmp_path, monkeypatch, to, shape, cause):
    lower(monkeypatch, "RANK", 2)
    with pytest.raises(weightcast.UnsupportedError, match=cause), weightcast.create(tmp_path / "a.b", to=to) as writer:
        writer.add_tensor("w", np.zeros(shape, np.uint8))
    assert listing(tmp_path) == []


@pytest.mark.parametrize(("to", "compress"), [each for each in WRITERS if each[1]])
def test_zeros_never_compress_further_than_a_reader_believes(tmp_path, to, compress):
    zeros = np.zeros(8 << 20, np.uint8)
    with weightcast.create(tmp_path / "out.zt", to=to, compress=compress, fsync=False) as writer:
        writer.add_tensor("w", zeros)
    assert contents(tmp_path / "out.zt") == described({"w": zeros})
