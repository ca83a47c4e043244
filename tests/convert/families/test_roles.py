"""Roles come from a family or from names, travel with their tensors, and agree with the table of model types."""

import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support.adapters import config_in, lora, save_adapter, save_model
from weightcast.families import family as families
from weightcast.families import parts
from weightcast.families.family import EXPERT, Fields, Spec, family_named, model_types
from weightcast.families.model_types import facts_of, is_tied
from weightcast.families.roles import with_roles
from weightcast.formats.core.roles import Kind, Role, guessed_role

SQUARE = normal(128, 128)
SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "vocab_size": 128,
}


@pytest.fixture
def heron(monkeypatch):
    """A family whose names would be guessed wrongly."""

    def layer(config, number):
        return [parts.linear("blend", 128, 128), Spec("o_proj.weight", (128, 128), Role(Kind.CONV1D))]

    family = parts.DECODER._replace(model_type="heron", layer=layer, outer=lambda config: [])
    monkeypatch.setitem(families._registered, "heron", family)
    return {"model.layers.0.blend.weight": SQUARE, "model.layers.0.o_proj.weight": SQUARE.T.copy()}


def test_a_scheme_goes_by_the_roles_of_a_family(tmp_path, heron):
    source = save_model(tmp_path / "in", heron, model_type="heron", **SIZES)
    report = weightcast.convert(source, tmp_path / "out", quantize="fp8")
    assert contents(tmp_path / "out").keys() == {*heron, "model.layers.0.blend.weight_scale"}
    assert "model.layers.0.o_proj" in config_in(tmp_path / "out")["quantization_config"]["ignore"]
    assert "Left dense: 1 Conv1D layer ('model.layers.0.o_proj')." in report.notes


def test_an_adapter_goes_by_the_roles_of_a_family(tmp_path, heron):
    keys, delta = lora("model.layers.0.o_proj", 128, 128)
    source = save_model(tmp_path / "in", heron, model_type="heron", **SIZES)
    weightcast.convert(source, tmp_path / "out", adapter=save_adapter(tmp_path / "adapter", keys))
    assert contents(tmp_path / "out") == described(heron | {"model.layers.0.o_proj.weight": (SQUARE + delta).T})


def test_a_role_travels_through_the_algebra(tmp_path):
    with weightcast.open(save_model(tmp_path, {"model.layers.0.mlp.w1.weight": SQUARE})) as checkpoint:
        [tensor] = with_roles(checkpoint.tensors, None).values()
        result = weightcast.stack(weightcast.split(tensor.T.astype("bf16"), 2))[0].reshape(-1)
    assert result.role == Role(Kind.LINEAR, ("w1", "w3"))


@pytest.mark.parametrize("model_type", model_types())
def test_a_family_has_the_linear_layers_that_their_names_suggest(model_type):
    """Otherwise adding a family would change which layers of its models are quantized."""
    family = family_named(model_type)
    sizes = SIZES | {"num_hidden_layers": 4, "num_kv_shared_layers": 0}
    config = Fields(sizes | ({family.section: sizes} if family.section else {}), family)
    weights = [(block.prefix, spec) for block in config.blocks() for spec in block.specs if ".weight" in spec.name]
    assert weights
    for prefix, (name, shape, role) in weights:
        guess = guessed_role(prefix + name.replace(EXPERT, "0"), shape[EXPERT in name :])
        if {role.kind, guess.kind} & {Kind.LINEAR, Kind.EXPERT} or guess.kind is Kind.ROUTER:
            assert (name, role.kind) == (name, guess.kind)
            # A name can't tell that a layer lacks the partner with which runtimes would fuse it.
            partners = [each for _, each in weights if each.name.split(".")[-2] in guess.fused and each.name != name]
            assert role.fused == guess.fused or not (role.fused or partners), name


@pytest.mark.parametrize("model_type", model_types())
def test_a_family_has_the_default_tie_of_transformers(model_type):
    assert facts_of(model_type).is_tied in (None, family_named(model_type).defaults["tie_word_embeddings"])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "bert"}, True),
        ({"model_type": "olmo2", "transformers_version": "4.47.0"}, False),
        ({"model_type": "bert", "tie_word_embeddings": False}, False),
        ({"model_type": "llava", "text_config": {"model_type": "gemma"}}, True),
        ({"model_type": "llava", "text_config": {"model_type": "gemma", "tie_word_embeddings": False}}, False),
        ({"model_type": "heron", "transformers_version": "4.47.0"}, True),
        ({"model_type": ["heron"]}, None),
    ],
)
def test_a_tie_is_told_by_the_flag_and_else_by_the_type(config, expected):
    assert is_tied(config) is expected


@pytest.mark.parametrize(
    ("model_type", "stored", "loaded"),
    [
        ("deepseek_v4", "layers.0.attn.wq_a", "model.layers.0.self_attn.q_a_proj"),
        ("kimi_linear", "model.layers.0.self_attn.f_a_proj", "model.layers.0.self_attn.forget_gate.f_a_proj"),
        ("kimi_k25", "vision_tower.encoder.blocks.0.mlp.fc1", "model.vision_tower.layers.0.mlp.fc2"),
    ],
)
def test_an_adapter_finds_a_layer_that_transformers_renames(tmp_path, model_type, stored, loaded):
    keys, delta = lora(loaded, 128, 128)
    source = save_model(tmp_path / "in", {f"{stored}.weight": SQUARE}, model_type=model_type)
    weightcast.convert(source, tmp_path / "out", adapter=save_adapter(tmp_path / "adapter", keys))
    assert contents(tmp_path / "out") == described({f"{stored}.weight": SQUARE + delta})


def test_an_adapter_is_refused_for_a_layer_that_transformers_cuts_from_another(tmp_path):
    keys, _ = lora("model.vision_tower.layers.0.attn.q_proj", 128, 128)
    base = {"vision_tower.encoder.blocks.0.wqkv.weight": np.tile(SQUARE, (3, 1))}
    source = save_model(tmp_path / "in", base, model_type="kimi_k25")
    with pytest.raises(weightcast.UnsupportedError, match="transformers makes that from others"):
        weightcast.convert(source, tmp_path / "out", adapter=save_adapter(tmp_path / "adapter", keys))
