"""A merged diffusion LoRA gives the weights that diffusers' own fusing does, in both layouts of each family."""

import copy
from functools import cache

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightcast
from support import diffusion_models

PIPELINES = {
    "sd1": "StableDiffusionPipeline",
    "sdxl": "StableDiffusionXLPipeline",
    "sd3": "StableDiffusion3Pipeline",
    "flux": "FluxPipeline",
    "wan": "WanPipeline",
    "qwen_image": "QwenImagePipeline",
    "z_image": "ZImagePipeline",
}
WEIGHTS, RANK, STRENGTH = "diffusion_pytorch_model.safetensors", 4, 0.7
built = cache(diffusion_models.built)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """A family's folder for diffusers, and its single file in the original layout."""

    @cache
    def saved(family):
        root = tmp_path_factory.mktemp(family)
        built(family).save_pretrained(root / "folder")
        weightcast.convert(root / "folder", root / "original.safetensors", runtime="comfyui")
        return root / "folder", root / "original.safetensors"

    return saved


def component_of(family):
    return "unet" if family in ("sd1", "sdxl") else "transformer"


def assert_merges_give(expected, bases, adapter, tmp_path):
    """`expected` is a model of diffusers. Each layout of the base is compared with the same layout of that."""
    folder, original = bases
    state = {name: each.contiguous() for name, each in expected.state_dict().items()}
    assert sum(not each.equal(state[name]) for name, each in load_file(folder / WEIGHTS).items()) > 3
    expected.save_pretrained(tmp_path / "expected")
    weightcast.convert(tmp_path / "expected", tmp_path / "expected.safetensors", runtime="comfyui")
    for source, name in ((folder, "merged"), (original, "merged.safetensors")):
        report = weightcast.convert(source, tmp_path / name, adapter=adapter, adapter_scale=STRENGTH)
        assert report.warnings == ()
    torch.testing.assert_close(load_file(tmp_path / "merged" / WEIGHTS), state)
    torch.testing.assert_close(*(load_file(tmp_path / f"{name}.safetensors") for name in ("merged", "expected")))


def fused_by_diffusers(family, path):
    component, model = component_of(family), copy.deepcopy(built(family))
    loader = getattr(diffusers, PIPELINES[family])
    options = (
        {"unet_config": model.config} if component == "unet" else {"return_alphas": True} if family == "flux" else {}
    )
    state, *alphas, metadata = loader.lora_state_dict(str(path), return_lora_metadata=True, **options)
    model.load_lora_adapter(state, prefix=component, network_alphas=next(iter(alphas), None), metadata=metadata)
    model.fuse_lora(lora_scale=STRENGTH)
    model.unload_lora()
    return model


def adaptable(model, kinds=(torch.nn.Linear, torch.nn.Conv2d)):
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


@pytest.mark.parametrize("family", PIPELINES)
def test_a_lora_that_diffusers_saved(family, bases, tmp_path):
    model, component = copy.deepcopy(built(family)), component_of(family)
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"to_v": 3}}
    config = peft.LoraConfig(r=RANK, lora_alpha=6, target_modules=adaptable(model), init_lora_weights=False, **patterns)
    model.add_adapter(config)
    saved = {
        f"{component}_lora_layers": peft.get_peft_model_state_dict(model),
        f"{component}_lora_adapter_metadata": config.to_dict(),
    }
    getattr(diffusers, PIPELINES[family]).save_lora_weights(tmp_path / "lora", **saved)
    path = tmp_path / "lora/pytorch_lora_weights.safetensors"
    assert_merges_give(fused_by_diffusers(family, path), bases(family), path.parent, tmp_path)


