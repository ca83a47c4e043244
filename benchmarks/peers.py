"""The programs that weightcast is timed against: `peers.py FUNCTION ARGUMENT...`. Each imports only what it needs."""

import os
import sys
import time

PAGE_BYTES = 4096


def torch_convert(source: str, destination: str, dtype: str, synced: str = "") -> None:
    import torch
    from safetensors.torch import save_file

    target, layout = getattr(torch, dtype), torch.contiguous_format
    state = torch.load(source, mmap=True)
    save_file({name: tensor.to(target, memory_format=layout) for name, tensor in state.items()}, destination)
    if synced:
        os.fsync(os.open(destination, os.O_RDONLY))


def torch_dequantise(source: str, destination: str) -> None:
    import torch
    from safetensors.torch import save_file

    state, result = torch.load(source, mmap=True), {}
    for name in (name for name in state if not name.endswith("_scale_inv")):
        weight, scales = state[name], state[f"{name}_scale_inv"]
        blocks = weight.float().view(len(scales), 128, -1, 128).mul_(scales[:, None, :, None])
        result[name] = blocks.view(weight.shape).bfloat16()
    save_file(result, destination)


def torch_allclose(first: str, second: str, rtol: str) -> None:
    import torch
    from safetensors.torch import load_file

    a, b = torch.load(first, mmap=True), load_file(second)
    assert all(torch.allclose(b[name].to(tensor.dtype), tensor, rtol=float(rtol), atol=0) for name, tensor in a.items())


def ztensor_convert(source: str, destination: str) -> None:
    import ztensor

    ztensor.convert(source, destination)


def touch(arrays) -> None:
    """Prints the time from the first open on, which leaves the imports out."""
    started = time.perf_counter()
    for array in arrays:
        array.reshape(-1).view("u1")[::PAGE_BYTES].sum()
    print(time.perf_counter() - started)


def touch_with_weightcast(source: str, verify: str) -> None:
    import weightcast
    import weightcast.api.checkpoint
    import weightcast.api.read_tensor
    import weightcast.formats.pytorch.zip_reader
    import weightcast.formats.safetensors.reader
    import weightcast.formats.ztensor.reader

    def arrays():
        with weightcast.open(source) as checkpoint:
            yield from (checkpoint.read_tensor(name, verify=verify == "checked") for name in checkpoint.names)

    touch(arrays())


def touch_with_safetensors(source: str) -> None:
    import numpy  # noqa: F401
    from safetensors import safe_open

    def arrays():
        with safe_open(source, "numpy") as file:
            yield from map(file.get_tensor, file.keys())

    touch(arrays())


def touch_with_ztensor(source: str) -> None:
    import numpy
    import ztensor

    def arrays():
        with ztensor.open(source) as file:
            yield from map(numpy.from_dlpack, file.values())

    touch(arrays())


def zipnn(direction: str, source: str, destination: str, threads: str) -> None:
    """File to file. Prints the time without its imports, which include torch."""
    from zipnn import ZipNN

    started = time.perf_counter()
    coder = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=int(threads))
    with open(source, "rb") as reading, open(destination, "wb") as writing:
        writing.write(getattr(coder, direction)(reading.read()))
    print(time.perf_counter() - started)


def weightcast_in_process(source: str, destination: str, threads: str, compress: str = "") -> None:
    import weightcast.api.convert
    import weightcast.formats.ztensor.planes

    print(weightcast.convert(source, destination, threads=int(threads), compress=compress or None, fsync=False).seconds)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
