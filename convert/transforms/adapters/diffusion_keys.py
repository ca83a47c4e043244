"""Reads the LoRA files of image and video models, as kohya, LyCORIS, ai-toolkit, OneTrainer and diffusers write them.

Such a file needs no config. A key is a prefix that names the component, the path of a layer, and the part of that
layer's update. kohya and LyCORIS write underscores for the path's dots.
"""

import math
import re
import struct
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from weightcast.common.globs import shell_pattern
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.streaming.values import peek
from weightcast.models.config import parse_config
from weightcast.transforms.adapters.settings import Settings, parse_settings

SETTINGS_KEY = "lora_adapter_metadata"

_PREFIX = re.compile(
    r"(?:(?:lora_unet_?|lora_transformer|lycoris)[._]|lora_te(?P<kohyas>\d?)[._]|text_encoder(?:_(?P<number>\d))?\."
    r"|text_encoders\.(?:(?P<second>clip_g)|[^.]+)\.transformer\."
    r"|(?:unet|transformer(?:_2)?|(?:model\.)?diffusion_model)\.)?(?:base_model\.model\.)?"
)
# peft may add the adapter's name.
_NAME = r"(?:\.default(?:_\d)?)?"
_OLD_LAYER = r"(?:[._]lora|\.lora_linear_layer|(?<=_lora[12]))"
# Each part under its usual name, with the endings that mean it.
_ENDINGS = {
    "down": rf"\.(?:lora_down|lora_A{_NAME})(?:\.weight)?|{_OLD_LAYER}\.down\.weight",
    "up": rf"\.(?:lora_up|lora_B{_NAME})(?:\.weight)?|{_OLD_LAYER}\.up\.weight",
    "mid": r"\.lora_mid\.weight",
    "up_bias": rf"\.(?:lora_up|lora_B{_NAME})\.bias",
    "magnitude": rf"\.magnitude|\.lora_magnitude_vector{_NAME}(?:\.weight)?",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    **{part: rf"\.{part}" for part in ("alpha", "dora_scale", "diff_m", "lokr_w1", "lokr_w2", "lokr_t2")},
    **{f"hada_t{side}": rf"\.hada_t{side}" for side in "12"},
    **{part: rf"\.{part}" for kind in ("lokr", "hada") for part in (f"{kind}_w{n}_{x}" for n in "12" for x in "ab")},
}
_ENDING = re.compile("(?:" + "|".join(f"(?P<{part}>{pattern})" for part, pattern in _ENDINGS.items()) + r")\Z")
# The paths of LoRA layers that lie in attention processors, as those of XLabs and of older diffusers do.
_OLD_PATHS = (
    (r"\.processor\.(qkv|proj)_lora1$", r".img_attn.\1"),
    (r"\.processor\.(qkv|proj)_lora2$", r".txt_attn.\1"),
    (r"\.processor\.to_out$", ".to_out.0"),
    (r"\.processor(?=\.)", ""),
    (r"\.self_attn\.to_(q|k|v|out)$", r".self_attn.\1_proj"),
)
# peft writes none of these for a LoRA.
_OWN_MARKS = re.compile(
    r"^(?:lora_(?:unet|te\d?|transformer)|lycoris)_|^diffusion_model\.|\.(?:lora_down|hada_w1_a|lokr_w1(?:_a)?)(?:\.|$)"
    r"|[._]lora(?:_linear_layer|[12])?\.down\.|\.diff(?:_b)?$"
)
_WHOLE_NUMBERS = {DType.I64: "<q", DType.I32: "<i", DType.I16: "<h", DType.I8: "<b", DType.U8: "<B"}
_AGAIN = "Download the file again, or have the trainer save it again."


class Form(StrEnum):
    LORA = "LoRA"
    LOKR = "LoKr"
    LOHA = "LoHa"
    DIFFERENCE = "difference"


