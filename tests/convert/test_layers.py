"""Rules about what may import what."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

import weightcast
from support import GOLDEN, ROOT

# Each folder imports only from itself and from the folders before it.
FORMATS = """
    common native dtypes io streaming ops core containers safetensors pytorch ztensor gguf npy pickles training registry
"""
CONVERT = """
    common engine places models sums families transforms runtimes planning workers execution api batches
    calibration cli compat torch
"""
LAYERS = [
    *(f"weightcast.formats.{name}" for name in FORMATS.split()),
    *(f"weightcast.{name}" for name in CONVERT.split()),
]
REFERENCE_LIBRARIES = {"torch", "safetensors", "ztensor", "transformers", "peft", "gguf", "compressed_tensors"}
# These modules only name the public surface, which they import when it is first used.
FRONT_DOORS = {"weightcast", "weightcast.formats", "weightcast.__main__"}

MODULES = {
    ".".join((package, *path.relative_to(ROOT / folder).with_suffix("").parts)).removesuffix(".__init__"): path
    for folder, package in (("convert", "weightcast"), ("formats", "weightcast.formats"))
    for path in (ROOT / folder).rglob("*.py")
}


def imported_by(path):
    """Every import counts, also one inside a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module


IMPORTS = {name: set(imported_by(path)) for name, path in MODULES.items()}
OWN_IMPORTS = {
    name: (imported & MODULES.keys()) - FRONT_DOORS - {name}
    for name, imported in IMPORTS.items()
    if name not in FRONT_DOORS
}


def layer(module):
    # The known families use the runtimes' records, and are imported by name.
    module = module.replace("families.known", "runtimes")
    found = [number for number, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")]
    assert found, f"{module} lies in no folder that this test knows"
    return found[0]


def test_a_folder_imports_only_the_folders_before_it():
    edges = [(name, other) for name, imported in OWN_IMPORTS.items() for other in imported]
    assert len(edges) > len(MODULES)
    assert [(name, other) for name, other in edges if layer(other) > layer(name)] == []


def test_only_llama_cpps_folder_asks_for_gguf():
    """The rest of the work goes through the `Runtime` contract. Opening a file has to know its format, of course."""
    allowed = ("formats", "models", "runtimes.llama_cpp")
    asking = {
        (name.removeprefix("weightcast."), word)
        for name, path in MODULES.items()
        if not name.removeprefix("weightcast.").startswith(allowed)
        for node in ast.walk(ast.parse(path.read_text()))
        for field in ("id", "attr", "name", "value")
        if isinstance(word := getattr(node, field, None), str)
        if re.fullmatch(r"(?i)gguf|llama.cpp|(\w*_)?(is|for|makes|to)_(gguf|llama_cpp)|general\.architecture", word)
    }
    # The names of the formats, and the table that gives each its runtime.
    tables = {("transforms.runtime", "gguf"), ("transforms.runtime", "llama.cpp")}
    assert {each for each in asking if not each[0].startswith("common.")} == tables
    importers = {name for name, imported in IMPORTS.items() if any(".runtimes.llama_cpp" in each for each in imported)}
    # An importance matrix is llama.cpp's own kind of file.
    assert [
        name for name in importers if not re.search(r"\.(runtimes.llama_cpp|families.known|calibration)", name)
    ] == []


def test_no_modules_import_each_other_in_a_cycle():
    assert len(list(graphlib.TopologicalSorter(OWN_IMPORTS).static_order())) == len(OWN_IMPORTS)


def test_formats_never_imports_the_public_package():
    assert [name for name in IMPORTS if name.startswith("weightcast.formats") and "weightcast" in IMPORTS[name]] == []


def test_the_product_never_imports_a_reference_library():
    uses = {(name, other.partition(".")[0]) for name, imported in IMPORTS.items() for other in imported}
    references = {(name.split(".")[1], library) for name, library in uses if library in REFERENCE_LIBRARIES}
    assert references == {("torch", "torch"), ("calibration", "torch"), ("calibration", "transformers")}


def test_nothing_imports_the_package_for_torch():
    importers = {name for name, imported in IMPORTS.items() for other in imported if "weightcast.torch" in other}
    assert {name.split(".")[1] for name in importers} == {"torch"}


def test_every_package_is_listed_for_the_wheel():
    listed = (ROOT / "pyproject.toml").read_text()
    for top, prefix in (("convert", "weightcast"), ("formats", "weightcast.formats")):
        for marker in (ROOT / top).rglob("__init__.py"):
            assert f'"{".".join((prefix, *marker.parent.relative_to(ROOT / top).parts))}",' in listed


def test_no_module_hides_a_public_name():
    assert all(callable(getattr(weightcast, name)) for name in weightcast.__all__)
    assert not {path.stem for path in (ROOT / "convert").iterdir()} & set(weightcast.__all__)


# Each of these takes from two to several hundred milliseconds to import.
SLOW_LIBRARIES = """
    asyncio cbor2 concurrent.futures ctypes google_crc32c hashlib importlib.metadata logging ml_dtypes multiprocessing
    numpy pathlib pickle random shutil socket subprocess tempfile tomllib xxhash zipfile zstandard
"""
OTHER_FEATURES = """
    batches workers engine.fetcher places.hub places.stores transforms.adapters runtimes.llama_cpp
    transforms.dequantize.checkpoint transforms.quantization.quantizer formats.gguf.reader formats.training
    formats.ztensor.reader formats.registry.plugins formats.streaming.decompress
"""


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.mark.skipif("c" not in weightcast.DTypeConverter.kernels(), reason="the portable kernel needs numpy")
@pytest.mark.parametrize("command", ["convert", "inspect"])
def test_a_common_command_loads_no_slow_library_and_no_other_feature(tmp_path, command):
    options = [tmp_path / "out.safetensors", "--dtype", "bf16"] if command == "convert" else []
    # What click or the environment itself loads is not ours to choose.
    loaded = imported_by("-m", "weightcast", command, GOLDEN / "model.pt", *options) - imported_by("-c", "import click")
    assert "weightcast.formats.pytorch.unpickler" in loaded
    assert not loaded & {*SLOW_LIBRARIES.split(), *(f"weightcast.{name}" for name in OTHER_FEATURES.split())}


def test_the_help_loads_nothing_that_reads_a_file():
    loaded = imported_by("-m", "weightcast", "--help")
    assert "weightcast.cli.commands" in loaded
    assert "weightcast.formats.core" not in loaded
