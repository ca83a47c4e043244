"""What only remote places do: their requests, their cache and their own refusals."""

import io
import random
from contextlib import closing

import numpy as np
import pytest

import weightcast
from support import GOLDEN, contents, described
from weightcast.places import ranges

MIB = 1 << 20
DATA = random.Random(0).randbytes(4 * MIB)


class RecordingSource(ranges.RangedSource):
    def __init__(self, place):
        super().__init__(place, len(DATA), ranges.RangeCache(), lambda _, *span: self.fetch(*span), "1")
        self.requests = []
        self.failures = 0

    def fetch(self, start, stop):
        if self.failures:
            self.failures -= 1
            raise weightcast.FileAccessError("the network is down")
        self.requests.append((start, stop))
        return memoryview(DATA[start:stop])


@pytest.fixture
def file(local, monkeypatch):
    monkeypatch.setattr(ranges, "_PART_BYTES", MIB)
    monkeypatch.setattr(ranges, "_AHEAD_BYTES", MIB)
    monkeypatch.setattr(ranges, "_CACHE_BYTES", 2 * MIB)
    with closing(RecordingSource(local.place("file"))) as source:
        yield source


def test_reading_in_order_fetches_each_byte_once_in_whole_parts(file):
    for start in range(0, len(DATA), MIB // 8):
        file.read_ahead(start, len(DATA))
        file.read(start, MIB // 8)
    assert sorted(file.requests) == [(start, start + MIB) for start in range(0, len(DATA), MIB)]


def test_a_few_small_reads_fetch_little(file):
    for start in (0, 100, MIB, len(DATA) - 30):
        file.read(start, 30)
    assert [stop - start for start, stop in file.requests] == [4096] * 3


def test_many_small_reads_need_few_requests(file):
    for start in range(0, len(DATA), 4096):
        file.read(start, 30)
    assert len(file.requests) < 30


def test_many_small_reads_that_lie_far_apart_fetch_little(file):
    for start in range(0, len(DATA), 64 << 10):
        file.read(start, 30)
    assert {stop - start for start, stop in file.requests} == {4096}


def test_the_cache_drops_what_was_used_least_recently(file):
    for part in (0, 1, 0, 2, 0, 1):
        file.read(part * MIB, MIB)
    assert [start // MIB for start, _ in file.requests] == [0, 1, 2, 1]


def test_a_failed_request_is_not_remembered(file):
    file.failures = 1
    with pytest.raises(weightcast.FileAccessError, match="the network is down"):
        file.read(0, 10)
    assert file.read(0, 10) == DATA[:10]


def test_a_short_answer_means_that_the_file_changed(file):
    file.fetch = lambda start, stop: memoryview(b"short")
    with pytest.raises(weightcast.DamagedError, match="changed while"):
        file.read(0, 10)


def test_an_object_replaced_by_one_of_the_same_size_is_noticed(objects):
    objects.put("file", DATA)
    with closing(objects.place("file").open()) as opened:
        objects.put("file", DATA[::-1])
        with pytest.raises(weightcast.DamagedError, match="changed while"):
            opened.read(0, 10)


def test_a_consoles_folder_markers_are_not_files(objects):
    for name, data in {"m": b"", "m/sub": b"", "m/sub/file": b"x"}.items():
        objects.put(name, data)
    assert objects.place("m").files() == ["sub/file"]


@pytest.mark.parametrize(
    ("dry_run", "left"), [(True, "out/model-00001-of-00002.safetensors"), (False, "out/model.safetensors")]
)
def test_only_a_real_run_clears_an_unfinished_upload(objects, dry_run, left):
    objects.put("out/model-00001-of-00002.safetensors", b"old")
    weightcast.convert(GOLDEN / "model.pt", objects.place("out"), overwrite=True, dry_run=dry_run)
    assert list(objects.everything()) == [left]


def test_create_writes_a_folder_to_a_bucket_and_a_bucket_streams_to_an_object(objects):
    with weightcast.open(GOLDEN / "model.pt") as reader:
        with weightcast.create(objects.place("model"), max_shard_size="10kB") as writer:
            for tensor in reader:
                writer.add_tensor(tensor.name, tensor)
        assert len(objects.place("model").files()) == len(writer.report.files) > 2
    weightcast.convert(objects.place("model"), output := io.BytesIO(), to="ztensor")
    assert contents(output) == contents(GOLDEN / "model.pt")


def test_create_uploads_arrays_as_they_come_and_respects_an_object_that_came_first(objects, tmp_path):
    place, array = objects.place("out.zt"), np.frombuffer(DATA, np.uint8)
    writers = [weightcast.create(place, scratch_dir=tmp_path / "absent") for _ in range(2)]
    for name, writer in zip(("first", "second"), writers, strict=True):
        writer.add_tensor(name, array)
    writers[0].close()
    with pytest.raises(weightcast.DestinationExistsError):
        writers[1].close()
    assert contents(place) == described({"first": array})
