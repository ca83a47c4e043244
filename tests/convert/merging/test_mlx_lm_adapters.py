"""The adapters that mlx-lm trains, against their formulas in numpy."""

import json

import numpy as np
import pytest

import weightcast
from support import normal
from support.adapters import arrays_in, config_in, save_model
from support.language_models import CONFIG, HIDDEN, MIXTRAL, TOKENS, assert_close, save_language_model, weights
from support.plain_files import save_safetensors
from support.remedies import follow, refusal, succeed

RANK, SCALE = 2, 0.25
SETTINGS = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": {"rank": RANK, "scale": SCALE, "dropout": 0}}
QUERY, EMBEDDING = "model.layers.1.self_attn.q_proj", "model.embed_tokens"
BASE = weights(np.float32)


def factors(module=QUERY, inputs=HIDDEN, outputs=HIDDEN):
    return {f"{module}.lora_a": normal(inputs, RANK, seed=1), f"{module}.lora_b": normal(RANK, outputs, seed=2)}


def product(arrays, module=QUERY):
    return SCALE * arrays[f"{module}.lora_a"] @ arrays[f"{module}.lora_b"]


MERGED = BASE | {f"{QUERY}.weight": BASE[f"{QUERY}.weight"] + product(factors()).T}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def base(tmp_path):
    return save_language_model(tmp_path / "base", BASE)


@pytest.fixture
def run(tmp_path):
    def save(arrays, name="adapters.safetensors", folder=tmp_path / "run", settings=SETTINGS, **changes):
        folder.mkdir(exist_ok=True)
        save_safetensors(folder / name, arrays)
        (folder / "adapter_config.json").write_text(json.dumps(settings | changes))
        return folder

    return save


def merged(base, output, adapter, **options):
    weightcast.convert(base, output, adapter=adapter, **options)
    return arrays_in(output)


@pytest.mark.parametrize("name", ["", "adapter_config.json", "adapters.safetensors"])
def test_the_last_state_is_merged_and_no_earlier_one(base, output, run, name):
    run(factors("model.layers.0.self_attn.o_proj"), "0000100_adapters.safetensors")
    assert_close(merged(base, output, run(factors()) / name), MERGED, 1e-6)


def test_a_numbered_checkpoint_must_be_named(base, output, run):
    folder = run(factors(), name := "0000100_adapters.safetensors")
    assert name in refusal("convert", base, output, "--adapter", folder)
    assert_close(merged(base, output, folder / name), MERGED, 1e-6)


@pytest.mark.parametrize("place", ["", "adapters"])
def test_an_adapter_within_the_base_is_not_copied(base, output, run, place):
    run(factors(), "0000100_adapters.safetensors", base / place)
    assert_close(merged(base, output, run(factors(), folder=base / place)), MERGED, 1e-6)
    assert list(output.rglob("*adapter*.*")) == []


@pytest.mark.parametrize("changes", [{"fine_tune_type": "dora"}, {"fine_tune_type": None, "use_dora": True}])
def test_dora_sets_the_length_of_each_row(base, output, run, changes):
    lengths, weight = normal(HIDDEN), MERGED[f"{QUERY}.weight"]
    expected = {f"{QUERY}.weight": weight * (lengths / np.linalg.norm(weight, axis=1))[:, None]}
    assert_close(merged(base, output, run(factors() | {f"{QUERY}.m": lengths}, **changes)), BASE | expected, 1e-6)


def test_a_full_run_replaces_its_tensors(base, output, run):
    trained = {f"{QUERY}.weight": normal(HIDDEN, HIDDEN, seed=99)}
    assert_close(merged(base, output, run(trained, fine_tune_type="full")), BASE | trained, 0)


@pytest.mark.parametrize("stores_head", [False, True])
def test_a_tied_embedding_stays_tied(tmp_path, output, run, stores_head):
    arrays = weights(np.float32, tie_word_embeddings=True)
    names = [f"{EMBEDDING}.weight", *["lm_head.weight"] * stores_head]
    base = save_language_model(
        tmp_path / "base", arrays | dict.fromkeys(names, arrays[names[0]]), tie_word_embeddings=True
    )
    trained = factors(EMBEDDING, TOKENS)
    found = merged(base, output, run(trained))
    assert_close(
        found, arrays | {name: arrays[names[0]] + product(trained, EMBEDDING) for name in names if name in found}, 1e-6
    )
    assert config_in(output)["tie_word_embeddings"]


