"""Tells the weights of a training checkpoint from its optimizer state, by the names that frameworks give them."""

import re
from collections.abc import Collection, Container, Mapping

from weightcast.formats.core.tensor import Tensor

# Every name that the patterns below can match has one of these in it. Looking for them is far faster than matching.
_OPTIMIZER_HINTS = ("optim", "opt_state", "state.")
# A key such as `optimizer_states`, `g_optim` or `optimizerD`, near the top.
_OPTIMIZER_KEY = r"(?:[^.]+\.){0,2}?(?:[^.]*[_-])?(?:optimi[sz]ers?[A-Z0-9]?|optims?[A-Z0-9]?|opt_state)(?:[_-][^.]*)?"
# What torch's optimizers and bitsandbytes keep for each parameter, under `state`.
_MOMENTS = "exp_avg|exp_avg_sq|exp_inf|momentum_buffer|square_avg|acc_delta|step|sum|state1|row_var|variance"
_OPTIMIZER_STATE = (
    rf"(?P<named>{_OPTIMIZER_KEY})(?P<rest>\..*)"
    rf"|(?:(?P<holder>.+?)\.)??state\.(?:\d+|.+\.(?:weight|bias))\.(?:{_MOMENTS})"
)

# The keys that hold a model's weights, best first. No layer has one of the first kind as its name.
_ONLY_WRAPPERS = r"(\w+_)?state_dict(_\w+)?|model_state|model_weights|params_ema"
_WRAPPERS = (
    "state_dict|model_state_dict",
    "model",
    "module",
    r"params_ema|ema|ema_\w+|\w+_ema",
    _ONLY_WRAPPERS,
    "params|net|network|weights|generator|teacher|student",
)


def optimizer_roots(names: Collection[str]) -> list[str]:
    """The paths under which everything is an optimizer's state."""
    text = "\n".join(names)
    if not any(hint in text for hint in _OPTIMIZER_HINTS):
        return []
    pattern = re.compile(_OPTIMIZER_STATE, re.DOTALL)
    roots: dict[str, None] = {}
    layers: set[str] = set()
    for name in names:
        if not any(hint in name for hint in _OPTIMIZER_HINTS) or not (match := pattern.fullmatch(name)):
            continue
        if match["named"] is None:
            roots[match["holder"] or "state"] = None
        elif "state" not in name and name.endswith((".weight", ".bias")):
            # A model may have a layer that is called `optimizer`.
            layers.add(match["named"])
        else:
            roots[match["named"]] = None
    return [root for root in roots if root not in layers]


def weights_keys(
    tensors: Mapping[str, Tensor], containers: Container[str], *, has_optimizer: bool, is_part: bool
) -> list[str]:
    """The paths that wrap a set of weights, best first. It is empty where the names are already a model's.

    `tensors` has no optimizer state. `is_part` says that they have already been taken from under a key.
    """
    if not (containers or has_optimizer or _may_be_wrapped_by_name(tensors)):
        return []
    return _keys_below("", tensors, containers, has_optimizer, is_part and not has_optimizer)


def parts_with_weights(tensors: Mapping[str, Tensor], containers: Container[str]) -> list[str]:
    """The top-level containers that hold weights, whatever they are called."""
    tops = ((name.partition(".")[0], name, tensor) for name, tensor in tensors.items())
    return list(dict.fromkeys(top for top, name, tensor in tops if top in containers and _is_weight(name, tensor)))


def _may_be_wrapped_by_name(names: Collection[str]) -> bool:
    text = "\n".join(names)
    return any(
        hint in text
        for hint in ("state_dict", "model_state.", "model_weights.", "params_ema.", "app.model.", "n_averaged")
    )


def _keys_below(
    start: str, tensors: Mapping[str, Tensor], containers: Container[str], has_optimizer: bool, must_hold_all: bool
) -> list[str]:
    """`tensors` are those whose names begin with `start`."""
    groups: dict[str, dict[str, Tensor]] = {}
    has_loose_weights = False
    for name, tensor in tensors.items():
        key, dot, _ = name[len(start) :].partition(".")
        if dot:
            groups.setdefault(key, {})[name] = tensor
        else:
            has_loose_weights |= _is_weight(name, tensor)
    groups = {key: group for key, group in groups.items() if _rank(key) is not None or _has_weights(group)}
    is_alone = len(groups) == 1 and not has_loose_weights
    if must_hold_all and not is_alone:
        return []

    def is_container(key: str) -> bool:
        if start + key in containers or re.fullmatch(_ONLY_WRAPPERS, key) or start + key in ("app", "app.model"):
            return True
        # torch's AveragedModel keeps its count beside the model that it wraps.
        if key == "module" and start + "n_averaged" in tensors:
            return True
        # A flat file records no containers. There, only an optimizer beside it shows that `model` is not a layer.
        return has_optimizer and not (containers or has_loose_weights) and None not in map(_rank, groups)

    found = []
    for key in sorted(filter(is_container, groups), key=lambda key: _rank(key) or 0):
        path, is_known = start + key, _rank(key) is not None
        if is_known:
            found += _keys_below(path + ".", groups[key], containers, False, True) or [path]
        elif is_alone:
            inner = _keys_below(path + ".", groups[key], containers, has_optimizer, must_hold_all)
            found += inner or [path] * _is_state_dict(path, groups[key], containers)
    return found


def _rank(key: str) -> int | None:
    return next((rank for rank, pattern in enumerate(_WRAPPERS) if re.fullmatch(pattern, key)), None)


def _has_weights(tensors: Mapping[str, Tensor]) -> bool:
    return any(_is_weight(*item) for item in tensors.items())


def _is_weight(name: str, tensor: Tensor) -> bool:
    """A loss, a step count or a random generator's state is not."""
    return tensor.size > 1 and not re.search("rng|random|scheduler|scaler|loss|metric", name)


def _is_state_dict(path: str, names: Collection[str], containers: Container[str]) -> bool:
    """Its own keys have dots in them, which is not so in a tree of plain dicts."""
    parts = (name[len(path) + 1 :].partition(".") for name in names)
    return path in containers and any(dot and f"{path}.{key}" not in containers for key, dot, _ in parts)
