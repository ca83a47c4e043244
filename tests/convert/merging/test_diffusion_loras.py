"""The LoRA files of diffusion models give the weights that their formulas do. tests/interop has the real families."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import weightcast
from support import GOLDEN, contents, normal
from support.adapters import arrays_in, save_model
from support.plain_files import save_safetensors
from support.remedies import flags_in, follow, refusal, succeed

UNET, CLIP, OPEN_CLIP = (
    "model.diffusion_model.",
    "conditioner.embedders.0.transformer.",
    "conditioner.embedders.1.model.",
)
W, CONV, FUSED = normal(6, 8), normal(6, 4, 3, 3, seed=1), normal(18, 8, seed=2)
DOWN, UP = normal(2, 8, seed=3), normal(6, 2, seed=4)
DENOISER = {"time_embed.0.weight": W, "a.to_q.weight": W, "a.to_q.bias": W[:, 0].copy(), "conv.weight": CONV}
TEXT_LAYER = "text_model.encoder.layers.0.self_attn"


def under(prefix, arrays):
    return {prefix + name: np.asarray(array) for name, array in arrays.items()}


def kohya(module, **more):
    return under(f"{module}.", {"lora_down.weight": DOWN, "lora_up.weight": UP, "alpha": np.float16(1)} | more)


@pytest.fixture
def command(tmp_path):
    def arguments(keys, base=DENOISER, metadata=None):
        save_safetensors(tmp_path / "base.safetensors", base)
        save_safetensors(tmp_path / "lora.safetensors", keys, metadata)
        arguments.out = tmp_path / "out.safetensors"
        return "convert", tmp_path / "base.safetensors", arguments.out, "--adapter", tmp_path / "lora.safetensors"

    return arguments


@pytest.mark.parametrize(
    ("down", "up"),
    [
        ("lora_unet_a_to_q.lora_down.weight", "lora_unet_a_to_q.lora_up.weight"),
        ("lora_unet__a_to_q.lora_down.weight", "lora_unet__a_to_q.lora_up.weight"),
        ("diffusion_model.a.to_q.lora_A.weight", "diffusion_model.a.to_q.lora_B.weight"),
        ("transformer.a.to_q.lora_A.weight", "transformer.a.to_q.lora_B.weight"),
        ("base_model.model.a.to_q.lora_A.weight", "base_model.model.a.to_q.lora_B.weight"),
        ("a.to_q.lora_A.default.weight", "a.to_q.lora_B.default.weight"),
        ("unet.a.to_q.lora.down.weight", "unet.a.to_q.lora.up.weight"),
        ("a.processor.to_q_lora.down.weight", "a.processor.to_q_lora.up.weight"),
    ],
)
def test_each_spelling_finds_its_tensor(command, down, up):
    succeed(*command({down: DOWN, up: UP}, under(UNET, DENOISER)))
    assert_allclose(arrays_in(command.out)[f"{UNET}a.to_q.weight"], W + UP @ DOWN, atol=1e-6)


@pytest.mark.parametrize("alpha", [np.int64(3), np.float32([3]), np.array(3, ml_dtypes.bfloat16)])
def test_alpha_is_divided_by_the_rank(command, alpha):
    succeed(*command(kohya("lora_unet_a_to_q", alpha=alpha)), "--adapter-scale", "0.5")
    assert_allclose(arrays_in(command.out)["a.to_q.weight"], W + 0.75 * UP @ DOWN, atol=1e-6)


def tucker(core, a, b):
    return np.einsum("ijkl,ip,jr->prkl", core, a, b)


def updates():
    """For each form: its layer, its parts, and its update before alpha is divided by the rank."""
    n = iter(range(10, 99))

    def some(*shapes):
        return [normal(*shape, seed=next(n)) / 2 for shape in shapes]

    def named(names, arrays):
        return dict(zip(names.split(), arrays, strict=True))

    up, down = parts = some((6, 2, 1, 1), (2, 4, 3, 3))
    yield "conv", named("lora_up.weight lora_down.weight", parts), np.tensordot(up[..., 0, 0], down, 1)
    up, mid, down = parts = some((6, 2, 1, 1), (2, 2, 3, 3), (2, 4, 1, 1))
    yield (
        "conv",
        named("lora_up.weight lora_mid.weight lora_down.weight", parts),
        tucker(mid, up[..., 0, 0].T, down[..., 0, 0]),
    )
    loha = "hada_w1_a hada_w1_b hada_w2_a hada_w2_b"
    a, b, c, d = parts = some((6, 2), (2, 8), (6, 2), (2, 8))
    yield "a.to_q", named(loha, parts), (a @ b) * (c @ d)
    a, b, c, d, s, t = parts = some((2, 6), (2, 4), (2, 6), (2, 4), (2, 2, 3, 3), (2, 2, 3, 3))
    yield "conv", named(f"{loha} hada_t1 hada_t2", parts), tucker(s, a, b) * tucker(t, c, d)
    # With two whole sides, alpha does not count.
    a, b = parts = some((2, 2), (3, 2, 3, 3))
    yield "conv", named("lokr_w1 lokr_w2", parts), 2 * np.kron(a[..., None, None], b)
    a, b, c, d = parts = some((3, 2), (2, 2), (2, 2), (2, 4))
    yield "a.to_q", named("lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b", parts), np.kron(a @ b, c @ d)
    a, b, c, t = parts = some((2, 2), (2, 3), (2, 2), (2, 2, 3, 3))
    yield "conv", named("lokr_w1 lokr_w2_a lokr_w2_b lokr_t2", parts), np.kron(a[..., None, None], tucker(t, b, c))
    yield "conv", {"diff": CONV}, 2 * CONV


@pytest.mark.parametrize(("layer", "parts", "update"), list(updates()))
def test_each_form_follows_its_formula_in_chunks_of_any_size(command, layer, parts, update):
    arguments = *command(under(f"diffusion_model.{layer}.", parts | {"alpha": np.float32(1)})), "--adapter-scale", "-3"
    succeed(*arguments)
    name, whole = f"{layer}.weight", contents(command.out)
    assert_allclose(arrays_in(command.out)[name], DENOISER[name] - 1.5 * update, atol=1e-5)
    succeed(*arguments, "--overwrite", "--chunk-bytes", "64")
    assert contents(command.out) == whole


def test_differences_reach_biases_and_bare_parameters(command):
    keys = kohya("lora_unet_a_to_q", diff_b=UP[:, 0].copy()) | {"diffusion_model.a.diff_m": W[None]}
    succeed(*command(keys, DENOISER | {"a.modulation": W[None]}))
    assert_allclose(arrays_in(command.out)["a.to_q.bias"], W[:, 0] + UP[:, 0])
    assert_allclose(arrays_in(command.out)["a.modulation"], 2 * W[None])


@pytest.mark.parametrize(("layer", "axis"), [("a.to_q", 0), ("a.to_q", 1), ("conv", 0), ("conv", 1)])
def test_dora_sets_the_lengths_of_outputs_or_of_inputs(command, layer, axis):
    old = DENOISER[f"{layer}.weight"]
    down, others = normal(2, *old.shape[1:]), tuple(each for each in range(old.ndim) if each != axis)
    merged = old + np.tensordot(UP, down, 1) / 2
    lengths = np.sqrt(np.square(merged).sum(others, keepdims=True))
    keys = kohya(f"diffusion_model.{layer}", dora_scale=lengths + 1, **{"lora_down.weight": down})
    succeed(*command(keys), "--adapter-scale", "0.5")
    assert_allclose(arrays_in(command.out)[f"{layer}.weight"], (old + merged * (lengths + 1) / lengths) / 2, atol=1e-5)


def test_diffusers_records_alpha_in_the_metadata(command):
    settings = {"unet.r": 8, "unet.lora_alpha": 6, "unet.rank_pattern": {"to_q": 2}, "text_encoder.r": 4}
    keys = {"unet.a.to_q.lora_A.weight": DOWN, "unet.a.to_q.lora_B.weight": UP}
    succeed(*command(keys, metadata={"lora_adapter_metadata": json.dumps(settings)}))
    assert_allclose(arrays_in(command.out)["a.to_q.weight"], W + 3 * UP @ DOWN, atol=1e-5)


TEXT_KEYS = kohya(f"lora_te1_{TEXT_LAYER}_q_proj".replace(".", "_")) | kohya(f"text_encoder_2.{TEXT_LAYER}.k_proj")
COMFYUI_KEYS = kohya(f"text_encoders.clip_l.transformer.{TEXT_LAYER}.q_proj")
COMFYUI_KEYS |= kohya(f"text_encoders.clip_g.transformer.{TEXT_LAYER}.k_proj")


@pytest.mark.parametrize("keys", [TEXT_KEYS, COMFYUI_KEYS])
def test_text_encoders_are_found_in_an_all_in_one_file(command, keys):
    first, second = f"{CLIP}{TEXT_LAYER}.q_proj.weight", f"{OPEN_CLIP}transformer.resblocks.0.attn.in_proj_weight"
    succeed(*command(keys, under(UNET, DENOISER) | {first: W, second: FUSED}))
    assert_allclose(arrays_in(command.out)[first], W + UP @ DOWN / 2, atol=1e-6)
    assert_allclose(arrays_in(command.out)[second], FUSED + np.vstack([0 * W, UP @ DOWN / 2, 0 * W]), atol=1e-6)


@pytest.mark.parametrize(
    "extra",
    [
        TEXT_KEYS,
        kohya("lora_unet_blocks_1_k_img") | kohya("lora_unet_blocks_2_k_img"),
        {"diffusion_model.conv.diff_b": W[0]},
        {"bundle_emb.style.clip_l": W, "lora_unet_a_to_q.oft_blocks": W},
    ],
)
def test_keys_without_a_tensor_are_refused_until_they_are_left_out(command, extra):
    base = under("diffusion_model.", DENOISER)
    follow("--exclude", *command(kohya("lora_unet_a_to_q") | extra, base))
    assert arrays_in(command.out).keys() == base.keys()
    assert_allclose(arrays_in(command.out)["diffusion_model.a.to_q.weight"], W + UP @ DOWN / 2, atol=1e-6)


def test_whole_tensors_are_left_out_of_the_adapter_and_not_of_the_base(command, tmp_path):
    *arguments, adapter = command(kohya("lora_unet_a_to_q") | {"conv.weight": CONV})
    assert "convert the adapter alone" in refusal(*arguments, adapter)
    succeed("convert", adapter, tmp_path / "less.safetensors", "--exclude", "conv.weight")
    succeed(*arguments, tmp_path / "less.safetensors")
    assert arrays_in(command.out).keys() == DENOISER.keys()


def test_the_layers_of_xlabs_lie_in_processors(command):
    keys = under("double_blocks.0.processor.qkv_lora2.", {"down.weight": DOWN, "up.weight": UP})
    succeed(*command(keys, {"double_blocks.0.txt_attn.qkv.weight": W}))
    assert_allclose(arrays_in(command.out)["double_blocks.0.txt_attn.qkv.weight"], W + UP @ DOWN, atol=1e-6)


def test_a_pattern_does_not_change_the_strength_of_a_layer_that_stays(command):
    succeed(*command(kohya("lora_unet_a_to_q")), "--exclude", "*alpha")
    assert_allclose(arrays_in(command.out)["a.to_q.weight"], W + UP @ DOWN / 2, atol=1e-6)


def test_a_lone_text_encoder_takes_only_one_encoder_s_keys(command):
    keys = kohya(f"lora_te1_{TEXT_LAYER}.q_proj") | kohya(f"lora_te2_{TEXT_LAYER}.q_proj")
    follow("--exclude", *command(keys, {f"{TEXT_LAYER}.q_proj.weight": W}))
    assert_allclose(arrays_in(command.out)[f"{TEXT_LAYER}.q_proj.weight"], W + UP @ DOWN / 2, atol=1e-6)


def test_t5_is_found_under_any_number(command):
    name = "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q.weight"
    keys = kohya("lora_te3_encoder_block_0_layer_0_SelfAttention_q")
    succeed(*command(keys, under(UNET, DENOISER) | {name: W}))
    assert_allclose(arrays_in(command.out)[name], W + UP @ DOWN / 2, atol=1e-6)


def test_a_pipeline_with_two_denoisers_needs_one_to_be_named(command, tmp_path):
    for name in ("transformer", "transformer_2"):
        save_model(tmp_path / "pipeline" / name, DENOISER)
    (tmp_path / "pipeline/model_index.json").write_text("{}")
    adapter = command(kohya("lora_unet_a_to_q"))[-2:]
    assert "folder of its own component" in refusal("convert", tmp_path / "pipeline", tmp_path / "out", *adapter)
    succeed("convert", tmp_path / "pipeline/transformer_2", tmp_path / "out", *adapter)
    assert_allclose(arrays_in(tmp_path / "out")["a.to_q.weight"], W + UP @ DOWN / 2, atol=1e-6)


def test_a_merged_lora_is_not_copied_with_its_pipeline(tmp_path):
    source = save_model(tmp_path / "pipeline/unet", DENOISER).parent
    (source / "model_index.json").write_text("{}")
    save_safetensors(source / "pytorch_lora_weights.safetensors", kohya("lora_unet_a_to_q"))
    succeed("convert", source, tmp_path / "out", "--adapter", source)
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["model_index.json", "unet"]


def test_a_base_in_plain_fp8_needs_a_wider_result(command):
    coarse = W.astype(ml_dtypes.float8_e4m3fn)
    arguments = command(kohya("lora_unet_a_to_q"), DENOISER | {"a.to_q.weight": coarse})
    succeed(*arguments, *flags_in(refusal(*arguments), "--dtype"))
    assert_allclose(np.float32(arrays_in(command.out)["a.to_q.weight"]), np.float32(coarse) + UP @ DOWN / 2, rtol=2**-8)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"alpha": np.float32(0)}, "one finite number"),
        ({"alpha": np.float32([1, 2])}, "one finite number"),
        ({"lora_up.weight": UP[:5]}, r"made for a tensor of \[5, 8\]"),
        ({"lora_up.weight": W}, "does not fit the other factor"),
        ({"lora_up.weight": UP[:, 0]}, "two axes or more"),
        ({"lora_up.weight": np.int32(UP)}, "must hold floats"),
        ({"lora_up.weight": UP * np.nan}, "NaN"),
        ({"diff": W * np.nan}, "NaN"),
        ({"diff": W.T}, "made for a tensor"),
        ({"lokr_w1": W}, "no whole update"),
        ({"lora_A.weight": DOWN}, "the same role"),
        ({"dora_scale": UP}, "made for a tensor"),
    ],
)
def test_a_faulty_layer_is_refused(command, changes, cause):
    _, source, out, _, adapter = command(kohya("lora_unet_a_to_q", **changes))
    with pytest.raises(weightcast.Error, match=cause):
        weightcast.convert(source, out, adapter=adapter)


def test_a_quantized_base_is_named_by_its_file(tmp_path):
    base = GOLDEN / "frozen/wan-fp8.safetensors"
    lora = {"lora_unet_blocks_0_self_attn_q.diff": np.ones((32, 32), np.float32)}
    adapter = save_safetensors(tmp_path / "lora.safetensors", lora)
    assert f"{base}: tensor" in refusal("convert", base, tmp_path / "out.safetensors", "--adapter", adapter)
