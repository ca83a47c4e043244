"""Which tensors stay in F32, whichever way a GGUF file is made."""

import pytest

import weightcast
from support import GOLDEN, gguf_files, normal
from support.language_models import types_in
from support.vision_model import save_vision_model


def dense_folder(name, folder):
    weightcast.convert(GOLDEN / f"frozen/{name}.gguf", folder, dequantize=True, dtype="f32")
    return folder


@pytest.mark.parametrize("name", ["deepseek_v3-q8_0", "gemma3n_text-q4_0"])
def test_casting_a_wide_file_gives_the_types_that_the_folder_does(name, tmp_path, output):
    weightcast.convert(folder := dense_folder(name, tmp_path / "source"), tmp_path / "wide.gguf")
    weightcast.convert(tmp_path / "wide.gguf", output, dtype="bf16", strict=True)
    weightcast.convert(folder, tmp_path / "direct.gguf", dtype="bf16")
    assert types_in(output) == types_in(tmp_path / "direct.gguf")


def test_a_dense_gate_is_not_taken_for_a_router_in_either_direction(tmp_path, output):
    weightcast.convert(dense_folder("deepseek_v3-q8_0", tmp_path / "source"), output, dtype="f16")
    weightcast.convert(output, tmp_path / "back", dtype="bf16")
    there, back = types_in(output), types_in(tmp_path / "back")
    assert (there["blk.0.ffn_gate.weight"], there["blk.1.ffn_gate_inp.weight"]) == ("F16", "F32")
    assert (back["model.layers.0.mlp.gate_proj.weight"], back["model.layers.1.mlp.gate.weight"]) == ("BF16", "F32")


def test_a_wide_projector_is_cast_as_its_folder_is_and_without_a_warning(tmp_path, output):
    weightcast.convert(source := save_vision_model(tmp_path / "source"), tmp_path / "wide.gguf", dtype="f32")
    weightcast.convert(tmp_path / "mmproj-wide.gguf", output, dtype="bf16", strict=True)
    weightcast.convert(source, tmp_path / "direct.gguf", dtype="bf16")
    assert types_in(output) == types_in(tmp_path / "mmproj-direct.gguf")


@pytest.mark.parametrize(("kind", "codes"), [("gemma4a", []), ("heron", ["unknown-architecture"])])
def test_only_a_projector_of_an_unknown_type_is_warned_of(kind, codes, tmp_path, output):
    keys = {"general.architecture": ("string", "clip"), "clip.audio.projector_type": ("string", kind)}
    tensors = {f"a.blk.0.{name}.weight": gguf_files.plain(normal(4, 4)) for name in ("conv_dw", "ffn_up")}
    report = weightcast.convert(gguf_files.save(tmp_path / "wide.gguf", tensors, keys), output, dtype="f16")
    assert [each.code for each in report.remarks if each.text in report.warnings] == codes
    assert types_in(output) == {"a.blk.0.conv_dw.weight": "F32", "a.blk.0.ffn_up.weight": "F16"}
