"""vLLM's own loader must take what we write for it, in every family and scheme, and hold the dense model's values."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

import weightcast
from support import ROOT, contents, sha256
from support.adapters import config_in
from support.catalogue import CATALOGUE, VARIANTS, loaded, tiny_folder
from support.remedies import attempt, flags_in, follow, refusal, succeed
from support.tiny_models import tiny_model
from weightcast.transforms.quantization.presets import PRESETS

NOT_BUILT = {
    "qwen4": "vLLM has no class of its own for it, and its fallback on transformers needs the image processor.",
    "deepseek-v4": "vLLM takes only DeepSeek's quantized release, whose names transformers doesn't save.",
}
FAMILIES = [name for name in CATALOGUE | VARIANTS if name not in NOT_BUILT]
# For each family and scheme that --runtime vllm refuses, words that both the error and the manual have.
LIMITS = {
    name: {"fp8_deepseek": "scales of fp8_deepseek"}
    for name in ("glm5-next", "mistral-small3", "ministral3", "mistral4")
}
LIMITS["gpt-oss"] = {scheme: "only in MXFP4" for scheme in PRESETS if scheme != "mxfp4a16"}
LIMITS["gpt2"] = dict.fromkeys(PRESETS, "Conv1D")
# vLLM pools the tokens in its own way.
UNUSED = {"ignored pooler.dense.bias", "ignored pooler.dense.weight"}
FOR_VLLM = "--runtime", "vllm"
QUICKLY = "--no-fsync", "--threads", 1


def converted(source, output, *options):
    """The folder, after following each --keep that an error gives, or else the error's text."""
    while (result := attempt("convert", source, output, *QUICKLY, *options)).exit_code:
        if not re.search(r"--keep ['\w]", result.stderr) or len(options) > 40:
            return result.stderr
        options += (*flags_in(result.stderr, "--keep"),)
    return output


def fingerprint(folder):
    return sha256((folder / "config.json").read_bytes() + (folder / "model.safetensors").read_bytes())


@pytest.fixture
def faults_in(vllm_faults):
    """The faults of those folders that have any, by their names. Equal folders are loaded once."""

    def faults(*folders, like):
        found = vllm_faults(*{fingerprint(folder): folder for folder in folders}.values(), like=like)
        return {folder.name: rest for folder, each in found.items() if (rest := sorted(set(each) - UNUSED))}

    return faults


def dense_for_vllm(name, folder):
    succeed("convert", tiny_folder(name), folder / "dense", *QUICKLY, *FOR_VLLM)
    return folder / "dense"


@pytest.mark.parametrize("name", FAMILIES)
def test_each_scheme_loads_or_meets_a_limit_of_vllm(name, faults_in, tmp_path):
    folders, source = [dense := dense_for_vllm(name, tmp_path)], tiny_folder(name)
    refused = {}
    for scheme in PRESETS:
        result = attempt("convert", source, output := tmp_path / scheme, "--quantize", scheme, *QUICKLY, *FOR_VLLM)
        if result.exit_code:
            refused[scheme] = result.stderr
        else:
            folders.append(output)
        if not isinstance(output := converted(source, tmp_path / f"{scheme}-default", "--quantize", scheme), str):
            folders.append(output)
    assert faults_in(*folders, like=dense) == {}
    limits = LIMITS.get(name, {})
    assert refused.keys() == limits.keys(), refused
    assert [scheme for scheme, words in limits.items() if words not in refused[scheme]] == []


def test_the_manual_names_each_limit():
    manual = " ".join((ROOT / "docs/guides/quantizing.md").read_text().replace("`", "").split())
    assert [words for limits in LIMITS.values() for words in limits.values() if words not in manual] == []


@pytest.mark.parametrize("name", [each for each in FAMILIES if "w4a16" not in LIMITS.get(each, {})])
def test_the_remedy_for_a_set_that_is_partly_kept_loads(name, faults_in, tmp_path):
    """One scheme lists its dense layers by exact names, and the other by patterns too."""
    source = tiny_folder(name)
    names = [each for each in sorted(contents(source)) if not re.search("vis|bias", each)]
    parts = (
        r"\.(q_proj|q_a_proj|query)\.",
        r"(?<!\d)\.(gate_proj|w1)\.",
        r"experts\.(1\.|down)|output_linear",
        "in_proj_z",
    )
    firsts = [next(filter(re.compile(part).search, names), None) for part in parts]
    kept = [word for each in filter(None, firsts) for word in ("--keep", each)]
    schemes = [scheme for scheme in ("fp8_deepseek", "w4a16") if scheme not in LIMITS.get(name, {})]
    results = [converted(source, tmp_path / scheme, "--quantize", scheme, *kept, *FOR_VLLM) for scheme in schemes]
    assert [each for each in results if isinstance(each, str)] == []
    assert faults_in(*results, like=dense_for_vllm(name, tmp_path)) == {}


