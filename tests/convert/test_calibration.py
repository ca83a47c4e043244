"""What `calibrate` does before it needs torch. The rest is in tests/interop."""

import json

import pytest

import weightcast
from support import GOLDEN
from support.language_models import arrays_in, save_language_model
from weightcast.calibration.samples import read_sample
from weightcast.places.base import InMemory

CHAT = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "Hello"}]
FORMS = {
    "messages": {"messages": CHAT},
    "ShareGPT": {
        "id": 1,
        "conversations": [{"from": "human", "value": "Grüß dich"}, {"from": "gpt", "value": "Hello"}],
    },
    "parts": {"messages": [CHAT[0] | {"content": [{"type": "image"}, {"type": "text", "text": "Grüß dich"}]}, CHAT[1]]},
}


def documents(data, name="sample", tokens=1000):
    return read_sample(InMemory(name, data), tokens).documents


def turns(found):
    return [[{key: message[key] for key in ("role", "content")} for message in each.messages] for each in found]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_chats_are_read_as_windows_saves_them(form, encoding):
    line = json.dumps(FORMS[form], ensure_ascii=False)
    assert turns(documents(f"{line}\r\n\r\n{line}\r\n".encode(encoding))) == [CHAT, CHAT]


def test_chats_may_be_one_indented_list():
    assert turns(documents(json.dumps([FORMS["ShareGPT"]] * 2, indent=2).encode(), "a.json")) == [CHAT, CHAT]


def test_empty_records_are_skipped():
    found = documents(b'{"text": ""}\n{"text": null}\n{"messages": []}\n{"text": "a\\ud800"}')
    assert [each.text for each in found] == ["a?"]


def test_a_plain_text_may_begin_with_a_brace():
    assert [each.text for each in documents(b"{ a }\r\nb")] == ["{ a }\nb"]


def test_a_long_text_is_sampled_from_all_over():
    [found] = documents("".join(f"{number}\n" for number in range(300_000)).encode(), tokens=10_000)
    numbers = [int(line) for line in found.text.splitlines()]
    assert len(numbers) < 30_000
    assert numbers[-1] - numbers[0] > 150_000


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" \n", "no text"),
        ("Grüß dich".encode("cp1252"), "not UTF-8"),
        (b"PAR1\x15\0\x15", "not text"),
        (b'{"text": "a"}\n\n{"text": }', "line 3 is not valid JSON"),
        (b'{"text": "a"}\n{"prompt": "b"}', "line 2 has neither a chat nor a text, but 'prompt'"),
        (b'{"messages": [{"content": "a"}]}', "line 1 has no role"),
        (b'{"messages": [{"role": "user", "words": "a"}]}', "line 1 has no text"),
    ],
)
def test_a_bad_sample_is_refused(data, words):
    with pytest.raises(weightcast.DamagedError, match=words):
        documents(data)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("weightcast.common.extras.find_spec", lambda name: None)
    with pytest.raises(weightcast.UnsupportedError, match=r"pip install 'torch>=.*' 'transformers>="):
        weightcast.calibrate("model", "sample.txt", "out.gguf")


@pytest.mark.parametrize(
    ("name", "overwrite", "error", "words"),
    [
        ("out.gguf", False, weightcast.DestinationExistsError, "exists"),
        ("sample.txt", True, weightcast.OptionError, "replace an input"),
        ("model/model.safetensors", True, weightcast.OptionError, "replace an input"),
        ("model", True, weightcast.OptionError, "is a folder"),
    ],
)
def test_the_output_is_judged_before_the_model_is_loaded(tmp_path, monkeypatch, name, overwrite, error, words):
    monkeypatch.setattr("weightcast.common.extras.find_spec", lambda name: True)
    source = save_language_model(tmp_path / "model")
    for each in ("out.gguf", "sample.txt"):
        (tmp_path / each).write_text("old")
    with pytest.raises(error, match=words):
        weightcast.calibrate(source, tmp_path / "sample.txt", tmp_path / name, overwrite=overwrite)


def test_the_frozen_matrix_still_weighs_a_conversion(tmp_path):
    matrix, source = GOLDEN / "frozen/llama.imatrix.gguf", save_language_model(tmp_path / "model")
    assert arrays_in(matrix)["blk.1.ffn_down.weight.sensitivity"].shape == (1, 256)
    report = weightcast.convert(source, tmp_path / "out.gguf", quantize="q4_0", imatrix=matrix, dry_run=True)
    assert [each.code for each in report.remarks if each.code.startswith("imatrix")] == ["imatrix-used"]
