"""What the fuzzer and the mutation test share: for each parser, its seeds, and a way from any bytes to a full read.

Where a checksum would stop nearly every mutation at the door, it is repaired first.
"""

import collections
import contextlib
import gzip
import json
import struct
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path

import cbor2
import numpy as np
import xxhash
import zstandard

import weightcast
from support import (
    GOLDEN,
    fuzzing_deltas,
    fuzzing_denoisers,
    fuzzing_folders,
    fuzzing_gguf_keys,
    fuzzing_imatrix,
    fuzzing_jobs,
    fuzzing_records,
    fuzzing_samples,
    fuzzing_settings,
    fuzzing_side_files,
    fuzzing_sums,
    fuzzing_tokenizers,
    normal,
)
from support import gguf_files as gg
from support import other_files as other
from support import torch_files as pt
from support.plain_files import Generation2, dense, seekable
from weightcast.common.reports import json_safe
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import MissingFileError
from weightcast.formats.core.writer import Consumer
from weightcast.formats.io.byte_source import MemorySource, checked_sibling_name
from weightcast.formats.registry import parsing

# A few bytes may rightly stand for gigabytes, which would only slow the search.
MOST_BYTES_READ = 1 << 18
BODIES = ["frozen/ztensor.zt", "frozen/ztensor-zstd.zt", "frozen/ztensor-planes.zt", "generation-2.zt"]


class Folder(MemorySource):
    def sibling(self, name):
        if checked_sibling_name(name) not in siblings():
            raise MissingFileError("no such file")
        return MemorySource(siblings()[name], name)


def parse(data):
    """`data` is a file's bytes, a folder, a tokenizer, a list of sums or a side file."""
    return parsing.parse(Folder(data, "model.zt")) if isinstance(data, bytes) else data.parse()


def exercise(data):
    """Only weightcast.Error may come out of reading a file."""
    with contextlib.suppress(weightcast.Error):
        index = parse(data)
        texts = fuzzing_sums.MemoryList | fuzzing_side_files.Text | fuzzing_samples.MemorySample
        texts |= fuzzing_records.MemoryRecord
        if isinstance(data, fuzzing_tokenizers.MemoryTokenizer | fuzzing_jobs.JobsFile | texts):
            return
        json.dumps(json_safe(index.metadata))
        for tensor in index.tensors[:20]:
            json.dumps(json_safe(tensor.attributes))
            with contextlib.suppress(weightcast.Error):
                if tensor.nbytes <= MOST_BYTES_READ:
                    Pipeline.of(threads=1).run([tensor], Consumer())


@cache
def golden(name):
    return (GOLDEN / name).read_bytes()


@cache
def siblings():
    with tempfile.TemporaryDirectory() as folder:
        chunks = [(slice(0, 3), slice(start, start + 2)) for start in (0, 2)]
        made = pt.save_distributed(Path(folder) / "dcp", {"model.w": (normal(3, 4), chunks)})
        return {path.name: path.read_bytes() for path in made.iterdir()} | {
            "a": golden("frozen/safetensors.safetensors"),
            "data/0": normal(4).tobytes(),
        }


def made(save, root, **options):
    with tempfile.TemporaryDirectory() as folder:
        return save(Path(folder) / "seed", root, **options).read_bytes()


def awkward_root():
    w, codes = pt.tensor(normal(2, 2)), pt.Storage(np.arange(4, dtype=np.int8), "QInt8")
    quantizer = (pt.Global("torch.per_channel_affine"), [0.5, 1.0], pt.tensor([1, 2]), 0)
    return {
        "model": pt.module({"w": pt.Object("torch._utils._rebuild_parameter", (w, True, None))}, {"b": w}),
        "numpy": [normal(2, 2).T, np.float32(1), collections.deque([1 << 70, b"x", {1.5}])],
        "coo": pt.sparse("sparse_coo", [[0, 1]], normal(2, 2), shape=(2, 2)),
        "bsr": pt.sparse("sparse_bsr", [0, 1], [0], normal(1, 2, 2), shape=(2, 2)),
        "q": pt.Object("torch._utils._rebuild_qtensor", (codes, 0, (2, 2), (2, 1), quantizer, False, None)),
        "v3": pt.tensor(np.uint16([1]), {"neg": True}),
        "device": pt.Object("torch._utils._rebuild_device_tensor_from_numpy", (normal(2), pt.Global("torch.float16"))),
    }


def json_seeds():
    names = weightcast.open(GOLDEN / "frozen/safetensors.safetensors").names
    return [
        golden("dtypes.safetensors"),
        json.dumps({"metadata": {"a": 1}, "weight_map": dict.fromkeys(names, "a")}).encode(),
    ]


def zip_seeds():
    small = pt.tensors({"w": normal(40)})
    return [
        golden("views.pt"),
        golden("layouts.pt"),
        made(pt.save, small, compression=zipfile.ZIP_DEFLATED, byteorder="big"),
    ]


def pickle_seeds():
    return [golden("legacy.pt"), *(made(pt.save_legacy, awkward_root(), protocol=protocol) for protocol in (1, 2, 5))]


def split_generation_2(name):
    data = golden(name)
    offset, length = struct.unpack_from("<QQ", data, len(data) - 40)
    return data[:offset], data[offset : offset + length]


def generation_2_file(data):
    """The first byte chooses: the rest is a manifest for one of BODIES, an encoded blob, or a whole file."""
    file, choice, rest = Generation2(), data[0] % 8 if data else 7, data[1:]
    if choice < len(BODIES):
        file.body = bytearray(split_generation_2(BODIES[choice])[0])
        return file.to_bytes(manifest=rest or b"\0")
    if choice == 7:
        return rest
    frame = struct.pack("<Q", xxhash.xxh3_64_intdigest(rest)) + rest
    blob, encoding = (seekable([frame], [64]), "weightcast.planes/1") if choice == 4 else (rest, "zt.zstd-seekable/1")
    return file.to_bytes({"w": dense([64], file.part("u8", blob, encoding=encoding, decoded_length=64))})


