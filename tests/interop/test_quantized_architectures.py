"""Holds the choice of layers, which goes by the names in a file, to the modules that transformers builds.

Models are built without data. A sample of types runs by default. After an upgrade of transformers, set
WEIGHTCAST_ALL_ARCHITECTURES=1 to try every type that generates or fills in text, which takes a few minutes. A type that
fails belongs in a list of support/transformers_table.py, unless the rules for names can be taught it.
"""

import math
import os
import re

import pytest
import torch
import transformers
from compressed_tensors.utils.match import is_match
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.models.auto import modeling_auto

import weightcast
from support.plain_files import raw_safetensors
from weightcast.families.model_types import facts_of, types_in
from weightcast.planning.plan import parse_options, plan

CLASSES = {
    **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
SAMPLE = "bert deepseek_v3 exaone falcon gemma3 gpt_oss jamba phimoe qwen2_5_vl qwen3_5_moe t5gemma whisper"
TYPES = sorted(CLASSES) if os.environ.get("WEIGHTCAST_ALL_ARCHITECTURES") else SAMPLE.split()
MOST = {"num_hidden_layers": 8, "depth": 8, "num_experts": 4, "n_routed_experts": 4, "num_local_experts": 4}


def built(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    for section in (
        config,
        *(each for each in vars(config).values() if isinstance(each, transformers.PreTrainedConfig)),
    ):
        vars(section).update(
            {key: min(value, MOST[key]) for key, value in vars(section).items() if key in MOST and type(value) is int}
        )
    with torch.device("meta"):
        return getattr(transformers, CLASSES[model_type])._from_config(config)


def save_without_data(model, folder):
    untied = {name: each for name, each in model.state_dict().items() if name not in model.all_tied_weights_keys}
    header, size = {}, 0
    for name, tensor in revert_weight_conversion(model, untied).items():
        start, size = size, size + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, size]}
    file = raw_safetensors(folder / "model.safetensors", header)
    os.truncate(file, file.stat().st_size + size)
    (folder / "config.json").write_text(model.config.to_json_string(use_diff=False))


def planned(folder, keep=()):
    try:
        with plan(parse_options(folder, f"{folder}-out", {"quantize": "fp8", "keep": keep})) as made:
            return made.models[0]
    except weightcast.UnsupportedError as error:
        if "stacked experts" in error.cause and not keep:
            return planned(folder, re.findall("--keep '(.*?)'", error.remedy))
        raise


def renaming_of(model):
    """Gives a file's name the name of its parameter, and the pattern of the converter that takes it, if any."""
    steps, state = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [each for each in steps if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    return lambda name: rename_source_key(name, renamings, converters, model.base_model_prefix, state)


def can_do_without(model, weights):
    """A packed layer has no `weight`, and loading fails if the model's own initialisation asks for one."""
    for name, _ in weights:
        del model.get_submodule(name.removesuffix(".weight")).weight
    try:
        model.initialize_weights()
    except AttributeError:
        return False
    return True


@pytest.mark.parametrize("model_type", TYPES)
def test_the_quantized_weights_are_exactly_the_linear_modules_that_are_not_ignored(tmp_path, model_type):
    is_sampled = model_type in SAMPLE.split()
    try:
        save_without_data(model := built(model_type), tmp_path)
    except Exception:
        if is_sampled:
            raise
        pytest.skip("transformers can't build it from its default config")
    try:
        result = planned(tmp_path)
    except weightcast.UnsupportedError as error:
        assert not is_sampled
        pytest.skip(f"refused: {error.cause[:30]}")
    renamed = map(
        renaming_of(model),
        (name for name, each in result.tensors.items() if each.marks.scheme and name.endswith(".weight")),
    )
    quantized = {(name, converter) for name, converter in renamed if not (converter and ".experts." in name)}
    ignore = result.config["quantization_config"]["ignore"]
    expected = {
        (f"{name}.weight", None) for name, each in model.named_modules() if is_match(name, each, "Linear", ignore)
    }
    assert quantized == expected
    assert can_do_without(model, quantized) != any(facts_of(name).is_unpackable for name in types_in(result.config))
