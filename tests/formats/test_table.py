"""Every dtype through every pair of Reader and Writer: bit-exact, or refused before anything is written."""

import zipfile

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import NUMPY_TYPES, contents, random_bits
from support import torch_files as pt
from support.plain_files import raw_safetensors, save_older
from weightcast import DType

EVERY = set(DType)
SIX_BIT = {"F6_E3M2", "F6_E2M3"}
CLASSIC = {"F64", "F32", "F16", "BF16", "BOOL", *(f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64))}
# From each format's specification.
HELD = {
    "safetensors": EVERY - {"C32", "C128"},
    "pytorch": EVERY - SIX_BIT,
    "ztensor": EVERY - SIX_BIT - {"C32"},
    "ztensor-1.2": EVERY - SIX_BIT - {"C32", "F4", "F8_E8M0"},
    "ztensor-1.1": CLASSIC,
}
WRITERS = [(to, None) for to in HELD] + [(to, "zstd") for to in HELD if to[0] == "z"] + [("ztensor", "planes")]
SHAPE = (3, 8)


def values(dtype):
    """An array, if numpy has one, and the bytes that a file holds."""
    if dtype in SIX_BIT:
        return None, random_bits((18,), np.uint8).tobytes()
    if dtype == "F4":
        packed = random_bits((3, 4), np.uint8)
        codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(SHAPE)
        return codes.view(ml_dtypes.float4_e2m1fn), packed.tobytes()
    array = random_bits(SHAPE, NUMPY_TYPES[dtype])
    return array, array.tobytes()


def sources(folder, dtype):
    array, data = values(dtype)
    if array is None:
        yield raw_safetensors(folder / "six", {"w": {"dtype": dtype, "shape": SHAPE, "data_offsets": [0, 18]}}, data)
        return
    for to, compress in WRITERS:
        if dtype in HELD[to]:
            with weightcast.create(folder / f"{to}-{compress}", to=to, compress=compress, fsync=False) as writer:
                writer.add_tensor("w", array)
            yield folder / f"{to}-{compress}"
    if array.dtype.name in pt.STORAGE_CLASSES:
        yield pt.save_legacy(folder / "legacy", {"w": pt.tensor(array)})
    if dtype != "F4":
        yield pt.save(folder / "deflated", {"w": pt.tensor(array)}, zipfile.ZIP_DEFLATED)
        yield pt.save_distributed(folder / "dcp", {"w": (array, [(slice(0, 3), slice(n, n + 4)) for n in (0, 4)])})
    if dtype in CLASSIC:
        common = {"dtype": array.dtype.name, "shape": SHAPE}
        yield save_older(folder / "0.1", "0.1", data, [{"name": "w", "offset": 64, "size": len(data), **common}])
        tensor = {"format": "dense", "components": {"data": {"offset": 64, "length": len(data)}}, **common}
        yield save_older(folder / "1.0", "1.0", data, {"version": "1.0", "tensors": {"w": tensor}})


@pytest.mark.parametrize("dtype", DType)
def test_each_cell_is_exact_or_refused(tmp_path, dtype):
    output, progress = tmp_path / "out.zt", []
    for source in sources(tmp_path, dtype):
        for to, compress in WRITERS:
            options = {"to": to, "compress": compress, "fsync": False, "progress": lambda *step: progress.append(step)}
            progress.clear()
            if dtype in HELD[to]:
                weightcast.convert(source, output, **options)
                assert contents(output) == {"w": (dtype, SHAPE, values(dtype)[1])}, (source.name, to, compress)
                output.unlink()
            else:
                with pytest.raises(weightcast.UnsupportedError, match=f"'w': {to} has no {dtype} dtype"):
                    weightcast.convert(source, output, **options)
                assert progress == []
                assert not output.exists()
