"""The ecosystem's file names. Weights are told by name, since training state has the same suffixes."""

import re
from typing import NamedTuple

# In order of preference.
SUFFIXES = (".safetensors", ".zt", ".bin")
STEMS = ("model", "diffusion_pytorch_model", "pytorch_model", "adapter_model")
DISTRIBUTED_ENTRY = ".metadata"
# Added to the name of a jobs file, which may well lie in a model's folder.
STATE_SUFFIX = ".weightcast-state"
ADAPTER_STEM = "adapter_model"
PIPELINE_ENTRY = "model_index.json"

_SUFFIX = r"(?P<suffix>\.(?:safetensors|zt|bin))"
_VARIANT = r"(?:\.(?P<variant>[^./]+?))?"
_KNOWN_STEM = f"(?P<stem>{'|'.join(STEMS)})"
_INDEX = re.compile(rf"(?P<stem>[^/]+?){_SUFFIX}\.index{_VARIANT}\.json")
_OLD_INDEX = re.compile(rf"{_KNOWN_STEM}{_SUFFIX}{_VARIANT}\.index\.json")
_SINGLE = re.compile(rf"{_KNOWN_STEM}{_VARIANT}(?<!\d{{5}}){_SUFFIX}")
_SHARD = re.compile(rf"{_KNOWN_STEM}{_VARIANT}-\d+-of-\d+(?:\.[^./]+)?{_SUFFIX}")

_TRAINING_STATE = re.compile(
    r"(^|/)(checkpoint-\d+|global_step\d+)/"
    r"|(^|/)(training_args\.bin|trainer_state\.json|(optimizer|scheduler|scaler|sampler|rng_state|random_states)"
    r"(_\d+)?\.(pt|pth|bin|pkl|safetensors))$"
)
_OTHER_FRAMEWORKS = re.compile(
    r"(^|/)(tf_model|flax_model|rust_model|diffusion_flax_model|openvino_model|consolidated|pytorch_model_fsdp)"
    r"[^/]*\.(h5|msgpack|ot|xml|bin|pth|safetensors|index\.json)$"
    r"|\.(onnx|onnx_data|onnx\.data|gguf|tflite|mlmodel|distcp)$|\.(mlpackage|mlmodelc)/"
)
_CHECKPOINT_SUFFIX = re.compile(r"\.(safetensors|sft|zt|pt|pth|ckpt|bin)$")


class WeightsName(NamedTuple):
    """The entry file of one set of weights."""

    file: str
    stem: str
    suffix: str
    variant: str | None
    is_index: bool


def parse_entry(file: str) -> WeightsName | None:
    match = _INDEX.fullmatch(file) or _OLD_INDEX.fullmatch(file) or _SINGLE.fullmatch(file)
    return match and WeightsName(file, match["stem"], match["suffix"], match["variant"], match.re is not _SINGLE)


def is_training_state(path: str) -> bool:
    return bool(_TRAINING_STATE.search(path))


def is_weights(path: str) -> bool:
    """Weights under a name that some loader looks for, in any framework's format."""
    file = path.rpartition("/")[2]
    return bool(parse_entry(file) or _SHARD.fullmatch(file) or _OTHER_FRAMEWORKS.search(path))


def has_checkpoint_suffix(path: str) -> bool:
    return bool(_CHECKPOINT_SUFFIX.search(path))


def could_be_ours(file: str, own: str) -> bool:
    """Whether a conversion with other options could have written weights under this name."""
    choices = "|".join(re.escape(stem) for stem in {output_stem(own, suffix) for suffix in SUFFIXES})
    return bool(re.fullmatch(rf"({choices})({_SUFFIX}(\.index\.json)?|-\d+-of-\d+\.(safetensors|zt|bin))", file))


def output_stem(source_stem: str, suffix: str) -> str:
    """transformers looks for `pytorch_model.bin` but for `model.safetensors`. Other loaders keep one stem."""
    if source_stem in ("model", "pytorch_model"):
        return "pytorch_model" if suffix == ".bin" else "model"
    return source_stem


def shard_names(stem: str, suffix: str, count: int) -> list[str]:
    if count == 1:
        return [stem + suffix]
    return [f"{stem}-{number:05}-of-{count:05}{suffix}" for number in range(1, count + 1)]


def index_name(stem: str, suffix: str) -> str:
    return f"{stem}{suffix}.index.json"


def is_shard(file: str) -> bool:
    return bool(_SHARD.fullmatch(file))
