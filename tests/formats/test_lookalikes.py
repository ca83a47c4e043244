import gzip
import os
import pickle

import pytest

import weightcast


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "web page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "web page"),
        (b'{"error":{"status":401}}', "no weight_map"),
        (b'// edited\n{"weight_map": {}}', "text before its JSON"),
        (gzip.compress(b"anything"), "compressed archive"),
        (pickle.dumps({"some": "dictionary"}), "plain pickle"),
        (bytes(1000), "nothing but zeros"),
        (b"GGUF" + bytes(100), "GGUF"),
        (b"an ordinary text file of no kind", "format is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_gets_a_cause_and_a_remedy(tmp_path, data, cause):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(weightcast.Error, match=cause) as caught:
        weightcast.open(tmp_path / "model.pt")
    assert (caught.value.path, bool(caught.value.remedy)) == (str(tmp_path / "model.pt"), True)


def test_a_missing_file_is_our_error_and_pythons(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        weightcast.open(tmp_path / "absent.pt")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), weightcast.Error)


def test_a_named_pipe_is_refused_without_hanging(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(weightcast.UnsupportedError, match="not a regular file"):
        weightcast.open(tmp_path / "pipe")
