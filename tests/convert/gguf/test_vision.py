"""What becomes of a vision tower. tests/interop checks that llama.cpp computes the right things with it."""

import json

import numpy as np
import pytest

import weightcast
from support import GOLDEN, normal
from support.adapters import lora, save_adapter, save_model
from support.language_models import CONFIG, HIDDEN, arrays_in, edit_config, metadata_in, shapes_of, types_in
from support.pictures import add_token, mmproj_of
from support.remedies import follow, refusal
from support.tokenizer_files import write_tokenizer

WIDTH, INNER, BREAK = 32, 48, 273
ROPE = {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16}
ROPE |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
TEXT = CONFIG | {"model_type": "ministral3", "rope_parameters": ROPE, "sliding_window": None, "intermediate_size": 32}
# These are the fields that Mistral publishes.
TOWER = {"model_type": "pixtral", "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "head_dim": 16, "image_size": 64, "patch_size": 4, "num_channels": 3}
TOWER |= {"hidden_act": "silu", "rope_theta": 10000.0, "attention_dropout": 0.0, "initializer_range": 0.02}
WHOLE = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "image_token_index": 10}
WHOLE |= {"multimodal_projector_bias": False, "projector_hidden_act": "gelu", "spatial_merge_size": 2}
WHOLE |= {"vision_feature_layer": -1, "text_config": TEXT, "vision_config": TOWER}
PREPROCESSOR = {"image_mean": [0.25, 0.5, 0.75], "image_std": [0.5, 0.25, 0.125], "rescale_factor": 1 / 255}
LAYER = "vision_tower.transformer.layers.0."


def weights():
    tower = {"vision_tower.patch_conv": (WIDTH, 3, 4, 4), "vision_tower.ln_pre": (WIDTH,)}
    tower |= {f"{LAYER}{name}_norm": (WIDTH,) for name in ("attention", "ffn")}
    tower |= {f"{LAYER}attention.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    tower |= {f"{LAYER}feed_forward.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")}
    tower[f"{LAYER}feed_forward.down_proj"] = (WIDTH, INNER)
    projector = {"norm": (WIDTH,), "patch_merger.merging_layer": (WIDTH, 4 * WIDTH)}
    projector |= {"linear_1": (HIDDEN, WIDTH), "linear_2": (HIDDEN, HIDDEN)}
    tower |= {f"multi_modal_projector.{name}": shape for name, shape in projector.items()}
    shapes = {f"language_model.{name}": shape for name, shape in shapes_of(TEXT).items()}
    shapes |= {f"{name}.weight": shape for name, shape in tower.items()}
    return {name: normal(*shapes[name], dtype=np.float32, seed=seed) for seed, name in enumerate(shapes)}


def saved(folder, arrays=None, preprocessor=PREPROCESSOR, **changes):
    add_token(write_tokenizer(save_model(folder, arrays or weights(), **WHOLE | changes)), "[IMG_BREAK]")
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "source")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.gguf"


def test_a_published_model_gives_its_tower_with_no_warning(source, output):
    weightcast.convert(source, output, strict=True)
    found, given = arrays_in(mmproj_of(output)), weights()
    np.testing.assert_array_equal(found["mm.1.weight"], given["multi_modal_projector.linear_1.weight"])
    embedding = given["language_model.model.embed_tokens.weight"]
    np.testing.assert_array_equal(found["v.token_embd.img_break"], embedding[BREAK])


def test_an_adapter_reaches_the_tower(source, output, tmp_path):
    factors, change = lora(f"model.{LAYER}attention.v_proj", WIDTH, WIDTH)
    weightcast.convert(source, output, adapter=save_adapter(tmp_path / "adapter", factors))
    expected = weights()[f"{LAYER}attention.v_proj.weight"] + change
    np.testing.assert_allclose(arrays_in(mmproj_of(output))["v.blk.0.attn_v.weight"], expected, atol=1e-6)


def test_one_remedy_leaves_every_part_of_a_tower_out_of_a_gguf_adapter(source, output, tmp_path):
    factors = lora(f"model.{LAYER}attention.v_proj", WIDTH, WIDTH)[0]
    factors |= lora("model.multi_modal_projector.linear_2", HIDDEN, HIDDEN)[0]
    factors |= lora("model.language_model.layers.0.mlp.down_proj", HIDDEN, TEXT["intermediate_size"])[0]
    follow("--exclude", "convert", save_adapter(tmp_path / "adapter", factors), output, "--files-from", source)
    assert arrays_in(output).keys() == {"blk.0.ffn_down.weight.lora_a", "blk.0.ffn_down.weight.lora_b"}


def test_an_mmproj_is_checked_against_the_sums_of_its_model(source, output):
    weightcast.convert(source, output, checksums=True)
    data = bytearray(mmproj_of(output).read_bytes())
    data[-100] ^= 1
    mmproj_of(output).write_bytes(data)
    assert "SHA-256" in refusal("verify", mmproj_of(output))


