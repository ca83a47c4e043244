"""safetensors and zTensor files, made and taken apart straight from their specifications."""

import json
import struct

import cbor2
import xxhash

from support import LABELS

MAGIC_2 = b"\x89ZT2\r\n\x1a\n"


def raw_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def save_safetensors(path, arrays, metadata=None):
    header, offset = {"__metadata__": metadata}, 0
    for name, array in arrays.items():
        header[name] = {
            "dtype": LABELS[array.dtype],
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    return raw_safetensors(path, header, b"".join(array.tobytes() for array in arrays.values()))


def load_safetensors(path):
    """The tensors in the form of `described`, and the metadata."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], tuple(entry["shape"]), data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }, metadata


def save_sharded(folder, shards, stem="model", save=save_safetensors, suffix=".safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, arrays in enumerate(shards, start=1):
        file = f"{stem}-{number:05}-of-{len(shards):05}{suffix}"
        save(folder / file, arrays)
        weight_map |= dict.fromkeys(arrays, file)
    index = folder / f"{stem}{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    return index


class Generation2:
    def __init__(self):
        self.body = bytearray(MAGIC_2)

    def blob(self, data):
        self.body += bytes(-len(self.body) % 4096)
        self.body += data
        return [len(self.body) - len(data), len(data)]

    def part(self, dtype, data, **fields):
        return {"dtype": dtype, "blob": self.blob(data), **fields}

    def to_bytes(self, objects=None, manifest=None, **root):
        manifest = manifest or cbor2.dumps({"objects": objects, **root}, canonical=True)
        footer = struct.pack("<QQQII8s", *self.blob(manifest), xxhash.xxh3_64_intdigest(manifest), 2, 0, MAGIC_2)
        return bytes(self.body + footer)

    def save(self, path, *arguments, **options):
        path.write_bytes(self.to_bytes(*arguments, **options))
        return path


def dense(shape, part, **fields):
    return {"shape": list(shape), "layout": "dense", "parts": {"data": part}, **fields}


def manifest_of(path):
    data = path.read_bytes()
    offset, length = struct.unpack_from("<QQ", data, len(data) - 40)
    return cbor2.loads(data[offset : offset + length])


def seekable(frames, sizes):
    table = b"".join(struct.pack("<II", len(frame), size) for frame, size in zip(frames, sizes, strict=True))
    table += struct.pack("<IBI", len(frames), 0, 0x8F92EAB1)
    return b"".join(frames) + struct.pack("<II", 0x184D2A5E, len(table)) + table


def save_older(path, generation, data, manifest):
    """`data` lies at offset 64."""
    magic = b"ZTEN0001" if generation == "0.1" else b"ZTEN1000"
    encoded = cbor2.dumps(manifest)
    closing = magic if generation in ("1.1", "1.2") else b""
    path.write_bytes(magic.ljust(64, b"\0") + data + encoded + struct.pack("<Q", len(encoded)) + closing)
    return path