def factors(weights, keeps, spelling):
    """A LoRA for each matrix or convolution among these weights that has one of `keeps` in its name."""
    generator, keys = torch.Generator().manual_seed(2), {}
    for name, weight in weights.items():
        if weight.ndim in (2, 4) and name.endswith(".weight") and any(part in name for part in keeps):
            down = torch.randn(RANK, *weight.shape[1:], generator=generator) / 8
            up = torch.randn(len(weight), RANK, *[1] * (weight.ndim - 2), generator=generator) / 8
            module = name.removesuffix(".weight").removeprefix("model.diffusion_model.")
            if spelling == "ai-toolkit":
                keys |= {f"diffusion_model.{module}.lora_A.weight": down, f"diffusion_model.{module}.lora_B.weight": up}
            else:
                module = f"lora_{spelling}_{module.replace('.', '_')}"
                keys |= {f"{module}.lora_down.weight": down, f"{module}.lora_up.weight": up}
                keys[f"{module}.alpha"] = torch.tensor(2.0)
    return keys


UNET_LAYERS = ("attn", "ff.", "proj_in", "proj_out", "conv1", "conv2", "in_layers", "out_layers", "emb_layers")
# diffusers cuts the updates of Flux's `linear1` at the real model's width, so it can't load those of a tiny one.
# It also ignores the alphas of the final layer.
FLUX_LAYERS = ("double_blocks", "linear2", "modulation.lin")


@pytest.mark.parametrize(
    ("family", "spelling", "layout", "keeps"),
    [
        ("sd1", "unet", "diffusers", UNET_LAYERS),
        ("sdxl", "unet", "original", UNET_LAYERS),
        ("flux", "unet", "original", FLUX_LAYERS),
        ("flux", "transformer", "diffusers", ("attn",)),
        ("wan", "unet", "original", ("blocks",)),
        ("wan", "ai-toolkit", "original", ("blocks",)),
        ("qwen_image", "unet", "original", ("blocks",)),
        ("qwen_image", "ai-toolkit", "original", ("blocks",)),
        ("z_image", "unet", "diffusers", ("attention", "feed_forward")),
        ("z_image", "ai-toolkit", "diffusers", ("attention", "feed_forward")),
    ],
)
def test_a_lora_of_kohya_or_ai_toolkit(family, spelling, layout, keeps, bases, tmp_path):
    folder, original = bases(family)
    weights, path = load_file(original if layout == "original" else folder / WEIGHTS), tmp_path / "lora.safetensors"
    save_file(factors(weights, keeps, spelling), path)
    assert_merges_give(fused_by_diffusers(family, path), bases(family), path, tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("sd1", "LoHa", {}),
        ("sd1", "LoHa", {"use_effective_conv2d": True}),
        ("sd1", "LoKr", {"use_effective_conv2d": True, "decompose_both": True}),
        ("flux", "LoKr", {"decompose_factor": 4}),
    ],
)
def test_loha_and_lokr_give_what_peft_does(family, kind, settings, bases, tmp_path):
    model, path = copy.deepcopy(built(family)), tmp_path / "lycoris.safetensors"
    # peft applies alpha even to a LoKr with two whole sides, which only the narrowest layers have.
    layers = [name for name in adaptable(model) if "blocks" in name]
    config = getattr(peft, f"{kind}Config")(
        r=2, alpha=3 * STRENGTH, target_modules=layers, init_weights=False, **settings
    )
    tuned = peft.get_peft_model(model, config)
    keys = {f"lycoris_{name.replace('.', '_')}.alpha": torch.tensor(3.0) for name in layers}
    for key, tensor in peft.get_peft_model_state_dict(tuned).items():
        module, _, part = key.removeprefix("base_model.model.").rpartition(".")
        keys[f"lycoris_{module.replace('.', '_')}.{part}"] = tensor
    save_file(keys, path)
    assert_merges_give(tuned.merge_and_unload(), bases(family), path, tmp_path)


def test_a_dora_in_peft_s_own_folder_reaches_the_original_layout(bases, tmp_path):
    model = copy.deepcopy(built("flux"))
    config = peft.LoraConfig(r=RANK, target_modules=adaptable(model), init_lora_weights=False, use_dora=True)
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(tmp_path / "adapter")
    merged = tuned.merge_and_unload().requires_grad_(False)
    for after, before in zip(merged.parameters(), built("flux").parameters(), strict=True):
        after.lerp_(before, 1 - STRENGTH)
    assert_merges_give(merged, bases("flux"), tmp_path / "adapter", tmp_path)


