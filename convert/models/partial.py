"""Tells whether what was opened is only a piece of a model: by what its Reader found, by its name, or by its shapes."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.reader import EXPORT_REMEDY, Index, Partial
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.dtype import CASTABLE
from weightcast.models.config import CONFIG_NAME, config_in
from weightcast.models.folder_files import file_exists
from weightcast.places import is_url, place_at
from weightcast.places.base import Place

_META_FILE = r"consolidated\.(\d\d)\.(pth|pt|safetensors)"
_DEEPSPEED_LAYER_FILE = r"(layer_\d+-model_\d+-|(layer_\d+_)?expert_\d+_mp_rank_\d+_)model_states\.pt"
# Only the names of these show that the model is split among devices. Each group is a rank's number along one axis.
_RANK_FILE = r"model-rank-(\d+)-part-\d+\.safetensors|model(\d+)-mp\d+\.safetensors"
_MEGATRON_FOLDER = r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?"
_MEGATRON_FILES = ("model_optim_rng.pt", "model_rng.pt", "model_weights.ckpt")
_TENSORRT_FILE = r"rank(\d+)\.safetensors"
_TENSORRT_TENSOR = r"\.layers\.\d+\.(attention\.qkv|mlp\.fc)\.weight$"
_PARAMETER = r"(?:.*[._])?(weight|bias)(_[gv]|_[ih]h_l\d+\w*)?|.*\.(gate_up_proj|down_proj)"
_TENSORRT_REMEDY = "weightcast doesn't join these. Start from the model that this checkpoint was made from."
_META_REMEDY = (
    "Nothing in these files says how they were split, so a command can't join them. Run the script under "
    "\"Meta's ranks as a transformers folder\" in docs/guides/library.md, or use the model's release for transformers."
)


def find_partial(folder: Place, file: str, index: Index, taken: Collection[Tensor]) -> Partial | None:
    """`taken` are those of the index's tensors that the user has asked for."""
    if (partial := index.partial) is not None:
        pieces = {id(tensor.values) for tensor in index.tensors if tensor.name in partial.tensors}
        if not pieces or any(id(tensor.values) in pieces for tensor in taken):
            return partial
    return _by_name(folder, file, index) or _ungathered(taken)


def _by_name(folder: Place, file: str, index: Index) -> Partial | None:
    if file.endswith(".distcp"):
        return Partial("one rank's data file of a distributed checkpoint")
    if file.endswith("model_states.pt") and re.fullmatch(_DEEPSPEED_LAYER_FILE, file):
        return Partial("one layer or expert of a DeepSpeed checkpoint", remedy=EXPORT_REMEDY)
    if _is_split_among_devices(folder, file):
        return Partial("one rank's part of a model that is split among devices", remedy=EXPORT_REMEDY)
    if file.startswith("rank") and _is_tensorrt_rank(folder, file, index):
        return Partial("one rank's part of a TensorRT-LLM checkpoint", remedy=_TENSORRT_REMEDY)
    if not file.startswith("consolidated.") or not (match := re.fullmatch(_META_FILE, file)):
        return None
    what = "one of several files that each hold a slice of the tensors"
    neighbour = f"consolidated.{1 if match[1] == '00' else 0:02}.{match[2]}"
    if file_exists(folder.child(neighbour)):
        return Partial(f"{what}, as does {quoted(neighbour)}", remedy=_META_REMEDY)
    if match[1] != "00" or _has_sliced_embedding(folder, index):
        return Partial(f"{what}, and the others are missing", remedy=_META_REMEDY)
    return None


def _is_split_among_devices(folder: Place, file: str) -> bool:
    """A run on one device uses the same names, so the first rank is a piece only if there is a second."""
    if file in _MEGATRON_FILES:
        above, name = (folder if is_url(folder.path) else place_at(os.path.abspath(folder.path))).split()
        match, inside = re.fullmatch(_MEGATRON_FOLDER, name), f"/{file}"
    elif file.startswith("model") and ("-rank-" in file or "-mp" in file):
        above, name = folder, file
        match, inside = re.fullmatch(_RANK_FILE, name), ""
    else:
        return False
    if match is None:
        return False
    ranks = {match.end(group): int(digits) for group, digits in enumerate(match.groups(), start=1) if digits}
    second_ranks = (f"{name[: end - 1]}1{name[end:]}{inside}" for end in ranks)
    return any(ranks.values()) or any(file_exists(above.child(path)) for path in second_ranks)


def _is_tensorrt_rank(folder: Place, file: str, index: Index) -> bool:
    """The name alone is not enough: a model for one device is `rank0`, and people name a LoRA after its rank."""
    if not (match := re.fullmatch(_TENSORRT_FILE, file)):
        return False
    with suppress(DamagedError):
        config = config_in(folder.child(CONFIG_NAME))
        if config and isinstance(mapping := config.get("mapping"), dict):
            return any(mapping.get(key) not in (None, 1) for key in ("world_size", "tp_size", "pp_size"))
    has_others = int(match[1]) > 0 or file_exists(folder.child("rank1.safetensors"))
    return has_others and any(re.search(_TENSORRT_TENSOR, tensor.name) for tensor in index.tensors)


def _has_sliced_embedding(folder: Place, index: Index) -> bool:
    """Llama 1 and 2 split the embedding's columns, and Llama 3 its rows."""
    shapes = {tensor.name: tensor.shape for tensor in index.tensors}
    embedding, norm = shapes.get("tok_embeddings.weight", ()), shapes.get("norm.weight", ())
    if len(embedding) != 2 or len(norm) != 1:
        return False
    rows = (config_in(folder.child("params.json")) or {}).get("vocab_size")
    return embedding[1] < norm[0] or (type(rows) is int and 2 * embedding[0] <= rows)


def _ungathered(tensors: Collection[Tensor]) -> Partial | None:
    """While a model is sharded, ZeRO-3 and FSDP leave an empty vector in place of each large parameter.

    Whole models have empty tensors too, but few of them, or under names that are not those of parameters.
    """
    if flat := [origin_of(tensor).name for tensor in tensors if tensor.name.endswith("_flat_param")]:
        return Partial(f"FSDP's local state dict, in which {quoted(flat[0])} is a nameless slice", remedy=EXPORT_REMEDY)
    if sum(tensor.shape == (0,) for tensor in tensors) < 2:
        return None
    is_parameter = re.compile(_PARAMETER).fullmatch
    has_matrix = any(len(tensor.shape) > 1 and tensor.size for tensor in tensors)
    floats = [tensor for tensor in tensors if tensor.dtype in CASTABLE]
    # With no matrix left and most of the rest empty, the names don't matter: a model may call its parameters anything.
    is_hollow = not has_matrix and sum(tensor.shape == (0,) for tensor in floats) >= max(5, len(floats) / 2)
    parameters = [tensor for tensor in floats if is_hollow or is_parameter(tensor.name)]
    empty = [origin_of(tensor).name for tensor in parameters if tensor.shape == (0,)]
    is_many = len(empty) >= 5 and 10 * len(empty) >= len(parameters)
    is_most = len(empty) >= 2 and (2 * len(empty) > len(parameters) or not has_matrix)
    if not is_many and not is_most:
        return None
    return Partial(
        f"a state dict that was saved without gathering its ranks: {len(empty):,} of its {len(parameters):,} "
        f"parameters are empty ({listed(empty, 1)})"
    )
