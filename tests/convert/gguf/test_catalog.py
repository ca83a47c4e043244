"""Finding the families of an architecture, without importing the others."""

import subprocess
import sys

import pytest

from support import GOLDEN
from weightcast.runtimes.llama_cpp.catalog import architectures, families_run_as, known_families
from weightcast.runtimes.llama_cpp.keys import Architecture


def test_the_table_of_architectures_has_every_family():
    listed = {(name, family.model_type) for name in architectures() for family in families_run_as(name)}
    layouts = [(layout, family) for family in known_families() if family.model_class for layout in family.layouts]
    assert listed == {(each.name, family.model_type) for each, family in layouts if isinstance(each, Architecture)}


@pytest.mark.parametrize("call", ["inspect(path)", "convert(path, folder, dequantize=True)"])
def test_a_llama_imports_no_other_family(call, tmp_path):
    program = f"import sys, weightcast; _, path, folder = sys.argv; weightcast.{call}; print(*sys.modules)"
    command = [sys.executable, "-c", program, GOLDEN / "frozen/llama-q4_k_m.gguf", tmp_path / "back"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in modules if ".families.known." in name] == ["weightcast.families.known.llama"]