_LOKR_FIRST = ({"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"})
_LOKR_SECOND = ({"lokr_w2"}, {"lokr_w2_a", "lokr_w2_b"}, {"lokr_w2_a", "lokr_w2_b", "lokr_t2"})
_LOHA = {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}
# The sets of parts that make a whole update.
_FORMS = {
    **dict.fromkeys(map(frozenset, ({"down", "up"}, {"down", "up", "mid"})), Form.LORA),
    **{frozenset(first | second): Form.LOKR for first in _LOKR_FIRST for second in _LOKR_SECOND},
    **dict.fromkeys(map(frozenset, (_LOHA, _LOHA | {"hada_t1", "hada_t2"})), Form.LOHA),
}
# The rank is the first length of the first of these that a layer has. A LoKr of two whole sides has none.
_RANKED = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
# What the base may call the tensor that each stored difference is for, after the layer's path.
_WEIGHT = (".weight", ".scale", "")
_DIFFERENCES = {"diff": _WEIGHT, "diff_b": (".bias",), "up_bias": (".bias",), "diff_m": (".modulation",)}


class Patch(NamedTuple):
    """The update of one tensor."""

    # What its keys begin with, up to the part, and the start of that which names the component.
    module: str
    prefix: str
    # The number of its text encoder, or None if the prefix names none.
    encoder: int | None
    path: str
    endings: tuple[str, ...]
    form: Form
    parts: Mapping[str, Tensor]
    scale: float
    # DoRA's lengths, and whether they are those of the inputs' weights, and not the outputs'.
    magnitudes: Tensor | None = None
    by_inputs: bool = False

    @property
    def key(self) -> Tensor:
        return next(iter(self.parts.values()))


def has_diffusion_marks(keys: Iterable[str]) -> bool:
    return any(map(_OWN_MARKS.search, keys))


def is_update(key: str) -> bool:
    return bool(_ENDING.search(key))


def stands_alone(key: str) -> bool:
    """Whether this key is a whole update."""
    return bool((found := _ENDING.search(key)) and found.lastgroup in _DIFFERENCES)


def module_of(key: str) -> str:
    return key[: found.start()] if (found := _ENDING.search(key)) else key


def read_patches(tensors: Mapping[str, Tensor], settings: Mapping[str, Settings]) -> list[Patch]:
    """`settings` are by component, with those for every component under an empty name."""
    layers: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (found := _ENDING.search(key)) or not (part := found.lastgroup):
            raise _unknown(key, tensors)
        if part != "alpha" and (readable_dtype(tensor) not in CASTABLE or not tensor.size):
            raise DamagedError(f"it is {tensor.dtype} {list(tensor.shape)}, and must hold floats", _AGAIN, tensor=key)
        if (other := layers.setdefault(key[: found.start()], {}).setdefault(part, tensor)) is not tensor:
            raise DamagedError(f"{quoted(other.name)} has the same role", _AGAIN, tensor=key)
    # diffusers can export peft's magnitudes under kohya's name. Those of a linear layer then have only one axis.
    is_pefts = any(parts["dora_scale"].ndim == 1 for parts in layers.values() if "dora_scale" in parts)
    return [patch for module, parts in layers.items() for patch in _patches(module, parts, settings, is_pefts)]


def settings_in(metadata: Mapping[str, Any]) -> dict[str, Settings]:
    """diffusers records peft's config for each component, with the component's name before each key."""
    if not isinstance(text := metadata.get(SETTINGS_KEY), str):
        return {}
    configs: dict[str, dict[str, Any]] = {}
    try:
        recorded, _ = parse_config(text.encode(errors="replace"))
    except DamagedError as error:
        raise DamagedError(f"its {SETTINGS_KEY} can't be read: {error.cause}", _AGAIN) from None
    for key, value in recorded.items():
        component, _, name = key.rpartition(".")
        configs.setdefault(component, {"peft_type": "LORA"})[name] = value
    return {component: parse_settings(config) for component, config in configs.items()}


