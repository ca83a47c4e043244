"""Tiny denoisers of diffusers. Only `built`, `inputs` and `output` need torch.

Their heads are as wide as those of the real models, since ComfyUI and a config worked out from shapes assume that.
"""

_UNET = {"sample_size": 8, "layers_per_block": 1}
_SD1 = _UNET | {
    "block_out_channels": [32, 64, 64],
    "down_block_types": ["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"],
    "cross_attention_dim": 32,
}
_SDXL = _UNET | {
    "layers_per_block": 2,
    "block_out_channels": [64, 128],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": [1, 2],
    "transformer_layers_per_block": [1, 2],
    "cross_attention_dim": 32,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 32 + 6 * 256,
}
_REFINER = _SDXL | {
    "layers_per_block": 1,
    "block_out_channels": [64, 64, 64],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": [1, 1, 1],
    "transformer_layers_per_block": 2,
    "projection_class_embeddings_input_dim": 32 + 5 * 256,
}
_TEXT = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
_SD3 = _TEXT | {"num_layers": 2, "num_attention_heads": 2, "caption_projection_dim": 128, "pos_embed_max_size": 8}
_FLUX = _TEXT | {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
_WAN = {"num_layers": 1, "num_attention_heads": 2, "text_dim": 32, "ffn_dim": 512}
_WAN_I2V = _WAN | {"in_channels": 36, "image_dim": 32, "added_kv_proj_dim": 256}
_QWEN = {"num_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 32}
_Z_IMAGE = {"dim": 384, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 32}

# Each model's family, class and settings.
MODELS = {
    "sd1": ("sd1", "UNet2DConditionModel", _SD1),
    "sd1-inpainting": ("sd1", "UNet2DConditionModel", _SD1 | {"in_channels": 9}),
    "sdxl": ("sdxl", "UNet2DConditionModel", _SDXL),
    "sdxl-refiner": ("sdxl", "UNet2DConditionModel", _REFINER),
    "sd3": ("sd3", "SD3Transformer2DModel", _SD3),
    "sd3.5": ("sd3", "SD3Transformer2DModel", _SD3 | {"qk_norm": "rms_norm", "dual_attention_layers": [0]}),
    "flux": ("flux", "FluxTransformer2DModel", _FLUX | {"guidance_embeds": True}),
    "flux-schnell": ("flux", "FluxTransformer2DModel", _FLUX),
    "wan": ("wan", "WanTransformer3DModel", _WAN),
    "wan-i2v": ("wan", "WanTransformer3DModel", _WAN_I2V),
    "qwen_image": ("qwen_image", "QwenImageTransformer2DModel", _QWEN),
    "qwen_image-edit": ("qwen_image", "QwenImageTransformer2DModel", _QWEN | {"zero_cond_t": True}),
    "z_image": ("z_image", "ZImageTransformer2DModel", _Z_IMAGE),
}
# The usual model of each family has the family's name.
FAMILIES = [name for name, (family, _, _) in MODELS.items() if name == family]


def class_of(name):
    import diffusers

    return getattr(diffusers, MODELS[name][1])


def built(name, **settings):
    """A model in which no tensor is constant, so that any two that change places change its output."""
    import torch

    torch.manual_seed(0)
    model = class_of(name)(**MODELS[name][2] | settings).eval().requires_grad_(False)
    for key, tensor in model.named_parameters():
        if key.endswith("pad_token"):
            tensor.normal_()
        elif tensor.ndim == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model


def inputs(name, config):
    """The keywords of one forward pass."""
    import torch

    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    family, channels, step = MODELS[name][0], config["in_channels"], torch.tensor([0.4])
    if family in ("sd1", "sdxl"):
        text = random(1, 5, config["cross_attention_dim"])
        given = {"sample": random(1, channels, 8, 8), "timestep": 400, "encoder_hidden_states": text}
        if family == "sdxl":
            sizes, pooled = divmod(config["projection_class_embeddings_input_dim"], 256)
            given["added_cond_kwargs"] = {"text_embeds": random(1, pooled), "time_ids": random(1, sizes)}
        return given
    if family == "z_image":
        return {"x": [random(channels, 1, 8, 8)], "t": step, "cap_feats": [random(5, config["cap_feat_dim"])]}
    if family == "wan":
        picture = random(1, 3, config["image_dim"]) if config["image_dim"] else None
        # With a picture, diffusers takes the last 512 tokens for the text.
        text = random(1, 5 if picture is None else 512, config["text_dim"])
        given = {"hidden_states": random(1, channels, 2, 4, 4), "encoder_hidden_states_image": picture}
        return given | {"timestep": 1000 * step, "encoder_hidden_states": text}
    given = {"timestep": step, "encoder_hidden_states": random(1, 5, config["joint_attention_dim"])}
    if family == "qwen_image":
        return given | {"hidden_states": random(1, 16, channels), "img_shapes": [[(1, 2, 4), (1, 4, 2)]]}
    given["pooled_projections"] = random(1, config["pooled_projection_dim"])
    if family == "sd3":
        return given | {"hidden_states": random(1, channels, 8, 8)}
    places = {"img_ids": random(16, 3).abs().round(), "txt_ids": torch.zeros(5, 3)}
    guidance = torch.tensor([3.5]) if config["guidance_embeds"] else None
    return given | places | {"hidden_states": random(1, 16, channels), "guidance": guidance}


def output(name, model):
    import torch

    with torch.no_grad():
        return model(**inputs(name, model.config), return_dict=False)[0][0]


def narrow_flux_loader(monkeypatch, width):
    """diffusers cuts Flux's single blocks at the published width, whatever the config says."""
    import torch

    split = torch.split
    monkeypatch.setattr(
        torch, "split", lambda tensor, sizes, dim: split(tensor, [n * width // 3072 for n in sizes], dim)
    )
