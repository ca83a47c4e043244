"""Zips that are not what torch.save writes, and what to tell people who pass one."""

from collections.abc import Sequence

from weightcast.formats.common.errors import UnknownFormatError
from weightcast.formats.common.wording import listed

MAIN_PICKLE = "data.pkl"
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".zt", ".tar", ".jit", ".nemo", ".npz")
# Every torch.package has this member, and may also have a pickle of the usual name.
PACKAGE_MARK = ".data/extern_modules"
OTHER_FRAMEWORK_REMEDY = (
    "Its weights have other names and layouts than a PyTorch loader expects, so look for the model's PyTorch or "
    "safetensors release. To convert the arrays as they are, save them from their own framework with numpy.savez."
)

_ONLY_IF_TRUSTED = "Loading it can run code. If you trust it, save its weights in Python, and convert those:"


def explain_zip(names: Sequence[str]) -> UnknownFormatError:
    # torch puts all members into one folder, which it names after the file.
    inner = [name.partition("/")[2] for name in names]
    if PACKAGE_MARK in inner:
        return _explain_package(inner)
    if "archive_format" in inner or "serialized_exported_program.json" in names:
        return _explain_export(inner)
    if "config.json" in names and any(name.startswith("model.weights.") for name in names):
        return UnknownFormatError("this is a Keras model, which weightcast doesn't read", OTHER_FRAMEWORK_REMEDY)
    if pickles := [name for name in names if name.rpartition("/")[2] == MAIN_PICKLE]:
        return UnknownFormatError(
            f"this zip holds several checkpoints: {listed(pickles)}",
            f"Unzip it, and convert the {MAIN_PICKLE} of the one that you want.",
        )
    if checkpoints := [name for name in names if name.lower().endswith(CHECKPOINT_SUFFIXES)]:
        return UnknownFormatError(
            f"this is an ordinary zip with a checkpoint inside it: {listed(checkpoints)}",
            # Several may well be the ranks or shards of one model.
            f"Unzip it, and convert {'that member' if len(checkpoints) == 1 else 'the folder that they are in'}.",
        )
    return UnknownFormatError(
        f"this zip is not a PyTorch checkpoint: it has no {MAIN_PICKLE}, and holds {listed(names) or 'nothing'}",
        "If one of its members is the checkpoint, unzip it and convert that.",
    )


def _explain_export(inner: list[str]) -> UnknownFormatError:
    cause = "this is a program from torch.export (.pt2), which weightcast doesn't read"
    if "archive_format" in inner and not any(name.startswith("models/") for name in inner):
        return UnknownFormatError(
            "this is a compiled AOTInductor package (.pt2), which holds no state dict",
            "Save the state_dict() of the model that it was compiled from with torch.save, and convert that.",
        )
    return UnknownFormatError(
        cause, f"{_ONLY_IF_TRUSTED} `torch.save(torch.export.load(path).state_dict, 'weights.pt')`."
    )


def _explain_package(inner: list[str]) -> UnknownFormatError:
    resources = [name for name in inner if not name.startswith(".data/") and not name.endswith(".py") and "/" in name]
    # A pickle may have any name, but usually has one of these suffixes.
    resources.sort(key=lambda name: not name.endswith((".pkl", ".pickle")))
    package, _, resource = (resources[0] if resources else "PACKAGE/RESOURCE").rpartition("/")
    arguments = f"{package.replace('/', '.')[:200]!a}, {resource[:200]!a}"
    return UnknownFormatError(
        "this is a torch.package archive, which weightcast doesn't read",
        f"{_ONLY_IF_TRUSTED} `torch.save(torch.package.PackageImporter(path).load_pickle({arguments}).state_dict(), "
        "'weights.pt')`.",
    )
