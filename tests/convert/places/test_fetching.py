"""What is fetched from a remote source: how many bytes, in how many requests, and how many of those at once."""

import re
import signal
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import weightcast
from support import GOLDEN, adapters, listing, packed, quantizing, started
from support import torch_files as pt
from support import training_files as training
from support.language_models import save_language_model
from support.plain_files import save_safetensors, save_sharded
from support.servers import wait_until
from weightcast.engine import fetcher, requests
from weightcast.engine.pipeline import Pipeline
from weightcast.execution.write_file import write_file
from weightcast.places import place_at, ranges, retries
from weightcast.planning.plan import parse_options, plan

KIB, MIB = 1 << 10, 1 << 20
MOST_WASTE = 1.2
FEWEST_AT_ONCE = 8


@pytest.fixture(autouse=True)
def _small_budgets(monkeypatch):
    """Each budget at a sixteenth, so that a source of a few megabytes overflows all of them."""
    budgets = {
        requests: ("LARGEST_REQUEST", "_SMALLEST_REQUEST", "_WINDOW_BYTES"),
        fetcher: ("_AHEAD_BYTES", "_IN_USE_BYTES"),
        ranges: ("_PART_BYTES", "_AHEAD_BYTES", "_CACHE_BYTES"),
    }
    for module, names in budgets.items():
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name) // 16)


class Gate:
    """Holds back a server's requests until enough are waiting. That proves concurrency, however busy the machine."""

    def __init__(self, wanted):
        self.wanted = wanted
        self.waiting = 0
        self.was_reached = False
        self._changed = threading.Condition()

    def __call__(self, method, path):
        if self.wanted(method, path):
            with self._changed:
                self.waiting += 1
                self.was_reached |= self.waiting >= FEWEST_AT_ONCE
                self._changed.notify_all()
                self._changed.wait_for(lambda: self.was_reached, 1)
                self.waiting -= 1


def gate_data(server):
    """Returns the gate, and a `progress` that puts it in place once the source is open and planned."""
    gate = Gate(lambda method, path: method == "GET")
    return gate, lambda done, total: setattr(server, "fault", gate)