@pytest.mark.parametrize("beta", [0.0, 0.25])
def test_ministral_has_its_rope_under_ollamas_names_too(beta, source, output, tmp_path):
    rope = ROPE | {"llama_4_scaling_beta": beta, "beta_fast": 16.0}
    weightcast.convert(edit_config(source, text_config=TEXT | {"rope_parameters": rope}), output)
    names = ("scaling_beta", "scaling.beta_fast", "scaling.mscale", "scaling.mscale_all_dim")
    assert [metadata_in(output)[f"mistral3.rope.{name}"] for name in names] == [beta, 16, 1, 1]
    weightcast.convert(output, tmp_path / "back")
    weightcast.convert(output, tmp_path / "edited.gguf", metadata={"mistral3.rope.scaling_beta": 0.5})
    assert "scaling_beta" in refusal("convert", tmp_path / "edited.gguf", tmp_path / "other")


def test_only_the_matrices_of_a_tower_are_cast_and_none_is_quantized(source, output):
    weightcast.convert(source, output, dtype="bf16", quantize="q8_0")
    types = types_in(mmproj_of(output))
    assert [types[f"{name}.weight"] for name in ("v.patch_embd", "v.pre_ln", "mm.1")] == ["F32", "F32", "BF16"]


@pytest.mark.parametrize(
    ("settings", "mean", "deviation"),
    [
        ({"do_normalize": False}, [0, 0, 0], [1, 1, 1]),
        ({"rescale_factor": 2 / 255, "image_mean": 1}, [0.5, 0.5, 0.5], [0.25, 0.125, 0.0625]),
        ({"do_rescale": False, "image_mean": 51, "image_std": 102}, [0.2] * 3, [0.4] * 3),
        ({"image_mean": None}, [0.48145466, 0.4578275, 0.40821073], [0.5, 0.25, 0.125]),
    ],
)
def test_the_scaling_of_colours_is_kept_as_transformers_5_saves_it(settings, mean, deviation, source, output):
    (source / "processor_config.json").write_text(json.dumps({"image_processor": PREPROCESSOR | settings}))
    weightcast.convert(source, output)
    keys = metadata_in(mmproj_of(output))
    assert [*keys["clip.vision.image_mean"], *keys["clip.vision.image_std"]] == pytest.approx(mean + deviation)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vision_config": TOWER | {"hidden_act": "relu"}}, "'hidden_act' as \"relu\""),
        ({"vision_config": TOWER | {"rope_parameters": {"rope_theta": 100}}}, "rope_theta' as 100"),
        ({"vision_config": TOWER | {"num_channels": 1}}, "'num_channels' as 1"),
        ({"vision_config": TOWER | {"use_qk_norm": True}}, "'use_qk_norm' as true"),
        ({"vision_config": TOWER | {"intermediate_size": 64}}, "its shape is [48, 32]"),
        ({"vision_feature_layer": -2}, "'vision_feature_layer' as -2"),
        ({"projector_hidden_act": "silu"}, "'projector_hidden_act'"),
        ({"multimodal_projector_bias": True}, "needs 'linear_1.bias'"),
        ({"preprocessor": {"image_std": [1, 0, 1]}}, "'image_std' as [1, 0, 1]"),
        ({"arrays": weights() | {"vision_tower.extra": np.ones(2, np.float32)}}, "no place to 'vision_tower.extra'"),
    ],
)
def test_a_tower_that_llama_cpp_would_get_wrong_is_refused_with_a_remedy(changes, words, tmp_path, output):
    command = "convert", saved(tmp_path / "source", **changes), output
    assert words in refusal(*command)
    follow("--text-only", *command)
    assert [path.name for path in tmp_path.glob("*.gguf")] == [output.name]


def test_a_tokenizer_without_the_token_for_a_row_of_patches_is_refused(source, output):
    with pytest.raises(weightcast.UnsupportedError, match="IMG_BREAK"):
        weightcast.convert(write_tokenizer(source), output)


@pytest.mark.parametrize("reason", ["no preprocessor_config.json", "no tensors of its vision tower", "type 'clip'"])
def test_the_language_model_alone_is_written_with_one_warning(reason, source, output):
    if "preprocessor" in reason:
        (source / "preprocessor_config.json").unlink()
    elif "tensors" in reason:
        saved(source, {name: each for name, each in weights().items() if name.startswith("language_model")})
    else:
        edit_config(source, vision_config=TOWER | {"model_type": "clip"})
    (warning,) = weightcast.convert(source, output).warnings
    assert reason in warning
    assert not mmproj_of(output).exists()


def test_a_preprocessor_config_may_be_lent(source, output, tmp_path):
    (source / "preprocessor_config.json").unlink()
    weightcast.convert(source, output, files_from=saved(tmp_path / "base"), strict=True)
    assert mmproj_of(output).exists()


