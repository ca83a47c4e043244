"""kept_in_f32.toml agrees with the installed transformers: in its lists, and in the tensors that they select."""

import importlib
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.core_model_loading import build_glob_alternation, revert_weight_conversion

import weightcast
from weightcast import DType
from weightcast.transforms.kept_in_f32 import KeptInF32, families

# The default configs of these can't build a model.
UNBUILDABLE = {"dots1", "deepseek_ocr2", "deepseek_ocr2_text"}


@cache
def classes_by_type():
    """Importing every model takes long, so this takes only those whose source sets a list."""
    found = {}
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        if re.search(r"_keep_in_fp32_modules(_strict)? ?[:=.]", path.read_text()):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            for each in vars(module).values():
                is_model = isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
                if is_model and each.__module__ == module.__name__ and each.config_class:
                    found.setdefault(each.config_class.model_type, []).append(each)
    return found


def declared(model_type, attribute):
    """A sub-config of a fixed class may be saved without its type, so its list counts as its parent's."""
    classes = classes_by_type().get(model_type, [])
    own = {pattern for each in classes for pattern in getattr(each, attribute) or ()}
    inner = {
        getattr(config, "model_type", None) for each in classes for config in each.config_class.sub_configs.values()
    }
    return own.union(*(declared(each, attribute) for each in inner - {model_type}))


@pytest.mark.parametrize(
    ("field", "attribute"), [("strict", "_keep_in_fp32_modules_strict"), ("f16", "_keep_in_fp32_modules")]
)
def test_the_lists_are_those_of_transformers(field, attribute):
    theirs = {name: patterns for name in classes_by_type() if (patterns := declared(name, attribute))}
    assert {name: set(getattr(each, field)) for name, each in families().items() if getattr(each, field)} == theirs


def whole_model(model_type):
    classes = [each for each in classes_by_type()[model_type] if "PreTrained" not in each.__name__]
    return max(classes, key=lambda each: bool(re.search("ForCausalLM|ForConditionalGen", each.__name__)))


@pytest.mark.parametrize("model_type", sorted(families().keys() - UNBUILDABLE))
def test_names_match_as_they_are_stored(model_type):
    kind = whole_model(model_type)
    with torch.device("meta"):
        model = kind(kind.config_class())
    ours = KeptInF32(model.config.to_dict())
    # Saving splits stacked experts one by one, which is slow, and later layers repeat the first few.
    state = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if not (tensor.ndim == 3 and ".experts." in name) and not re.search(r"\.\d\d+\.", name)
    }
    for dtype in (torch.bfloat16, torch.float16):
        patterns = list(model._get_dtype_plan(dtype))
        kept = set(filter(build_glob_alternation(patterns)[0].search, state)) if patterns else set()
        in_f32 = set(revert_weight_conversion(model, {name: state[name] for name in kept}))
        others = set(revert_weight_conversion(model, {name: state[name] for name in state.keys() - kept}))
        assert {name for name in in_f32 | others if ours.holds_for(name, DType(str(dtype)))} == in_f32
        assert {name for name in state if ours.holds_for(name, DType(str(dtype)))} == kept


def tiny_deepseek():
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 16)
    ranks = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 4)
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    layers = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes, **ranks, **experts, **layers))


def tiny_bert_and_t5():
    """T5's pattern `wo` also matches BERT's `word_embeddings`, since a sub-model's list holds for the whole."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "t5", "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
    config = transformers.InstructBlipConfig(
        vision_config=vision, qformer_config={**vision, "vocab_size": 16}, text_config=text
    )
    return transformers.InstructBlipForConditionalGeneration(config)


@pytest.mark.parametrize("build", [tiny_deepseek, tiny_bert_and_t5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_gives_the_tensors_that_transformers_would_load_and_save(tmp_path, build, dtype):
    model = build()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.copy_(torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)))
    model.save_pretrained(tmp_path / "in")
    type(model).from_pretrained(tmp_path / "in", dtype=dtype).save_pretrained(tmp_path / "theirs")
    weightcast.convert(tmp_path / "in", tmp_path / "ours", dtype=str(dtype))
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
