"""The paths of the machine that trained a model stay behind."""

import json

import pytest

import weightcast
from support import listing, normal
from support.adapters import config_in, lora, save_adapter
from support.language_models import edit_config, metadata_in, save_language_model
from support.plain_files import save_safetensors
from support.remedies import flags_in

HOME = "/home/ada/secret-project/base"
CACHED = "/home/ada/.cache/huggingface/hub/models--org--base-1.5b/snapshots/" + "a" * 40


@pytest.fixture
def model(tmp_path):
    return save_language_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def converted(model, out):
    def settings(name, document):
        (model / name).write_text(json.dumps(document))
        weightcast.convert(model, out, strict=True)
        return json.loads((out / name).read_text())

    return settings


@pytest.mark.parametrize(
    "path", [HOME, "/base", "~/base", "./base", "../base", "tmp/", "a/b/c", "run/checkpoint-5", r"C:\Users\ada\base"]
)
def test_a_local_origin_is_removed_at_any_depth(model, out, path):
    expected = config_in(model) | {"text_config": {"towers": [{"depth": 2}]}}
    edit_config(model, _name_or_path=path, text_config={"towers": [{"_name_or_path": path, "depth": 2}]})
    weightcast.convert(model, out, strict=True)
    assert config_in(out) == expected


@pytest.mark.parametrize("name", ["org/base-1.5b", "gpt2", ""])
def test_a_config_with_a_hub_id_keeps_its_bytes(model, out, name):
    weightcast.convert(edit_config(model, _name_or_path=name, id2label={"0": "/m/09x0r"}), out, strict=True)
    assert (out / "config.json").read_bytes() == (model / "config.json").read_bytes()


def test_a_later_rewrite_does_not_bring_the_path_back(model, out):
    weightcast.convert(edit_config(model, _name_or_path=HOME, dtype="bfloat16"), out, dtype="f32")
    assert "_name_or_path" not in config_in(out)


def test_a_snapshots_path_becomes_its_id(converted):
    assert converted("model_index.json", {"_name_or_path": CACHED}) == {"_name_or_path": "org/base-1.5b"}


def test_a_tokenizer_loses_the_paths_of_its_files(converted):
    paths = {"special_tokens_map_file": f"{HOME}/special_tokens_map.json", "vocab_file": f"{HOME}/tokenizer.json"}
    rest = {"sep_token": "/", "tokenizer_file": None}
    assert converted("tokenizer_config.json", {"name_or_path": HOME, **paths, **rest}) == rest


def test_a_quantizers_record_loses_its_paths(converted):
    assert converted("quantize_config.json", {"bits": 4, "model_name_or_path": HOME}) == {"bits": 4}


def test_the_hash_of_a_rewritten_file_is_left_out(model, out):
    (model / "tokenizer_config.json").write_text(json.dumps({"name_or_path": HOME}))
    (model / "tokenizer_config.json.md5").write_text("0" * 32)
    assert weightcast.convert(model, out).left_out_files == ("tokenizer_config.json.md5",)
    assert "tokenizer_config.json.md5" not in listing(out)


def test_a_path_that_a_loader_may_need_is_kept_with_a_warning(model, out):
    report = weightcast.convert(edit_config(model, mm_vision_tower=HOME), out)
    assert [each.fields["keys"] for each in report.remarks if each.code == "local-path-kept"] == [["mm_vision_tower"]]
    assert config_in(out)["mm_vision_tower"] == HOME


@pytest.mark.parametrize(
    ("base", "expected"), [(HOME, None), (CACHED, "org/base-1.5b"), ("org/base", "org/base"), ("../base", "../base")]
)
def test_an_adapter_keeps_only_a_base_that_others_can_find(tmp_path, out, base, expected):
    weightcast.convert(save_adapter(tmp_path / "run", lora("q", 4, 4)[0], base_model_name_or_path=base), out)
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == expected


def test_the_note_says_how_an_adapter_keeps_its_base(tmp_path, out):
    run = save_adapter(tmp_path / "run", lora("q", 4, 4)[0], base_model_name_or_path=HOME)
    _, name = flags_in(" ".join(weightcast.convert(run, out, dry_run=True).notes), "--include-files")
    weightcast.convert(run, out, include_files=name, strict=True)
    assert (out / name).read_bytes() == (run / name).read_bytes()


@pytest.mark.parametrize("end", ["\n", "\r\n", " \t\n"])
@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (f"base_model: {HOME}\ntags:\n- base_model:adapter:{HOME}\n- lora", "tags:\n- lora"),
        (f"base_model:\n- '{HOME}'\nlicense: mit", "license: mit"),
        (f"base_model:\n- {HOME}\n- org/other", "base_model:\n- org/other"),
        (f"base_model:\n  - {CACHED}\n  - {HOME}", "base_model:\n  - org/base-1.5b"),
    ],
)
def test_a_model_card_loses_its_local_base(model, out, header, expected, end):
    (model / "README.md").write_bytes(f"---\n{header}\n---\nTuned from {HOME}.\n".replace("\n", end).encode())
    weightcast.convert(model, out, strict=True)
    assert (out / "README.md").read_bytes() == f"---\n{expected}\n---\nTuned from base.\n".replace("\n", end).encode()


@pytest.mark.parametrize("options", [{}, {"dtype": "f32"}])
def test_diff_takes_a_removed_path_for_no_difference(model, out, options):
    (model / "tokenizer_config.json").write_text(json.dumps({"name_or_path": HOME}))
    weightcast.convert(edit_config(model, _name_or_path=HOME), out, **options)
    assert weightcast.diff(model, out, files=True, **options)


def test_a_gguf_file_still_gets_the_settings_of_such_a_tokenizer(tmp_path, model):
    settings = json.loads((model / "tokenizer_config.json").read_text()) | {"name_or_path": HOME, "chat_template": "T"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    weightcast.convert(model, out := tmp_path / "out.gguf")
    assert metadata_in(out)["tokenizer.chat_template"] == "T"


@pytest.mark.parametrize(("name", "expected"), [(HOME, "base"), ("/models/Phi-3-mini/final", "Phi-3-mini")])
def test_a_gguf_file_loses_the_paths_in_its_metadata(tmp_path, model, name, expected):
    paths = {"general.name": name, "quantize.imatrix.file": "/data/ada/imatrix.dat"}
    weightcast.convert(model, first := tmp_path / "first.gguf", metadata=paths)
    weightcast.convert(first, second := tmp_path / "second.gguf", strict=True)
    assert {key: metadata_in(first)[key] for key in paths} == paths
    assert [metadata_in(second).get(key) for key in paths] == [expected, None]


def test_other_metadata_loses_only_paths(tmp_path):
    kept = {"format": "pt", "trigger": "/imagine/ a cat", "url": "https://example.org/a/b"}
    source = save_safetensors(tmp_path / "in.safetensors", {"w": normal(2)}, kept | {"ss_output_dir": "/srv/ada/out"})
    weightcast.convert(source, out := tmp_path / "out.safetensors", strict=True)
    assert metadata_in(out) == kept


@pytest.mark.parametrize("root", ["/gpfs", "/lustre", "/nfs2", "/opt/ml", "/kaggle/input"])
def test_a_path_on_a_cluster_is_local_under_any_key(tmp_path, root):
    source = save_safetensors(tmp_path / "in.safetensors", {"w": normal(2)}, {"teacher": f"{root}/ada/base"})
    weightcast.convert(source, out := tmp_path / "out.safetensors")
    assert "teacher" not in metadata_in(out)
