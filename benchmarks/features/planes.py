"""Lossless compression by byte planes."""

import time
from pathlib import Path

from case import Case, Figure, Target


def distilgpt2(path: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModel

    save_file(AutoModel.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16).state_dict(), path)


INPUTS = {"distilgpt2.safetensors": distilgpt2}


def zipnn(direction: str, source: str, destination: str, threads: str) -> None:
    """File to file. Prints the time without its imports, which include torch."""
    from zipnn import ZipNN

    started = time.perf_counter()
    coder = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=int(threads))
    with open(source, "rb") as reading, open(destination, "wb") as writing:
        writing.write(getattr(coder, direction)(reading.read()))
    print(time.perf_counter() - started)


def weightcast_in_process(source: str, destination: str, threads: str, compress: str = "") -> None:
    import weightcast.formats.ztensor.encodings  # noqa: F401
    from weightcast import convert

    print(convert(source, destination, threads=int(threads), compress=compress or None, fsync=False).seconds)


def planes(threads: int) -> Case:
    commands = {
        "weightcast packs": f"peer planes.weightcast_in_process <distilgpt2.safetensors >packed.zt {threads} planes",
        "weightcast unpacks": f"peer planes.weightcast_in_process packed.zt >out.safetensors {threads}",
        "ZipNN packs": f"peer planes.zipnn compress <distilgpt2.safetensors >packed.znn {threads}",
        "ZipNN unpacks": f"peer planes.zipnn decompress packed.znn >out.safetensors {threads}",
    }
    targets = tuple(Target(f"ZipNN {way}", 1, f"weightcast {way}") for way in ("packs", "unpacks"))
    title = f"planes on distilgpt2 as BF16, {threads} thread{'s' * (threads > 1)}"
    return Case(title, commands, targets, self_timed=True, figures=(packed_share("weightcast"), packed_share("ZipNN")))


def packed_share(program: str) -> Figure:
    def share(results: dict) -> float:
        return results[f"{program} packs"].output_bytes / results["ZipNN unpacks"].output_bytes

    return Figure(f"Size with {program}", share, "{:.1%}")


CASES = {"planes-1": planes(1), "planes-2": planes(2)}
