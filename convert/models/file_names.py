"""The ecosystem's file names. Weights are told by name, since training state has the same suffixes."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from weightcast.formats.registry import formats
from weightcast.formats.registry.record import Format

ADAPTER_STEM, DIFFUSERS_STEM = "adapter_model", "diffusion_pytorch_model"
STEMS = ("model", DIFFUSERS_STEM, "pytorch_model", ADAPTER_STEM)
# The one file that each of these loaders looks for, by format.
MISTRAL_FILES = {"safetensors": "consolidated.safetensors", "pytorch": "consolidated.00.pth"}
OPEN_CLIP_FILES = {"safetensors": "open_clip_model.safetensors", "pytorch": "open_clip_pytorch_model.bin"}
# This is added to the name of a jobs file, which may well lie in a model's folder.
STATE_SUFFIX = ".weightcast-state"
# sentence-transformers lists the parts of a model in this file.
MODULES_NAME = "modules.json"
SUMS_NAME = "SHA256SUMS"
# This is added to the name of a single file.
SUMS_SUFFIX = ".sha256"
OPEN_CLIP_SETTINGS = "open_clip_config.json"
# The files of a tokenizer in transformers' usual forms.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
PIPELINE_ENTRY = "model_index.json"
# A loader finds a model by these too, although `parse_entry` does not know them.
OTHER_ENTRIES = (PIPELINE_ENTRY, *MISTRAL_FILES.values(), *OPEN_CLIP_FILES.values())

# In order of preference.
_FOLDER_FORMATS = [each for each in formats.BUILT_IN if each.folder_suffix and not each.self_contained]
_BUILT_IN_SUFFIXES = tuple(dict.fromkeys(each.folder_suffix for each in _FOLDER_FORMATS))
_CHECKPOINT_SUFFIXES = tuple(suffix for each in _FOLDER_FORMATS for suffix in each.suffixes)
_WEIGHTS_PREFIXES = tuple(stem + separator for stem in STEMS for separator in ".-")

# In these, SUFFIX stands for any of the formats' suffixes.
_VARIANT = r"(?:\.(?P<variant>[^./]+?))?"
_KNOWN_STEM = f"(?P<stem>{'|'.join(STEMS)})"
_INDEX = rf"(?P<stem>[^/]+?)SUFFIX\.index{_VARIANT}\.json"
_OLD_INDEX = rf"{_KNOWN_STEM}SUFFIX{_VARIANT}\.index\.json"
_SINGLE = rf"{_KNOWN_STEM}{_VARIANT}(?<!\d{{5}})SUFFIX"
_SHARD = rf"{_KNOWN_STEM}{_VARIANT}-\d+-of-\d+(?:\.[^./]+)?SUFFIX"

_TRAINING_STATE = (
    r"(^|/)((tmp-)?checkpoint-\d+|(checkpoint|ckpt|epoch|(global_)?step|iter)[_-]?\d+|wandb|mlruns|lightning_logs"
    r"|(best|last|latest)([_-](checkpoint|model))?|checkpoint[_-](best|last|latest))/"
    r"|(^|/)(training_args\.bin|trainer_state\.json|(optimizer|scheduler|scaler|sampler|rng_state|random_states)"
    r"(_\d+)?\.(pt|pth|bin|pkl|safetensors))$"
)
# A conversion stages its output under such a name, and one that is killed leaves it there.
_STAGED = r"\.weightcast-([0-9a-f]{12}|previous|publishing|replacing)"
_OTHER_FRAMEWORKS = (
    r"(^|/)(tf_model|flax_model|rust_model|diffusion_flax_model|openvino_model|consolidated|pytorch_model_fsdp)"
    r"[^/]*\.(h5|msgpack|ot|xml|bin|pth|safetensors|index\.json)$"
    r"|\.(onnx|onnx_data|onnx\.data|gguf|tflite|mlmodel|distcp)$|\.(mlpackage|mlmodelc)/"
)


class WeightsName(NamedTuple):
    """The entry file of one set of weights."""

    file: str
    stem: str
    suffix: str
    variant: str | None
    is_index: bool


def parse_entry(file: str) -> WeightsName | None:
    for suffixes in _suffixes_to_try(file):
        for template in (_INDEX, _OLD_INDEX, _SINGLE) if ".index." in file else (_SINGLE,):
            if match := _compiled(template, suffixes).fullmatch(file):
                return WeightsName(file, match["stem"], match["suffix"], match["variant"], template != _SINGLE)
    return None


def may_be_index(file: str) -> bool:
    """An index may have any name that ends with .json, but not that of a config or of a tokenizer's file."""
    others = ("config.json", "tokenizer.json", "added_tokens.json", "special_tokens_map.json", "vocab.json")
    return file.endswith(".json") and not file.endswith(others)


