"""GGUF files whose blocks ggml has encoded, or that llama.cpp has split. The gguf package gives their values."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from arrays import describe, make_array

LLAMA_CPP = Path(__file__).resolve().parents[2] / ".venv-llama-cpp"


def encode(array: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    ggml = ctypes.CDLL(str(min((LLAMA_CPP / "lib").glob("libggml-base.*"))))
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(array.shape, kind), np.uint8)
    first_row, rows, columns = map(ctypes.c_int64, (0, *array.shape))
    ggml.ggml_quantize_chunk(int(kind), array.ctypes, blocks.ctypes, first_row, rows, columns, None)
    return blocks


def write(path: str, types: list[str], **splitting: int | bool) -> None:
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    for name in types:
        array = make_array({"name": name, "dtype": "float32", "shape": [2, 512], "values": "normal"})
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor(name.lower(), encode(array, kind), raw_dtype=kind)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def values_in(paths: list[Path]) -> dict:
    tensors = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    dense = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}
    return {name: describe("float32", each.shape, each.astype(np.float32).tobytes()) for name, each in dense.items()}


def blocks(case: dict) -> dict:
    write(case["name"], case["types"])
    return values_in([Path(case["name"])])


def split_by_the_package(case: dict) -> dict:
    (folder := Path(case["name"])).mkdir()
    write(str(folder / "model.gguf"), case["types"], split_max_tensors=2, small_first_shard=True)
    return values_in(sorted(folder.iterdir()))


def split_by_llama_cpp(case: dict) -> dict:
    (folder := Path(case["name"])).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write(whole := f"{scratch}/whole.gguf", case["types"])
        command = [LLAMA_CPP / "bin/llama-gguf-split", "--split-max-tensors", "2", whole, folder / "model"]
        subprocess.run(command, capture_output=True, check=True)
    return values_in(sorted(folder.iterdir()))
