"""What can't be merged faithfully is refused with its cause, and each remedy leads to the right model."""

import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, listing, normal
from support.adapters import embedding_lora, lora, save_adapter, save_model
from support.plain_files import save_safetensors
from support.remedies import command_in, flags_in, follow, refusal, succeed, warning

W, EMBEDDING = normal(5, 18), normal(10, 4)
KEYS, DELTA = lora("q", 5, 18)
A, B = KEYS.values()
BASE = {
    "q.weight": W,
    "square.weight": normal(6, 6),
    "embed_tokens.weight": EMBEDDING,
    "ids.weight": np.ones((5, 18), "i4"),
}
TOKENS = {"embed_tokens.token_adapter.trainable_tokens_delta": EMBEDDING[:1]}


@pytest.fixture
def command(tmp_path):
    def arguments(keys=KEYS, base=BASE, config=None, **settings):
        source = save_model(tmp_path / "base", base, **config or {})
        return "convert", source, tmp_path / "out", "--adapter", save_adapter(tmp_path / "lora", keys, **settings)

    return arguments


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": None}, "no peft_type"),
        *(({"init_lora_weights": name}, f"'{name.lower()}'") for name in ("pissa_niter_4", "OLoRA", "loftq", "new")),
        *(({key: [1]}, f"({key})") for key in ("layer_replication", "alora_invocation_tokens", "use_qalora")),
        *(({key: {"a": 1}}, f"({key})") for key in ("use_bdlora", "arrow_config", "kasa_config", "megatron_config")),
        ({"use_tomorrow": True}, "'use_tomorrow', which weightcast doesn't know"),
        ({"r": 4}, "its rank is 2, but adapter_config.json gives 'q' the rank 4"),
        ({"r": 0}, "r must be a positive whole number"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"use_rslora": "false"}, "use_rslora must be true or false"),
        ({"rank_pattern": {"(": 2}}, "regular expression"),
        ({"modules_to_save": [1]}, "list of names"),
        ({"use_dora": True}, "lacks its lora_magnitude_vector"),
        ({"trainable_token_indices": [1]}, "no tensor holds their rows"),
    ],
)
def test_settings(command, tmp_path, settings, cause):
    assert cause in refusal(*command(**settings))
    assert not (tmp_path / "out").exists()


def test_an_unknown_setting_that_is_switched_off_is_accepted(command, tmp_path):
    succeed(*command(use_tomorrow=False, tomorrow_config=None))
    assert contents(tmp_path / "out") == described(BASE | {"q.weight": W + DELTA})


@pytest.mark.parametrize(
    ("keys", "settings", "cause"),
    [
        ({}, {}, "no tensors"),
        (KEYS | lora("k", 5, 18)[0], {}, "no single tensor that 'k.weight' could mean"),
        (KEYS | {"extra.weight": W}, {}, "no single tensor that 'extra.weight' could mean"),
        (KEYS | {"a.norm.weight": W}, {"modules_to_save": ["norm"]}, "no single tensor that 'a.norm.weight'"),
        (lora("moe.experts", 5, 18)[0], {"target_parameters": ["down_proj"]}, "'moe.experts.down_proj' could mean"),
        (lora("q", 5, 17)[0], {}, "made for a tensor of [5, 17], but 'q.weight' is [5, 18]"),
        ({"q.weight": W[:4]}, {}, "made for a tensor of [4, 18]"),
        (lora("ids", 5, 18)[0], {}, "'ids.weight' is I32"),
        ({"q.lora_A.weight": A}, {}, "lacks its lora_B"),
        (KEYS | {"q.lora_A.weight": A[:0, 0]}, {}, "ZeRO-3"),
        (KEYS | {"q.lora_B.weight": B[:, :1]}, {}, "does not fit the other factor"),
        (KEYS | {"q.lora_A.other.weight": A}, {}, "has the same role"),
        (KEYS | {"q.lora_E": A}, {}, "variant"),
        (KEYS | {"q.lora_magnitude_vector": B[:, 0]}, {}, "does not provide for this tensor"),
        (KEYS | {"q.lora_B.bias": B[:, 0]}, {"lora_bias": True}, "has none to add it to"),
        ({"q.lora_A.weight": normal(2, 4, 3), "q.lora_B.weight": normal(6, 1, 1)}, {}, "grouped convolution"),
        (KEYS | lora("square", 6, 6)[0], {"fan_in_fan_out": True}, "nothing tells if its weight is transposed"),
        (TOKENS, {"trainable_token_indices": [10]}, "a row for token 10"),
        (TOKENS, {"trainable_token_indices": [1, 2]}, "one token for each of its rows"),
        ({"lora_unet_mid.lora_down.weight": A}, {}, "no whole update"),
        ({"lora_unet_mid.hada_w1_a": A}, {}, "no whole update"),
    ],
)
def test_keys(command, keys, settings, cause):
    assert cause in refusal(*command(keys, **settings))


def test_a_name_that_could_mean_two_tensors_is_refused(command):
    assert "no single tensor" in refusal(*command(base={"model.q.weight": W, "transformer.q.weight": W}))


def test_resizing_only_one_side_of_an_untied_vocabulary_is_refused(command):
    base, config = BASE | {"lm_head.weight": EMBEDDING}, {"tie_word_embeddings": False}
    assert "'lm_head.weight' has 10" in refusal(*command({"embed_tokens.weight": normal(12, 4)}, base, config))


