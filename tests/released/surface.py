"""Describes the public surface of the installed weightcast as a list of facts. Run it to print them."""

import dataclasses
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import weightcast
import weightcast.compat.ztensor
import weightcast.formats

GOLDEN = Path(__file__).resolve().parents[2] / "golden"
COMMANDS = ("convert", "inspect", "verify", "diff", "batch", "doctor")
# Programs get these from functions, and never construct them.
NOT_CONSTRUCTED = ("Checkpoint", "CheckpointWriter", "Tensor", "DType", "TensorMetadata")
PROTOCOL_METHODS = ("__enter__", "__exit__", "__iter__", "__len__", "__contains__", "__getitem__")


def facts():
    with tempfile.TemporaryDirectory() as folder:
        return sorted({*names(), *flags(), *report_keys(Path(folder))})


def names():
    for module in (weightcast, weightcast.formats, weightcast.compat.ztensor):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"name {path}"
            if inspect.isclass(item):
                yield from class_facts(path, item)
            else:
                yield from parameters(path, item)
    yield from (f"name weightcast.DType.{dtype}" for dtype in weightcast.DType)


def class_facts(path, kind):
    if kind.__name__ not in NOT_CONSTRUCTED:
        yield from parameters(path, kind.__new__ if issubclass(kind, tuple) else kind.__init__)
    yield from (f"base {path} {base.__name__}" for base in kind.__mro__[1:-1] if issubclass(base, Exception))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("weightcast")):
        for name in vars(base):
            if not name.startswith("_") or name in PROTOCOL_METHODS:
                yield f"name {path}.{name}"
                if inspect.isroutine(member := getattr(kind, name, None)) and not name.startswith("_"):
                    yield from parameters(f"{path}.{name}", member)


def parameters(path, function):
    if not getattr(function, "__module__", "").startswith("weightcast") and not path.endswith("Checksum"):
        return
    found = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "_cls")]
    for position, parameter in enumerate(found):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"position {path} {position} {parameter.name}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"keyword {path} {parameter.name}"
        if isinstance(parameter.default, str | int | tuple | None):
            yield f"default {path} {parameter.name} {parameter.default!r}"
    required = [each.name for each in found if each.default is each.empty]
    yield f"requires {path} {' '.join(required) or 'nothing'}"


def flags():
    for command in ("", *COMMANDS):
        arguments = [sys.executable, "-P", "-m", "weightcast", *command.split(), "--help"]
        text = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
        for flag, value in re.findall(r"^  (?:-h, )?(--[\w-]+)( \S)?", text, re.MULTILINE):
            yield f"flag {command or 'weightcast'} {flag}{' VALUE' if value else ''}"


def report_keys(folder):
    source = shutil.copy(GOLDEN / "model.pt", folder)
    with weightcast.create(folder / "other.zt") as writer:
        writer.add_tensor("head.weight", [1.0])
        writer.add_tensor("head.bias", [1.0])
    reports = [
        ("convert", weightcast.convert(source, folder / "out.zt", dtype="bf16", keep="*.bias")),
        ("inspect", weightcast.inspect(source, hash=True, stats=True)),
        ("verify", weightcast.verify(source)),
        ("diff", weightcast.diff(source, folder / "out.zt")),
        ("diff", weightcast.diff(source, folder / "other.zt")),
        ("batch", weightcast.batch([{"source": source, "destination": folder / "job.zt"}])),
        ("doctor", weightcast.doctor()),
    ]
    for command, report in reports:
        yield from keys(command, report, report.to_dict())
    yield from (f"key error.{key}" for key in weightcast.Error("cause").to_dict())


def keys(path, value, document):
    """Only what is both an attribute of the report and a key of its JSON document."""
    if dataclasses.is_dataclass(value):
        for key in document:
            yield f"key {path}.{key}"
            yield from keys(f"{path}.{key}", getattr(value, key), document[key])
    elif isinstance(value, tuple):
        for item, item_document in zip(value, document, strict=True):
            yield from keys(path, item, item_document)


if __name__ == "__main__":
    print(json.dumps(facts(), indent=0))