def _unknown(key: str, tensors: Mapping[str, Tensor]) -> UnsupportedError:
    cause = "it is no part of a LoRA, LoKr or LoHa update, or of a stored difference"
    if not any(map(is_update, tensors)):
        return UnsupportedError(cause, "Name a LoRA file, or merge this one with its own tools.", tensor=key)
    strangers = [each for each in tensors if not is_update(each)]
    # --exclude sees the base too, which may have tensors of these very names.
    if any(each.endswith((".weight", ".bias", ".scale")) for each in strangers):
        remedy = "Whole tensors, as in a control LoRA, can't be merged. To do without them, first convert the adapter"
        return UnsupportedError(cause, f"{remedy} alone, with an --exclude for them.", tensor=key)
    # Embeddings are bundled under one name, and the parts of other methods share their endings.
    patterns = {"bundle_emb.*" if each.startswith("bundle_emb.") else re.sub(r".*\.", "*.", each) for each in strangers}
    flags = " ".join(f"--exclude {shell_pattern('', pattern)}" for pattern in sorted(patterns))
    remedy = f"If the model does not need such tensors, add {flags}."
    return UnsupportedError(cause, remedy, tensor=key)


def _patches(module: str, parts: dict[str, Tensor], settings: Mapping[str, Settings], is_pefts: bool) -> list[Patch]:
    start = _PREFIX.match(module)
    prefix = start[0] if start else ""
    path = module.removeprefix(prefix)
    is_encoders = prefix.startswith(("lora_te", "text_encoder"))
    encoder = int(start["kohyas"] or start["number"] or 1 + bool(start["second"])) if start and is_encoders else None
    for old, new in _OLD_PATHS if ".processor." in path or ".self_attn.to_" in path else ():
        path = re.sub(old, new, path)
    differences = {part: parts.pop(part) for part in _DIFFERENCES if part in parts}
    alpha, rows, either = (parts.pop(part, None) for part in ("alpha", "magnitude", "dora_scale"))
    patches, scale = [], 1.0
    if parts or rows or either or "up_bias" in differences or not differences:
        if (form := _FORMS.get(frozenset(parts))) is None or (rows and either):
            names = [each.name.removeprefix(module) for each in (*parts.values(), alpha, rows, either) if each]
            raise DamagedError(f"the layer {quoted(module)} has {listed(names, 8)}, which is no whole update", _AGAIN)
        scale = _scale(path, parts, alpha, settings.get(prefix.partition(".")[0]) or settings.get(""))
        by_inputs = bool(either and not is_pefts and either.ndim > 1 and either.shape[0] == 1 < either.size)
        patches.append(Patch(module, prefix, encoder, path, _WEIGHT, form, parts, scale, rows or either, by_inputs))
    for part, tensor in differences.items():
        own_scale = scale if part == "up_bias" else 1.0
        patches.append(
            Patch(module, prefix, encoder, path, _DIFFERENCES[part], Form.DIFFERENCE, {part: tensor}, own_scale)
        )
    return patches


def _scale(path: str, parts: Mapping[str, Tensor], alpha: Tensor | None, settings: Settings | None) -> float:
    ranked = next((parts[part] for part in _RANKED if part in parts), None)
    if ranked is None or not ranked.ndim:
        return 1.0
    if alpha:
        return _number_in(alpha) / ranked.shape[0]
    if settings is None:
        return 1.0
    if (rank := settings.rank.of(path)) != ranked.shape[0]:
        raise DamagedError(
            f"its rank is {ranked.shape[0]:,}, but the adapter's settings give {rank:g}, so its strength is unknown",
            f"Correct the rank in its {SETTINGS_KEY} or its config, or have the trainer save it again.",
            tensor=ranked.name,
        )
    return settings.scale(path)


def _number_in(alpha: Tensor) -> float:
    """The scale is a part of the plan, so this is read ahead of all other data."""
    dtype, number = readable_dtype(alpha), math.nan
    if alpha.size == 1 and (dtype in CASTABLE or dtype in _WHOLE_NUMBERS):
        stored = alpha.astype(DType.F32) if dtype in CASTABLE else alpha
        data = b"".join(map(bytes, peek(stored.values, stored.nbytes)))
        [number] = struct.unpack(_WHOLE_NUMBERS.get(dtype, "<f"), data)
    if not number or not math.isfinite(number):
        raise DamagedError("an alpha must be one finite number other than 0", _AGAIN, tensor=alpha.name)
    return number
