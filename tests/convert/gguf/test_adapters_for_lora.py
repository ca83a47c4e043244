"""Adapters for llama.cpp's --lora. tests/interop checks their logits; these check their factors and the refusals."""

import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, normal
from support.adapters import embedding_lora, lora, save_adapter, save_model
from support.language_models import (
    CONFIG,
    HIDDEN,
    TOKENS,
    arrays_in,
    metadata_in,
    save_language_model,
    shapes_of,
    types_in,
)
from support.mock_hub import MockHub
from support.plain_files import save_safetensors
from support.remedies import flags_in, follow, refusal, succeed, warning
from weightcast.families.factors import NotLowRankError, Product, through_rule
from weightcast.families.rules import Add, From, Inverse, Multiply, On, Regroup, Rule, Split, Swap, Unflatten

QUERIES, OUT = "model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.o_proj"
PLAIN = lora(QUERIES, HIDDEN, HIDDEN)[0] | lora(OUT, HIDDEN, HIDDEN, seed=1)[0]
EMBEDDING = "model.embed_tokens"
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2}
DEEPSEEK = {"model_type": "deepseek_v3", "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 2}


def expert(number, part, rank=2):
    shape = (HIDDEN, 256) if part == "w2" else (256, HIDDEN)
    return lora(f"model.layers.0.block_sparse_moe.experts.{number}.{part}", *shape, rank, seed=number)[0]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "lora.gguf"


@pytest.fixture
def command(tmp_path, output):
    """The arguments that convert an adapter, whose base has only a config."""

    def arguments(arrays=PLAIN, base=None, **settings):
        (tmp_path / "base").mkdir(exist_ok=True)
        (tmp_path / "base/config.json").write_text(json.dumps(CONFIG | (base or {})))
        return "convert", save_adapter(tmp_path / "lora", arrays, **settings), output, "--files-from", tmp_path / "base"

    return arguments


def updates_in(path):
    """What llama.cpp adds to each tensor."""
    arrays, alpha = arrays_in(path), metadata_in(path)["adapter.lora.alpha"]
    pairs = {name[:-7]: (a, arrays[name[:-1] + "b"]) for name, a in arrays.items() if name.endswith(".lora_a")}
    return {name: alpha / b.shape[-1] * (a @ b.T if "embd" in name else b @ a) for name, (a, b) in pairs.items()}


@pytest.mark.parametrize(
    ("arrays", "base", "settings"),
    [
        (PLAIN | embedding_lora(EMBEDDING, TOKENS, HIDDEN)[0] | lora("lm_head", TOKENS, HIDDEN)[0], {}, {}),
        (
            PLAIN | lora(OUT, HIDDEN, HIDDEN, rank=5)[0],
            {},
            {"use_rslora": True, "rank_pattern": {"o_proj": 5}, "alpha_pattern": {"q_proj": 7}},
        ),
        (
            expert(0, "w1") | expert(2, "w1", rank=3) | expert(1, "w2"),
            MIXTRAL,
            {"rank_pattern": {"2.w1": 3}, "alpha_pattern": {"0.w1": 1}},
        ),
        (
            lora("model.layers.1.mlp.experts", 512, HIDDEN, 6)[0],
            MIXTRAL,
            {"target_parameters": ["1.mlp.experts.gate_up_proj"]},
        ),
        (
            lora("model.layers.1.mlp.experts", 512, HIDDEN, 6)[0],
            GPT_OSS,
            {"target_parameters": ["1.mlp.experts.gate_up_proj"]},
        ),
    ],
    ids=["embeddings", "patterns", "single experts", "stacked experts", "interleaved experts"],
)
def test_the_updates_are_what_a_merge_adds(arrays, base, settings, command, output, tmp_path):
    zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes_of(CONFIG | base).items()}
    source = save_language_model(tmp_path / "zeros", zeros, **base)
    succeed(*command(arrays, base, **settings))
    weightcast.convert(source, tmp_path / "merged.gguf", adapter=tmp_path / "lora")
    expected = {name: array for name, array in arrays_in(tmp_path / "merged.gguf").items() if array.any()}
    found = updates_in(output)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-5 * np.abs(array).max())


BY_HEAD = Unflatten(0, 2)


@pytest.fixture
def factors(tmp_path):
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate({"b": (12, 2), "a": (2, 8)}.items())}
    arrays |= {"d": 2 * arrays["b"][::-1], "c": arrays["a"] + 1, "zeros": np.zeros((12, 8), np.float32)}
    arrays |= {"ba": 3 * arrays["b"] @ arrays["a"], "dc": arrays["d"] @ arrays["c"]}
    with weightcast.open(save_model(tmp_path / "factors", arrays)) as checkpoint:
        yield checkpoint


