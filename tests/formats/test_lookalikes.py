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
