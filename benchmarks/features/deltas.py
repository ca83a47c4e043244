"""Deltas: one step of training, and a fine-tune, against a script that stores the XOR with zstd."""

import json
import mmap
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from case import Case, Figure, Target
from inputs import input_path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, STEPS_KEPT, TOKENS_PER_STEP = 20, 3, 128
DISTILBERT = "distilbert/distilbert-base-uncased"
PIECE_BYTES = 1 << 20


def training_run(path: Path) -> None:
    """Train F32 masters under AdamW on Python's own manual, and save the last few steps as BF16 model folders."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-6, fused=True)
    texts = [text for _, text in sorted(topics.items()) if len(text) > 1000]
    for number, text in enumerate(texts[:STEPS], 1):
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS_PER_STEP).input_ids
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if number > STEPS - STEPS_KEPT:
            weights = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
            model.save_pretrained(path / f"step-{number}", state_dict=weights)
            tokenizer.save_pretrained(path / f"step-{number}")


def step(number: int) -> Callable[[Path], None]:
    return lambda path: path.symlink_to(input_path("training-run").name + f"/step-{number}")


def as_bf16(repository: str) -> Callable[[Path], None]:
    def make(path: Path) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file, save_file

        weights = load_file(hf_hub_download(repository, "model.safetensors"))
        save_file({name: weight.bfloat16() for name, weight in weights.items()}, path)

    return make


INPUTS = {
    "training-run": training_run,
    "step-before": step(STEPS - 1),
    "step-after": step(STEPS),
    "distilbert.safetensors": as_bf16(DISTILBERT),
    "distilbert-sst-2.safetensors": as_bf16(f"{DISTILBERT}-finetuned-sst-2-english"),
}


def mapped(path: str) -> tuple[bytes, memoryview]:
    """The header and the data of a safetensors file, or of the one in a folder."""
    with open(Path(path, "model.safetensors") if Path(path).is_dir() else path, "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    start = 8 + struct.unpack_from("<Q", data)[0]
    return bytes(data[:start]), data[start:]


def ranges(header: bytes) -> dict[str, list[int]]:
    entries = json.loads(header[8:])
    found = {name: entry["data_offsets"] for name, entry in entries.items() if name != "__metadata__"}
    return dict(sorted(found.items(), key=lambda item: item[1]))


def pieces(header: bytes, base: str) -> Iterator[tuple[int, int, memoryview | None]]:
    """The start and size of each piece of the data, with the base's piece where it has the tensor."""
    base_header, base_data = mapped(base)
    in_base = ranges(base_header)
    for name, (first, last) in ranges(header).items():
        for start in range(first, last, PIECE_BYTES):
            size = min(PIECE_BYTES, last - start)
            yield start, size, base_data[in_base[name][0] + start - first :][:size] if name in in_base else None


def xor(data: bytes | memoryview, base: memoryview | None) -> bytes | memoryview:
    import numpy as np

    return data if base is None else (np.frombuffer(data, np.uint8) ^ np.frombuffer(base, np.uint8)).data


def xor_writes(source: str, base: str, destination: str, level: str) -> None:
    """It works in pieces that fit the CPU's cache, and has no checksums."""
    import zstandard

    header, data = mapped(source)
    compressor = zstandard.ZstdCompressor(int(level))
    with open(destination, "wb") as file:
        file.write(header)
        for start, size, old in pieces(header, base):
            packed = compressor.compress(xor(data[start : start + size], old))
            file.write(struct.pack("<I", len(packed)) + packed)


def xor_rebuilds(delta: str, base: str, destination: str) -> None:
    import zstandard

    header, data = mapped(delta)
    decompressor = zstandard.ZstdDecompressor()
    with open(destination, "wb") as file:
        file.write(header)
        for _, _, old in pieces(header, base):
            end = 4 + struct.unpack_from("<I", data)[0]
            file.write(xor(decompressor.decompress(data[4:end]), old))
            data = data[end:]


def size_beside(title: str, other: str, most: float | None = None) -> Figure:
    def share(results: dict) -> float:
        return results["weightcast writes"].output_bytes / results[other].output_bytes

    return Figure(title, share, "{:.2%}", most=most)


def commands(source: str, base: str, rebuilt: str) -> dict[str, str]:
    """zstd's level 1 is the quicker for an XOR, and on a step of training also the smaller. Its default is 3."""
    return {
        "weightcast writes": f"weightcast convert <{source} >packed.zt --delta-from <{base} --no-fsync",
        "weightcast rebuilds": f"weightcast convert packed.zt >{rebuilt} --base <{base} --no-fsync",
        "XOR writes": f"peer deltas.xor_writes <{source} <{base} >packed.xor 1",
        "XOR rebuilds": f"peer deltas.xor_rebuilds packed.xor <{base} >out.safetensors",
        "XOR writes at level 3": f"peer deltas.xor_writes <{source} <{base} >out.xor 3",
    }


def sizes(most_of_whole: float | None = None, most_of_xor: float | None = None) -> tuple[Figure, ...]:
    return (
        size_beside("Size beside the weights", "XOR rebuilds", most_of_whole),
        size_beside("Size beside XOR's", "XOR writes", most_of_xor),
        size_beside("Size beside XOR's at level 3", "XOR writes at level 3", most_of_xor),
    )


CASES = {
    "delta-step": Case(
        "One step of training SmolLM2-135M, as a delta",
        commands("step-after", "step-before", "out"),
        tuple(Target(f"XOR {way}", 1 / 1.5, f"weightcast {way}") for way in ("writes", "rebuilds")),
        most_mib=96,
        figures=sizes(most_of_xor=1 / 3),
        in_turns=True,
    ),
    "delta-fine-tune": Case(
        "DistilBERT's SST-2 fine-tune as BF16, as a delta",
        commands("distilbert-sst-2.safetensors", "distilbert.safetensors", "out.safetensors"),
        figures=sizes(most_of_whole=0.27),
    ),
}
