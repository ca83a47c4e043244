"""SmolVLM, Gemma 3 and Mistral 3. llama.cpp must make of a picture and of a text what transformers does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import weightcast
from support import llama_cpp
from support.language_models import edit_config
from support.pictures import (
    MARKER,
    add_token,
    check_embeddings,
    drawn,
    llama_cpp_chunks,
    llama_cpp_embeddings,
    mmproj_of,
    pixel_values,
)
from support.tiny_models import (
    SIZES,
    check_both_ways,
    check_mixes,
    error,
    llama_cpp_logits,
    logits,
    randomized,
    saved,
    tiny_model,
)

SIDE = 96
TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
TOWER |= {"image_size": SIDE, "patch_size": 8}
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
PREPROCESSOR = {"image_mean": MEAN.tolist(), "image_std": STD.tolist()}
PREPROCESSOR |= {"size": {"longest_edge": SIDE}, "max_image_size": {"longest_edge": SIDE}}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
TEMPERATURE = {"rope_theta": 1e5, "llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 16}
YARN = TEMPERATURE | {"rope_type": "yarn", "factor": 16.0}
PUBLISHED_ROPE = YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
DEVSTRAL_ROPE = PUBLISHED_ROPE | {"beta_fast": 4.0, "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}
DEVSTRAL_ROPE |= {"original_max_position_embeddings": 4096, "factor": 64.0}
MINISTRAL = {"model_type": "ministral3", "rope_parameters": PUBLISHED_ROPE}
# Each has its model type, and the fields of the whole config, of the language model and of the tower.
CASES = {
    "smolvlm": ("smolvlm", {}, {}, {}),
    "idefics3-square": ("idefics3", {"scale_factor": 3}, {}, {"intermediate_size": 48, "hidden_act": "quick_gelu"}),
    "gemma3": ("gemma3", {"mm_tokens_per_image": 16}, GEMMA, {"layer_norm_eps": 0.1}),
    "mistral-small": ("mistral3", {"tie_word_embeddings": False}, {"sliding_window": None}, {"hidden_act": "silu"}),
    "ministral": ("mistral3", {"spatial_merge_size": 3, "multimodal_projector_bias": True}, MINISTRAL, {}),
    "qwen-in-mistral3": ("mistral3", {"spatial_merge_size": 1}, {"model_type": "qwen3"}, {"num_attention_heads": 2}),
}


def made(case, folder):
    model_type, whole, text, tower = json.loads(json.dumps(CASES[case]))
    sections = {"text_config": SIZES | {"head_dim": 16} | text, "vision_config": TOWER | tower}
    model = randomized(AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **sections, **whole)))
    source = add_token(saved(model, folder / "source"), "[IMG_BREAK]")
    (source / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return model, source


@torch.inference_mode()
def embeddings(model, picture, source):
    """What transformers gives the language model in the picture's place."""
    pixels, config = torch.tensor(pixel_values(picture, MEAN, STD)), model.config
    if config.model_type != "mistral3":
        return model.get_image_features(pixels if config.model_type == "gemma3" else pixels[None]).pooler_output[0]
    (patches,) = model.get_image_features(pixels, image_sizes=torch.tensor([picture.shape[:2]])).pooler_output
    token = json.loads((source / "tokenizer.json").read_text())["added_tokens"][-1]["id"]
    rows = patches.split(picture.shape[1] // config.vision_config.patch_size // config.spatial_merge_size)
    return torch.cat([part for row in rows for part in (row, model.get_input_embeddings().weight[[token]])][:-1])


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_sees_and_reads_as_transformers_does(case, tmp_path):
    model, source = made(case, tmp_path)
    weightcast.convert(source, path := tmp_path / "model.gguf", strict=True)
    picture = drawn(SIDE + 48 * (model.config.model_type == "mistral3"), SIDE)
    check_embeddings(llama_cpp_embeddings(path, picture), embeddings(model, picture, source))
    tokens, found = llama_cpp_logits(path)
    expected = logits(model, tokens)
    assert error(found, expected) < (5e-3 if case == "gemma3" else 2e-4)
    weightcast.convert(path, tmp_path / "back", strict=True)
    assert error(logits(tmp_path / "back", tokens), expected) < 2e-4


@pytest.mark.parametrize("case", ["smolvlm", "gemma3", "mistral-small"])
def test_a_tower_runs_in_16_bits_whether_it_is_cast_at_once_or_later(case, tmp_path):
    model, source = made(case, tmp_path)
    weightcast.convert(source, tmp_path / "f32.gguf")
    weightcast.convert(source, path := tmp_path / "model.gguf", dtype="bf16", quantize="q8_0")
    weightcast.convert(mmproj_of(tmp_path / "f32.gguf"), later := tmp_path / "later.gguf", dtype="bf16")
    picture = drawn(SIDE, SIDE)
    for mmproj in (mmproj_of(path), later):
        check_embeddings(llama_cpp_embeddings(path, picture, mmproj), embeddings(model, picture, source), 0.1)


@pytest.mark.parametrize("case", ["smolvlm", "gemma3", "mistral-small"])
def test_the_names_that_training_saves_give_the_same_files(case, tmp_path):
    model, source = made(case, tmp_path)
    weightcast.convert(source, published := tmp_path / "published.gguf")
    save_file({name: each.clone() for name, each in model.state_dict().items()}, source / "model.safetensors")
    weightcast.convert(source, trained := tmp_path / "trained.gguf", strict=True)
    assert trained.read_bytes() == published.read_bytes()
    assert mmproj_of(trained).read_bytes() == mmproj_of(published).read_bytes()


def test_mistral_small_keeps_its_head_when_transformers_has_saved_it_again(tmp_path):
    """Its published config has no flag for the tie, and transformers 5 then saves one that is true."""
    model, source = made("mistral-small", tmp_path)
    edit_config(source, tie_word_embeddings=True)
    weightcast.convert(source, tmp_path / "model.gguf")
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(AutoModelForImageTextToText.from_pretrained(source), tokens)) < 2e-4
    assert error(found, logits(model, tokens)) < 2e-4