@pytest.mark.parametrize(("model_type", "model_class"), [("t5", "T5ForConditionalGeneration"), ("x", "XForMaskedLM")])
def test_a_tie_that_the_flag_alone_does_not_undo_is_refused(command, model_type, model_class):
    config = {"model_type": model_type, "architectures": [model_class]}
    assert "can't untie" in refusal(*command(embedding_lora("embed_tokens", 10, 4)[0], config=config))


def test_an_adapter_from_an_untied_model_needs_an_untied_config(command, tmp_path):
    keys = {"embed_tokens.weight": 2 * EMBEDDING, "lm_head.weight": 3 * EMBEDDING}
    arguments = command(keys, config={"tie_word_embeddings": True})
    assert "Set tie_word_embeddings to false" in refusal(*arguments)
    edit(tmp_path / "base/config.json", tie_word_embeddings=False)
    succeed(*arguments)
    assert contents(tmp_path / "out") == described(BASE | keys)


@pytest.mark.parametrize(
    ("settings", "remedy", "correction"),
    [
        ({"init_lora_weights": "pissa"}, "set init_lora_weights to true", {"init_lora_weights": True}),
        ({"my_note": "run 7"}, "remove it from adapter_config.json", {"my_note": None}),
    ],
)
def test_remedies_that_edit_the_config(command, tmp_path, settings, remedy, correction):
    arguments = command(**settings)
    assert remedy in refusal(*arguments)
    edit(tmp_path / "lora/adapter_config.json", **correction)
    succeed(*arguments)
    assert contents(tmp_path / "out") == described(BASE | {"q.weight": W + DELTA})


def test_other_names_are_mended_with_rename(command, tmp_path):
    *arguments, adapter = command(lora("net.q", 5, 18)[0], {"core.q.weight": W})
    message = refusal(*arguments, adapter)
    assert "Its names are like 'core.q.weight'" in message
    succeed("convert", adapter, tmp_path / "renamed", *flags_in(message, "--rename", r"\.net\.=.core."))
    succeed(*arguments, tmp_path / "renamed")
    assert contents(tmp_path / "out") == described({"core.q.weight": W + DELTA})


def test_quantized_weights_need_dequantize(command, tmp_path):
    codes = W.astype(ml_dtypes.float8_e4m3fn)
    config = {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}
    follow("--dequantize", *command(base={"q.weight": codes, "q.weight_scale": np.float32([0.3])}, config=config))
    expected = (np.float32(codes) * np.float32(0.3) + DELTA).astype(ml_dtypes.bfloat16)
    assert contents(tmp_path / "out") == described({"q.weight": expected})


def test_a_packed_layer_is_called_quantized_and_not_missing(command):
    base = {"q.qweight": np.ones((2, 5), "i4"), "q.scales": np.ones((1, 5), "f2"), "q.qzeros": np.ones((1, 1), "i4")}
    assert "are quantized" in refusal(*command(base=base, config={"quantization_config": {"quant_method": "gptq"}}))


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("key", ["q.lora_B.weight", "q.lora_magnitude_vector"])
def test_an_adapter_that_has_diverged_is_refused_and_inspect_shows_it(command, tmp_path, key):
    keys = KEYS | {"q.lora_magnitude_vector": normal(5)}
    message = refusal(*command(keys | {key: keys[key] * np.nan}, use_dora=True))
    assert "tensor 'q.weight': a NaN or infinity" in message
    report = json.loads(succeed(*command_in(message), tmp_path / "lora", "--json", may_warn=True))
    assert [each["name"] for each in report["tensors"] if each["stats"]["nan"]] == [f"base_model.model.{key}"]


def test_overflow_in_f32_follows_the_policy(command, tmp_path):
    keys = {"q.lora_A.weight": np.full((2, 18), 1e30, "f4"), "q.lora_B.weight": np.full((5, 2), 1e30, "f4")}
    assert "90 values would overflow F32 when computed" in refusal(*command(keys))
    follow("--on-overflow", *command(keys), may_warn=True)
    assert contents(tmp_path / "out") == described(BASE | {"q.weight": np.full_like(W, np.finfo("f4").max)})


def test_a_folder_of_several_adapters_names_them(command, tmp_path):
    *arguments, _ = command()
    save_adapter(tmp_path / "run/checkpoint-5", KEYS)
    assert "inside it: 'checkpoint-5'" in refusal(*arguments, tmp_path / "run")
    succeed(*arguments, tmp_path / "run/checkpoint-5")
    assert contents(tmp_path / "out") == described(BASE | {"q.weight": W + DELTA})


def test_weights_without_their_config_are_refused(command, tmp_path):
    *arguments, _ = command()
    assert "no adapter_config.json" in refusal(*arguments, save_safetensors(tmp_path / "bare", KEYS))


def test_a_missing_adapter_is_a_missing_file(command, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        weightcast.convert(command()[1], tmp_path / "out", adapter=tmp_path / "nowhere")


def test_untying_into_a_lone_file_warns_that_the_config_must_change(command, tmp_path):
    keys, delta = lora("lm_head", 10, 4)
    _, base, folder, *options = command(keys, config={"tie_word_embeddings": True})
    message = warning("convert", base / "model.safetensors", tmp_path / "lone.safetensors", *options)
    assert "Change tie_word_embeddings to false" in message
    assert contents(tmp_path / "lone.safetensors") == described(BASE | {"lm_head.weight": EMBEDDING + delta})
    succeed("convert", base, folder, *options)
    assert listing(folder) == ["config.json", "model.safetensors"]