def edited(folder, copy, change):
    """A copy in which the tensors that `change` returns are replaced, or removed where they are None."""
    tensors = load_file(shutil.copytree(folder, copy) / "model.safetensors")
    tensors = {name: each.clone() for name, each in (tensors | change(tensors)).items() if each is not None}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("qwen3", "model.layers.1.self_attn.k_proj.weight"),
        ("qwen3-moe", "model.layers.1.mlp.experts.2.up_proj.weight"),
        ("granite-moe", "model.layers.1.block_sparse_moe.output_linear.weight"),
        ("gemma4-moe", "model.language_model.layers.1.experts.down_proj"),
    ],
)
def test_the_remedy_for_a_weight_that_cannot_be_quantized_loads(name, weight, faults_in, tmp_path):
    source = edited(tiny_folder(name), tmp_path / "source", lambda each: {weight: each[weight].sign() * 2.0**127})
    schemes = "fp8_deepseek", "nvfp4a16"
    for scheme in schemes:
        follow("--keep", "convert", source, tmp_path / scheme, "--quantize", scheme, *FOR_VLLM)
    assert faults_in(*(tmp_path / scheme for scheme in schemes), like=source) == {}


def test_the_check_finds_each_kind_of_fault(faults_in, tmp_path):
    source, mlp, experts = tiny_folder("deepseek-v3"), "model.layers.0.mlp", "model.layers.1.mlp.experts"
    weightcast.convert(source, good := tmp_path / "good", quantize="fp8")
    gate, up, scale = f"{experts}.1.gate_proj.weight", f"{experts}.1.up_proj.weight", f"{mlp}.up_proj.weight_scale"
    changes = {
        "half": lambda tensors: {scale: None},
        "swapped": lambda tensors: {gate: tensors[up], up: tensors[gate]},
        "unscaled": lambda tensors: {scale: torch.ones_like(tensors[scale])},
        "cast": lambda tensors: {up: tensors[up].bfloat16()},
        "further": lambda tensors: {f"{mlp}.down_proj.bias": torch.ones(128)},
    }
    folders = [edited(good, tmp_path / name, change) for name, change in changes.items()]
    assert faults_in(good, *folders, like=source) == {
        "half": ["unfilled model.layers.N.mlp.gate_up_proj.weight_scale"],
        "swapped": ["differs model.layers.N.mlp.experts.routed_experts.w13_weight"],
        "unscaled": ["differs model.layers.N.mlp.gate_up_proj.weight"],
        "cast": ["cast model.layers.N.mlp.experts.N.up_proj.weight"],
        "further": ["ignored model.layers.N.mlp.down_proj.bias"],
    }


@pytest.mark.parametrize("name", NOT_BUILT)
def test_the_families_that_are_left_out_do_not_load_as_transformers_saves_them(name, vllm_faults):
    assert "Error at " in vllm_faults(folder := tiny_folder(name))[folder][0]


def assert_same_in_transformers(name, folder, model):
    torch.testing.assert_close(loaded(name, folder, "auto").state_dict(), model.state_dict(), rtol=0, atol=0)


# transformers gives Kimi K2.5 a class that vLLM doesn't know. weightcast has no family for the other.
@pytest.mark.parametrize("name", [each for each in FAMILIES if each not in ("kimi-k2.5", "glm5-next")])
def test_a_dense_model_loads_in_both_however_transformers_saved_it(name, faults_in, tmp_path):
    """With `save_original_format` off, the names are those in memory, as FSDP and ZeRO save them."""
    model, sources = loaded(name, dtype="auto"), [tiny_folder(name), tmp_path / "in-memory"]
    model.save_pretrained(sources[1], save_original_format=False)
    for source, output in zip(sources, outputs := [tmp_path / "first", tmp_path / "second"], strict=True):
        succeed("convert", source, output, *QUICKLY)
        if contents(output) != contents(source):
            assert_same_in_transformers(name, output, model)
            succeed("diff", source, output)
    assert faults_in(*outputs, like=outputs[0]) == {}


