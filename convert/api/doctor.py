"""`doctor`: what this installation can do, and how to get what it lacks."""

import os
import platform
from dataclasses import dataclass

from weightcast import __version__
from weightcast.common.extras import EXTRAS, install_command, missing_modules
from weightcast.common.reports import Report
from weightcast.formats import native
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.registry import formats, plugins


@dataclass(frozen=True)
class PluginStatus(Report):
    """One plug-in, and what is wrong with it if it does not load."""

    group: str
    name: str
    package: str
    fault: str | None


@dataclass(frozen=True)
class ExtraStatus(Report):
    """One group of optional dependencies."""

    name: str
    purpose: str
    installed: bool
    # The command that installs it.
    install: str


@dataclass(frozen=True)
class DoctorReport(Report):
    """What this installation can do."""

    version: str
    python: str
    machine: str
    # The code that casts: `avx512`, `avx2`, `neon`, `c`, or `portable` for numpy.
    kernel: str
    kernels: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    plugins: tuple[PluginStatus, ...]
    extras: tuple[ExtraStatus, ...]
    advice: tuple[str, ...]


def doctor() -> DoctorReport:
    """Report the kernels, formats, plug-ins and extras of this installation, with advice on what is missing."""
    found = [*plugins.discover(plugins.READER_GROUP), *plugins.discover(plugins.WRITER_GROUP)]
    kernel, kernels = DTypeConverter.default().kernel, DTypeConverter.kernels()
    advice = []
    if not native.BUILT:
        advice.append(
            "The C kernels were not built, so casts are several times slower, and merging and quantizing many times. "
            + native.HOW_TO_BUILD
        )
    elif kernel != kernels[0]:
        advice.append(f"{native.KERNEL_VARIABLE}={os.environ[native.KERNEL_VARIABLE]} is set. Unset it for full speed.")
    advice += [f"Repair or uninstall {package}." for package in sorted({each.package for each in found if each.fault})]
    extra_readers = [each.name for each in found if each.kind and each.group == plugins.READER_GROUP]
    return DoctorReport(
        version=__version__,
        python=platform.python_version(),
        machine=f"{platform.system()} {platform.machine()}",
        kernel=kernel,
        kernels=kernels,
        reads=(*(each.name for each in formats.BUILT_IN if each.reader or each.folder_reader), *extra_readers),
        writes=tuple(dict.fromkeys(each.name for each in formats.writable())),
        plugins=tuple(PluginStatus(each.group, each.name, each.package, each.fault) for each in found),
        extras=tuple(
            ExtraStatus(name, extra.purpose, not missing_modules(name), install_command(name))
            for name, extra in EXTRAS.items()
        ),
        advice=tuple(advice),
    )
