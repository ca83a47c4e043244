"""Denoisers: recognising them, casting them, and changing their layout. tests/interop runs the results in diffusers."""

import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, normal
from support.plain_files import save_safetensors
from support.remedies import flags_in, follow, refusal, succeed, warning
from support.tiny_wan import wan_weights

PREFIX = "model.diffusion_model."
WEIGHTS = "diffusion_pytorch_model.safetensors"
NARROW_CONFIG = {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 8, "axes_dims_rope": [2, 2, 4]}


def flux(width=128):
    """Flux schnell as its makers name it, with one head and one block of each kind."""
    layers = {"img_in": (width, 64), "txt_in": (width, 8), "final_layer.linear": (64, width)}
    layers["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, inputs in (("time_in", 256), ("vector_in", 8)):
        layers |= {f"{name}.in_layer": (width, inputs), f"{name}.out_layer": (width, width)}
    streams, single = ("double_blocks.0.img", "double_blocks.0.txt"), "single_blocks.0"
    widths = {f"{single}.modulation.lin": (3, 1), f"{single}.linear1": (7, 1), f"{single}.linear2": (1, 5)}
    for name, each in {
        "mod.lin": (6, 1),
        "attn.qkv": (3, 1),
        "attn.proj": (1, 1),
        "mlp.0": (4, 1),
        "mlp.2": (1, 4),
    }.items():
        widths |= {f"{stream}_{name}": each for stream in streams}
    layers |= {name: (rows * width, columns * width) for name, (rows, columns) in widths.items()}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    for owner in (*(f"{stream}_attn" for stream in streams), single):
        shapes |= {f"{owner}.norm.{each}_norm.scale": (width,) for each in ("query", "key")}
    return {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


FLUX, NARROW = flux(), flux(8)
OTHERS = {
    "first_stage_model.decoder.conv_in.weight": normal(4, 4, 3, 3),
    "text_encoders.clip_l.transformer.text_model.embeddings.token_embedding.weight": normal(4, 4),
    "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1.weight": normal(4, 4),
    "model_ema.diffusion_modelimg_inweight": normal(4, 4),
    "alphas_cumprod": np.linspace(0.999, 0.005, 1000, dtype=np.float32),
}


def under(prefix, arrays):
    return {prefix + name: array for name, array in arrays.items()}


@pytest.fixture
def saved(tmp_path):
    def save(arrays):
        save_safetensors(tmp_path / "source.safetensors", arrays)
        return tmp_path / "source.safetensors"

    return save


def config_folder(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def arrays_in(path):
    with weightcast.open(path) as checkpoint:
        return {name: checkpoint.read_tensor(name) for name in checkpoint.tensors}


def types_in(path):
    return {each.name: str(each.dtype) for each in weightcast.inspect(path).tensors}


@pytest.mark.parametrize("prefix", ["", PREFIX, "diffusion_model.", "transformer."])
def test_inspect_names_the_family_under_any_prefix(saved, prefix):
    report = weightcast.inspect(saved(under(prefix, NARROW)))
    assert (report.family, report.denoiser_layout, report.runtimes) == ("flux", "original", ("diffusers", "comfyui"))


def test_inspect_lists_the_components_of_an_all_in_one(saved):
    source = saved(under(PREFIX, NARROW) | OTHERS)
    assert [(each.kind, each.prefix, each.tensors) for each in weightcast.inspect(source).components] == [
        ("denoiser", PREFIX, len(NARROW)),
        ("VAE", "first_stage_model.", 1),
        ("text encoder", "text_encoders.clip_l.", 2),
        ("EMA weights", "model_ema.", 1),
        ("schedule", "", 1),
    ]
    assert "text encoder  text_encoders.clip_l." in succeed("inspect", source)


def test_an_fp8_cast_takes_only_the_inner_matrices(saved, tmp_path):
    weightcast.convert(saved(under(PREFIX, NARROW) | OTHERS), out := tmp_path / "out.safetensors", dtype="f8_e4m3")
    inner = (
        "qkv.weight",
        "proj.weight",
        "mlp.0.weight",
        "mlp.2.weight",
        "linear1.weight",
        "linear2.weight",
        "fc1.weight",
    )
    types = types_in(out)
    assert types == {name: "F8_E4M3" if name.endswith(inner) else "F32" for name in types}


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8_e4m3"])
def test_a_schedule_keeps_its_values_even_beside_an_unknown_denoiser(saved, tmp_path, dtype):
    source = saved({f"{PREFIX}time_embed.0.weight": normal(4, 4), **OTHERS})
    weightcast.convert(source, out := tmp_path / "out.safetensors", dtype=dtype)
    assert types_in(out)[f"{PREFIX}time_embed.0.weight"] == dtype.upper()
    assert np.array_equal(arrays_in(out)["alphas_cumprod"], OTHERS["alphas_cumprod"])


def test_the_note_on_spared_tensors_tells_how_to_cast_them(saved, tmp_path):
    arguments = "convert", saved(NARROW), tmp_path / "out.safetensors", "--dtype", "f8_e4m3"
    note = succeed(*arguments, "--dry-run", may_warn=True).partition("To cast those too")[2].partition("\n")[0]
    succeed(*arguments, *flags_in(note, "--cast"), may_warn=True)
    assert set(types_in(tmp_path / "out.safetensors").values()) == {"F8_E4M3"}


def test_a_cast_heeds_diffusers_list_for_a_class_that_is_no_family(tmp_path):
    folder = config_folder(tmp_path / "cosmos", {"_class_name": "CosmosTransformer3DModel"})
    save_safetensors(folder / WEIGHTS, {"learnable_pos_embed.pos_emb_t": normal(4, 4), "proj_out.weight": normal(4, 4)})
    weightcast.convert(folder, tmp_path / "out", dtype="bf16")
    assert types_in(tmp_path / "out") == {"learnable_pos_embed.pos_emb_t": "F32", "proj_out.weight": "BF16"}


def test_an_all_in_one_gives_diffusers_its_denoiser_and_comes_back(saved, tmp_path):
    source = saved(under(PREFIX, FLUX) | OTHERS)
    report = weightcast.convert(source, tmp_path / "folder", runtime="diffusers")
    assert set(report.left_out) == set(OTHERS)
    arrays = arrays_in(tmp_path / "folder" / WEIGHTS)
    shift, scale = np.split(FLUX["final_layer.adaLN_modulation.1.bias"], 2)
    assert np.array_equal(arrays["norm_out.linear.bias"], np.concatenate([scale, shift]))
    assert np.array_equal(
        arrays["single_transformer_blocks.0.proj_mlp.weight"], FLUX["single_blocks.0.linear1.weight"][384:]
    )
    assert weightcast.diff(source, tmp_path / "folder", runtime="diffusers").equal
    weightcast.convert(tmp_path / "folder", tmp_path / "back.safetensors", runtime="comfyui")
    np.testing.assert_equal(arrays_in(tmp_path / "back.safetensors"), FLUX)


def test_diff_compares_across_layouts_without_being_told(saved, tmp_path):
    weightcast.convert(saved(NARROW), other := tmp_path / "other.safetensors", runtime="diffusers")
    assert weightcast.diff(other, saved(NARROW)).equal
    name = "single_blocks.0.linear1.bias"
    changed = saved(NARROW | {name: NARROW[name][::-1].copy()})
    assert not weightcast.diff(changed, other).equal


@pytest.mark.parametrize(("prefix", "others", "wanted"), [("diffusion_model.", {}, ""), (PREFIX, OTHERS, PREFIX)])
def test_comfyui_gets_a_prefix_that_it_knows_and_every_component(saved, tmp_path, prefix, others, wanted):
    weightcast.convert(saved(under(prefix, NARROW) | others), out := tmp_path / "out.safetensors", runtime="comfyui")
    np.testing.assert_equal(arrays_in(out), under(wanted, NARROW) | others)


def test_norms_may_be_called_weights_as_comfyui_saves_them(saved, tmp_path):
    source = saved({name.replace(".scale", ".weight"): array for name, array in FLUX.items()})
    weightcast.convert(source, tmp_path / "folder", runtime="diffusers")
    arrays = arrays_in(tmp_path / "folder" / WEIGHTS)
    assert np.array_equal(
        arrays["single_transformer_blocks.0.attn.norm_k.weight"], FLUX["single_blocks.0.norm.key_norm.scale"]
    )


def test_of_two_denoisers_the_user_chooses_one(saved, tmp_path):
    source = saved(under("high_noise.", NARROW) | under("low_noise.", NARROW))
    follow("--include", "convert", source, out := tmp_path / "out.safetensors", "--runtime", "diffusers")
    assert weightcast.inspect(out).denoiser_layout == "diffusers"


@pytest.mark.parametrize("mark", ["v_pred", f"{PREFIX}v_pred"])
def test_a_mark_for_the_sampler_is_not_dropped_in_silence(saved, tmp_path, mark):
    source = saved(under(PREFIX, NARROW) | {mark: np.zeros(0, np.float32)})
    assert f"'{mark}'" in warning("convert", source, tmp_path / "out.safetensors", "--runtime", "diffusers")


def test_a_lone_denoiser_stays_beside_its_mark(saved, tmp_path):
    arrays = NARROW | {"v_pred": np.zeros(0, np.float32)}
    weightcast.convert(saved(arrays), out := tmp_path / "out.safetensors", runtime="comfyui")
    np.testing.assert_equal(arrays_in(out), arrays)


@pytest.mark.parametrize("shape", [(), (0,)])
def test_a_label_among_the_tensors_does_not_hide_the_family(saved, tmp_path, shape):
    source = saved(wan_weights() | {(label := "model_type.Wan2_1-FLF2V-14B-720P"): np.zeros(shape, np.float32)})
    weightcast.convert(source, out := tmp_path / "out.gguf", quantize="q8_0")
    assert weightcast.inspect(out).family == "wan"
    assert all(each.shape for each in weightcast.inspect(out).tensors)
    assert list(weightcast.convert(source, tmp_path / "out.safetensors", runtime="diffusers").left_out) == [label]


def test_a_difference_is_added_to_an_inpainting_model(tmp_path):
    name = f"{PREFIX}input_blocks.0.0.weight"
    arrays = [normal(8, channels, 3, 3, seed=seed) for seed, channels in enumerate((9, 4, 4))]
    inpainting, mine, base = (
        save_safetensors(tmp_path / f"{number}.safetensors", {name: each}) for number, each in enumerate(arrays)
    )
    out, rest = tmp_path / "out.safetensors", ("--average", base, "--average-weights", "1,1,-1")
    assert "name the inpainting model as the source" in refusal("convert", mine, out, "--average", inpainting, *rest)
    assert "1,1,-1" in refusal("convert", inpainting, out, "--average", mine)
    succeed("convert", inpainting, out, "--average", mine, *rest)
    expected = arrays[0].astype("f8")
    expected[:, :4] += arrays[1].astype("f8") - arrays[2]
    assert np.array_equal(arrays_in(out)[name], expected.astype("f4"))


def test_what_shapes_cannot_tell_comes_from_another_folder(saved, tmp_path):
    arguments = "convert", saved(NARROW), tmp_path / "out", "--runtime", "diffusers"
    assert "don't tell 'axes_dims_rope'" in refusal(*arguments)
    follow("--files-from", *arguments, value=config_folder(tmp_path / "base", NARROW_CONFIG))
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= NARROW_CONFIG.items()
    back = refusal("convert", tmp_path / "out" / WEIGHTS, tmp_path / "back.safetensors", "--runtime", "comfyui")
    assert "axes_dims_rope is [2, 2, 4], not [16, 56, 56]" in back


def test_a_borrowed_config_chooses_diffusers_layout(saved, tmp_path):
    succeed("convert", saved(NARROW), tmp_path / "out", "--files-from", config_folder(tmp_path / "base", NARROW_CONFIG))
    assert "x_embedder.weight" in arrays_in(tmp_path / "out" / WEIGHTS)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"guidance_embeds": True}, "guidance_embeds is true, not false"), ({"_class_name": "Other"}, "is for 'Other'")],
)
def test_the_config_of_another_model_is_refused(saved, tmp_path, fields, cause):
    base = config_folder(tmp_path / "base", NARROW_CONFIG | fields)
    assert cause in refusal("convert", saved(NARROW), tmp_path / "out", "--runtime", "diffusers", "--files-from", base)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nerf.weight": normal(2)}, "resembles Flux, but has 'nerf.weight'"),
        ({"txt_in.weight": None, "txt_in.bias": None}, "resembles Flux, but lacks 'txt_in'"),
        ({"single_blocks.0.linear1.bias": None}, "it is missing"),
        ({"single_blocks.0.linear1.bias": normal(57)}, "its shape is [57], but the model's width calls for [56]"),
        ({"single_blocks.0.linear1.bias": normal()}, "its shape is []"),
    ],
)
def test_every_tensor_is_placed_or_nothing_is_written(saved, tmp_path, changes, cause):
    source = saved({name: array for name, array in (NARROW | changes).items() if array is not None})
    assert cause in refusal("convert", source, tmp_path / "out.safetensors", "--runtime", "diffusers")


