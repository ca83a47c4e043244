"""Weights are made to fit the config that the output carries, or are refused. Ordinary folders stay as they are."""

import json

import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support import torch_files as pt
from support.adapters import save_model
from support.language_models import (
    CONFIG,
    HIDDEN,
    MIXTRAL,
    TOKENS,
    edit_config,
    save_language_model,
    shapes_of,
    weights,
)
from support.plain_files import save_safetensors
from support.remedies import attempt, flags_in, follow, refusal, succeed, warning

WEIGHTS = weights("f4")
UNKNOWN = {"model_type": "heron", "architectures": ["HeronForCausalLM"], "tie_word_embeddings": False}
KINDS = pytest.mark.parametrize("kind", [{}, UNKNOWN], ids=["known", "unknown"])
OPTIMIZER = {"state": {0: pt.tensors({"exp_avg": normal(4), "exp_avg_sq": normal(4)})}}


def without(part, arrays=WEIGHTS):
    return {name: array for name, array in arrays.items() if part not in name}


def prefixed(prefix, arrays=WEIGHTS):
    return {prefix + name: array for name, array in arrays.items()}


def folder(tmp_path, arrays=WEIGHTS, **config):
    return save_model(tmp_path / "in", arrays, **CONFIG | config)


def base(tmp_path, **config):
    """A folder with a config, and no weights to compare with."""
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(CONFIG | config))
    return tmp_path / "base"


def config_in(path):
    return json.loads((path / "config.json").read_text())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


TRUNK = {name.removeprefix("model."): array for name, array in without("lm_head").items()}
FAULTS = {
    "layer": (without("layers.1."), r"lack 'model\.layers\.1\."),
    "head": (without("lm_head"), r"lack 'lm_head\.weight'"),
    "frozen": (without("embed_tokens"), "lack .*embed"),
    "surplus": (weights("f4", num_hidden_layers=3), r"no place for 'model\.layers\.2\.\*'"),
    "flat": (WEIGHTS | {"model.embed_tokens.weight": normal(99)}, r"'model\.embed_tokens\.weight' is \[99\]"),
    "one side cut": (WEIGHTS | {"lm_head.weight": normal(9, HIDDEN)}, r"'lm_head\.weight' is \[9, 64\]"),
}


@KINDS
@pytest.mark.parametrize("fault", FAULTS)
def test_a_misfit_is_refused_by_name_unless_it_is_allowed(tmp_path, out, fault, kind):
    arrays, words = FAULTS[fault]
    source = folder(tmp_path, arrays, **kind)
    with pytest.raises(weightcast.UnsupportedError, match=words):
        weightcast.convert(source, out)
    follow("--allow-partial", "convert", source, out, "--strict")
    assert contents(out) == described(arrays)


@pytest.mark.parametrize(
    ("arrays", "config", "words"),
    [
        (without("1.mlp.up_proj"), {}, "lack 'model.layers.1.mlp.up_proj.weight'"),
        (WEIGHTS, {"intermediate_size": 8}, r"gate_proj.weight' is \[256, 64\], where the config gives \[8, 64\]"),
        (without("experts.7.", weights(**MIXTRAL)), MIXTRAL, "lack 'model.layers.0.block_sparse_moe.experts.7.w1"),
        (without("lm_head"), {"architectures": ["LlamaForSequenceClassification"]}, "lack 'score.weight'"),
        (WEIGHTS, {"num_hidden_layers": 2**31, "architectures": ["FSDPLlamaForCausalLM"]}, "lack 'model.layers.2."),
    ],
    ids=["tensor", "shape", "expert", "classifier", "damaged"],
)
def test_a_family_knows_every_tensor(tmp_path, out, arrays, config, words):
    with pytest.raises(weightcast.UnsupportedError, match=words):
        weightcast.convert(folder(tmp_path, arrays, **config), out)


def test_the_advice_on_a_layer_too_many_removes_it(tmp_path, out):
    follow("--exclude", "convert", folder(tmp_path, num_hidden_layers=1), out, "--strict")
    assert contents(out) == described(without("layers.1."))


def test_a_trunk_does_not_fill_a_generator_that_lends_its_config(tmp_path, out):
    lender = base(tmp_path, architectures=["LlamaForCausalLM"])
    with pytest.raises(weightcast.UnsupportedError, match=r"lack 'lm_head\.weight'"):
        weightcast.convert(save_safetensors(tmp_path / "w.safetensors", TRUNK), out, files_from=lender)


