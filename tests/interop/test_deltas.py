"""Deltas of a real optimizer's steps, from state dicts, and as the model of `calibrate`."""

import pytest
import safetensors.torch
import torch

import weightcast
from support.language_models import arrays_in
from support.tiny_models import PROMPT, saved, tiny_model
from weightcast.torch import load_file, save_file


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-6)
    tokens = torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return model


def in_bf16(state):
    return {name: tensor.to(torch.bfloat16) for name, tensor in state.items()}


def test_a_delta_from_a_file_or_from_memory_loads_as_the_state(tmp_path):
    model = tiny_model("llama", {})
    before = in_bf16(model.state_dict())
    safetensors.torch.save_file(before, base := tmp_path / "0.safetensors")
    after = stepped(model).state_dict()
    save_file(after, from_file := tmp_path / "file.zt", dtype="bf16", delta_from=base)
    save_file(after, from_memory := tmp_path / "memory.zt", dtype="bf16", delta_from=before)
    assert from_file.read_bytes() == from_memory.read_bytes()
    assert from_file.stat().st_size < base.stat().st_size / 5
    torch.testing.assert_close(load_file(from_file, base=base), in_bf16(after), rtol=0, atol=0)


def test_an_earlier_state_that_was_not_cloned_is_refused(tmp_path):
    model = tiny_model("llama", {})
    before = model.state_dict()
    with pytest.raises(weightcast.OptionError, match="shares its memory"):
        save_file(stepped(model).state_dict(), tmp_path / "1.zt", delta_from=before)


def test_a_delta_from_memory_replaces_no_file(tmp_path):
    states = [{"w": torch.full((8,), float(step))} for step in range(3)]
    save_file(states[0], first := tmp_path / "0.zt")
    save_file(states[1], second := tmp_path / "1.zt", delta_from=states[0], overwrite=True)
    for path in (first, second):
        with pytest.raises(weightcast.UnsupportedError, match="Save each step under a new name"):
            save_file(states[2], path, delta_from=states[1], overwrite=True)
    with pytest.raises(weightcast.OptionError, match="takes paths, and not tensors"):
        load_file(second, base=states[0])
    torch.testing.assert_close(load_file(second, base=first), states[1])


def test_calibrate_reads_a_delta_as_its_folder(tmp_path):
    model = tiny_model("llama", {})
    old, new = saved(model, tmp_path / "0"), saved(stepped(model), tmp_path / "1")
    weightcast.convert(new, delta := tmp_path / "1.zt", delta_from=old)
    (text := tmp_path / "text.txt").write_text(PROMPT * 8)
    options = {"window": 32, "tokens": 64, "threads": 1}
    weightcast.calibrate(delta, text, tmp_path / "found.gguf", base=old, **options)
    weightcast.calibrate(new, text, tmp_path / "expected.gguf", **options)
    torch.testing.assert_close(arrays_in(tmp_path / "found.gguf"), arrays_in(tmp_path / "expected.gguf"))
