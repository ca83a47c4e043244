"""Rules about what may import what."""

import ast
import subprocess
import sys

import pytest

import weightcast
from support import GOLDEN, ROOT


def imports(folder):
    """Relative imports keep their dots."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, "." * node.level + (node.module or "")


def test_formats_never_imports_convert():
    own = [(path, name) for path, name in imports("formats") if name.startswith(("weightcast", "."))]
    assert own
    assert [each for each in own if not f"{each[1]}.".startswith("weightcast.formats.")] == []


@pytest.mark.parametrize("folder", ["formats", "convert"])
def test_the_product_never_imports_a_reference_library(folder):
    assert not {name.partition(".")[0] for _, name in imports(folder)} & {"torch", "safetensors", "ztensor"}


def test_every_package_is_listed_for_the_wheel():
    listed = (ROOT / "pyproject.toml").read_text()
    for top, prefix in (("convert", "weightcast"), ("formats", "weightcast.formats")):
        for marker in (ROOT / top).rglob("__init__.py"):
            assert f'"{".".join((prefix, *marker.parent.relative_to(ROOT / top).parts))}",' in listed


def test_no_module_hides_a_public_name():
    assert all(callable(getattr(weightcast, name)) for name in weightcast.__all__)
    assert not {path.stem for path in (ROOT / "convert").iterdir()} & set(weightcast.__all__)


@pytest.mark.skipif("c" not in weightcast.DTypeConverter.kernels(), reason="the portable kernel needs numpy")
def test_a_common_conversion_loads_no_slow_library(tmp_path):
    arguments = ["convert", GOLDEN / "model.pt", tmp_path / "out.safetensors", "--dtype", "bf16"]
    command = [sys.executable, "-X", "importtime", "-m", "weightcast", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numpy", "ml_dtypes", "zstandard", "cbor2", "importlib.metadata"}