ORDINARY = {
    "trunk": (TRUNK, {"architectures": ["LlamaModel"]}),
    "embedder": (TRUNK, {"architectures": ["LlamaForCausalLM"]}),
    "reward": (TRUNK | {"score.weight": normal(1, 64)}, {"architectures": ["LlamaForSequenceClassification"]}),
    "value head": (WEIGHTS | {"v_head.summary.weight": normal(1, 64)}, {}),
    "answers": (prefixed("transformer.", TRUNK), {"architectures": ["LlamaForQuestionAnswering"]}),
    "tied once": (without("lm_head"), {"tie_word_embeddings": True}),
    "tied as the head": (without("embed_tokens"), {"tie_word_embeddings": True}),
    "tied twice": (WEIGHTS, {"tie_word_embeddings": True}),
    "own code": (prefixed("llm.", without("up_proj")), {"auto_map": {"AutoModelForCausalLM": "mine.LlamaForCausalLM"}}),
    "speculative layer": (WEIGHTS, {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}),
    "speculative head": (WEIGHTS | {"mtp.layers.0.fc.weight": normal(2, 2)}, UNKNOWN),
    "draft": (without("norm", TRUNK) | {"fc.weight": normal(2, 2)}, {"architectures": ["LlamaForCausalLM"]}),
    "tower": (WEIGHTS | {"vision_tower.layers.7.fc.weight": normal(2, 2)}, UNKNOWN),
    "padded": (WEIGHTS, UNKNOWN | {"vocab_size": 300, "pad_vocab_size_multiple": 64}),
    "strange field": (WEIGHTS, {"intermediate_size": [256, 256]}),
}  # fmt: skip


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_folder_stays_as_it_is(tmp_path, out, case):
    arrays, config = ORDINARY[case]
    weightcast.convert(source := folder(tmp_path, arrays, **config), out, strict=True)
    assert contents(out) == described(arrays)
    assert config_in(out) == config_in(source)


def test_a_text_encoder_needs_no_head(tmp_path, out):
    (tmp_path / "pipe").mkdir()
    save_model(tmp_path / "pipe/text_encoder", without("lm_head"), **CONFIG)
    weightcast.convert(tmp_path / "pipe", out, strict=True)
    assert contents(out) == described(prefixed("text_encoder/", without("lm_head")))


@KINDS
@pytest.mark.parametrize("flags", [("--exclude", "*layers.1.*"), ("--rename", r"layers\.1\.=layers.7.")])
def test_what_the_user_asked_for_is_a_warning(tmp_path, out, flags, kind):
    message = warning("convert", folder(tmp_path, **kind), out, *flags)
    assert "[config-not-fitted]" in message
    assert "model.layers.1." in message


def test_an_exclusion_does_not_excuse_another_fault(tmp_path, out):
    message = refusal("convert", folder(tmp_path, without("model.norm")), out, "--exclude", "lm_head.*")
    assert "lack 'model.norm.weight'\n" in message


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "w4a16", "nvfp4a16"])
def test_a_quantized_model_is_checked_and_needs_its_scheme(tmp_path, out, scheme):
    group = {"group_size": 32} if scheme == "w4a16" else {}
    weightcast.convert(folder(tmp_path), packed := tmp_path / "packed", quantize=scheme, **group)
    succeed("convert", packed, out, "--strict", "--dry-run")
    with weightcast.open(packed) as reader, weightcast.create(holed := tmp_path / "holed.safetensors") as writer:
        for tensor in reader:
            if not ("1.mlp.up_proj." in tensor.name and "scale" in tensor.name):
                writer.add_tensor(tensor.name, tensor)
    assert "lack 'model.layers.1.mlp.up_proj.*scale*'" in refusal("convert", holed, out, "--files-from", packed)
    assert "lack 'model.layers.2." in refusal("convert", edit_config(packed, num_hidden_layers=3), out)
    lone = (packed / "model.safetensors").rename(tmp_path / "w.safetensors")
    assert "names no scheme" in refusal("convert", lone, out, "--files-from", base(tmp_path))


