"""What the makers share: a case's arrays, and how a tensor is described. Each maker reads its case from stdin."""

import hashlib
import json
import math
import random
import sys
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

LABELS = {
    "bfloat16": "BF16",
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


def make_array(tensor: dict) -> np.ndarray:
    dtype = np.dtype(getattr(ml_dtypes, tensor["dtype"], tensor["dtype"]))
    count = math.prod(tensor["shape"])
    if tensor["values"] == "bits":
        data = np.frombuffer(hashlib.shake_128(tensor["name"].encode()).digest(count * dtype.itemsize), np.uint8)
        flat = (data & 1 if dtype == bool else data.copy()).view(dtype)  # noqa: E721
    elif tensor["values"] == "normal":
        # Twelve uniforms add up to nearly a normal, and need no libm, whose last bits vary.
        uniform = random.Random(tensor["name"]).random
        flat = np.array([(math.fsum(uniform() for _ in range(12)) - 6) * 0.02 for _ in range(count)]).astype(dtype)
    else:
        flat = np.arange(count).astype(dtype)
    return flat.reshape(tensor["shape"])


def describe(dtype: str, shape: Sequence[int], data: bytes) -> dict:
    label = LABELS.get(dtype) or dtype[0].upper() + "".join(filter(str.isdigit, dtype))
    return {"dtype": label, "shape": list(shape), "sha256": hashlib.sha256(data).hexdigest()}


def run_with_arrays(write: Callable[[dict, dict[str, np.ndarray]], None]) -> None:
    case = json.load(sys.stdin)
    arrays = {tensor["name"]: make_array(tensor) for tensor in case["tensors"]}
    write(case, arrays)
    json.dump(
        {name: describe(each.dtype.name, each.shape, each.tobytes()) for name, each in arrays.items()}, sys.stdout
    )
