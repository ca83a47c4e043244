import numpy as np
import pytest

import weightcast
from support import GOLDEN, contents, described
from support.plain_files import load_safetensors, raw_safetensors, save_safetensors
from weightcast import DamagedError, UnsupportedError


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [stop - start], "data_offsets": [start, stop]}


def test_offsets_come_from_the_index_not_from_its_order(tmp_path):
    header = {"late": entry(1, 5, [2], "U16"), "none": entry(1, 1), "early": entry(0, 1), "__metadata__": None}
    path = raw_safetensors(tmp_path / "in", header, bytes([9, 1, 0, 2, 0]))
    expected = {"late": np.uint16([1, 2]), "none": np.uint8([]), "early": np.uint8([9])}
    assert contents(path) == described(expected)


def test_a_header_whose_length_looks_like_a_pickle(tmp_path):
    path = raw_safetensors(
        tmp_path / "in", b'{"w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}'.ljust(0x0280), b"\7"
    )
    assert contents(path) == described({"w": np.array(7, np.uint8)})


def test_our_file_is_the_reference_writers_byte_for_byte(tmp_path):
    weightcast.convert(GOLDEN / "dtypes.safetensors", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == (GOLDEN / "dtypes.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("header", "size", "kind", "cause"),
    [
        ({"a": entry(0, 4), "b": entry(2, 6)}, 6, DamagedError, "'b'.*overlap those of 'a'"),
        ({"a": entry(2, 6)}, 6, DamagedError, "leave a gap of 2"),
        ({"a": entry(0, 1 << 50)}, 6, DamagedError, "truncated.* 1,125,899,906,842,618 bytes are missing"),
        ({"a": entry(0, 4)}, 6, DamagedError, "2 trailing bytes"),
        ({"a": entry(0, 4, [3])}, 4, DamagedError, "need 3 bytes"),
        ({"a": entry(0, 4, [True, 4])}, 4, DamagedError, "shape must be whole numbers"),
        ({"a": entry(0, 0, [0, 1 << 62, 1 << 62])}, 0, DamagedError, "more elements"),
        ({"a": entry(0, 1, [1] * 65)}, 1, UnsupportedError, "dimensions is 65"),
        ({"a": entry(0, 1, dtype="Q4")}, 1, UnsupportedError, "'Q4' is unknown"),
        ({"a": entry(0, 2, [3], "F4")}, 2, DamagedError, "whole bytes"),
        ({"__metadata__": {"epoch": 1}}, 0, DamagedError, "text to text"),
        (b'{"a":{},"a":{}}', 0, DamagedError, "duplicate key 'a'"),
        (b'{"a":' + b"[" * 100_000, 0, DamagedError, "nested too deeply"),
        (b'{"\xff":1}', 0, DamagedError, "can't decode byte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_with_its_cause(tmp_path, header, size, kind, cause):
    with pytest.raises(kind, match=cause):
        weightcast.open(raw_safetensors(tmp_path / "in", header, bytes(size)))


def test_a_huge_declared_header_is_refused_unread(tmp_path):
    (tmp_path / "in").write_bytes(b"\xff" * 8 + b"{}")
    with pytest.raises(UnsupportedError, match="size of the index"):
        weightcast.open(tmp_path / "in")


def test_metadata_is_carried_and_format_is_added_only_when_absent(tmp_path):
    source, output = (
        save_safetensors(tmp_path / "in", {"w": np.uint8([1])}, {"by": '"é"\n'}),
        tmp_path / "o.safetensors",
    )
    weightcast.convert(source, output, metadata=["url=a=b"])
    assert load_safetensors(output)[1] == {"by": '"é"\n', "format": "pt", "url": "a=b"}
    weightcast.convert(save_safetensors(source, {"w": np.uint8([1])}, {"format": "mlx"}), output, overwrite=True)
    assert load_safetensors(output)[1] == {"format": "mlx"}
