"""`.nemo` and the tar of torch 0.1, and the tar and gzip containers under them."""

import gzip
import io
import random
import re
import subprocess
import tarfile
import zlib

import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support import other_files as other
from support import torch_files as pt
from support.remedies import refusal, succeed
from weightcast.formats.containers import gzip as gzip_container
from weightcast.formats.io.byte_source import MemorySource

ARRAYS = {"w": normal(30, 40), "t": normal(5, 7).T, "steps": np.arange(5)}
ZIPPED = pt.save(io.BytesIO(), pt.tensors(ARRAYS)).getvalue()


def written(path, data):
    path.write_bytes(data)
    return path


def nemo(weights=ZIPPED, folder="./", **options):
    return other.tar({f"{folder}model_config.yaml": b"a: 1", f"{folder}model_weights.ckpt": weights}, **options)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("save", [pt.save, pt.save_legacy])
def test_a_nemo_gives_its_checkpoint(tmp_path, save, compress):
    transposed = pt.view(pt.Storage(ARRAYS["t"].T.ravel()), 0, (7, 5), (1, 7))
    weights = save(tmp_path / "weights", pt.tensors(ARRAYS) | {"t": transposed}).read_bytes()
    path = written(tmp_path / "in.nemo", compress(nemo(weights)))
    assert contents(path, 100) == described(ARRAYS)
    with weightcast.open(path) as checkpoint:
        assert np.array_equal(checkpoint["t"], ARRAYS["t"])


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_long_names_in_every_kind_of_tar(tmp_path, tar_format):
    path = written(tmp_path / "in", nemo(folder="modèle/" * 16, tar_format=tar_format))
    assert contents(path) == described(ARRAYS)


def test_a_size_that_only_the_pax_header_has(tmp_path):
    """That is how a member of 8 GiB or more is written."""
    member = tarfile.TarInfo("model_weights.ckpt")
    member.pax_headers = {"size": str(len(ZIPPED))}
    assert contents(written(tmp_path / "in", member.tobuf() + ZIPPED + bytes(2048))) == described(ARRAYS)


def test_the_rest_of_a_nemo_is_named(tmp_path):
    report = weightcast.convert(written(tmp_path / "in", nemo()), tmp_path / "out.zt")
    assert "'model_config.yaml'" in report.notes[-1]


def negative_size():
    member = tarfile.TarInfo("model_weights.ckpt")
    member.size = -512
    return member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (nemo()[:5000], "truncated"),
        (gzip.compress(nemo())[:-20], "truncated"),
        (gzip.compress(nemo())[:-8] + bytes(8), "compressed data is corrupt"),
        (nemo(ZIPPED.replace(ARRAYS["w"][0].tobytes(), bytes(160))), "CRC-32"),
        (nemo(b"not a checkpoint"), "'model_weights.ckpt': it is not a PyTorch checkpoint"),
        (nemo().replace(b"model_config", b"model_CONFIG"), "tar header at byte .* is malformed"),
        (negative_size(), "before the start"),
        (nemo(folder="./mp_rank_00/"), "split among parallel ranks"),
        (nemo(folder="./tp_rank_00_pp_rank_001/"), "split among parallel ranks"),
        (other.tar({"./model_weights/w/.zarray": b"{}"}), "zarr"),
        (other.tar({"sys_info": b""}), "lacks one of its members"),
        (gzip.compress(other.tar({"model_weights.ckpt": bytes(30 << 20)})), "gzipped file .* over the limit of 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_archives_are_refused(tmp_path, data, cause):
    with pytest.raises(weightcast.Error, match=cause):
        contents(written(tmp_path / "in", data))


def test_damage_inside_never_gets_advice_that_would_cut_the_archive(tmp_path):
    assert "truncate -s" not in refusal("inspect", written(tmp_path / "in", nemo(ZIPPED + b"xyz")))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("is_distributed", [False, True])
def test_any_other_tar_is_unpacked_as_its_error_says(tmp_path, compress, is_distributed):
    chunks = [(slice(0, 30), slice(start, start + 20)) for start in (0, 20)]
    folder = pt.save_distributed(tmp_path / "dcp", {"w": (ARRAYS["w"], chunks)})
    members = {f"./model_weights/{path.name}": path.read_bytes() for path in folder.iterdir()}
    path = written(tmp_path / "in", compress(other.tar(members if is_distributed else {"run/best.pt": ZIPPED})))
    message = refusal("convert", path, tmp_path / "out.zt")
    subprocess.run([*re.search("`(.*?)`", message)[1].split(), path], cwd=tmp_path, check=True)
    succeed("convert", tmp_path / re.search("'(.*?)'", message)[1], tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described({"w": ARRAYS["w"]} if is_distributed else ARRAYS)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensor: tensor,
        lambda tensor: pt.Object("torch.nn.parameter.Parameter", (tensor,)),
        lambda tensor: pt.Object("torch.nn.parameter.Parameter", state=(tensor, None, None, True, False)),
    ],
    ids=["bare", "argument", "state"],
)
def test_the_tar_of_torch_0_1(tmp_path, wrap):
    assert contents(written(tmp_path / "in.pth", other.torch_tar(ARRAYS, wrap)), 100) == described(ARRAYS)


def test_a_gzipped_tar_of_torch_0_1_is_unpacked_as_its_error_says(tmp_path):
    path = written(tmp_path / "in.pth.gz", gzip.compress(other.torch_tar(ARRAYS)))
    subprocess.run([re.search("`(.*?)`", refusal("inspect", path))[1], path], check=True)
    assert contents(tmp_path / "in.pth") == described(ARRAYS)


def test_a_reference_to_nothing_in_the_old_tar_is_refused(tmp_path):
    path = written(tmp_path / "in.pth", other.torch_tar(ARRAYS, lambda tensor: b"999"))
    with pytest.raises(weightcast.DamagedError, match="object '999', which the file lacks"):
        weightcast.open(path)


@pytest.mark.parametrize("size", [0, 6400, 6437])
@pytest.mark.parametrize(
    "compress",
    [zlib.compress, lambda data: gzip.compress(data[:777]) + gzip.compress(data[777:]) + bytes(9)],
    ids=["zlib", "joined and padded"],
)
def test_compressed_data_can_be_read_at_any_offset(monkeypatch, compress, size):
    for name, value in (("_BLOCK_BYTES", 64), ("_READ_BYTES", 50), ("_CACHED_BLOCKS", 3), ("_MOST_SAVED_STATES", 8)):
        monkeypatch.setattr(gzip_container, name, value)
    generator = random.Random(0)
    data = bytes(generator.choices(b"abcdefg", k=size))
    source = gzip_container.inflated(MemorySource(compress(data), ""))
    assert source.size == size
    for _ in range(300):
        start = generator.randint(0, size)
        stop = generator.randint(start, min(size, start + 300))
        assert source.read(start, stop - start) == data[start:stop]
