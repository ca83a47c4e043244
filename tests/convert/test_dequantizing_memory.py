"""Each of these layers is stored transposed, and takes 256 MiB as BF16."""

import numpy as np
import pytest

from support import peak_mib
from support.packed import save_folder
from weightcast.formats import native

GROUPS = {"x.qzeros": ((64, 2048), "i4"), "x.scales": ((64, 16384), "f2")}
LAYERS = {
    "gptq": {"x.qweight": ((1024, 16384), "i4"), **GROUPS},
    "awq": {"x.qweight": ((8192, 2048), "i4"), **GROUPS},
    "mxfp4": {"x_blocks": ((1, 16384, 256, 16), "u1"), "x_scales": ((1, 16384, 256), "u1")},
}


@pytest.mark.skipif(not native.BUILT, reason="this takes too long without the C kernels")
@pytest.mark.parametrize("method", LAYERS)
def test_one_huge_tensor_takes_flat_memory(tmp_path, method):
    arrays = {name: np.full(shape, 100, dtype) for name, (shape, dtype) in LAYERS[method].items()}
    source = save_folder(tmp_path / "in", arrays, {"quant_method": method, "bits": 4, "group_size": 128})
    assert peak_mib("convert", source, tmp_path / "out", "--dequantize", "--threads", 2, "--no-fsync") < 140
