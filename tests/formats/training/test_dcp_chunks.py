"""A distributed checkpoint's chunks: those that share one parse, and those that several ranks hold."""

import io

import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support import torch_files as pt
from support import training_files as training
from support.training_files import write_files
from weightcast.formats.pytorch import distributed_data

ARRAYS = {"w": normal(15, 4)}


def test_chunks_of_one_layout_are_parsed_once(tmp_path, monkeypatch):
    parsed, parse = [], distributed_data.parse_archive
    with weightcast.open(write_files(tmp_path / "run", training.dcp_files(ARRAYS, 8))) as checkpoint:
        monkeypatch.setattr(distributed_data, "parse_archive", lambda archive: parsed.append(1) or parse(archive))
        np.testing.assert_array_equal(checkpoint["w"], ARRAYS["w"])
    # Seven chunks have two rows, and the last has one.
    assert len(parsed) == 2


@pytest.mark.parametrize("damaged", [ARRAYS["w"][6].tobytes(), b"_rebuild_tensor_v2"], ids=["data", "pickle"])
def test_a_chunk_that_follows_its_like_is_still_checked(tmp_path, damaged):
    files = training.dcp_files(ARRAYS, 5)
    data = bytearray(files["__2_0.distcp"])
    data[data.index(damaged)] ^= 1
    write_files(tmp_path / "run", files | {"__2_0.distcp": data})
    with pytest.raises(weightcast.DamagedError, match=r"__2_0\.distcp.*checksum mismatch"):
        weightcast.convert(tmp_path / "run", tmp_path / "out.safetensors")


def test_a_chunk_of_the_same_shape_keeps_its_own_strides(tmp_path):
    files, rows = training.dcp_files(ARRAYS, 5), ARRAYS["w"][6:9]
    by_rows = pt.save(io.BytesIO(), pt.tensor(rows)).getvalue()
    by_columns = pt.save(io.BytesIO(), pt.view(pt.Storage(rows.T.flatten()), 0, [3, 4], [1, 3])).getvalue()
    assert by_rows in files["__2_0.distcp"]
    files["__2_0.distcp"] = files["__2_0.distcp"].replace(by_rows, by_columns)
    assert contents(write_files(tmp_path, files)) == described(ARRAYS)
