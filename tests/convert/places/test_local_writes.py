"""A local file gets all its bytes in few system calls, however they arrive."""

import os
import random

import pytest

from weightcast.places.local.file import LocalStagedFile

BUFFER = 256 << 10
SIZES = [100, BUFFER - 100, BUFFER, 0, 7, 3 * BUFFER + 1, BUFFER - 9, 1, 5000, BUFFER, 11]


def write_in_pieces(path, sizes):
    staged = LocalStagedFile(str(path), overwrite=False, fsync=False)
    pieces = [random.Random(size).randbytes(size) for size in sizes]
    for piece in pieces:
        buffer = memoryview(bytearray(piece))
        staged.write(buffer)
        buffer[:] = bytes(len(buffer))
    staged.publish()
    return b"".join(pieces)


def test_small_writes_are_gathered_and_large_ones_are_cut_at_round_offsets(tmp_path, monkeypatch):
    write, counts = os.writev, []
    monkeypatch.setattr(os, "writev", lambda descriptor, parts: counts.append(write(descriptor, parts)) or counts[-1])
    write_in_pieces(tmp_path / "out", [100] * 1000 + [BUFFER, 5 * BUFFER, 5, 6])
    assert counts == [*(size << 10 for size in (320, 192, 512, 512, 64)), 100_011 - (64 << 10)]


@pytest.mark.parametrize("most", [50, 200_000, BUFFER])
def test_a_write_that_the_system_cuts_short_is_completed(tmp_path, monkeypatch, most):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:most]))
    monkeypatch.setattr(os, "writev", lambda descriptor, parts: os.write(descriptor, b"".join(parts)))
    assert write_in_pieces(tmp_path / "out", SIZES) == (tmp_path / "out").read_bytes()