def filled(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def model(count, *shape):
    return {f"layers.{number}.weight": filled(*shape, seed=number) for number in range(count)}


def nbytes(arrays):
    return sum(array.nbytes for array in arrays.values())


def as_pt(arrays):
    return {name: pt.tensor(array) for name, array in arrays.items()}


def dcp_by_columns(folder, count=2, rows=1024):
    arrays = model(count, rows, 1024)
    chunks = [(slice(0, rows), slice(start, start + 64)) for start in range(0, 1024, 64)]
    pt.save_distributed(folder, {name: (array, chunks) for name, array in arrays.items()}, files=16)
    return arrays


def dcp_of_small_chunks(folder):
    return dcp_by_columns(folder, count=8, rows=256)


def dcp_with_safetensors(folder):
    training.write_files(folder, training.dcp_files(arrays := model(8, 256, 1024), 16, safetensors=True))
    return arrays


def one_pt(folder, compression=zipfile.ZIP_STORED):
    folder.mkdir()
    pt.save(folder / "pytorch_model.bin", as_pt(arrays := model(200, 40, 256)), compression)
    return arrays


def deflated_pt(folder):
    return one_pt(folder, zipfile.ZIP_DEFLATED)


def transposed_pt(folder):
    folder.mkdir()
    arrays = model(40, 128, 384)
    views = {name: pt.tensor(np.asfortranarray(array)) for name, array in arrays.items()}
    pt.save(folder / "pytorch_model.bin", views)
    return arrays


def small_shards(folder):
    arrays = model(60, 100, 256)
    save_sharded(folder, [{name: array} for name, array in arrays.items()])
    return arrays


def pt_shards(folder):
    arrays = model(40, 128, 256)
    shards = [{name: array} for name, array in arrays.items()]
    save_sharded(folder, shards, "pytorch_model", lambda path, each: pt.save(path, as_pt(each)), ".bin")
    return arrays


def legacy_pt(folder):
    folder.mkdir()
    pt.save_legacy(folder / "pytorch_model.bin", as_pt(arrays := model(100, 40, 256)))
    return arrays


def zero_3(folder):
    training.save_zero(folder, [arrays := model(20, 128, 1024)], 3, 12)
    return arrays


def fsdp_ranks(folder):
    training.save_fsdp2(folder, arrays := model(10, 240, 1024), 12)
    return arrays


LAYOUTS = [
    dcp_by_columns,
    dcp_of_small_chunks,
    dcp_with_safetensors,
    one_pt,
    deflated_pt,
    transposed_pt,
    legacy_pt,
    small_shards,
    pt_shards,
    zero_3,
    fsdp_ranks,
]


def files_in(folder):
    return {name: (folder / name).read_bytes() for name in listing(folder)}


@pytest.fixture
def convert_both(mock_s3, tmp_path):
    """Converts tmp_path/in from the disk and from the bucket, and requires equal output."""

    def convert(remote_options=None, **options):
        options["fsync"] = False
        weightcast.convert(tmp_path / "in", tmp_path / "local", **options)
        source = mock_s3.put_folder("in", tmp_path / "in")
        weightcast.convert(source, tmp_path / "remote", **options | (remote_options or {}))
        assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")

    return convert


def fetch_threads():
    return [thread for thread in threading.enumerate() if thread.name in ("weightcast", "weightcast-fetch")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_fetched_once_and_in_parallel(layout, mock_s3, tmp_path, convert_both):
    arrays = layout(tmp_path / "in")
    gate, progress = gate_data(mock_s3)
    convert_both({"progress": progress}, threads=2)
    assert mock_s3.bytes_sent <= MOST_WASTE * nbytes(arrays)
    assert gate.was_reached
    assert fetch_threads() == []


def test_neighbouring_tensors_share_a_request(mock_s3, tmp_path, convert_both):
    one_pt(tmp_path / "in")
    convert_both()
    # There are 200 tensors, and their bytes would fill 32 of the largest requests.
    assert len(mock_s3.requests) < 70


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        (small_shards, "HEAD .*-of-"),
        (small_shards, "GET .*-of-"),
        (zero_3, "GET .*optim_states"),
        (zero_3, "GET .*pp_rank_[1-9].*model_states"),
        (fsdp_ranks, "GET .*rank_"),
        (dcp_by_columns, "HEAD .*distcp"),
        (dcp_with_safetensors, "GET .*distcp"),
    ],
)
def test_the_files_of_many_shards_or_ranks_are_opened_in_parallel(layout, pattern, mock_s3, tmp_path):
    layout(tmp_path / "in")
    mock_s3.fault = gate = Gate(lambda method, path: re.match(pattern, f"{method} {path}"))
    weightcast.inspect(mock_s3.put_folder("in", tmp_path / "in"))
    assert gate.was_reached


def npz(folder):
    folder.mkdir()
    np.savez(folder / "m.npz", **model(20, 16, 1024))
    return "m.npz"


def dcp_with_replicas(folder):
    files = training.dcp_files({"own": filled(2, 2)}, 2, metadata_per_rank=True, replicated=model(20, 16, 1024))
    training.write_files(folder, files)
    return ""


def bitsandbytes(folder):
    layer = packed.bitsandbytes_4((256, 512))
    arrays = {f"layers.{number}.{leaf}": part for number in range(20) for leaf, part in layer.parts.items()}
    packed.save_folder(folder, arrays, layer.settings)
    return ""


@pytest.mark.parametrize("layout", [npz, dcp_with_replicas, bitsandbytes])
def test_what_planning_reads_among_the_data_is_fetched_in_parallel(layout, mock_s3, tmp_path):
    name = layout(tmp_path / "in")
    mock_s3.fault = gate = Gate(lambda method, path: method == "GET" and mock_s3.arrivals > 12)
    source = f"{mock_s3.put_folder('in', tmp_path / 'in')}/{name}"
    weightcast.convert(source, tmp_path / "out", dry_run=True, dequantize=layout is bitsandbytes)
    assert gate.was_reached


