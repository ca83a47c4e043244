"""Object storage on SeaweedFS, also from a Dask cluster."""

import contextlib
import itertools
import json
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import obstore
import pytest
from obstore.store import from_url

import weightcast
from support import GOLDEN, ROOT, command_line, contents, described, flip_bit, listing, normal, peak_mib, run, started
from support import torch_files as pt
from support.clusters import busy_workers, comparable, dask_cluster, files_of
from support.mock_s3 import CREDENTIALS, point_clients_at
from support.plain_files import save_safetensors, save_sharded
from support.quantizing import llama, save_model
from support.servers import Relay, free_ports, running, wait_until
from weightcast.places import retries

BIG = {f"w{n}": normal(3_000_000, seed=n) for n in range(4)}


@pytest.fixture(scope="module")
def s3():
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    # A short path, for the sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        point_clients_at(f"http://127.0.0.1:{ports['s3.port']}", patch)
        flags = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.port.iceberg": 0}
        flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 1024, "volume.max": 30}
        flags |= {"filer.localSocket": f"{folder}/f.sock", "s3.localSocket": f"{folder}/s.sock"}
        weed = shutil.which("weed") or ROOT / ".venv-seaweedfs/bin/weed"
        with running(
            [weed, "server", *(f"-{name}={value}" for name, value in flags.items())], f"{folder}/log", cwd=folder
        ):
            store = from_url("s3://models", client_options={"allow_http": True}, retry_config={"max_retries": 0})

            def is_ready():
                with contextlib.suppress(obstore.exceptions.BaseError, OSError):
                    return obstore.put(store, "ready", b"x" * 5000)

            wait_until(is_ready)
            # On a busy machine SeaweedFS sometimes answers 500 while it is adding volumes.
            yield from_url("s3://models", client_options={"allow_http": True}), ports["s3.port"]


class Prefix:
    def __init__(self, store):
        self.store, self.key = store, uuid.uuid4().hex

    def __truediv__(self, name):
        return f"s3://models/{self.key}/{name}"

    def put(self, name, path):
        obstore.put(self.store, f"{self.key}/{name}", path)
        return self / name

    def get(self, name):
        return bytes(obstore.get(self.store, f"{self.key}/{name}").bytes())

    def names(self):
        return sorted(each["path"].partition("/")[2] for each in obstore.list(self.store, self.key).collect())


@pytest.fixture
def bucket(s3):
    return Prefix(s3[0])