def test_a_base_in_scaled_fp8_is_dequantized_for_the_merge(bases, tmp_path):
    original, to_fp8 = bases("flux")[1], {"quantize": "fp8", "runtime": "comfyui"}
    base, path, out = (tmp_path / f"{name}.safetensors" for name in ("base", "lora", "out"))
    weightcast.convert(original, base, **to_fp8)
    save_file(keys := factors(load_file(original), ["linear1"], "unet"), path)
    with pytest.raises(weightcast.UnsupportedError, match="--dequantize"):
        weightcast.convert(base, out, adapter=path)
    weightcast.convert(base, out, adapter=path, dequantize=True, dtype="f32")
    stored, layer = load_file(base), "single_blocks.0.linear1"
    down, up, alpha = keys.values()
    expected = stored[f"{layer}.weight"].float() * stored[f"{layer}.scale_weight"] + up @ down * alpha / RANK
    torch.testing.assert_close(load_file(out)[f"{layer}.weight"], expected)
    again = weightcast.convert(base, out, adapter=path, dequantize=True, overwrite=True, **to_fp8)
    assert [each.code for each in again.remarks if each.level == "warning"] == ["adapter-erased"]


def as_open_clip(state):
    """The layers that a LoRA adapts, as an all-in-one checkpoint has those of its second text encoder."""
    state, start = {name.removeprefix("text_model."): each for name, each in state.items()}, "encoder.layers.0"
    names = {"attn.out_proj": "self_attn.out_proj", "mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    layer = {f"{own}.weight": state[f"{start}.{name}.weight"] for own, name in names.items()}
    layer["attn.in_proj_weight"] = torch.cat([state[f"{start}.self_attn.{each}_proj.weight"] for each in "qkv"])
    return {f"transformer.resblocks.0.{name}": each for name, each in layer.items()}


def test_text_encoders_in_a_pipeline_and_in_an_all_in_one_file(bases, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=10, bos_token_id=0, eos_token_id=2, **sizes)
    pipeline = diffusers.StableDiffusionXLPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[32]),
        text_encoder=transformers.CLIPTextModel(config),
        text_encoder_2=transformers.CLIPTextModelWithProjection(config),
        tokenizer=None,
        tokenizer_2=None,
        unet=copy.deepcopy(built("sdxl")),
        scheduler=diffusers.EulerDiscreteScheduler(),
    )

    def save(name):
        pipeline.save_pretrained(tmp_path / name)
        weightcast.convert(tmp_path / name / "unet", tmp_path / f"{name}-unet.safetensors", runtime="comfyui")
        unet = load_file(tmp_path / f"{name}-unet.safetensors")
        parts = {
            "model.diffusion_model.": {key.removeprefix("model.diffusion_model."): each for key, each in unet.items()},
            "conditioner.embedders.0.transformer.": pipeline.text_encoder.state_dict(),
            "conditioner.embedders.1.model.": as_open_clip(pipeline.text_encoder_2.state_dict()),
        }
        whole = {start + key: each for start, part in parts.items() for key, each in part.items()}
        save_file(whole, tmp_path / f"{name}.safetensors")

    save("base")
    keys, path = factors(load_file(bases("sdxl")[1]), ("attn",), "unet"), tmp_path / "lora.safetensors"
    layers = {
        f"text_model.{key.removeprefix('text_model.')}": each
        for key, each in pipeline.text_encoder.state_dict().items()
    }
    keys |= factors(layers, ("self_attn", "mlp"), "te1")
    keys |= {key: -each if "up" in key else each for key, each in factors(layers, ("self_attn", "mlp"), "te2").items()}
    save_file(keys, path)
    pipeline.load_lora_weights(str(path))
    pipeline.fuse_lora(lora_scale=STRENGTH)
    pipeline.unload_lora_weights()
    save("expected")
    for suffix in ("", ".safetensors"):
        weightcast.convert(tmp_path / f"base{suffix}", tmp_path / f"ours{suffix}", adapter=path, adapter_scale=STRENGTH)
        assert weightcast.diff(tmp_path / f"expected{suffix}", tmp_path / f"ours{suffix}", atol=1e-6)