@pytest.mark.parametrize("layout", [one_pt, dcp_of_small_chunks])
def test_a_selection_leaves_the_rest_unfetched(layout, mock_s3, tmp_path, convert_both):
    arrays = layout(tmp_path / "in")
    convert_both(include="*[13].weight")
    chosen = {name: array for name, array in arrays.items() if re.search(r"[13]\.weight", name)}
    assert mock_s3.bytes_sent <= MOST_WASTE * nbytes(chosen)


def test_a_selection_from_flat_buffers_fetches_the_rest_once_for_their_checksums(mock_s3, tmp_path, convert_both):
    arrays = zero_3(tmp_path / "in")
    convert_both(include="layers.3.*")
    assert nbytes(arrays) < mock_s3.bytes_sent <= MOST_WASTE * nbytes(arrays)


def llama(folder, **options):
    quantizing.save_model(folder, arrays := quantizing.llama(hidden=256, inner=1024, blocks=4, **options))
    return arrays


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "fp8_dynamic"},
        {"quantize": "nvfp4a16"},
        {"quantize": "w4a16", "threads": 64, "chunk_bytes": 64 * KIB},
        {"quantize": "w4a16", "max_shard_size": 300_000},
        {"max_shard_size": 300_000, "verify": True},
    ],
    ids=str,
)
def test_weights_that_several_tensors_or_files_read_are_fetched_once(options, mock_s3, tmp_path, convert_both):
    arrays = llama(tmp_path / "in")
    gate, progress = gate_data(mock_s3)
    convert_both({"progress": progress}, **options)
    assert mock_s3.bytes_sent <= MOST_WASTE * nbytes(arrays)
    assert gate.was_reached


def test_stacked_experts_are_fetched_once(mock_s3, tmp_path, convert_both):
    arrays = quantizing.stacked(quantizing.llama(hidden=256, inner=512, experts=8), 8)
    quantizing.save_model(tmp_path / "in", arrays, model_type="qwen3_moe")
    convert_both(quantize="fp8_dynamic")
    assert mock_s3.bytes_sent <= MOST_WASTE * nbytes(arrays)


@pytest.mark.parametrize("changes", [{}, {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}])
def test_a_model_that_gguf_reorders_and_stacks_is_fetched_once(changes, mock_s3, tmp_path):
    save_language_model(tmp_path / "in", intermediate_size=4096, **changes)
    weightcast.convert(tmp_path / "in", tmp_path / "local.gguf")
    weightcast.convert(mock_s3.put_folder("in", tmp_path / "in"), tmp_path / "remote.gguf")
    assert (tmp_path / "remote.gguf").read_bytes() == (tmp_path / "local.gguf").read_bytes()
    assert mock_s3.bytes_sent <= MOST_WASTE * sum(map(len, mock_s3.everything().values()))


def test_a_full_disk_costs_only_a_second_download(mock_s3, tmp_path, convert_both, monkeypatch):
    monkeypatch.setattr(fetcher.DiskCache, "_has_room", lambda *_: False)
    monkeypatch.setattr("weightcast.formats.streaming.rooms.free_bytes", lambda folder: 0)
    arrays = llama(tmp_path / "in")
    convert_both(quantize="fp8_dynamic")
    assert MOST_WASTE * nbytes(arrays) < mock_s3.bytes_sent <= 2 * MOST_WASTE * nbytes(arrays)


def test_a_base_and_its_adapter_are_fetched_once(mock_s3, tmp_path, convert_both):
    adapters.save_model(tmp_path / "in", arrays := model(24, 256, 256))
    factors = {
        f"layers.{number}.lora_{side}.weight": filled(*shape, seed=number)
        for number in range(24)
        for side, shape in (("A", (64, 256)), ("B", (256, 64)))
    }
    adapters.save_adapter(tmp_path / "lora", adapters.with_prefix(factors), r=64)
    convert_both({"adapter": mock_s3.put_folder("lora", tmp_path / "lora")}, adapter=tmp_path / "lora")
    assert mock_s3.bytes_sent <= MOST_WASTE * (nbytes(arrays) + nbytes(factors))
    assert sum("/lora/" in path for _, path, _ in mock_s3.requests) < len(factors)