def is_sums_file(path: str) -> bool:
    return path.endswith(SUMS_SUFFIX) or path.rpartition("/")[2] == SUMS_NAME


def is_training_state(path: str) -> bool:
    """Whether a run has left this file beside the model. Weights there, or in a hidden folder, are no component."""
    in_hidden_folder = "/." in f"/{path}".rpartition("/")[0]
    return in_hidden_folder or is_staged(path) or bool(re.search(_TRAINING_STATE, path))


def is_staged(path: str) -> bool:
    return ".weightcast-" in path and bool(re.search(_STAGED, path))


def is_weights(path: str) -> bool:
    """Weights under a name that some loader looks for, in any framework's format."""
    file = path.rpartition("/")[2]
    return bool(parse_entry(file) or is_shard(file) or re.search(_OTHER_FRAMEWORKS, path))


def has_checkpoint_suffix(path: str) -> bool:
    return path.endswith(_CHECKPOINT_SUFFIXES)


def is_named(file: str, stem: str, suffix: str, variant: str | None) -> bool:
    """Whether this is the one file, a shard or the index of such weights."""
    stem, suffix, mark = map(re.escape, (stem, suffix, _mark(variant)))
    return bool(re.fullmatch(rf"{stem}({mark}(-\d+-of-\d+)?{suffix}|{suffix}\.index{mark}\.json)", file))


def output_stem(source_stem: str, format: Format) -> str:
    """transformers looks for `pytorch_model.bin` but for `model.safetensors`. Other loaders keep one stem."""
    return format.folder_stem if source_stem in ("model", "pytorch_model") else source_stem


def shard_names(stem: str, suffix: str, count: int, variant: str | None = None) -> list[str]:
    stem += _mark(variant)
    if count == 1:
        return [stem + suffix]
    return [f"{stem}-{number:05}-of-{count:05}{suffix}" for number in range(1, count + 1)]


def index_name(stem: str, suffix: str, variant: str | None = None) -> str:
    return f"{stem}{suffix}.index{_mark(variant)}.json"


def _mark(variant: str | None) -> str:
    return "" if variant is None else f".{variant}"


def is_shard(file: str) -> bool:
    return any(_compiled(_SHARD, suffixes).fullmatch(file) for suffixes in _suffixes_to_try(file))


def preference(suffix: str) -> int:
    """Where a folder has the same weights in several formats, the lowest number wins."""
    return (*_BUILT_IN_SUFFIXES, suffix).index(suffix)


def _suffixes_to_try(file: str) -> Iterator[tuple[str, ...]]:
    """The built-in formats' suffixes, then those of plug-ins. Finding plug-ins is slow, so few names get that far."""
    if file.startswith(_WEIGHTS_PREFIXES) or ".index." in file:
        yield _BUILT_IN_SUFFIXES
        if not any(f"{suffix}." in f"{file}." for suffix in _CHECKPOINT_SUFFIXES):
            suffixes = tuple(each.folder_suffix for each in formats.from_plug_ins() if each.reader)
            yield from [suffixes] if suffixes else ()


@cache
def _compiled(template: str, suffixes: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(template.replace("SUFFIX", f"(?P<suffix>{'|'.join(map(re.escape, suffixes))})"))
