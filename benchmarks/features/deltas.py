"""Deltas: one step of training, and a fine-tune, against a script that stores the XOR with zstd."""

import json
import mmap
import os
import shutil
from collections.abc import Callable
from itertools import cycle, pairwise, zip_longest
from operator import itemgetter
from pathlib import Path

from case import Case, Figure, Target
from inputs import input_path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, STEPS_KEPT, TOKENS_PER_STEP = 20, 3, 128
DISTILBERT = "distilbert/distilbert-base-uncased"
LINKS = 50
PIECE_BYTES = 1 << 20
WAYS = "writes", "rebuilds"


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


def long_run(path: Path) -> None:
    """A chain of deltas from the first step that was kept, and its last checkpoint. The real updates take turns."""
    import ml_dtypes
    import numpy as np

    import weightcast

    def weights_in(folder: Path, mode: str = "r") -> np.memmap:
        return np.memmap(folder / "model.safetensors", ml_dtypes.bfloat16, mode)

    steps, updates = sorted(input_path("training-run").iterdir()), []
    for old, new in pairwise(map(weights_in, steps)):
        changed = np.flatnonzero(old.view(np.uint16) != new.view(np.uint16))
        updates.append((changed, new[changed] - old[changed]))
    before, last = (shutil.copytree(steps[0], path / name) for name in ("before", "last"))
    for number, (changed, update) in zip(range(1, LINKS + 1), cycle(updates)):
        weights_in(last, "r+")[changed] += update
        weightcast.convert(last, path / f"deltas/{number}.zt", delta_from=before, fsync=False)
        weights_in(before, "r+")[changed] += update
    shutil.rmtree(before)


def part_of(name: str, part: str) -> Callable[[Path], None]:
    return lambda path: path.symlink_to(f"{input_path(name).name}/{part}")


def as_bf16(repository: str) -> Callable[[Path], None]:
    def make(path: Path) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file, save_file

        weights = load_file(hf_hub_download(repository, "model.safetensors"))
        save_file({name: weight.bfloat16() for name, weight in weights.items()}, path)

    return make


INPUTS = {
    "training-run": training_run,
    "step-first": part_of("training-run", f"step-{STEPS - STEPS_KEPT + 1}"),
    "step-before": part_of("training-run", f"step-{STEPS - 1}"),
    "step-after": part_of("training-run", f"step-{STEPS}"),
    "long-run": long_run,
    "long-run-deltas": part_of("long-run", "deltas"),
    "long-run-2.zt": part_of("long-run", "deltas/2.zt"),
    "long-run-last.zt": part_of("long-run", f"deltas/{LINKS}.zt"),
    "long-run-last": part_of("long-run", "last"),
    "distilbert.safetensors": as_bf16(DISTILBERT),
    "distilbert-sst-2.safetensors": as_bf16(f"{DISTILBERT}-finetuned-sst-2-english"),
}


class Weights:
    """A safetensors file, or the one in a folder. The scripts' deltas begin with the same header."""

    def __init__(self, path: str, is_mapped: bool) -> None:
        self.file = open(Path(path, "model.safetensors") if Path(path).is_dir() else path, "rb")  # noqa: SIM115
        length = self.file.read(8)
        self.header = length + self.file.read(int.from_bytes(length, "little"))
        entries = json.loads(self.header[8:])
        entries.pop("__metadata__", None)
        self.ranges = dict(sorted(((name, each["data_offsets"]) for name, each in entries.items()), key=itemgetter(1)))
        self._mapping = memoryview(mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)) if is_mapped else None

    def pieces(self, name: str) -> list[bytes | memoryview]:
        """A tensor, read whole, or else mapped and cut into pieces that fit the CPU's cache."""
        start, stop = (len(self.header) + offset for offset in self.ranges[name])
        if self._mapping is None:
            return [os.pread(self.file.fileno(), stop - start, start)]
        return [self._mapping[at : min(at + PIECE_BYTES, stop)] for at in range(start, stop, PIECE_BYTES)]


def xor(data: bytes | memoryview, base: bytes | memoryview | None) -> bytes | memoryview:
    import numpy as np

    return data if base is None else (np.frombuffer(data, np.uint8) ^ np.frombuffer(base, np.uint8)).data