@pytest.mark.parametrize(("command", "layout"), [("verify", dcp_by_columns), ("hash", zero_3), ("diff", one_pt)])
def test_the_commands_that_only_read_fetch_in_the_same_way(command, layout, mock_s3, tmp_path):
    layout(tmp_path / "in")
    source, (gate, progress) = mock_s3.put_folder("in", tmp_path / "in"), gate_data(mock_s3)
    if command == "verify":
        assert weightcast.verify(source, progress=progress).checked_bytes
    elif command == "hash":
        found = weightcast.inspect(source, hash=True, progress=progress)
        assert found.tensors == weightcast.inspect(tmp_path / "in", hash=True).tensors
    else:
        assert weightcast.diff(source, tmp_path / "in", progress=progress).equal
    assert mock_s3.bytes_sent <= MOST_WASTE * sum(map(len, mock_s3.everything().values()))
    assert gate.was_reached


def test_side_files_are_fetched_in_parallel(mock_s3, tmp_path, convert_both):
    adapters.save_model(tmp_path / "in", model(1, 2, 2))
    for number in range(12):
        (tmp_path / "in" / f"picture{number}.png").write_bytes(filled(4096, seed=number).tobytes())
    mock_s3.fault = gate = Gate(lambda method, path: method == "GET" and "picture" in path)
    convert_both()
    assert gate.was_reached
    assert sum(size for _, path, size in mock_s3.requests if "picture" in path) == 12 * 16 * KIB


def test_borrowed_side_files_are_too(mock_s3, tmp_path):
    adapters.save_model(tmp_path / "in", model(1, 2, 2))
    for number in range(12):
        mock_s3.put(f"base/picture{number}.png", bytes(100))
    mock_s3.fault = gate = Gate(lambda method, path: method == "GET" and "picture" in path)
    weightcast.convert(tmp_path / "in", tmp_path / "out", files_from=mock_s3 / "base")
    assert gate.was_reached


def test_a_local_conversion_makes_no_forecast(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges.OPEN_SOURCES, "data", set())
    monkeypatch.delattr(fetcher, "forecast")
    assert weightcast.convert(GOLDEN / "model.pt", tmp_path / "out.zt").tensors


def test_writing_one_file_of_a_plan_fetches_only_what_that_file_needs(mock_s3, tmp_path):
    one_pt(tmp_path / "in")
    source = mock_s3.put_folder("in", tmp_path / "in")
    options = parse_options(source, tmp_path / "out", {"max_shard_size": 2 * MIB})
    with plan(options) as planned, place_at(tmp_path / "one").stage_file(overwrite=False, fsync=False) as staged:
        mock_s3.reset_counts()
        mock_s3.fault = gate = Gate(lambda method, path: True)
        result = write_file(planned, list(planned.files)[1], staged, Pipeline(options.tuning), None)
    assert MIB < mock_s3.bytes_sent <= MOST_WASTE * result.size
    assert gate.was_reached


def test_workers_fetch_only_their_own_shares_of_flat_buffers(mock_s3, tmp_path, convert_both):
    training.save_zero(tmp_path / "in", [arrays := model(4, 512, 1024)], 3, 2)
    with ThreadPoolExecutor(2) as pool:
        convert_both({"executor": pool}, max_shard_size=3 * MIB)
    assert mock_s3.bytes_sent <= MOST_WASTE * nbytes(arrays)