@pytest.mark.parametrize(
    ("operations", "wholes", "rank"),
    [
        ([Swap(0, 1), From(0, 2, Regroup(0, 2, 3))], ["ba"], 2),
        ([BY_HEAD, Split(1, [2, 4]), Inverse(BY_HEAD), Inverse(Split(0, [4, 8]))], ["ba"], 2),
        ([Inverse(From(1, 4, Multiply(4.0)))], ["ba"], 4),
        ([On(1, Inverse(Regroup(1, 2, 4))), Inverse(Split(0, [12, 12]))], ["ba", "dc"], 4),
        ([Inverse(Split(1, [8, 8]))], ["zeros", "dc"], 2),
    ],
)
def test_a_rule_does_to_the_factors_what_it_does_to_their_product(operations, wholes, rank, factors):
    tensors, rule = factors.tensors, Rule("any", operations=operations)
    products = {"ba": Product(tensors["b"], tensors["a"], 3.0), "dc": Product(tensors["d"], tensors["c"], 1.0)}
    [(left, right, scale)] = through_rule(rule, [(12, 8)] * len(wholes), [products.get(name) for name in wholes])
    [expected] = rule.apply([tensors[name] for name in wholes])
    found = scale * factors.read_tensor(left) @ factors.read_tensor(right)
    np.testing.assert_allclose(found, factors.read_tensor(expected), rtol=0, atol=1e-5 * np.abs(found).max())
    assert left.shape[1] == rank


@pytest.mark.parametrize("operations", [[Add(1.0)], [BY_HEAD], [BY_HEAD, Inverse(Unflatten(1, 6))]])
def test_a_rule_that_factors_cannot_follow_is_refused(operations, factors):
    product = Product(factors.tensors["b"], factors.tensors["a"], 1.0)
    with pytest.raises(NotLowRankError):
        through_rule(Rule("any", operations=operations), [(12, 8)], [product])


def test_the_factors_keep_their_type_and_bytes_under_rslora(command, output):
    narrow = {name: array.astype(ml_dtypes.bfloat16) for name, array in PLAIN.items()}
    succeed(*command(narrow, use_rslora=True))
    assert arrays_in(output)["blk.1.attn_output.weight.lora_b"].tobytes() == narrow[f"{OUT}.lora_B.weight"].tobytes()


def test_the_factors_of_stacked_experts_keep_their_type(command, output):
    arrays = lora("model.layers.1.mlp.experts", HIDDEN, 256, 6)[0]
    narrow = {name: array.astype(np.float16) for name, array in arrays.items()}
    succeed(*command(narrow, MIXTRAL, target_parameters=["1.mlp.experts.down_proj"]))
    assert set(types_in(output).values()) == {"F16"}


@pytest.mark.parametrize(("option", "types"), [("--dtype=f16", {"F16"}), ("--quantize=q8_0", {"Q8_0", "F16"})])
def test_the_factors_take_other_types_and_diff_proves_that(option, types, command, output):
    _, *arguments = command()
    succeed("convert", *arguments, option)
    assert set(types_in(output).values()) == types
    succeed("diff", *arguments, option)


def test_diff_tells_another_strength(command):
    succeed(*command())
    succeed("diff", *command()[1:])
    _, adapter, output, _, base = command(lora_alpha=5)
    assert not weightcast.diff(adapter, output, files_from=base, files=True).equal


def test_a_stored_adapter_has_the_same_updates():
    found = updates_in(GOLDEN / "frozen/llama-lora.gguf")["blk.1.attn_output.weight"]
    np.testing.assert_allclose(found, lora(OUT, HIDDEN, HIDDEN, seed=1)[1], rtol=0, atol=1e-5)


def test_without_a_base_the_refusal_names_the_option(command, output):
    *arguments, flag, base = command()
    follow(flag, *arguments, value=base)
    assert metadata_in(output)["general.type"] == "adapter"


def test_the_base_may_be_on_the_hub(command, output, monkeypatch, tmp_path):
    *arguments, base = command(PLAIN | {f"{EMBEDDING}.weight": normal(TOKENS, HIDDEN)})
    with MockHub() as hub:
        hub.point_client_here(monkeypatch, tmp_path / "cache")
        hub.put_folder(save_language_model(base))
        succeed(*arguments, "hf://owner/model")
        assert not hub.resolves("model.safetensors")
    assert len(updates_in(output)) == 2


