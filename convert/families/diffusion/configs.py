"""diffusers' config of a denoiser: worked out from the tensors, or compared with them."""

import json
from collections.abc import Mapping
from typing import Any

from weightcast.families.diffusion.denoiser import CLASS_KEY, Denoiser
from weightcast.families.diffusion.layers import UNTOLD
from weightcast.models.config import Config


def measured_fields(denoiser: Denoiser) -> dict[str, Any]:
    """A flag that is absent proves nothing, since only some programs write it."""
    family, stored = denoiser.family, denoiser.stored
    return family.measured(stored) | {field: True for name, field in family.flags.items() if stored.has(name)}


def assumed_fields(denoiser: Denoiser) -> dict[str, Any]:
    return denoiser.family.assumed(denoiser.stored)


def untold_fields(denoiser: Denoiser) -> list[str]:
    """The assumed fields that can't be trusted, because the shapes are not those of a published model."""
    measured, assumed = measured_fields(denoiser), assumed_fields(denoiser)
    untold = [name for name, value in assumed.items() if UNTOLD in (value if isinstance(value, list) else [value])]
    if any(measured.get(name, value) != value for name, value in assumed.items()):
        return [name for name in assumed if name not in measured] or list(assumed)
    return untold


def config_from_shapes(denoiser: Denoiser) -> Config:
    family = denoiser.family
    fields = {**family.advisory, **assumed_fields(denoiser), **measured_fields(denoiser)}
    return {CLASS_KEY: family.diffusers_class, **dict(sorted(fields.items()))}


def disagreements(denoiser: Denoiser, config: Config, fields: Mapping[str, Any]) -> list[str]:
    """Each of these fields to which the config gives another value, in words."""
    given, wanted = (denoiser.family.comparable(each) for each in (config, fields))
    if given.get("out_channels", 0) is None:
        given = {**given, "out_channels": given.get("in_channels")}
    return [
        f"{name} is {json.dumps(config[name])}" + ("" if UNTOLD in str(value) else f", not {json.dumps(fields[name])}")
        for name, value in wanted.items()
        if name in given and _plain(given[name]) != _plain(value)
    ]


def _plain(value: object) -> object:
    """One value may stand for the same value at each level."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value
