"""diffusers loads and runs each family's GGUF file, and the folder that comes back from it."""

import gguf
import pytest
import torch
from diffusers import GGUFQuantizationConfig

import weightcast
from support.diffusion_models import FAMILIES, MODELS, built, class_of, narrow_flux_loader, output

ARCHITECTURES = {"z_image": "lumina2"}
# Some of the types that ComfyUI-GGUF's Q4_K_M gives. Rows that 256 doesn't divide get the next type with blocks of 32.
TYPES = {
    "sd1": {"model.diffusion_model.middle_block.0.in_layers.2": "F16", "model.diffusion_model.out.2": "F32"},
    "sdxl": {"model.diffusion_model.middle_block.1.transformer_blocks.0.ff.net.2": "Q6_K"},
    "sd3": {"joint_blocks.0.x_block.attn.qkv": "Q5_1", "final_layer.adaLN_modulation.1": "BF16"},
    "flux": {"double_blocks.0.img_attn.qkv": "Q5_K", "double_blocks.0.img_mod.lin": "Q4_K", "img_in": "BF16"},
    "wan": {"blocks.0.self_attn.v": "Q6_K", "blocks.0.ffn.0": "Q4_K", "patch_embedding": "F32"},
    "qwen_image": {"transformer_blocks.0.attn.to_v": "Q6_K", "transformer_blocks.0.txt_mod.1": "Q4_K"},
    "z_image": {"layers.0.feed_forward.w2": "Q6_K", "noise_refiner.0.adaLN_modulation.0": "BF16"},
}


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def run_from(path, name, folder):
    options = {"quantization_config": GGUFQuantizationConfig(compute_dtype=torch.float32), "torch_dtype": torch.float32}
    with pytest.MonkeyPatch.context() as patch:
        if name == "flux":
            narrow_flux_loader(patch, 256)
        model = class_of(name).from_single_file(str(path), config=str(folder), local_files_only=True, **options)
    return output(name, model)


@pytest.fixture(scope="module", params=[*FAMILIES, "sd3.5", "wan-i2v", "qwen_image-edit"])
def saved(request, tmp_path_factory):
    """The model's name, its folder in BF16, and what it computes from those weights."""
    name, folder = request.param, tmp_path_factory.mktemp("denoiser")
    built(name).bfloat16().save_pretrained(folder)
    return name, folder, output(name, class_of(name).from_pretrained(folder, torch_dtype=torch.float32))


def test_a_dense_file_computes_the_same(saved, tmp_path):
    name, folder, expected = saved
    weightcast.convert(folder, path := tmp_path / "dense.gguf", strict=True)
    family = MODELS[name][0]
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == ARCHITECTURES.get(family, family)
    assert error(run_from(path, name, folder), expected) < 1e-5
    assert weightcast.diff(folder, path).equal


def test_a_mix_computes_what_its_blocks_hold_and_comes_back_as_a_folder(saved, tmp_path):
    name, folder, expected = saved
    weightcast.convert(folder, path := tmp_path / "mix.gguf", quantize="q4_k_m", strict=True)
    assert weightcast.diff(folder, path, quantize="q4_k_m").equal
    types = {each.name.removesuffix(".weight"): each.tensor_type.name for each in gguf.GGUFReader(path).tensors}
    assert TYPES[MODELS[name][0]].items() <= types.items()
    found = run_from(path, name, folder)
    assert 1e-4 < error(found, expected) < 0.1
    weightcast.convert(path, back := tmp_path / "back", dequantize=True, dtype="f32", files_from=folder)
    # diffusers unpacks blocks in F16.
    assert error(output(name, class_of(name).from_pretrained(back)), found) < 2e-3
    assert weightcast.diff(path, back, dequantize=True, dtype="f32", files_from=folder).equal


def test_blocks_in_a_convolution_are_refused(tmp_path):
    built("sd1").save_pretrained(tmp_path / "in")
    with pytest.raises(weightcast.UnsupportedError, match="can't unpack Q8_0 blocks outside a linear layer"):
        weightcast.convert(tmp_path / "in", tmp_path / "out.gguf", cast={"*conv1.weight": "q8_0"})