@pytest.fixture
def relay(s3, monkeypatch):
    with Relay(s3[1]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture
def big(tmp_path, bucket):
    return bucket.put("big.pt", pt.save(tmp_path / "big.pt", pt.tensors(BIG)))


@pytest.mark.parametrize(
    "file", ["model.pt", "legacy.pt", "layouts.pt", "generation-1.2-zstd.zt", "generation-2-zstd.zt"]
)
def test_every_command_takes_urls_and_the_bytes_are_those_of_a_local_run(tmp_path, bucket, file):
    source = bucket.put(file, GOLDEN / file)
    weightcast.convert(source, bucket / "out.zt")
    weightcast.convert(GOLDEN / file, tmp_path / "out.zt")
    assert bucket.get("out.zt") == (tmp_path / "out.zt").read_bytes()
    assert weightcast.verify(bucket / "out.zt").unchecked_bytes == 0
    assert weightcast.diff(source, bucket / "out.zt").equal
    with weightcast.open(source) as checkpoint:
        assert described({name: checkpoint[name] for name in checkpoint.names}) == contents(GOLDEN / file)


def test_inspect_fetches_only_the_index(big, relay):
    assert len(weightcast.inspect(big).tensors) == len(BIG)
    assert len(relay.requests) < 10
    assert sum(size for _, _, size in relay.requests) < 100_000


@pytest.mark.parametrize("count", [4, 2000])
def test_a_conversion_fetches_each_byte_about_once_in_few_requests(tmp_path, bucket, relay, count):
    path = pt.save(tmp_path / "in.pt", pt.tensors({f"w{n}": normal(12_000_000 // count) for n in range(count)}))
    weightcast.convert(bucket.put("in.pt", path), tmp_path / "out.safetensors")
    assert len(relay.requests) < 150
    assert sum(size for _, _, size in relay.requests) < 1.1 * path.stat().st_size


@pytest.mark.usefixtures("quick_retries")
def test_transient_errors_are_retried(big, bucket, relay, monkeypatch):
    monkeypatch.setenv("WEIGHTCAST_RETRY_SECONDS", "20")
    turns = itertools.count()
    relay.fault = lambda method, path: {1: 503, 3: "cut" if method == "GET" else 500}.get(next(turns) % 5)
    weightcast.convert(big, bucket / "out.safetensors")
    assert contents(bucket / "out.safetensors") == described(BIG)


def test_an_outage_of_45_seconds_is_survived_while_reading_and_writing(tmp_path, bucket, relay, monkeypatch):
    """The clock runs ten times as fast. benchmarks/outages.py uses the real one."""
    second = 0.1
    waits = {name: seconds * second for name, seconds in vars(retries.POLICY).items() if name != "stall"}
    monkeypatch.setattr(retries, "POLICY", replace(retries.POLICY, **waits))
    arrays = {"w": normal(5_000_000)}
    local = save_safetensors(tmp_path / "in", arrays)
    remote = bucket.put("in.safetensors", local)
    begun, refused = [], set()

    def fault(method, path):
        if not begun and "partNumber" in path:
            begun.append(time.monotonic())
        if begun and time.monotonic() < begun[0] + 45 * second:
            refused.add((method, time.monotonic() > begun[0] + 25 * second))
            return "reset"
        return None

    relay.fault = fault
    with weightcast.open(remote) as reading, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(weightcast.convert, local, bucket / "out.zt", overwrite=True)
        wait_until(lambda: begun)
        assert described({name: reading[name] for name in reading.names}) == described(arrays)
        writing.result()
    assert refused >= {("GET", True), ("PUT", True)}
    assert contents(bucket / "out.zt") == described(arrays)


@pytest.mark.parametrize("name", ["out.zt", "folder"])
@pytest.mark.parametrize("arrays", [{"a": normal(9), "b": normal(9)}, BIG], ids=["one request", "multipart"])
@pytest.mark.usefixtures("quick_retries")
def test_an_object_whose_reply_is_lost_is_recognised(tmp_path, bucket, relay, monkeypatch, arrays, name):
    monkeypatch.setenv("WEIGHTCAST_RETRY_SECONDS", "5")
    lost = set()

    def fault(method, path):
        is_last_request = "partNumber" not in path if method == "PUT" else method == "POST" and "uploadId" in path
        if is_last_request and path not in lost:
            lost.add(path)
            return "lose"
        return None

    relay.fault = fault
    limit = {"max_shard_size": sum(array.nbytes for array in arrays.values()) // 2} if name == "folder" else {}
    weightcast.convert(save_safetensors(tmp_path / "in", arrays), bucket / name, **limit)
    assert len(lost) == (3 if name == "folder" else 1)
    assert contents(bucket / name) == described(arrays)


def test_a_source_that_changes_midway_is_an_error(tmp_path, bucket):
    source = bucket.put("in.safetensors", save_safetensors(tmp_path / "one", BIG))
    other = save_safetensors(tmp_path / "two", {name: -array for name, array in BIG.items()})
    with pytest.raises(weightcast.DamagedError, match="changed while"):
        weightcast.convert(
            source, bucket / "out.zt", progress=lambda done, _: done or bucket.put("in.safetensors", other)
        )
    assert bucket.names() == ["in.safetensors"]


@pytest.mark.parametrize("name", ["out.safetensors", "folder"])
def test_a_conversion_that_fails_late_publishes_nothing_and_aborts_its_upload(tmp_path, bucket, relay, name):
    source = pt.save(tmp_path / "in.pt", pt.tensors(BIG))
    flip_bit(source, 47_000_000)
    with pytest.raises(weightcast.DamagedError, match="CRC-32"):
        weightcast.convert(source, bucket / name, max_shard_size="25MB" if name == "folder" else None)
    assert bucket.names() == []
    assert any(method == "DELETE" and "uploadId" in path for method, path, _ in relay.requests)


@pytest.mark.parametrize("spoiled", ["partNumber=2", "uploadId"])
def test_a_failed_upload_publishes_nothing_and_shows_no_credentials(tmp_path, big, bucket, relay, spoiled):
    relay.fault = lambda method, path: (
        403 if spoiled in path and (method == "POST") == (spoiled == "uploadId") else None
    )
    (tmp_path / "jobs.toml").write_text(f'[[job]]\nsource = "{big}"\ndestination = "{bucket / "out.zt"}"')
    result = run("batch", tmp_path / "jobs.toml", "--log", tmp_path / "log")
    everything = result.stdout + result.stderr + (tmp_path / "log").read_text()
    assert result.returncode == 1
    assert bucket.names() == ["big.pt"]
    assert "can't write" in everything
    assert not any(secret in everything for secret in (*CREDENTIALS.values(), "Signature"))


@pytest.mark.parametrize("arrays", [{"w": normal(9)}, BIG], ids=["one request", "multipart"])
def test_an_object_that_appears_midway_is_not_replaced(tmp_path, bucket, arrays):
    source = save_safetensors(tmp_path / "in", arrays)
    with pytest.raises(weightcast.DestinationExistsError, match="the destination exists"):
        weightcast.convert(source, bucket / "out.zt", progress=lambda done, _: done or bucket.put("out.zt", b"theirs"))
    assert bucket.get("out.zt") == b"theirs"
    weightcast.convert(source, bucket / "out.zt", overwrite=True)
    assert contents(bucket / "out.zt") == described(arrays)


def test_a_folder_goes_up_with_its_index_last_and_is_replaced_only_with_overwrite(tmp_path, bucket, relay):
    save_sharded(tmp_path / "in", [{"a": normal(9)}, {"b": normal(9)}])
    (tmp_path / "in/vocab.txt").write_text("words")
    weightcast.convert(tmp_path / "in", bucket / "up", max_shard_size=40)
    assert [path for method, path, _ in relay.requests if method == "PUT"][-1].endswith("index.json")
    with pytest.raises(weightcast.DestinationExistsError, match="empty prefix"):
        weightcast.convert(tmp_path / "in", bucket / "up")
    weightcast.convert(tmp_path / "in", bucket / "up", overwrite=True)
    assert bucket.names() == ["up/model.safetensors", "up/vocab.txt"]
    weightcast.convert(bucket / "up", tmp_path / "down")
    assert listing(tmp_path / "down") == ["model.safetensors", "vocab.txt"]
    assert contents(tmp_path / "down") == contents(tmp_path / "in")


def test_1_5_gb_from_s3_to_s3_within_256_mib(tmp_path, bucket):
    with weightcast.create(tmp_path / "in.pt", fsync=False) as writer:
        for number in range(32):
            writer.add_tensor(f"w{number}", BIG["w0"].repeat(4) + number)
    peak = peak_mib("convert", bucket.put("in.pt", tmp_path / "in.pt"), bucket / "out.safetensors")
    print(f"peak: {peak} MiB")
    assert peak <= 256
    assert weightcast.diff(tmp_path / "in.pt", bucket / "out.safetensors").equal
    (tmp_path / "in.pt").unlink()


def test_a_batch_on_a_cluster_survives_a_worker_killed_mid_job(tmp_path, bucket):
    (tmp_path / "runs").mkdir()
    for number in range(4):
        bucket.put(f"runs/{number}.pt", pt.save(tmp_path / f"runs/{number}.pt", pt.tensors({"w": BIG[f"w{number}"]})))
    jobs = '[[job]]\nsource = "{}"\ndestination = "{}"\ndtype = "bf16"\n'
    (tmp_path / "local.toml").write_text(jobs.format("runs/*.pt", "local/{stem}.zt"))
    assert weightcast.batch(tmp_path / "local.toml").converted == 4
    # Tiny chunks make each job last long enough to be interrupted.
    (tmp_path / "cluster.toml").write_text(
        jobs.format(bucket / "runs/*.pt", bucket / "out/{stem}.zt") + "chunk_bytes = 512"
    )
    with dask_cluster(tmp_path) as cluster:
        command = command_line("batch", tmp_path / "cluster.toml", "--scheduler", cluster.address, "--json")
        with subprocess.Popen(command, stdout=subprocess.PIPE) as batch:
            wait_until(lambda: "a" in busy_workers(cluster.client))
            cluster.workers["a"].kill()
            report = json.loads(batch.communicate(timeout=300)[0])
    assert batch.returncode == 0
    assert report["converted"] == 4
    assert all(bucket.get(f"out/{n}.zt") == (tmp_path / f"local/{n}.zt").read_bytes() for n in range(4))
    assert weightcast.batch(tmp_path / "cluster.toml").skipped == 4


def test_a_quantized_model_goes_from_s3_to_s3_on_two_workers_of_which_one_is_killed(tmp_path, bucket, relay):
    model = save_model(tmp_path / "model", llama(hidden=1024, inner=4096, key_rows=1024, blocks=3), shards=3)
    for name in listing(model):
        bucket.put(f"model/{name}", model / name)
    # Each shard but the last is large enough to go up in parts.
    options = {"quantize": "fp8_dynamic", "max_shard_size": "24MB"}
    local = weightcast.convert(model, tmp_path / "local", **options)
    begun, uploading, killed = [], set(), threading.Event()

    def kill_a_worker_as_it_uploads(method, path):
        """Parts are held back until two shards are on their way up, so each worker is in the middle of one."""
        if method == "POST" and "uploads" in path:
            begun.append(path)
        if "partNumber" in path and not killed.is_set():
            uploading.add(path.partition("?")[0])
            if len(uploading) == 2:
                cluster.workers["a"].kill()
                killed.set()
            killed.wait(25)

    with dask_cluster(tmp_path) as cluster:
        relay.fault = kill_a_worker_as_it_uploads
        report = weightcast.convert(bucket / "model", bucket / "out", scheduler=cluster.address, **options)
        assert cluster.workers["a"].poll() == -9
    written = [name for name in bucket.names() if name.startswith("out/")]
    assert {name.removeprefix("out/"): bucket.get(name) for name in written} == files_of(tmp_path / "local")
    assert comparable(report) | {"source": None} == comparable(local) | {"source": None}
    assert len(begun) > len(set(begun)), "no shard was begun twice"


def test_a_conversion_from_s3_to_s3_that_is_killed_three_times_resumes_to_the_same_bytes(tmp_path, bucket, relay):
    arrays = {f"w{n}": normal(9_000_000 if n == 1 else 1_000_000, seed=n) for n in range(8)}
    source = bucket.put("in.pt", pt.save(tmp_path / "in.pt", pt.tensors(arrays)))
    options = ["--dtype", "bf16", "--max-shard-size", "2MB", "--checksums", "--resume"]
    command = ["convert", source, bucket / "out", *options]
    assert run("convert", tmp_path / "in.pt", tmp_path / "local", *options[:-1]).returncode == 0

    def kill_at(count, is_counted):
        turns = itertools.count(1)
        with started(*command) as process:

            def fault(method, path):
                if method == "PUT" and is_counted(path) and next(turns) >= count:
                    process.kill()
                    return "reset"
                return None

            relay.fault = fault
            assert process.wait(60) == -signal.SIGKILL
        assert "out/model.safetensors.index.json" not in bucket.names()

    # Within the second shard's upload, after the sixth shard but before its record, and among the final copies.
    kill_at(2, lambda path: "partNumber" in path)
    kill_at(5, lambda path: path.endswith(".json"))
    assert all(name.startswith(("in.pt", "out/.weightcast-resume/")) for name in bucket.names())
    relay.reset_counts()
    kill_at(4, lambda path: "/out/model-" in path)
    assert relay.bytes_sent < 3.5 * arrays["w0"].nbytes
    relay.fault = lambda method, path: None
    relay.reset_counts()
    assert "Reused 8 of 8 shards" in run(*command).stdout
    assert relay.bytes_sent + relay.bytes_received < 200_000
    assert {name: bucket.get(name) for name in bucket.names() if name != "in.pt"} == {
        f"out/{name}": data for name, data in files_of(tmp_path / "local").items()
    }