def xor_writes(source: str, base: str, destination: str, tuned: str = "") -> None:
    """The usual script takes a tensor at a time, with zstd's default level. Neither checks what it reads.

    The tuned one maps its inputs, and uses level 1, which is quicker and on a step of training also smaller.
    """
    import zstandard

    new, old = Weights(source, bool(tuned)), Weights(base, bool(tuned))
    compressor = zstandard.ZstdCompressor(1 if tuned else 3)
    with open(destination, "wb") as file:
        file.write(new.header)
        for name in new.ranges:
            for pair in zip_longest(new.pieces(name), old.pieces(name) if name in old.ranges else ()):
                packed = compressor.compress(xor(*pair))
                file.write(len(packed).to_bytes(4, "little") + packed)


def xor_rebuilds(delta: str, base: str, destination: str, tuned: str = "") -> None:
    import zstandard

    new, old = Weights(delta, bool(tuned)), Weights(base, bool(tuned))
    decompressor = zstandard.ZstdDecompressor()
    with open(destination, "wb") as file:
        file.write(new.header)
        for name in new.ranges:
            for piece in old.pieces(name) if name in old.ranges else [None] * len(new.pieces(name)):
                packed = new.file.read(int.from_bytes(new.file.read(4), "little"))
                file.write(xor(decompressor.decompress(packed), piece))


def size_beside(title: str, other: str, most: float | None = None) -> Figure:
    def share(results: dict) -> float:
        return results["weightcast writes"].output_bytes / results[other].output_bytes

    return Figure(title, share, "{:.2%}", most=most)


def growth_of_memory(results: dict) -> float:
    return results["weightcast, all links"].mib / results["weightcast, 2 links"].mib


def commands(source: str, base: str, rebuilt: str) -> dict[str, str]:
    return {
        "weightcast writes": f"weightcast convert <{source} >packed.zt --delta-from <{base} --no-fsync",
        "weightcast rebuilds": f"weightcast convert packed.zt >{rebuilt} --base <{base} --no-fsync",
        "XOR writes": f"peer deltas.xor_writes <{source} <{base} >packed.xor",
        "XOR rebuilds": f"peer deltas.xor_rebuilds packed.xor <{base} >out.safetensors",
        "tuned XOR writes": f"peer deltas.xor_writes <{source} <{base} >packed.tuned tuned",
        "tuned XOR rebuilds": f"peer deltas.xor_rebuilds packed.tuned <{base} >out.safetensors tuned",
    }


def sizes(most_of_whole: float | None = None, most_of_xor: float | None = None) -> tuple[Figure, ...]:
    return (
        size_beside("Size beside the weights", "XOR rebuilds", most_of_whole),
        size_beside("Size beside XOR's", "XOR writes", most_of_xor),
        size_beside("Size beside tuned XOR's", "tuned XOR writes", most_of_xor),
    )


CASES = {
    "delta-step": Case(
        "One step of training SmolLM2-135M, as a delta",
        commands("step-after", "step-before", "out"),
        tuple(Target(f"{peer} {way}", 1 / 1.5, f"weightcast {way}") for peer in ("XOR", "tuned XOR") for way in WAYS),
        most_mib=96,
        figures=sizes(most_of_xor=1 / 3),
        in_turns=True,
    ),
    "delta-chain": Case(
        f"A chain of {LINKS} such steps, rebuilt and compared with its last checkpoint",
        {
            "weightcast, 2 links": "weightcast convert <long-run-2.zt >out --no-fsync "
            "--base <step-first --base <long-run-deltas",
            "weightcast, all links": "weightcast convert <long-run-last.zt >packed --no-fsync "
            "--base <step-first --base <long-run-deltas",
            "weightcast compares": "weightcast diff <long-run-last packed",
        },
        most_mib=96,
        runs=1,
        figures=(Figure("Memory beside that of 2 links", growth_of_memory, most=1.25),),
    ),
    "delta-fine-tune": Case(
        "DistilBERT's SST-2 fine-tune as BF16, as a delta",
        commands("distilbert-sst-2.safetensors", "distilbert.safetensors", "out.safetensors"),
        figures=sizes(most_of_whole=0.27),
    ),
}
