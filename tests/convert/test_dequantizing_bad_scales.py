"""A scale that is NaN or infinite is refused, in every scheme and in GGUF's blocks."""

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import gguf_files as gg
from support import listing, normal, packed
from support.gguf_blocks import exact_values
from weightcast.formats.dtypes.blocks import DECODABLE, MXFP4

pytestmark = pytest.mark.usefixtures("either_kernel")

FP8 = packed.Packed({"weight": normal(4, 8).astype(ml_dtypes.float8_e4m3fn), "weight_scale": normal(4, 1)}, None, None)
PARTS = {
    "fp8": (FP8, "weight_scale"),
    "int4": (packed.compressed_integers(), "weight_scale"),
    "nvfp4": (packed.compressed_nvfp4(), "weight_scale"),
    "nvfp4 overall": (packed.compressed_nvfp4(), "weight_global_scale"),
    "mxfp4": (packed.compressed_mxfp4(), "weight_scale"),
    "lut-b": (packed.compressed_codebooks(), "weight_scale"),
    "modelopt": (packed.modelopt(), "weight_scale_2"),
    "gptq": (packed.gptq(), "scales"),
    "awq": (packed.awq(), "scales"),
    "nf4": (packed.bitsandbytes_4(), "weight.absmax"),
    "nf4 nested": (packed.bitsandbytes_4(nested=2), "weight.nested_absmax"),
    "bitsandbytes int8": (packed.bitsandbytes_8(), "SCB"),
    "mlx": (packed.mlx_affine(), "scales"),
    "mlx biases": (packed.mlx_affine(), "biases"),
}


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("scheme", PARTS)
def test_a_schemes_last_scale_is_checked(tmp_path, scheme, bad):
    layer, part = PARTS[scheme]
    scales = np.array(layer.parts[part])
    scales.flat[-1] = 255 if scales.dtype == np.uint8 else bad
    source = packed.save_folder(tmp_path / "in", layer.with_parts(**{part: scales}).arrays(), layer.settings)
    with pytest.raises(weightcast.DamagedError, match=r"tensor 'x\..*NaN or infinite"):
        weightcast.convert(source, tmp_path / "out", dequantize=True, on_overflow="saturate")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", DECODABLE, ids=str)
def test_blocks_are_refused_exactly_where_a_bad_half_spoils_their_values(tmp_path, kind):
    """Only the two first and the two last halves of a block are ever scales."""
    for at in (0, 2, kind.nbytes - 4, kind.nbytes - 2):
        data = bytearray(3 * kind.nbytes)
        data[2 * kind.nbytes + at : 2 * kind.nbytes + at + 2] = b"\xff\x7f"
        source = gg.save(tmp_path / "in.gguf", {"w": gg.Stored(kind.name, (3, kind.values), bytes(data))})
        with np.errstate(all="ignore"):
            is_spoilt = at == 0 if kind == MXFP4 else not np.isfinite(exact_values(bytes(data), kind)).all()
        if is_spoilt:
            with pytest.raises(weightcast.DamagedError, match="NaN or infinite"):
                weightcast.convert(source, tmp_path / f"{at}.zt", dequantize=True)
        else:
            weightcast.convert(source, tmp_path / f"{at}.zt", dequantize=True)
        assert (f"{at}.zt" in listing(tmp_path)) != is_spoilt
