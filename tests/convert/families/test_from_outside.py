"""A family that is added from outside the source gets the check, roles, and GGUF in both directions."""

import numpy as np
import pytest

import weightcast
from support import contents, described
from support.language_models import HIDDEN, arrays_in, save_language_model, types_in, weights
from weightcast.families import family, parts
from weightcast.families.rules import Rule, Split
from weightcast.runtimes.llama_cpp.keys import Architecture
from weightcast.runtimes.llama_cpp.settings.rope import Rope


def layer(config, number):
    hidden, inner = config.counts("hidden_size", "intermediate_size")
    yield from (*parts.frame(config), *parts.queries_keys_values(config))
    yield parts.linear("ffn.inward", 2 * inner, hidden)
    yield parts.linear("ffn.outward", hidden, inner)


def rules(config, number):
    inner = config.count("intermediate_size")
    yield Rule("ffn.inward.weight", ["ffn_gate.weight", "ffn_up.weight"], [Split(0, [inner, inner])])


LAYOUT = Architecture("heron", [Rope(["linear"])], names={"ffn.outward": "ffn_down"}, rules=rules)
HERON = parts.DECODER._replace(model_type="heron", model_class="HeronForCausalLM", layer=layer, layouts=[LAYOUT])

LLAMA = weights("f4")
ARRAYS = {name: array for name, array in LLAMA.items() if ".mlp." not in name}
for prefix in ("model.layers.0.", "model.layers.1."):
    gate, up, down = (LLAMA[f"{prefix}mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
    ARRAYS |= {f"{prefix}ffn.inward.weight": np.vstack([gate, up]), f"{prefix}ffn.outward.weight": down}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(family, "_registered", {})
    family.register(HERON)


def heron(tmp_path, arrays=ARRAYS):
    return save_language_model(tmp_path / "heron", arrays, model_type="heron")


def test_it_gets_the_check(tmp_path):
    source = heron(tmp_path, ARRAYS | {"model.layers.1.ffn.outward.weight": np.ones((HIDDEN, 8), "f4")})
    with pytest.raises(weightcast.UnsupportedError, match=r"outward.weight' is \[64, 8\], .* gives \[64, 256\]"):
        weightcast.convert(source, tmp_path / "out")


def test_its_roles_tell_a_scheme_which_layers_are_linear(tmp_path):
    weightcast.convert(heron(tmp_path), tmp_path / "out", quantize="fp8_dynamic")
    types = types_in(tmp_path / "out")
    assert types["model.layers.0.ffn.inward.weight"] == types["model.layers.1.ffn.outward.weight"] == "F8_E4M3"
    assert types["lm_head.weight"] == "F32"


def test_it_goes_to_gguf_and_back(tmp_path):
    weightcast.convert(heron(tmp_path), file := tmp_path / "heron.gguf")
    assert np.array_equal(arrays_in(file)["blk.1.ffn_up.weight"], LLAMA["model.layers.1.mlp.up_proj.weight"])
    weightcast.convert(file, back := f"{tmp_path}/back/")
    assert contents(back) == described(ARRAYS)
