"""The names under which an all-in-one checkpoint holds what it has beside its denoiser."""

import re
from enum import StrEnum


class Component(StrEnum):
    DENOISER = "denoiser"
    VAE = "VAE"
    TEXT_ENCODER = "text encoder"
    EMA = "EMA weights"
    # The noise at each timestep, and the marks that tell a sampler what the denoiser predicts.
    SCHEDULE = "schedule"
    OTHER = "other tensors"


# The tensors by which a checkpoint tells a sampler what its denoiser predicts.
_MARKS = r"v_pred|ztsnr|edm_[\w.]+"
# What each pattern matches is the start that the names of one such component share.
_STARTS = {
    Component.VAE: r"(first_stage_model|vae)\.",
    Component.TEXT_ENCODER: (
        r"(cond_stage_model|conditioner\.embedders\.\d+|conditioner|text_encoders\.[^.]+|text_encoder(_\d)?)\."
    ),
    Component.EMA: r"model_ema\.",
    Component.SCHEDULE: (
        rf"(?=(betas|(\w+_)?alphas_cumprod(_prev)?|posterior_\w+|logvar|lvlb_weights|{_MARKS}"
        r"|(denoiser|model_sampling)\.(log_)?sigmas)$)"
    ),
}
_ANY_START = re.compile("|".join(f"(?P<{component.name}>{pattern})" for component, pattern in _STARTS.items()))


def component_by_name(name: str) -> Component:
    """A name alone never tells a denoiser, which is among the other tensors here."""
    return component_and_start(name)[0]


def prediction_mark(name: str) -> str | None:
    """The name without any prefix, if it is such a mark."""
    found = re.search(rf"(?:^|\.)({_MARKS})$", name)
    return found[1] if found else None


def component_and_start(name: str) -> tuple[Component, str]:
    found = _ANY_START.match(name)
    return (Component[found.lastgroup], found[0]) if found and found.lastgroup else (Component.OTHER, "")
