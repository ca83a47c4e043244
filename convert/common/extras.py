"""The optional dependencies, and what to say when one is missing."""

from importlib.util import find_spec
from typing import NamedTuple

from weightcast.formats.common.errors import UnsupportedError


class Extra(NamedTuple):
    purpose: str
    # Each module, with the lowest release that pyproject.toml accepts.
    modules: dict[str, str]


EXTRAS = {
    "remote": Extra("s3://, gs://, az:// and hf:// paths", {"obstore": "0.12.1", "huggingface_hub": "0.20"}),
    "aws": Extra("AWS profiles and SSO", {"boto3": "1.34"}),
    "cluster": Extra("tasks on a Dask cluster", {"distributed": "2024.1"}),
    "tune": Extra("searches for scales", {"numba": "0.61"}),
    "calibrate": Extra("calibrations", {"torch": "2.7", "transformers": "5.27"}),
}


def install_command(name: str) -> str:
    """It names the extra's packages, because weightcast itself is not on PyPI. So it works from any folder."""
    return "pip install " + " ".join(f"'{module}>={lowest}'" for module, lowest in EXTRAS[name].modules.items())


def missing_modules(name: str) -> list[str]:
    return [module for module in EXTRAS[name].modules if find_spec(module) is None]


def require(name: str, module: str) -> None:
    if module in missing_modules(name):
        raise UnsupportedError(
            f"{EXTRAS[name].purpose} need {module}, which is not installed", f"Run: {install_command(name)}"
        )