@pytest.mark.parametrize(
    ("arrays", "base", "settings", "words"),
    [
        (
            lora(OUT, HIDDEN, HIDDEN)[0] | {f"{OUT}.lora_magnitude_vector": normal(HIDDEN)},
            {},
            {"use_dora": True},
            "DoRA",
        ),
        (PLAIN | {"model.norm.weight": normal(HIDDEN)}, {}, {"modules_to_save": ["norm"]}, "differs from the base's"),
        (PLAIN | {f"{EMBEDDING}.weight": normal(TOKENS, HIDDEN, seed=9)}, {}, {}, "differs from the base's"),
        (
            PLAIN | {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": normal(1, HIDDEN)},
            {},
            {"trainable_token_indices": [3]},
            "trained tokens",
        ),
        (lora("lm_head", TOKENS, HIDDEN)[0], {"tie_word_embeddings": True}, {}, "one side of the tie"),
        (embedding_lora(EMBEDDING, TOKENS, HIDDEN)[0], {"tie_word_embeddings": True}, {}, "one side of the tie"),
    ],
    ids=["DoRA", "saved module", "changed embedding", "tokens", "tied head", "tied embedding"],
)
def test_what_the_format_cannot_hold_is_advised_to_be_merged(arrays, base, settings, words, command, tmp_path):
    arguments = command(arrays, base, **settings)
    source = save_language_model(tmp_path / "base", **base)
    message = refusal(*arguments)
    assert words in message
    succeed("convert", source, tmp_path / "merged.gguf", *flags_in(message, "--adapter"), may_warn=True)


@pytest.mark.parametrize(
    ("arrays", "base", "settings", "words"),
    [
        (
            lora("model.layers.0.self_attn.q_a_proj", 32, HIDDEN)[0],
            DEEPSEEK,
            {},
            "attn_q_a.weight', and then fail to apply",
        ),
        (lora("lm_head", TOKENS, HIDDEN)[0], DEEPSEEK, {}, "output.weight', and then fail to apply"),
        (lora(OUT, HIDDEN, HIDDEN)[0] | {f"{OUT}.lora_B.bias": normal(HIDDEN)}, {}, {"lora_bias": True}, "lora_bias"),
        (PLAIN | {f"{OUT}.base_layer.bias": normal(HIDDEN)}, {"attention_bias": True}, {}, "trained whole"),
        (PLAIN | {"lm_head.weight": normal(TOKENS, HIDDEN)}, {}, {"modules_to_save": ["lm_head"]}, "trained whole"),
        (PLAIN | {f"{EMBEDDING}.weight": normal(TOKENS + 1, HIDDEN)}, {}, {}, "where the base has [320, 64]"),
        (PLAIN, {"model_type": "glm4"}, {}, "attn_output.weight', and then fail to apply"),
        (PLAIN, {}, {"peft_type": "IA3"}, "IA3"),
        (PLAIN, {}, {"target_modules": ["q_proj", "o_proj"]}, "has nothing for 2 modules"),
        (PLAIN, {"hidden_size": 32}, {}, "is made for a tensor of [64, 64]"),
        (PLAIN, {"num_hidden_layers": 1}, {}, "no single tensor"),
        (PLAIN, {"model_type": "t5"}, {}, "can't be written for llama.cpp"),
        (PLAIN | {f"{QUERIES}.lora_B.weight": np.full((HIDDEN, 2), np.nan, np.float32)}, {}, {}, "NaN"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(arrays, base, settings, words, command):
    assert words in refusal(*command(arrays, base, **settings))


@pytest.mark.parametrize("has_weights", [False, True])
def test_the_frozen_copy_of_an_adapted_embedding_is_left_out(has_weights, command, output, tmp_path):
    source = save_language_model(tmp_path / ("base" if has_weights else "elsewhere"))
    frozen = {f"{EMBEDDING}.base_layer.weight": arrays_in(source)[f"{EMBEDDING}.weight"].astype(np.float16)}
    succeed(*command(embedding_lora(EMBEDDING, TOKENS, HIDDEN)[0] | frozen))
    assert list(updates_in(output)) == ["token_embd.weight"]


def test_the_layers_of_a_tower_can_be_left_out(command, output):
    tower = lora("model.vision_tower.encoder.layers.0.self_attn.q_proj", 8, 8)[0]
    follow("--exclude", *command(PLAIN | tower))
    assert len(updates_in(output)) == 2


def test_the_runs_own_template_gives_a_warning(command, tmp_path):
    arguments = command()
    save_language_model(tmp_path / "base")
    (tmp_path / "lora/chat_template.jinja").write_text("{{ messages }}")
    assert "its own chat template" in warning(*arguments)


def test_the_runs_own_pooling_gives_a_warning(command, tmp_path):
    arguments, kinds = command(), {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (tmp_path / "lora/modules.json").write_text(json.dumps(modules))
    (tmp_path / "lora/1_Pooling").mkdir()
    (tmp_path / "lora/1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    assert "--pooling" in warning(*arguments)


def test_the_runs_own_rope_is_refused(command, tmp_path):
    arguments = command()
    (tmp_path / "lora/config.json").write_text(json.dumps(CONFIG | {"rope_theta": 5.0}))
    assert "rope_theta" in refusal(*arguments)


def test_further_weights_of_the_run_are_refused(command, tmp_path):
    arguments = command()
    save_safetensors(tmp_path / "lora/non_lora_trainables.safetensors", {"model.norm.weight": normal(HIDDEN)})
    assert "further weights" in refusal(*arguments)


def test_alpha_cannot_be_dropped(command):
    assert "adapter.lora.alpha" in refusal(*command(), "--drop-metadata", "*.alpha")


def test_a_gguf_adapter_is_not_merged(command, output, tmp_path):
    succeed(*command())
    arguments = "convert", save_language_model(tmp_path / "base"), tmp_path / "merged", "--adapter"
    assert "folder that it was made from" in refusal(*arguments, output)
    succeed(*arguments, tmp_path / "lora")


def test_a_gguf_adapter_does_not_become_a_folder(command, output, tmp_path):
    succeed(*command())
    assert "not a whole model" in refusal("convert", output, tmp_path / "back")