def test_fetching_waits_for_a_slow_reader(mock_s3, tmp_path):
    save_safetensors(tmp_path / "big.safetensors", model(1, 4096, 1024))
    leads = []

    def progress(done, total):
        if done:
            wait_until(lambda: mock_s3.bytes_sent >= min(total, done + fetcher._AHEAD_BYTES // 2))
            wait_until(lambda: not mock_s3.in_flight)
            leads.append(mock_s3.bytes_sent - done)

    source = mock_s3.put("big.safetensors", tmp_path / "big.safetensors")
    weightcast.inspect(source, hash=True, threads=1, progress=progress)
    assert max(leads) <= fetcher._AHEAD_BYTES + requests.LARGEST_REQUEST


def test_small_tensors_that_are_read_one_by_one_share_requests(mock_s3, tmp_path):
    save_safetensors(tmp_path / "m.safetensors", arrays := model(300, 1024))
    with closing(weightcast.open(mock_s3.put("m.safetensors", tmp_path / "m.safetensors"))) as checkpoint:
        assert all(np.array_equal(checkpoint.read_tensor(name), array) for name, array in arrays.items())
    assert len(mock_s3.requests) < 40


class TestEnding:
    @pytest.fixture
    def source(self, mock_s3, tmp_path):
        save_safetensors(tmp_path / "m.safetensors", model(16, 256, 1024))
        return mock_s3.put("m.safetensors", tmp_path / "m.safetensors")

    def convert_with(self, source, tmp_path, mishap, **options):
        def progress(done, total):
            if done > MIB:
                mishap()

        try:
            weightcast.convert(source, tmp_path / "out.zt", progress=progress, **options)
        finally:
            assert fetch_threads() == []
            assert listing(tmp_path) == ["m.safetensors"]

    def test_a_refused_request(self, source, mock_s3, tmp_path):
        with pytest.raises(weightcast.FileAccessError, match="can't read"):
            self.convert_with(source, tmp_path, lambda: setattr(mock_s3, "fault", lambda method, path: 400))

    def test_a_replaced_object(self, source, mock_s3, tmp_path):
        with pytest.raises(weightcast.DamagedError, match="changed while"):
            self.convert_with(source, tmp_path, lambda: mock_s3.put("m.safetensors", b"new"))

    def test_cancelling_while_the_server_is_silent(self, source, mock_s3, tmp_path):
        cancel = threading.Event()

        def stall_and_cancel(method, path):
            cancel.set()
            return "stall"

        with pytest.raises(weightcast.CancelledError):
            self.convert_with(source, tmp_path, lambda: setattr(mock_s3, "fault", stall_and_cancel), cancel=cancel)
        assert mock_s3.in_flight, "it must not have waited for the stalled requests"

    def test_ctrl_c_while_the_server_is_silent(self, source, mock_s3, tmp_path):
        mock_s3.fault = lambda method, path: "stall" if mock_s3.bytes_sent > MIB else None
        with started("convert", source, tmp_path / "out.zt") as process:
            wait_until(lambda: mock_s3.bytes_sent > MIB and mock_s3.in_flight)
            process.send_signal(signal.SIGINT)
            assert process.wait(15) in (130, -signal.SIGINT)
        assert listing(tmp_path) == ["m.safetensors"]

    def test_a_signal_that_does_not_wake_the_main_thread(self, source, tmp_path):
        """The system may give a signal to any thread, or to the main one just before it begins to wait."""
        waited_in_vain = []

        def interrupt_and_wait():
            if threading.current_thread() is not threading.main_thread() and not waited_in_vain:
                retries.pause(0.3)
                signal.raise_signal(signal.SIGINT)
                retries.pause(10)
                waited_in_vain.append(True)

        with pytest.raises(KeyboardInterrupt):
            self.convert_with(source, tmp_path, interrupt_and_wait, threads=2)
        assert not waited_in_vain

    def test_the_first_damaged_shard_is_the_one_reported(self, mock_s3, tmp_path):
        small_shards(tmp_path / "in")
        source = mock_s3.put_folder("in", tmp_path / "in")
        for number in (9, 3, 30):
            mock_s3.put(key := f"in/model-{number:05}-of-00060.safetensors", mock_s3.objects[key].data[:-1])
        with pytest.raises(weightcast.DamagedError, match="model-00003-of"):
            weightcast.inspect(source)
        assert fetch_threads() == []
