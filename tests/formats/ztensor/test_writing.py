import struct

import ml_dtypes
import numpy as np
import pytest
import xxhash
import zstandard

import weightcast
from support import GOLDEN, NUMPY_TYPES, contents, described, flip_bit, normal, random_bits
from support import torch_files as pt
from support.plain_files import Generation2, dense, manifest_of, save_safetensors, seekable


def test_blobs_are_aligned_digested_and_shared_by_ties(tmp_path):
    weightcast.convert(GOLDEN / "model.pt", path := tmp_path / "out.zt")
    manifest, data = manifest_of(path), path.read_bytes()
    parts = {name: entry["parts"]["data"] for name, entry in manifest["objects"].items()}
    for part in parts.values():
        offset, length = part["blob"]
        assert offset % 4096 == 0
        assert part["digest"] == f"xxh3:{xxhash.xxh3_64_hexdigest(data[offset : offset + length])}"
    assert parts["head.weight"] == parts["embed.weight"]
    assert manifest["attributes"] == {"weightcast.ties": [["embed.weight", "head.weight"]]}


@pytest.mark.parametrize("to", ["ztensor", "ztensor-1.1", "ztensor-1.2", "pytorch"])
def test_ties_and_their_order_survive(tmp_path, to):
    weight = pt.tensor(normal(500))
    source = pt.save(tmp_path / "in.pt", {"z": weight, "other": pt.tensor(normal(500)), "a": weight})
    weightcast.convert(source, tmp_path / "out.x", to=to)
    with weightcast.open(tmp_path / "out.x") as checkpoint:
        assert {each.name: each.tied_to for each in checkpoint} == {"z": None, "other": None, "a": "z"}
        assert checkpoint.metadata == {}


def test_attributes_survive_where_they_can_and_are_reported_where_not(tmp_path):
    attributes = {"text": "a", "number": 1.5, "raw": b"\0", "nested": {"list": [None, True]}}
    file = Generation2()
    source = file.save(
        tmp_path / "in.zt", {"w": dense([1], file.part("u8", b"\1"), attributes=attributes)}, attributes=attributes
    )
    for to in ("ztensor", "ztensor-1.2"):
        assert weightcast.convert(source, tmp_path / f"{to}.zt", to=to).warnings == ()
        with weightcast.open(tmp_path / f"{to}.zt") as checkpoint:
            assert checkpoint.metadata == checkpoint.fetch("w").attributes == attributes
    metadata, tensor = weightcast.convert(source, tmp_path / "out.safetensors").warnings
    assert "'raw', 'nested', 'number'" in metadata
    assert "'w'" in tensor
    assert weightcast.open(tmp_path / "out.safetensors").metadata == {"format": "pt", "text": "a"}


@pytest.mark.parametrize(
    ("to", "compress"), [("ztensor", "zstd"), ("ztensor", "planes"), ("ztensor-1.1", "zstd"), ("ztensor-1.2", "zstd")]
)
def test_compressed_bytes_depend_on_neither_threads_nor_chunks_nor_kernel(tmp_path, monkeypatch, to, compress):
    array = normal(1100, 700)
    root = {
        "t": pt.view(pt.Storage(array.reshape(-1)), 0, (700, 1100), (1, 700)),
        **pt.tensors({"w": array, "e": normal(0)}),
    }
    source, outputs = pt.save(tmp_path / "in.pt", root), set()
    for threads, chunk_bytes, kernel in [(1, None, ""), (3, 5000, ""), (2, 3 << 20, "portable")]:
        monkeypatch.setenv("WEIGHTCAST_KERNEL", kernel)
        options = {"to": to, "compress": compress, "threads": threads, "chunk_bytes": chunk_bytes, "overwrite": True}
        weightcast.convert(source, path := tmp_path / "out.zt", dtype="bf16", **options)
        outputs.add(path.read_bytes())
        narrow = array.astype(ml_dtypes.bfloat16)
        assert contents(path) == described({"t": narrow.T, "w": narrow, "e": narrow[0, :0]})
    assert len(outputs) == 1
    assert len(outputs.pop()) < array.nbytes * (0.68 if compress == "planes" else 0.82)


def test_a_higher_level_gives_a_smaller_file(tmp_path):
    source = save_safetensors(tmp_path / "in", {"w": np.arange(200_000) ** 2 % 1000})
    sizes = [weightcast.convert(source, tmp_path / f"{n}.zt", compress="zstd", level=n).output_bytes for n in (-7, 12)]
    assert sizes[1] < sizes[0]


def planes_by_the_specification(blob):
    """A reader written from contributing/planes.md alone. Returns the data, and whether each plane was raw."""
    count = int.from_bytes(blob[-9:-5], "little")
    position, data, raw = 0, b"", []
    for stored_size, size in struct.iter_unpack("<II", blob[-9 - 8 * count : -9]):
        frame, position = blob[position : position + stored_size], position + stored_size
        checksum, width, rotation = struct.unpack_from("<QBB", frame)
        assert checksum == xxhash.xxh3_64_intdigest(frame[8:])
        start, planes = 10 + 4 * width, []
        for length in struct.unpack_from(f"<{width}I", frame, 10):
            plane, start = frame[start : start + length], start + length
            raw.append(length == size // width)
            planes.append(plane if raw[-1] else zstandard.decompress(plane))
        for column in zip(*planes, strict=True):
            word = int.from_bytes(bytes(column), "little")
            data += (word >> rotation | (word & rotation) << (8 * width - 1)).to_bytes(width, "little")
    return data, raw


@pytest.mark.usefixtures("either_kernel")
def test_planes_follow_their_specification(tmp_path):
    arrays = {name: random_bits((1001,), kind) for name, kind in NUMPY_TYPES.items() if name != "C32"}
    arrays["weights"] = normal(4000, dtype=ml_dtypes.bfloat16)
    with weightcast.create(path := tmp_path / "out.zt", compress="planes") as writer:
        for name, array in arrays.items():
            writer.add_tensor(name, array)
    decoded = {}
    for name, entry in manifest_of(path)["objects"].items():
        offset, length = entry["parts"]["data"]["blob"]
        decoded[name] = planes_by_the_specification(path.read_bytes()[offset : offset + length])
        assert decoded[name][0] == arrays[name].tobytes()
    assert decoded["weights"][1] == [True, False]
    assert decoded["F32"][1] == [True] * 4
    assert contents(path, 64) == described(arrays)
    flip_bit(path, 4096 + 100)
    with pytest.raises(weightcast.DamagedError, match="frames fails its XXH3"):
        contents(path)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\3\0" + bytes(12),
        b"\2\2" + struct.pack("<II", 2, 2) + b"abcd",
        b"\2\0" + struct.pack("<II", 3, 1) + b"abcd",
        b"\1\0\4\0\0\0abcde",
    ],
)
def test_a_malformed_planes_frame_is_refused_though_its_checksum_holds(tmp_path, body):
    file, frame = Generation2(), struct.pack("<Q", xxhash.xxh3_64_intdigest(body)) + body
    part = file.part("u8", seekable([frame], [4]), encoding="weightcast.planes/1", decoded_length=4)
    with pytest.raises(weightcast.DamagedError, match="one of its compressed frames is malformed"):
        contents(file.save(tmp_path / "in.zt", {"w": dense([4], part)}))


def test_bool_bytes_that_the_format_forbids_are_not_written(tmp_path):
    source = save_safetensors(tmp_path / "in", {"mask": np.uint8([0, 2]).view(bool)})
    with pytest.raises(weightcast.UnsupportedError, match=r"'mask'.*neither 0 nor 1"):
        weightcast.convert(source, tmp_path / "out.zt")
