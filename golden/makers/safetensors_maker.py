import numpy as np
import safetensors
from arrays import run_with_arrays


def write(case: dict, arrays: dict[str, np.ndarray]) -> None:
    specs = {
        name: safetensors.TensorSpec(
            dtype=array.dtype.name, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
        for name, array in arrays.items()
    }
    with open(case["name"], "wb") as file:
        file.write(safetensors.serialize(specs, metadata={"format": "pt"}))


run_with_arrays(write)
