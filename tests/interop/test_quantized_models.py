"""transformers loads and runs what --quantize writes, and derives the same dense weights as --dequantize."""

import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, CompressedTensorsConfig

import weightcast
from support.quantizing import SCHEMES, SCHEMES_FOR_EXPERTS, llama, save_model, scheme_in
from support.references import torch_described

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

SMALL = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 64}
TOKENS = {"input_ids": torch.arange(3, 23)[None]}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Loading takes thousands of small steps, which torch's threads make ten times slower on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def saved(folder, config, kind=AutoModelForCausalLM, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    kind.from_config(config, dtype=dtype).save_pretrained(folder, **options)
    return folder


def loaded(folder, kind, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert {key: names for key, names in report.items() if names} == {}
    return model


def logits(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits.float()


def assert_it_loads_and_runs(source, scratch, scheme, kind=AutoModelForCausalLM, inputs=TOKENS, **options):
    """Returns the logits."""
    weightcast.convert(source, scratch / "quantized", quantize=scheme, **options)
    weightcast.convert(scratch / "quantized", scratch / "dense", dequantize=True)
    ours, theirs = loaded(scratch / "dense", kind), loaded(scratch / "quantized", kind)
    expected, found = logits(ours, inputs), logits(theirs, inputs)
    # Only a scheme that also rounds the layers' inputs may differ.
    rounds_inputs = scheme in ("fp8_dynamic", "fp8_block", "w8a8")
    assert (found - expected).norm() <= (0.3 * expected.norm() if rounds_inputs else 0)
    # On a CPU, transformers makes DeepSeek's layout dense without being asked.
    if scheme != "fp8_deepseek":
        theirs = loaded(scratch / "quantized", kind, quantization_config=CompressedTensorsConfig(dequantize=True))
    expected_weights, found_weights = ours.state_dict(), theirs.state_dict()
    assert found_weights.keys() == expected_weights.keys()
    assert [name for name, weight in expected_weights.items() if not torch.equal(found_weights[name], weight)] == []
    shutil.rmtree(scratch / "quantized")
    shutil.rmtree(scratch / "dense")
    return found


# Blocks of 128 don't divide its rows of 576.
@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme not in ("fp8_block", "fp8_deepseek")])
def test_a_real_model_still_answers(hub_folder, tmp_path, scheme):
    source = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(source)
    inputs = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")
    group_size = 64 if scheme in ("w8a16", "w4a16", "w4a16_asym") else None
    found = assert_it_loads_and_runs(source, tmp_path, scheme, inputs=inputs, group_size=group_size)
    assert tokenizer.decode(found[0, -1].argmax()) == " Friday"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sharded_model_with_a_kept_layer(tmp_path, scheme):
    source = saved(tmp_path / "source", transformers.LlamaConfig(**GROUPED), max_shard_size="400kB")
    assert_it_loads_and_runs(source, tmp_path, scheme, keep="*.1.mlp.down_proj.*", max_shard_size="200kB")


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_deepseek", "w8a8", "w4a16_asym"])
def test_an_f16_model_whose_rows_end_in_a_partial_block(tmp_path, scheme):
    config = transformers.LlamaConfig(**GROUPED | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 48})
    assert_it_loads_and_runs(saved(tmp_path / "source", config, dtype=torch.float16), tmp_path, scheme)


def mixture(folder, **options):
    experts = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts": 4}
    return saved(folder, transformers.Qwen2MoeConfig(**GROUPED, **experts, num_experts_per_tok=2), **options)


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES_FOR_EXPERTS)
def test_a_mixture_of_experts(tmp_path, scheme, is_stacked):
    assert_it_loads_and_runs(mixture(tmp_path / "source", save_original_format=not is_stacked), tmp_path, scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_mixture_whose_stacked_experts_are_kept(tmp_path, scheme):
    source = mixture(tmp_path / "source", save_original_format=False)
    assert_it_loads_and_runs(source, tmp_path, scheme, keep="*.experts.*")


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_block", "fp8_deepseek"])
def test_a_mixture_whose_single_experts_are_kept(tmp_path, scheme):
    assert_it_loads_and_runs(mixture(tmp_path / "source"), tmp_path, scheme, keep="*.experts.*")


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_deepseek", "w4a16"])
@pytest.mark.parametrize("model_type", ["mixtral", "phi3", "gpt_neox", "starcoder2"])
def test_other_names_for_the_layers(tmp_path, model_type, scheme):
    sizes = SMALL if model_type == "gpt_neox" else GROUPED
    config = transformers.AutoConfig.for_model(model_type, **sizes, pad_token_id=0)
    assert_it_loads_and_runs(saved(tmp_path / "source", config), tmp_path, scheme)


def test_a_type_that_cannot_be_packed_takes_fp8(tmp_path):
    config = transformers.FalconConfig(**SMALL, multi_query=False)
    assert_it_loads_and_runs(saved(tmp_path / "source", config), tmp_path, "fp8_dynamic")


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_deepseek", "w4a16"])
def test_a_multimodal_model_whose_modules_are_renamed_on_loading(tmp_path, scheme):
    text = transformers.LlamaConfig(**GROUPED, tie_word_embeddings=True)
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=28, patch_size=14)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=63)
    source = saved(tmp_path / "source", config, AutoModelForImageTextToText)
    inputs = {"input_ids": torch.tensor([[1, 63, 63, 63, 63, 5]]), "pixel_values": torch.ones(1, 3, 28, 28).bfloat16()}
    assert_it_loads_and_runs(source, tmp_path, scheme, AutoModelForImageTextToText, inputs, keep="*.0.mlp.down_proj.*")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("scheme", "group_size"),
    [*((scheme, None) for scheme in SCHEMES if scheme != "fp8_deepseek"), ("w8a16", 32), ("w4a16_asym", 16)],
)
def test_the_tensors_are_those_that_compressed_tensors_makes(tmp_path, scheme, group_size, dtype):
    source, layer = save_model(tmp_path / "source", llama(dtype)), "model.layers.0.mlp.down_proj."
    weightcast.convert(source, tmp_path / "out", quantize=scheme, group_size=group_size)
    [group] = QuantizationConfig.model_validate(scheme_in(tmp_path / "out")).config_groups.values()
    weight = load_file(source / "model.safetensors")[layer + "weight"]
    height, width = group.weights.block_structure or (1, group.weights.group_size or weight.shape[1])
    blocks = weight.reshape(len(weight) // height, height, -1, width)
    state = {"weight": weight}
    if scheme == "nvfp4a16":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
    state["weight_scale"], zeros = calculate_qparams(*extremes, group.weights, state.get("weight_global_scale"))
    if not group.weights.symmetric:
        state["weight_zero_point"] = zeros
    expected = BaseCompressor.get_value_from_registry(group.format).compress(state, group)
    written = load_file(tmp_path / "out" / "model.safetensors")
    found = {name.removeprefix(layer): tensor for name, tensor in written.items() if name.startswith(layer)}
    assert torch_described(found) == torch_described(expected)
