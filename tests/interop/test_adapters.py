"""Adapters that peft has made are merged, and judged by peft's own merge and by the unmerged model's logits."""

import json
from typing import NamedTuple

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import weightcast

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | {"num_key_value_heads": 2}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = torch.arange(3, 50)[None]


def llama(**changes):
    return transformers.LlamaForCausalLM, transformers.LlamaConfig(**DECODER | changes)


def gpt2():
    return transformers.GPT2LMHeadModel, transformers.GPT2Config(**SMALL)


def mixtral(**changes):
    return transformers.MixtralForCausalLM, transformers.MixtralConfig(**DECODER | changes, num_local_experts=3)


def qwen_moe():
    config = transformers.Qwen3MoeConfig(**DECODER, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=24)
    return transformers.Qwen3MoeForCausalLM, config


def gpt_oss():
    """Its down_proj is square, as in the real models."""
    config = transformers.GptOssConfig(**DECODER | {"intermediate_size": 32}, num_local_experts=4, head_dim=16)
    return transformers.GptOssForCausalLM, config


def bert():
    return transformers.BertForMaskedLM, transformers.BertConfig(**SMALL)


def bart():
    sizes = {
        f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    return transformers.BartForConditionalGeneration, transformers.BartConfig(vocab_size=50, d_model=32, **sizes)


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama()[1], image_token_index=2)
    return transformers.LlavaForConditionalGeneration, config


def tied():
    return llama(tie_word_embeddings=True)


class Kind(NamedTuple):
    model: object
    options: dict
    # The size of the vocabulary during training.
    resized: int | None = None
    # Whether the adapter pulls a tie apart. Then only the logits count, since peft's merge may change both sides.
    untied: bool = False
    trained_as: type | None = None