def test_each_expert_gets_its_part_of_a_stack(tmp_path, output, run):
    arrays, block = weights(np.float32, **MIXTRAL), "model.layers.0.block_sparse_moe"
    a, b = normal(11, RANK, HIDDEN), normal(11, 256, RANK)
    adapter = run({f"{block}.switch_mlp.up_proj.lora_a": a, f"{block}.switch_mlp.up_proj.lora_b": b})
    names = [f"{block}.experts.{number}.w3.weight" for number in range(11)]
    expected = {name: arrays[name] + update for name, update in zip(names, SCALE * b @ a, strict=True)}
    base = save_language_model(tmp_path / "base", arrays, **MIXTRAL)
    assert_close(merged(base, output, adapter), arrays | expected, 1e-6)


def test_any_output_is_that_of_the_merged_model(base, tmp_path, run):
    succeed("convert", base, tmp_path / "merged", "--adapter", adapter := run(factors()))
    succeed("convert", base, output := tmp_path / "out.gguf", "--adapter", adapter, may_warn=True)
    assert weightcast.diff(tmp_path / "merged", output).equal


@pytest.mark.parametrize("how", ["--runtime mlx --quantize 8bit", "--quantize w8a16 --group-size 64"])
def test_a_quantized_base_needs_dequantize(base, tmp_path, output, run, how):
    succeed("convert", base, source := tmp_path / "quantized", *how.split())
    follow("--dequantize", "convert", source, output, "--adapter", run(factors()))
    assert_close(arrays_in(output), MERGED, 0.01)


def test_a_family_that_is_not_known_needs_a_base_for_mlx(tmp_path, output, run):
    base = save_model(tmp_path / "base", BASE, **CONFIG | {"model_type": "helium"})
    adapter = run(factors())
    assert "mlx_lm.convert" in refusal("convert", base, output, "--adapter", adapter)
    save_safetensors(base / "model.safetensors", BASE, {"format": "mlx"})
    assert_close(merged(base, output, adapter), MERGED, 1e-6)


EARLY = {"lora_layers": 1, "lora_parameters": {"rank": RANK, "scale": SCALE, "alpha": 16}}


@pytest.mark.parametrize(
    ("arrays", "changes", "cause"),
    [
        (factors(), {"fine_tune_type": "lokr"}, "fine_tune_type is 'lokr'"),
        (factors(), {"fine_tune_type": "dora"}, "lacks its m"),
        (factors(), {"fine_tune_type": "full"}, "says full, which has no such tensor"),
        (factors(), {"lora_parameters": {"rank": RANK}}, "lora_parameters.scale must be a number"),
        (factors(), {"lora_parameters": {"rank": 8, "scale": 1}}, "its rank is 2"),
        (factors(), {"settings": EARLY}, "alpha / rank"),
        (factors() | {f"{QUERY}.m": normal(HIDDEN)}, {}, "says lora, which has no such tensor"),
        (factors() | {f"{QUERY}.lora_b": normal(3, HIDDEN)}, {}, "does not fit the other factor"),
        (factors() | {f"{QUERY}.lora_b": np.full((RANK, HIDDEN), np.nan, np.float32)}, {}, "NaN or infinity"),
        (factors(outputs=32), {}, "made for a tensor of"),
        (factors("model.layers.2.self_attn.q_proj"), {}, "no tensor that mlx-lm calls 'model.layers.2"),
        ({f"{QUERY}.weight": normal(HIDDEN)}, {"fine_tune_type": "full"}, "made for a tensor of"),
    ],
)
def test_what_is_not_understood_is_refused(base, output, run, arrays, changes, cause):
    assert cause in refusal("convert", base, output, "--adapter", run(arrays, **changes))