ROUTING = "scoring_func", "topk_method"
# What the catalogue gives each family for vLLM's sake, and a config that transformers made from its defaults lacks.
MAKERS_FIELDS = {
    **dict.fromkeys(("deepseek-v3", "deepseek-v3.2", "glm5", "kimi-k2.5"), ROUTING),
    "kimi-linear": ("linear_attn_config", "first_k_dense_replace", "mla_use_nope"),
    "lfm2": ("block_dim", "conv_dim"),
    "minimax-m2": ("rotary_dim", "scoring_func", "use_routing_bias"),
}


@pytest.mark.parametrize("name", MAKERS_FIELDS)
def test_the_fields_that_only_vllm_needs_are_written(name, faults_in, tmp_path):
    source, config = shutil.copytree(tiny_folder(name), tmp_path / "source"), config_in(tiny_folder(name))
    for field in MAKERS_FIELDS[name]:
        del config.get("text_config", config)[field]
    config["architectures"] = [type(loaded(name)).__name__]
    (source / "config.json").write_text(json.dumps(config))
    succeed("convert", source, output := tmp_path / "out", *QUICKLY)
    assert config_in(output) == config_in(tiny_folder(name))
    succeed("convert", source, small := tmp_path / "small", *QUICKLY, "--quantize", "fp8")
    assert faults_in(small, like=output) == {}


def test_kimi_k2_5_gets_its_published_names_back(tmp_path):
    assert_same_in_transformers("kimi-k2.5", dense_for_vllm("kimi-k2.5", tmp_path), loaded("kimi-k2.5", dtype="auto"))


def with_adapter(model, folder, **targets):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **targets))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


ALWAYS_TIED = ("cohere2", "gemma2", "gemma3n-text", "lfm2", "lfm2-moe")
TIED = "qwen3", "gemma3", "gemma3-text", "gemma4-e", "gemma4-unified", "gpt2", "lfm3", "ministral3", "smollm3"


@pytest.mark.parametrize("name", [*TIED, *ALWAYS_TIED, "bloom", "cohere", "cohere2_moe"])
def test_a_head_is_untied_only_where_vllm_uses_it(name, faults_in, tmp_path):
    source, adapter, output = tmp_path / "source", tmp_path / "adapter", tmp_path / "output"
    model = loaded(name) if name in CATALOGUE else tiny_model(name, {"hidden_size": 128})
    model.save_pretrained(source)
    with_adapter(model, adapter, target_modules=["lm_head"])
    arguments = "convert", source, output, "--adapter", adapter, "--dtype", "bf16"
    if name in TIED:
        succeed(*arguments)
        assert faults_in(output, like=None) == {}
    else:
        assert "a head of its own" in refusal(*arguments, *FOR_VLLM)
        follow("--runtime", *arguments)
        assert "lm_head" in faults_in(output, like=None)["output"][0]
    assert config_in(output)["tie_word_embeddings"] is False


def test_gpt_oss_goes_back_to_mxfp4_after_a_merge(faults_in, tmp_path):
    packed, adapter, merged, dense = (tmp_path / name for name in ("packed", "adapter", "merged", "dense"))
    follow("--quantize", "convert", tiny_folder("gpt-oss"), packed, "--quantize", "w4a16")

    def decoded(folder):
        options = {"quantization_config": Mxfp4Config(dequantize=True), "output_loading_info": True}
        model, loading = AutoModelForCausalLM.from_pretrained(folder, **options)
        assert not any(loading.values()), loading
        return model

    stacks = [f"1.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    adapted = with_adapter(decoded(packed), adapter, target_modules=["q_proj"], target_parameters=stacks)
    succeed("convert", packed, merged, "--adapter", adapter)
    succeed("diff", packed, merged, "--adapter", adapter)
    found = decoded(merged).state_dict()
    for name, expected in adapted.merge_and_unload().state_dict().items():
        bound = 0.14 if name.endswith(tuple(stacks)) else 0.005
        assert (found[name] - expected).norm() <= bound * expected.norm(), name
    succeed("convert", packed, dense, "--adapter", adapter, "--dequantize")
    assert faults_in(merged, like=dense) == {}