def generation_2_seeds():

    part, zeros = {"dtype": "u32", "blob": [4096, 8]}, zstandard.compress(bytes(32))
    objects = {
        "coo": {"shape": [9], "layout": "zt.sparse_coo/1", "parts": {"values": part, "coords": part}},
        "csr": {
            "shape": [1, 9],
            "layout": "zt.sparse_csr/1",
            "parts": dict.fromkeys(("values", "indices", "indptr"), part),
        },
        "far": dense([2], part | {"shard": "s"}, attributes={"a": [1.5, None]}),
    }
    manifest = cbor2.dumps({"objects": objects, "shards": {"s": {"size": 9999, "digest": "xxh3:00"}}}, canonical=True)
    return [
        *(bytes([number]) + split_generation_2(name)[1] for number, name in enumerate(BODIES)),
        b"\0" + manifest,
        b"\4\2\1" + struct.pack("<II", 32, len(zeros)) + bytes(32) + zeros,
        b"\5" + seekable([zeros, zeros], [32, 32]),
        b"\7" + Generation2().to_bytes({}),
    ]


def older_seeds():

    part = {"dtype": "u8", "offset": 8, "length": 2}
    coo = {
        "shape": [9],
        "format": "sparse_coo",
        "components": {"values": part, "coords": part},
        "attributes": {"a": b""},
    }
    manifest = cbor2.dumps({"version": "1.2.0", "objects": {"coo": coo}})
    sparse = b"ZTEN1000\1\2" + manifest + struct.pack("<Q", len(manifest)) + b"ZTEN1000"
    names = "generation-0.1.zt", "generation-1.0-zstd.zt", "generation-1.1.zt", "frozen/ztensor-1.2-zstd.zt"
    return [sparse, *map(golden, names)]


def npy_seeds():
    arrays = normal(3, 4), normal(2, 3, 2).T.astype(">f2")
    return [other.npy(array, version) for array in arrays for version in ((1, 0), (3, 0))]


def npz_seeds():
    arrays = {"w": normal(3, 4), "t": normal(2, 3).T, "text": np.array(["a"]), "records": np.zeros(1, "i4,f4")}
    return [other.npz(arrays), other.npz(arrays, np.savez_compressed)]


def plain_pickle_seeds():
    arrays = {"w": normal(80), "t": normal(2, 3).T}
    mixed = arrays | {"torch": other.embedded(normal(3)), "text": np.array(["a"]), "objects": np.array([None, arrays])}
    return [
        *(pt.dumps(mixed, protocol)[0] for protocol in (0, 2, 5)),
        other.joblib(mixed),
        pt.dumps(other.paddle_state(arrays, sliced="w") | {"inner": other.paddle_tensor(normal(2))}, 4)[0],
        pt.dumps({"unzipped": pt.tensor(normal(4))})[0],
    ]


def tar_seeds():
    weights = made(pt.save, pt.tensors({"w": normal(4)}))
    archives = other.tar({"./" + "long/" * 30 + "model_weights.ckpt": weights}), other.torch_tar({"w": normal(2, 2)})
    return [archive.rstrip(b"\0") + bytes(16) for archive in archives]


def tar_file(data):
    data = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])
    return bytes(data + bytes(-len(data) % 512))


def gzip_seeds():
    pickled = other.joblib({"w": normal(40)})
    joined = gzip.compress(pickled[:50], mtime=0) + gzip.compress(pickled[50:], mtime=0)
    return [zlib.compress(pickled), joined, gzip.compress(tar_file(tar_seeds()[0]), 0, mtime=0)]


def gguf_seeds():
    tensors = {
        "w": gg.plain(normal(2, 3)),
        "q": gg.random_tensor("Q5_1", (1, 32)),
        "tie": gg.Stored("F32", (2, 3), b"", 0),
    }
    keys = {"general.alignment": ("u32", 8), "nested": ("array", ("array", [("string", ["a"]), ("u8", [1])]))}
    return [
        gg.to_bytes(tensors, gg.EVERY_KIND_OF_KEY),
        gg.to_bytes(tensors, keys, order=">", version=2),
        golden("frozen/gguf-split-00002-of-00002.gguf"),
    ]


# Each target's seeds, and how its input becomes a file.
TARGETS = {
    "json": (json_seeds, bytes),
    "zip": (zip_seeds, bytes),
    "pickle": (pickle_seeds, bytes),
    "dcp": (lambda: [siblings()[".metadata"]], bytes),
    "npy": (npy_seeds, bytes),
    "npz": (npz_seeds, bytes),
    "plain-pickle": (plain_pickle_seeds, bytes),
    "tar": (tar_seeds, tar_file),
    "gzip": (gzip_seeds, bytes),
    "gguf": (gguf_seeds, bytes),
    "ztensor-1": (older_seeds, bytes),
    "ztensor-2": (generation_2_seeds, generation_2_file),
    **fuzzing_folders.TARGETS,
    **fuzzing_deltas.TARGETS,
    **fuzzing_denoisers.TARGETS,
    **fuzzing_gguf_keys.TARGETS,
    **fuzzing_side_files.TARGETS,
    **fuzzing_settings.TARGETS,
    **fuzzing_sums.TARGETS,
    **fuzzing_records.TARGETS,
    **fuzzing_samples.TARGETS,
    **fuzzing_imatrix.TARGETS,
    **fuzzing_jobs.TARGETS,
    **fuzzing_tokenizers.TARGETS,
}