def test_a_tower_that_is_left_out_by_pattern_needs_no_warning(source, output):
    weightcast.convert(source, output, exclude=["vision_tower.*", "multi_modal_projector.*"], strict=True)
    assert not mmproj_of(output).exists()


def test_an_unknown_language_model_is_refused_by_its_type(source, output):
    with pytest.raises(weightcast.UnsupportedError, match="'mistral3' around 'heron'"):
        weightcast.convert(edit_config(source, text_config=TEXT | {"model_type": "heron"}), output)


@pytest.mark.parametrize("inner", [{"model_type": "gemma2"}, {"model_type": "qwen3_moe", "num_experts": 2}])
def test_a_wrapped_language_model_has_the_tensors_that_it_has_alone(inner):
    assert shapes_of(WHOLE | {"text_config": CONFIG | inner}) == shapes_of(CONFIG | inner)


def test_a_wrapped_mistral_comes_back_with_its_window(source, output, tmp_path):
    text = CONFIG | {"model_type": "mistral", "sliding_window": 32, "intermediate_size": 32}
    weightcast.convert(edit_config(source, text_config=text), output)
    weightcast.convert(output, tmp_path / "back")
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert (config["model_type"], config["sliding_window"]) == ("mistral", 32)


class TestStoredFiles:
    model = GOLDEN / "frozen/ministral3-q8_0.gguf"
    mmproj = mmproj_of(model)

    def test_the_language_model_comes_back(self, tmp_path):
        weightcast.convert(self.model, tmp_path / "back", dequantize=True)
        found, given = arrays_in(tmp_path / "back"), weights()
        assert found.keys() == shapes_of(TEXT).keys()
        for name, array in found.items():
            expected = given[f"language_model.{name}"]
            np.testing.assert_allclose(array, expected, rtol=0, atol=np.abs(expected).max() / 100)

    def test_an_mmproj_is_copied_exactly(self, output):
        weightcast.convert(self.mmproj, output, strict=True)
        assert output.read_bytes() == self.mmproj.read_bytes()
        expected = weights()["vision_tower.patch_conv.weight"]
        np.testing.assert_array_equal(arrays_in(output)["v.patch_embd.weight"], expected)

    def test_an_mmproj_gives_no_folder(self, tmp_path):
        with pytest.raises(weightcast.UnsupportedError, match="only a model's vision tower"):
            weightcast.convert(self.mmproj, tmp_path / "back")

    def test_an_mmproj_is_not_quantized_by_a_mix(self, output):
        with pytest.raises(weightcast.UnsupportedError, match="which tensors of the architecture 'clip'"):
            weightcast.convert(self.mmproj, output, quantize="q8_0")


@pytest.fixture
def pair(source, tmp_path):
    """A folder with a GGUF model and its vision part."""
    weightcast.convert(source, tmp_path / "pair", to="gguf")
    return tmp_path / "pair"


def left_behind(report):
    return [path for each in report.remarks if each.code == "vision-part-left" for path in each.fields["files"]]


def test_a_gguf_folder_keeps_its_vision_part_unless_only_text_is_wanted(pair, tmp_path):
    weightcast.convert(pair, tmp_path / "small", to="gguf", quantize="q8_0", strict=True)
    assert (tmp_path / "small/mmproj-model.gguf").read_bytes() == (pair / "mmproj-model.gguf").read_bytes()
    assert weightcast.diff(pair, tmp_path / "small", quantize="q8_0", files=True).equal
    report = weightcast.convert(pair, tmp_path / "text", to="gguf", text_only=True)
    assert [file.name for file in report.files] == ["model.gguf"]
    assert "Copied" not in str(report.notes)


@pytest.mark.parametrize("named", ["", "model.gguf"])
@pytest.mark.parametrize("result", ["small.gguf", "back/"])
@pytest.mark.parametrize("part", ["mmproj-model.gguf", "mmproj-F16.gguf"])
def test_a_vision_part_that_stays_behind_is_named(pair, tmp_path, named, result, part):
    (pair / "mmproj-model.gguf").rename(pair / part)
    assert left_behind(weightcast.convert(pair / named, f"{tmp_path}/{result}")) == [part]


def test_a_lone_gguf_file_that_becomes_a_folder_names_its_vision_part(pair, tmp_path):
    assert left_behind(weightcast.convert(pair / "model.gguf", tmp_path / "small", to="gguf")) == ["mmproj-model.gguf"]


def test_nothing_is_said_of_a_vision_part_that_is_unwanted_or_is_the_source(pair, output, tmp_path):
    assert not left_behind(weightcast.convert(pair, output, text_only=True))
    assert not left_behind(weightcast.convert(pair / "mmproj-model.gguf", tmp_path / "part.gguf"))