@pytest.mark.parametrize(
    "rope",
    [YARN, YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, TEMPERATURE | {"rope_type": "default"}, DEVSTRAL_ROPE],
    ids=["plain yarn", "other strengths", "no scaling", "Devstral 2"],
)
def test_ministral_with_other_rope(rope, tmp_path):
    check_both_ways(tiny_model("ministral3", {"head_dim": 24, "rope_parameters": rope}), tmp_path)


def test_ministral_has_the_types_of_llama_quantize(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "rope_parameters": PUBLISHED_ROPE}
    check_mixes(tiny_model("ministral3", wide), tmp_path, "q4_k_m")


def test_smolvlm_describes_a_picture_as_it_does_in_transformers(hub_folder, tmp_path):
    published = Path(hub_folder("HuggingFaceTB/SmolVLM-256M-Instruct"))
    source = shutil.copytree(published, tmp_path / "source", copy_function=lambda old, new: Path(new).symlink_to(old))
    # One tile in place of seventeen spares most of the time.
    settings = json.loads((published / "preprocessor_config.json").read_text())
    (source / "preprocessor_config.json").unlink()
    (source / "preprocessor_config.json").write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))
    weightcast.convert(source, path := tmp_path / "model.gguf", dtype="f32", strict=True)
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((100, 100, 412, 412), "red")
    picture.save(tmp_path / "picture.png")
    question = MARKER + "Can you describe this image?"
    processor = AutoProcessor.from_pretrained(source)
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    pixels = processor.image_processor([picture], return_tensors="pt")["pixel_values"]
    # llama.cpp puts a line break of its own before the picture, so transformers is given the same tokens.
    prompt = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    before, seen, after = llama_cpp_chunks(path, np.array(picture), prompt=prompt)
    with torch.inference_mode():
        check_embeddings(seen, model.get_image_features(pixels).pooler_output[0])
    tokens = torch.tensor([before + [model.config.image_token_id] * len(seen) + after])
    answer = model.generate(input_ids=tokens, pixel_values=pixels, max_new_tokens=16, do_sample=False)
    expected = processor.decode(answer[0, tokens.shape[1] :], skip_special_tokens=True).strip()
    assert "red" in expected.lower()
    files = ("-m", path, "--mmproj", mmproj_of(path), "--image", tmp_path / "picture.png")
    options = ("-n", 16, "--temp", 0, "-c", 512, "-t", 1, "--no-warmup", "--fit", "off")
    found = llama_cpp.run("llama-mtmd-cli", *files, *options, "-p", question).stdout
    assert expected in found


def test_smolvlm_cuts_a_picture_into_the_tiles_of_its_preprocessor(tmp_path):
    model, source = made("smolvlm", tmp_path)
    (source / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | {"size": {"longest_edge": 2 * SIDE}}))
    weightcast.convert(source, tmp_path / "model.gguf")
    picture = drawn(2 * SIDE, SIDE)
    *tiles, _ = (each for each in llama_cpp_chunks(tmp_path / "model.gguf", picture) if not isinstance(each, list))
    for found, tile in zip(tiles, np.split(picture, 2, axis=1), strict=True):
        check_embeddings(found, embeddings(model, tile, source))
