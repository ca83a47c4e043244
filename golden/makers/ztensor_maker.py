"""Serves every release of ztensor, whose interface has changed with each generation."""

import numpy as np
import ztensor
from arrays import run_with_arrays

LOGICAL_TYPES = {"bool": "u8", "complex64": "f32", "complex128": "f64"}


def stored_types(dtype: np.dtype) -> dict[str, str]:
    if dtype.name.startswith("float8"):
        return {"dtype": "u8", "logical": dtype.name.replace("float8", "f8").removesuffix("fnu")}
    if dtype.name in LOGICAL_TYPES:
        return {"dtype": LOGICAL_TYPES[dtype.name], "logical": dtype.name}
    return {"dtype": "bf16" if dtype.name == "bfloat16" else f"{dtype.kind}{8 * dtype.itemsize}"}


def write(case: dict, arrays: dict[str, np.ndarray]) -> None:
    release, compress = case["library"].split("==")[1], case.get("compress", False)
    options = {"canonical": False, "align": 4096} if release >= "2" else {}
    with ztensor.Writer(case["name"], **options) as writer:
        for name, array in arrays.items():
            if release >= "2":
                encoding = "zt.zstd-seekable/1" if compress else None
                writer.add(name, array.tobytes(), array.shape, encoding=encoding, **stored_types(array.dtype))
            elif release >= "1.2":
                writer.add(name, array, compress=3 if compress else None, checksum="sha256")
            else:
                writer.add_tensor(name, array, **({"compress": True} if compress else {}))


run_with_arrays(write)