@KINDS
@pytest.mark.parametrize("rows", [TOKENS + 8, TOKENS - 8])
def test_a_resized_vocabulary_updates_the_config(tmp_path, out, rows, kind):
    resized = WEIGHTS | {name: normal(rows, HIDDEN) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    weightcast.convert(folder(tmp_path, resized, **kind), out, strict=True)
    assert config_in(out) == CONFIG | kind | {"vocab_size": rows}


def test_a_vocabulary_that_is_too_short_for_the_tokenizer_is_refused(tmp_path, out):
    short = WEIGHTS | {name: normal(99, HIDDEN) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    assert "is [99, 64]" in refusal("convert", save_language_model(tmp_path / "in", short), out)


WRAPPED = {
    "ddp": pt.tensors(prefixed("module.")),
    "compiled": pt.tensors(prefixed("module._orig_mod.")),
    "layers": pt.tensors({name.replace(".mlp", "._checkpoint_wrapped_module.mlp"): a for name, a in WEIGHTS.items()}),
    "trl": pt.tensors(prefixed("pretrained_model.")),
    "key": {"model": pt.tensors(WEIGHTS), "loss": pt.tensor(normal(1)), "optimizer": OPTIMIZER},
    "key and ddp": {"net": pt.tensors(prefixed("module.")), "optimizer": OPTIMIZER},
}


@KINDS
@pytest.mark.parametrize("case", WRAPPED)
def test_a_wrapper_is_removed(tmp_path, out, case, kind):
    source, lender = pt.save(tmp_path / "in.pt", WRAPPED[case]), base(tmp_path, **kind)
    report = weightcast.convert(source, out, files_from=lender, strict=True)
    assert contents(out) == described(WEIGHTS)
    assert "wrapper-removed" in [remark.code for remark in report.remarks]
    succeed("diff", source, out, "--files-from", lender)


def test_a_wrapped_folder_is_proved_and_becomes_gguf(tmp_path, out):
    source = save_language_model(tmp_path / "in", prefixed("_orig_mod."))
    succeed("convert", source, out)
    succeed("diff", source, out)
    succeed("diff", source, source)
    for each in (source, out):
        weightcast.convert(each, each.with_suffix(".gguf"))
    assert source.with_suffix(".gguf").read_bytes() == out.with_suffix(".gguf").read_bytes()
    succeed("diff", source, out.with_suffix(".gguf"))


def test_another_part_with_the_same_modules_is_not_taken_for_the_model(tmp_path, out):
    tower, draft = prefixed("vision_tower.", TRUNK), prefixed("draft.", TRUNK)
    succeed("convert", save_model(tmp_path / "wrapped", prefixed("module.", WEIGHTS | tower), **CONFIG), out)
    assert contents(out) == described(WEIGHTS | tower)
    warning("convert", folder(tmp_path, WEIGHTS | draft), tmp_path / "draft", "--include", "draft.*")
    assert contents(tmp_path / "draft") == described(draft)


@pytest.mark.parametrize(
    ("config", "held", "saved"),
    [
        ({"model_type": "electra"}, TRUNK, TRUNK),
        ({"model_type": "gpt_neox"}, WEIGHTS, {name.replace("lm_head", "embed_out"): a for name, a in WEIGHTS.items()}),
    ],
    ids=["no trunk's name", "renamed on saving"],
)
def test_the_lenders_weights_show_the_attribute_that_held_the_model(tmp_path, out, config, held, saved):
    source = pt.save(tmp_path / "in.ckpt", {"state_dict": pt.tensors(prefixed("model.", held))})
    weightcast.convert(source, out, files_from=folder(tmp_path, saved, **config), strict=True)
    assert contents(out) == described(saved)


def test_a_model_with_a_tower_is_checked_as_a_trunk_and_needs_the_tower(tmp_path, out):
    text = CONFIG | {"model_type": "gemma3_text", "head_dim": 16, "tie_word_embeddings": False}
    config = {"model_type": "gemma3", "architectures": ["Gemma3Model"], "text_config": text}
    arrays = {name: normal(*shape) for name, shape in shapes_of(text).items() if "lm_head" not in name}
    arrays = {"language_" + name: array for name, array in arrays.items()}
    arrays |= {"vision_tower.layers.0.fc.weight": normal(2, 2), "multi_modal_projector.weight": normal(2, 2)}
    weightcast.convert(lender := save_model(tmp_path / "trunk", arrays, **config), out, strict=True)
    assert contents(out) == described(arrays)
    for part, words in {"1.mlp.up_proj": "lack 'model.layers.1.mlp.up_proj", "tower": "the vision tower"}.items():
        source = save_safetensors(tmp_path / f"{part}.safetensors", without(part, arrays))
        assert words in refusal("convert", source, tmp_path / "other", "--files-from", lender)


@pytest.mark.parametrize("extra", ["model.layers.1.self_attn.q_norm.weight", "model.layers.0.self_attn.k_proj.bias"])
def test_a_kindred_familys_config_is_not_lent_to_weights_that_have_more(tmp_path, out, extra):
    source = save_safetensors(tmp_path / "w.safetensors", WEIGHTS | {extra: normal(16)})
    assert f"no place for '{extra}'" in refusal("convert", source, out, "--files-from", base(tmp_path))
    weightcast.convert(folder(tmp_path, WEIGHTS | {extra: normal(16)}), out, strict=True)


def test_a_towers_depth_does_not_excuse_a_lost_layer(tmp_path, out):
    source = folder(tmp_path, without("layers.1."), **UNKNOWN, vision_config={"depth": 1})
    assert "lack 'model.layers.1.*'" in refusal("convert", source, out)


def test_the_advice_on_a_classifier_under_a_generators_config_works(tmp_path, out):
    source = save_safetensors(tmp_path / "w.safetensors", without("lm_head") | {"score.weight": normal(2, HIDDEN)})
    lender = base(tmp_path, architectures=["LlamaForCausalLM"])
    assert "name its class in architectures" in refusal("convert", source, out, "--files-from", lender)
    succeed("convert", source, out, "--files-from", edit_config(lender, architectures=["LlamaForTokenClassification"]))


def test_of_two_models_the_user_chooses(tmp_path, out):
    source = pt.save(tmp_path / "in.pt", {"policy": pt.tensors(WEIGHTS), "critic": pt.tensors(weights("f2"))})
    follow("--key", "convert", source, out, "--files-from", base(tmp_path))
    assert contents(out) == described(WEIGHTS)


@pytest.mark.parametrize("options", [{"all": True}, {"rename": "^module.=net."}], ids=str)
def test_names_that_the_user_asks_for_stay(tmp_path, out, options):
    weightcast.convert(folder(tmp_path, prefixed("module.")), out, allow_partial=True, **options)
    assert set(contents(out)) == set(prefixed("module." if "all" in options else "net."))


def in_memory(arrays):
    """Mixtral as transformers 5 holds it."""
    held = {name.replace("block_sparse_moe", "mlp"): array for name, array in without(".experts.", arrays).items()}
    for layer in ("model.layers.0.", "model.layers.1."):
        gate, down, up = (
            np.stack([arrays[f"{layer}block_sparse_moe.experts.{each}.w{n}.weight"] for each in range(11)])
            for n in (1, 2, 3)
        )
        held |= {f"{layer}mlp.experts.gate_up_proj": np.hstack([gate, up]), f"{layer}mlp.experts.down_proj": down}
    return held


@pytest.mark.parametrize("flags", [(), ("--quantize", "fp8_dynamic")], ids=["copy", "fp8"])
def test_stacked_experts_become_the_published_ones(tmp_path, out, flags):
    arrays = weights(**MIXTRAL)
    succeed("convert", source := folder(tmp_path, in_memory(arrays), **MIXTRAL), out, *flags)
    succeed("convert", save_model(tmp_path / "published", arrays, **CONFIG | MIXTRAL), tmp_path / "expected", *flags)
    assert contents(out) == contents(tmp_path / "expected")
    succeed("diff", source, out, *flags)


def test_a_stack_of_the_wrong_shape_is_named(tmp_path, out):
    arrays = in_memory(weights(**MIXTRAL)) | {"model.layers.1.mlp.experts.down_proj": normal(5, 64, 256)}
    message = refusal("convert", source := folder(tmp_path, arrays, **MIXTRAL), out)
    assert "'model.layers.1.mlp.experts.down_proj' is [5, 64, 256]" in message
    succeed("convert", source, out, *flags_in(message, "--allow-partial"))


def test_a_program_that_writes_a_folder_gets_the_check(tmp_path, out):
    def write(**options):
        with weightcast.create(out, files_from=tmp_path / "base", **options) as writer:
            for name, array in prefixed("module.", without("lm_head")).items():
                writer.add_tensor(name, array)

    base(tmp_path)
    with pytest.raises(weightcast.UnsupportedError, match=r"lack 'lm_head\.weight'"):
        write()
    write(allow_partial=True)
    assert contents(out) == described(without("lm_head"))


def test_a_job_of_a_batch_gets_the_check(tmp_path):
    folder(tmp_path, without("lm_head"))
    (jobs := tmp_path / "jobs.toml").write_text('[[job]]\nsource = "in"\ndestination = "out"\n')
    assert "lack 'lm_head.weight'" in attempt("batch", jobs).stdout
    jobs.write_text(jobs.read_text() + "allow_partial = true\n")
    succeed("batch", jobs)