Q = {"target_modules": ["q_proj"]}
KINDS = {
    "linear": Kind(llama, {"target_modules": "all-linear"}),
    "patterns": Kind(
        llama,
        {
            "target_modules": "all-linear",
            "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 7},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 3, "v_proj": 11},
        },
    ),
    "rslora": Kind(llama, {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 9}}),
    "dora": Kind(llama, {"target_modules": "all-linear", "use_dora": True}),
    "conv1d": Kind(gpt2, {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
    "conv1d-dora": Kind(gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d-square-and-linear": Kind(gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}, untied=True),
    "embedding": Kind(llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding-dora": Kind(llama, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "biases": Kind(lambda: llama(attention_bias=True), Q | {"bias": "all"}),
    "lora-bias": Kind(lambda: llama(attention_bias=True), Q | {"lora_bias": True}),
    "modules-to-save": Kind(llama, Q | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "classifier": Kind(tied, Q | {"task_type": "SEQ_CLS"}, trained_as=transformers.LlamaForSequenceClassification),
    "bert-classifier": Kind(
        bert,
        {"target_modules": ["query", "word_embeddings"], "task_type": "TOKEN_CLS"},
        trained_as=transformers.BertForTokenClassification,
    ),
    "tokens": Kind(llama, Q | {"trainable_token_indices": [7, 3]}),
    "tokens-by-layer": Kind(llama, Q | {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [9]}}),
    "resized": Kind(llama, Q, resized=54),
    "experts-one-by-one": Kind(mixtral, {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"]}),
    "experts-by-old-names": Kind(mixtral, {"target_modules": ["w1", "w3", "w2"]}),
    "experts-square": Kind(
        lambda: mixtral(intermediate_size=32), {"target_modules": [], "target_parameters": EXPERTS[1:]}
    ),
    "experts-qwen": Kind(qwen_moe, {"target_modules": [], "target_parameters": EXPERTS[::-1]}),
    "experts-stacked": Kind(
        gpt_oss, {"target_modules": [], "target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}}
    ),
    "experts-stacked-square": Kind(gpt_oss, {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "renamed-on-loading": Kind(llava, {"target_modules": ["q_proj", "linear_1", "lm_head"]}),
    "tied-embedding": Kind(tied, {"target_modules": ["embed_tokens"]}, untied=True),
    "tied-head": Kind(tied, {"target_modules": ["lm_head"]}, untied=True),
    "tied-ensured": Kind(tied, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, untied=True),
    "tied-saved-head": Kind(tied, Q | {"modules_to_save": ["lm_head"]}, untied=True),
    "tied-saved-embedding": Kind(tied, Q | {"modules_to_save": ["embed_tokens"]}, resized=54, untied=True),
    "tied-saved-ensured": Kind(tied, Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-tokens": Kind(tied, Q | {"trainable_token_indices": [7, 3]}),
    "tied-tokens-resized": Kind(tied, Q | {"trainable_token_indices": [52, 3]}, resized=54),
    "tied-tokens-by-layer": Kind(
        tied, Q | {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [9]}}, untied=True
    ),
    "tied-resized": Kind(tied, Q, resized=54),
    "tied-resized-head": Kind(tied, {"target_modules": ["lm_head"]}, resized=54, untied=True),
    "tied-bert": Kind(bert, {"target_modules": ["word_embeddings"]}, untied=True),
    "tied-bert-resized": Kind(bert, {"target_modules": ["value"]}, resized=54),
    "tied-bart": Kind(bart, {"target_modules": ["lm_head", "q_proj"]}, untied=True),
}


def shaken(model, spread=0.05):
    """New adapters and biases are zero, which would hide most mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * spread
    return model.eval()


def trained(kind, folder, dtype):
    """Save a base and its adapter, and return the unmerged model."""
    torch.manual_seed(0)
    model_class, config = kind.model()
    shaken(model_class(config)).to(dtype).save_pretrained(folder / "base")
    labels = {"num_labels": 3} if kind.trained_as else {}
    base = (kind.trained_as or model_class).from_pretrained(folder / "base", **labels)
    if kind.resized:
        base.resize_token_embeddings(kind.resized, mean_resizing=False)
    model = shaken(get_peft_model(base, LoraConfig(r=4, lora_alpha=6, **kind.options)))
    model.save_pretrained(folder / "adapter")
    return model


def merged(folder, model_class):
    weightcast.convert(folder / "base", folder / "merged", adapter=folder / "adapter")
    model, loading = model_class.from_pretrained(folder / "merged", output_loading_info=True)
    assert not loading["missing_keys"]
    return model.eval()


def units_apart(ours, theirs):
    """The largest distance between two tensors of 16-bit floats, in units of the last place."""
    bits = [tensor.contiguous().view(torch.int16).int() for tensor in (ours, theirs)]
    first, second = (torch.where(each < 0, -(each & 0x7FFF), each) for each in bits)
    return (first - second).abs().max().item()


def assert_within_one_unit(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert {name: each.dtype for name, each in ours.items()} == {name: each.dtype for name, each in theirs.items()}
    assert [name for name in ours if units_apart(ours[name], theirs[name]) > 1] == []


@pytest.mark.parametrize("name", KINDS)
def test_the_merged_folder_gives_the_unmerged_logits(tmp_path, name):
    model = trained(kind := KINDS[name], tmp_path, torch.float32)
    ours = merged(tmp_path, type(model.get_base_model()))
    with torch.no_grad():
        expected = model(input_ids=TOKENS).logits
        torch.testing.assert_close(ours(input_ids=TOKENS).logits, expected, atol=1e-5, rtol=1e-4)
        with model.disable_adapter():
            assert (model(input_ids=TOKENS).logits - expected).abs().max() > 1e-3
    configs = [json.loads((tmp_path / each / "config.json").read_text()) for each in ("base", "merged")]
    assert configs[1].get("tie_word_embeddings") == (not kind.untied and configs[0].get("tie_word_embeddings"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if not kind.untied])
def test_the_weights_are_within_one_unit_of_pefts(tmp_path, name, dtype):
    model = trained(KINDS[name], tmp_path, dtype)
    ours = merged(tmp_path, type(model.get_base_model()))
    assert_within_one_unit(ours.state_dict(), model.merge_and_unload().state_dict())


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.plane, self.point = nn.Conv1d(3, 5, 4), nn.Conv2d(3, 6, (3, 2)), nn.Conv2d(7, 7, 1)
        self.space, self.square = nn.Conv3d(2, 4, 3), Conv1D(6, 6)
        self.attention = nn.MultiheadAttention(8, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["line", "plane", "point", "space", "square"]},
        {"target_modules": ["line", "plane", "point", "space", "square"], "use_dora": True},
        {"target_modules": ["line", "plane"], "lora_bias": True},
        {"target_modules": ["attention"]},
    ],
)
@pytest.mark.parametrize("safe", [True, False])
def test_convolutions_and_attention_in_a_plain_module(tmp_path, options, safe):
    torch.manual_seed(0)
    base = shaken(Layers()).bfloat16()
    torch.save(base.state_dict(), tmp_path / "base.pt")
    model = shaken(get_peft_model(base, LoraConfig(r=3, lora_alpha=5, **options)))
    model.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    weightcast.convert(tmp_path / "base.pt", tmp_path / "out.safetensors", adapter=tmp_path / "adapter")
    assert_within_one_unit(load_file(tmp_path / "out.safetensors"), model.merge_and_unload().state_dict())


def test_a_grouped_convolution_is_refused_by_name(tmp_path):
    base = nn.Sequential(nn.Conv2d(4, 6, 3, groups=2))
    save_file(base.state_dict(), tmp_path / "base.safetensors")
    get_peft_model(base, LoraConfig(r=4, target_modules=["0"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(weightcast.UnsupportedError, match="grouped convolution"):
        weightcast.convert(tmp_path / "base.safetensors", tmp_path / "out.zt", adapter=tmp_path / "adapter")


def test_a_second_adapter_is_merged_into_the_result_of_the_first(tmp_path):
    first = trained(KINDS["linear"], tmp_path, torch.float32).merge_and_unload()
    second = shaken(get_peft_model(first, LoraConfig(r=2, target_modules="all-linear", use_dora=True)))
    second.save_pretrained(tmp_path / "second")
    weightcast.convert(tmp_path / "base", tmp_path / "merged", adapter=[tmp_path / "adapter", tmp_path / "second"])
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(ours(TOKENS).logits, second(input_ids=TOKENS).logits, atol=1e-5, rtol=1e-4)


def test_a_real_model_with_new_tokens(tmp_path, hub_folder):
    """Its config does not mention the tie, and it has Conv1D layers."""
    torch.manual_seed(0)
    source = hub_folder("distilbert/distilgpt2")
    base, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<tool>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = shaken(get_peft_model(base, LoraConfig(target_modules=["c_attn", "c_proj", "wte"])), 0.02)
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    report = weightcast.convert(source, tmp_path / "merged", adapter=tmp_path / "adapter", fsync=False)
    assert report.warnings == ()
    tokens = AutoTokenizer.from_pretrained(tmp_path / "merged")("Call the <tool> now", return_tensors="pt").input_ids
    assert 50257 in tokens
    with torch.no_grad():
        ours = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(tokens).logits
        torch.testing.assert_close(ours, model(input_ids=tokens).logits, atol=1e-3, rtol=1e-4)


def test_an_adapter_alone_is_converted_and_still_loads(tmp_path):
    model = trained(KINDS["linear"], tmp_path, torch.float32)
    weightcast.convert(tmp_path / "adapter", tmp_path / "converted", to="pytorch")
    again = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "converted")
    assert torch.equal(again(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)


def test_an_average_equals_torchs_sum_in_f32(tmp_path):
    torch.manual_seed(0)
    model_class, config = tied()
    models = [shaken(model_class(config)).bfloat16() for _ in range(3)]
    models[0].save_pretrained(tmp_path / "first")
    models[1].save_pretrained(tmp_path / "second", max_shard_size="10KB")
    torch.save({"state_dict": models[2].state_dict(), "epoch": 3}, tmp_path / "third.ckpt")
    weightcast.convert(tmp_path / "first", tmp_path / "mean", average=[tmp_path / "second", tmp_path / "third.ckpt"])
    states = [model.state_dict() for model in models]
    expected = {name: (sum(state[name].float() for state in states) / 3).bfloat16() for name in states[0]}
    torch.testing.assert_close(model_class.from_pretrained(tmp_path / "mean").state_dict(), expected, atol=0, rtol=0)