def test_scaled_weights_change_layout_once_they_are_dense(saved, tmp_path):
    layer = "single_blocks.0.linear2"
    codes = NARROW[f"{layer}.weight"].astype(ml_dtypes.float8_e4m3fn)
    source = saved(NARROW | {f"{layer}.weight": codes, f"{layer}.weight_scale": np.array(2, np.float32)})
    follow("--dequantize", "convert", source, out := tmp_path / "out.safetensors", "--runtime", "diffusers")
    result = arrays_in(out)["single_transformer_blocks.0.proj_out.weight"]
    assert np.array_equal(result.astype(np.float32), 2 * codes.astype(np.float32))


def test_a_pipeline_goes_to_diffusers_whole_and_to_comfyui_by_components(saved, tmp_path):
    pipeline = tmp_path / "pipeline"
    vae = config_folder(pipeline / "vae", {"_class_name": "AutoencoderKL"})
    save_safetensors(vae / WEIGHTS, {"decoder.conv_in.weight": normal(4, 4)})
    (pipeline / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    weightcast.convert(source := saved(FLUX), pipeline / "transformer", runtime="diffusers")
    assert weightcast.inspect(pipeline).family == "flux"
    weightcast.convert(pipeline, tmp_path / "cast", runtime="diffusers", dtype="f8_e4m3")
    assert types_in(tmp_path / "cast/vae") == {"decoder.conv_in.weight": "F32"}
    assert "such as 'transformer/'" in refusal(
        "convert", pipeline, tmp_path / "one.safetensors", "--runtime", "comfyui"
    )
    assert ".safetensors" in refusal("convert", pipeline / "transformer", tmp_path / "one", "--runtime", "comfyui")
    succeed("convert", pipeline / "transformer", tmp_path / "one.safetensors", "--runtime", "comfyui")
    assert "only its denoiser" in refusal(
        "convert", source, tmp_path / "out", "--runtime", "diffusers", "--files-from", pipeline
    )


def test_the_frozen_denoiser_goes_back_to_its_seeded_weights(tmp_path):
    weightcast.convert(
        GOLDEN / "frozen/denoiser/flux.safetensors", out := tmp_path / "out.safetensors", runtime="comfyui"
    )
    np.testing.assert_equal(arrays_in(out), NARROW)
