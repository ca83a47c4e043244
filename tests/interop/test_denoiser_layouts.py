"""diffusers loads and runs each family in both layouts. `from_single_file` is the reference for the original one."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import weightcast
from support import diffusers_table
from support.diffusion_models import MODELS, built, class_of, narrow_flux_loader, output
from weightcast.families.diffusion import configs
from weightcast.families.diffusion.contents import Contents
from weightcast.families.diffusion.denoiser import denoiser_in, why_unknown
from weightcast.families.diffusion.layers import Module

PREFIX = "model.diffusion_model."


@pytest.fixture(scope="module", params=MODELS)
def converted(request, tmp_path_factory):
    """A model, and a folder with it as diffusers saves it and in the original layout."""
    name, folder = request.param, tmp_path_factory.mktemp("denoiser")
    model = built(name)
    model.save_pretrained(folder / "saved")
    weightcast.convert(folder / "saved", folder / "original.safetensors", runtime="comfyui", threads=1, strict=True)
    return name, model, folder


def assert_same(name, loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    # The order of torch's sums depends on where the weights lie in memory.
    torch.testing.assert_close(output(name, loaded), output(name, model), rtol=0, atol=2e-5)


def test_diffusers_runs_the_original_layout(converted, monkeypatch):
    name, model, folder = converted
    tensors = load_file(folder / "original.safetensors")
    # diffusers would also take its own names, which only Qwen-Image has in both layouts.
    assert (tensors.keys() >= model.state_dict().keys()) == (MODELS[name][0] == "qwen_image")
    if MODELS[name][0] in ("sd1", "sdxl"):
        # It finds a UNet only under this prefix.
        tensors = {PREFIX + key: each for key, each in tensors.items()}
    with monkeypatch.context() as patch:
        narrow_flux_loader(patch, 256)
        loaded = class_of(name).from_single_file(tensors, config=str(folder / "saved"), local_files_only=True)
    assert_same(name, loaded, model)


def test_diffusers_runs_a_folder_whose_config_comes_from_the_shapes(converted):
    name, model, folder = converted
    weightcast.convert(folder / "original.safetensors", folder / "back", runtime="diffusers", threads=1, strict=True)
    loaded, report = class_of(name).from_pretrained(folder / "back", output_loading_info=True)
    assert not any(report.values())
    assert_same(name, loaded, model)


def test_diff_proves_the_layout(converted):
    _, _, folder = converted
    assert weightcast.diff(folder / "saved", folder / "original.safetensors", runtime="comfyui", threads=1).equal


def test_each_role_has_the_class_of_its_layer(converted):
    _, model, folder = converted
    with weightcast.open(folder / "saved") as checkpoint:
        contents = Contents(checkpoint.tensors)
    classes = {"Linear": Module.LINEAR, "Conv2d": Module.CONV2D, "Conv3d": Module.CONV3D, "RMSNorm": Module.RMS_NORM}
    classes |= dict.fromkeys(("LayerNorm", "FP32LayerNorm", "GroupNorm"), Module.NORM)
    owners = {key: type(model.get_submodule(key.rpartition(".")[0])).__name__ for key in model.state_dict()}
    expected = {key: classes.get(owner, Module.PARAMETER) for key, owner in owners.items()}
    assert {key: contents.role_of(key).module for key in expected} == expected


class Shape:
    """All that recognition reads of a tensor."""

    def __init__(self, tensor):
        self.shape, self.ndim = tuple(tensor.shape), tensor.ndim


def at_full_size(kind, **settings):
    with torch.device("meta"):
        model = getattr(diffusers, kind)(**settings)
    return {name: Shape(each) for name, each in model.state_dict().items()}, model.config


CROSS, PLAIN = ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D"), ("DownBlock2D", "UpBlock2D")
XL = {"use_linear_projection": True, "addition_embed_type": "text_time", "addition_time_embed_dim": 256}


def unet(levels, widths, **settings):
    down, up = zip(*levels, strict=True)
    return {"down_block_types": down, "up_block_types": up[::-1], "block_out_channels": widths, **settings}


SDXL = unet([PLAIN, CROSS, CROSS], [320, 640, 1280], **XL, cross_attention_dim=2048, attention_head_dim=[5, 10, 20])
SDXL |= {"transformer_layers_per_block": [1, 2, 10], "projection_class_embeddings_input_dim": 2816}
REFINER = unet([PLAIN, CROSS, CROSS, PLAIN], [384, 768, 1536, 1536], **XL, attention_head_dim=[6, 12, 24, 24])
REFINER |= {"transformer_layers_per_block": 4, "projection_class_embeddings_input_dim": 2560}
SD35 = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 8}
SD35 |= {"qk_norm": "rms_norm", "dual_attention_layers": list(range(13))}
FIRST_AND_LAST = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120, "pos_embed_seq_len": 514}


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("sd1", "UNet2DConditionModel", {"cross_attention_dim": 768}),
        ("sdxl", "UNet2DConditionModel", SDXL),
        ("sdxl", "UNet2DConditionModel", REFINER),
        ("sd3", "SD3Transformer2DModel", SD35),
        ("flux", "FluxTransformer2DModel", {"guidance_embeds": True, "in_channels": 384, "out_channels": 64}),
        ("wan", "WanTransformer3DModel", FIRST_AND_LAST),
        ("qwen_image", "QwenImageTransformer2DModel", {"use_additional_t_cond": True, "use_layer3d_rope": True}),
        ("z_image", "ZImageTransformer2DModel", {}),
    ],
)
def test_the_shapes_of_a_full_size_model_give_its_config(family, kind, settings):
    shapes, config = at_full_size(kind, **settings)
    denoiser = denoiser_in(shapes)
    assert denoiser.family.name == family
    config = {name: list(each) if isinstance(each, tuple) else each for name, each in config.items()}
    fields = configs.measured_fields(denoiser) | configs.assumed_fields(denoiser)
    assert fields.keys() <= config.keys()
    assert configs.disagreements(denoiser, config, fields) == []


SD2 = {"cross_attention_dim": 1024, "use_linear_projection": True, "attention_head_dim": [5, 10, 20, 20]}
TWO_KINDS = {"num_layers": 1, "num_single_layers": 1}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("UNet2DConditionModel", SD2),
        ("UNet2DConditionModel", SDXL | {"transformer_layers_per_block": 1, "encoder_hid_dim": 4096}),
        ("ControlNetModel", {"cross_attention_dim": 768}),
        ("UNetMotionModel", {"cross_attention_dim": 768}),
        ("ChromaTransformer2DModel", TWO_KINDS),
        ("Flux2Transformer2DModel", TWO_KINDS),
        ("FluxControlNetModel", TWO_KINDS),
        ("LongCatImageTransformer2DModel", TWO_KINDS),
        ("HunyuanVideoTransformer3DModel", TWO_KINDS),
        ("SD3ControlNetModel", {"num_layers": 2}),
        ("QwenImageControlNetModel", {"num_layers": 1}),
        ("WanVACETransformer3DModel", {"num_layers": 1, "vace_layers": [0]}),
        ("Lumina2Transformer2DModel", {"num_layers": 1}),
    ],
)
def test_a_look_alike_is_not_taken_for_a_family(kind, settings):
    shapes, _ = at_full_size(kind, **settings)
    assert denoiser_in(shapes) is None
    assert "The known ones are SD 1.5" in why_unknown(shapes)


def test_a_cast_keeps_in_f32_what_diffusers_does(tmp_path):
    built("wan-i2v").save_pretrained(tmp_path / "saved")
    loaded = class_of("wan").from_pretrained(tmp_path / "saved", torch_dtype=torch.bfloat16)
    weightcast.convert(tmp_path / "saved", tmp_path / "cast", dtype="bf16", threads=1)
    ours = load_file(tmp_path / "cast/diffusion_pytorch_model.safetensors")
    assert {name: each.dtype for name, each in ours.items()} == {
        name: each.dtype for name, each in loaded.state_dict().items()
    }


def test_a_pickled_all_in_one_gives_its_unet(tmp_path):
    model = built("sd1")
    model.save_pretrained(tmp_path / "saved")
    weightcast.convert(tmp_path / "saved", tmp_path / "unet.safetensors", runtime="comfyui", threads=1)
    tensors = {PREFIX + name: each for name, each in load_file(tmp_path / "unet.safetensors").items()}
    tensors |= {"first_stage_model.quant_conv.bias": torch.ones(8), "betas": torch.ones(9), "logvar": torch.ones(9)}
    torch.save({"state_dict": tensors, "global_step": 5}, tmp_path / "model.ckpt")
    weightcast.convert(tmp_path / "model.ckpt", tmp_path / "unet", runtime="diffusers", threads=1, strict=True)
    assert_same("sd1", class_of("sd1").from_pretrained(tmp_path / "unet"), model)


def test_the_norm_that_old_files_of_wan_have_is_left_out(tmp_path):
    tensors = built("wan-i2v").state_dict() | {"blocks.0.attn2.norm_added_q.weight": torch.ones(256)}
    save_file(tensors, tmp_path / "old.safetensors")
    report = weightcast.convert(tmp_path / "old.safetensors", tmp_path / "out.safetensors", runtime="comfyui")
    assert list(report.left_out) == ["blocks.0.attn2.norm_added_q.weight"]


def test_the_table_of_what_stays_in_f32_is_current():
    assert diffusers_table.TABLE.read_text() == diffusers_table.table()
