import gzip
import os
import pickle

import pytest

import weightcast
from weightcast import DamagedError, UnsupportedError


@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (b"", DamagedError, "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", UnsupportedError, "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", UnsupportedError, "web page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', UnsupportedError, "web page"),
        (b'{"error":{"status":401}}', UnsupportedError, "no weight_map"),
        (b'// edited\n{"weight_map": {}}', UnsupportedError, "text before its JSON"),
        (gzip.compress(b"anything"), UnsupportedError, "compressed archive"),
        (pickle.dumps({"some": "dictionary"}), UnsupportedError, "plain pickle"),
        (bytes(1000), DamagedError, "nothing but zeros"),
        (b"GGUF" + bytes(100), UnsupportedError, "GGUF"),
        (b"an ordinary text file of no kind", UnsupportedError, "format is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_gets_a_cause_and_a_remedy(tmp_path, data, kind, cause):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(kind, match=cause) as caught:
        weightcast.open(tmp_path / "model.pt")
    assert caught.value.path == str(tmp_path / "model.pt")
    assert caught.value.remedy


def test_a_missing_file_is_our_error_and_pythons(tmp_path):
    with pytest.raises(weightcast.FileAccessError, match=r"absent\.pt: can't open: No such file") as caught:
        weightcast.open(tmp_path / "absent.pt")
    assert isinstance(caught.value, FileNotFoundError)
    unpickled = pickle.loads(pickle.dumps(caught.value))
    assert type(unpickled) is type(caught.value)
    assert str(unpickled) == str(caught.value)


def test_a_named_pipe_is_refused_without_hanging(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UnsupportedError, match="not a regular file"):
        weightcast.open(tmp_path / "pipe")


@pytest.mark.parametrize("tensor_count", [123, 379, 635, 0x7B20])
def test_another_format_whose_ninth_byte_is_a_brace_is_not_taken_for_safetensors(tmp_path, tensor_count):
    (tmp_path / "in").write_bytes(b"GGUF\3\0\0\0" + tensor_count.to_bytes(8, "little") + bytes(100))
    with pytest.raises(weightcast.UnsupportedError, match="this is a GGUF file"):
        weightcast.open(tmp_path / "in")


def test_safetensors_whose_length_spells_the_magic_of_a_zip_is_still_read(tmp_path):
    length = int.from_bytes(b"PK\3\4", "little")
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(length)
    (tmp_path / "in").write_bytes(length.to_bytes(8, "little") + header + b"\7")
    with weightcast.open(tmp_path / "in") as checkpoint:
        assert checkpoint["w"].tolist() == [7]
