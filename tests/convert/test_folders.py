import json
import os
import resource

import numpy as np
import pytest

import weightcast
from support import contents, described, listing, normal, run
from support import torch_files as pt
from support.plain_files import save_safetensors, save_sharded
from weightcast import DamagedError, UnsupportedError

ARRAYS = {f"layers.{n}.weight": normal(10, 10, seed=n) for n in range(5)}
HALVES = [dict(list(ARRAYS.items())[:2]), dict(list(ARRAYS.items())[2:])]
CONFIG = {
    "torch_dtype": "float32",
    "text_config": {"dtype": "float32"},
    "größe": [1.5, None],
    "codec": {"dtype": "float32"},
}


def save_bin(path, arrays):
    pt.save(path, pt.tensors(arrays))


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "modèle"
    save_sharded(folder, HALVES, "pytorch_model", save_bin, ".bin")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.mark.parametrize(
    ("to", "stem", "suffix"),
    [(None, "model", ".safetensors"), ("pytorch", "pytorch_model", ".bin"), ("ztensor", "model", ".zt")],
)
def test_a_folder_is_resharded_and_merged_under_the_ecosystems_names(tmp_path, model, to, stem, suffix):
    weightcast.convert(model, out := tmp_path / "out-1.5B", to=to, max_shard_size="0.8kB")
    shards = [f"{stem}-0000{n}-of-00003{suffix}" for n in (1, 2, 3)]
    assert listing(out) == ["config.json", *shards, f"{stem}{suffix}.index.json", "tokenizer.json"]
    index = json.loads((out / f"{stem}{suffix}.index.json").read_text())
    assert index == {
        "metadata": {"total_size": 2000},
        "weight_map": {name: shards[n // 2] for n, name in enumerate(ARRAYS)},
    }
    assert contents(out) == contents(out / f"{stem}{suffix}.index.json") == described(ARRAYS)
    assert (out / "config.json").read_bytes() == (model / "config.json").read_bytes()
    weightcast.convert(model, out, overwrite=True)
    assert listing(out) == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_configs_and_indexes_however_saved_give_a_loadable_config(tmp_path, model, encoding, dtype):
    for path in model.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False)
        path.write_text(f"\n{text}\n", encoding=encoding, newline="\r\n")
    weightcast.convert(model, tmp_path / "out", dtype=dtype)
    changes = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}} if dtype else {}
    assert json.loads((tmp_path / "out" / "config.json").read_text("utf-8")) == CONFIG | changes


def test_stale_weights_and_training_state_stay_behind_and_are_reported(tmp_path, model):
    save_safetensors(model / "model.safetensors", {"newer": normal(1)})
    behind = [
        "checkpoint-500/model.safetensors",
        "model.fp16.safetensors",
        "onnx/model.onnx",
        "optimizer.pt",
        "tf_model.h5",
        "training_args.bin",
    ]
    for name in [*behind, "1_Pooling/config.json", "vocab.bin", ".git/HEAD"]:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    report = weightcast.convert(model, tmp_path / "out")
    assert listing(tmp_path / "out") == [
        "1_Pooling/config.json",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "vocab.bin",
    ]
    assert set(report.left_out_files) == {*behind, *(path.name for path in model.glob("pytorch_model*"))}
    assert "Preferred 'model.safetensors' to 'pytorch_model.bin.index.json'." in report.notes


def test_a_pipeline_converts_as_a_tree_and_a_variant_can_be_picked(tmp_path):
    for file, seed in [
        ("unet/diffusion_pytorch_model.bin", 0),
        ("unet/diffusion_pytorch_model.fp16.bin", 1),
        ("text/pytorch_model.bin", 2),
    ]:
        (path := tmp_path / "pipe" / file).parent.mkdir(parents=True, exist_ok=True)
        save_bin(path, {"w": normal(3, seed=seed)})
        (path.parent / "config.json").write_text('{"dtype": "float32"}')
    weightcast.convert(tmp_path / "pipe", out := tmp_path / "out", variant="fp16", dtype="f16", keep="text/*")
    assert contents(out / "unet/diffusion_pytorch_model.safetensors") == described({"w": normal(3, seed=1, dtype="f2")})
    assert contents(out / "text/model.safetensors") == described({"w": normal(3, seed=2)})
    assert [json.loads((out / name / "config.json").read_text())["dtype"] for name in ("unet", "text")] == [
        "float16",
        "float32",
    ]
    for options, cause in [({"variant": "ema"}, "variants are 'fp16'"), ({}, "2 components")]:
        with pytest.raises(UnsupportedError, match=cause):
            weightcast.convert(tmp_path / "pipe", tmp_path / "out.zt", **options)


def test_a_hub_cache_snapshot_is_copied_by_content(tmp_path, model):
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(model.iterdir()):
        path.rename(tmp_path / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    weightcast.convert(snapshot / "pytorch_model.bin.index.json", out := tmp_path / "out")
    assert contents(out) == described(ARRAYS)
    assert not any(path.is_symlink() for path in out.iterdir())


def edit_index(model, change):
    path = model / "pytorch_model.bin.index.json"
    weight_map = json.loads(path.read_text())["weight_map"] | change
    path.write_text(json.dumps({"weight_map": {name: file for name, file in weight_map.items() if file}}))


SECOND = "pytorch_model-00002-of-00002.bin"


@pytest.mark.parametrize(
    ("damage", "kind", "cause"),
    [
        (lambda model: (model / SECOND).unlink(), DamagedError, f"missing: '{SECOND}'"),
        (lambda model: os.truncate(model / SECOND, 900), DamagedError, f"{SECOND}: the file is truncated"),
        (lambda model: (model / "pytorch_model.bin.index.json").unlink(), DamagedError, "the shard .* but no index"),
        (lambda model: edit_index(model, {"ghost": SECOND}), DamagedError, "lists 'ghost' in this shard"),
        (lambda model: edit_index(model, {"x": "../other.bin"}), DamagedError, "not inside its folder"),
        (lambda model: edit_index(model, {"x": str(model.parent / "x.bin")}), DamagedError, "not inside its folder"),
        (lambda model: edit_index(model, {"x": "pytorch_model.bin.index.json"}), UnsupportedError, "named as a shard"),
        (lambda model: (model / "config.json").write_text("{"), DamagedError, "config.json: .* not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_folder_is_refused_before_any_writing(tmp_path, model, damage, kind, cause):
    damage(model)
    with pytest.raises(kind, match=cause):
        weightcast.convert(model, tmp_path / "out", progress=pytest.fail)
    assert os.listdir(tmp_path) == [model.name]


@pytest.mark.parametrize(
    "foreign",
    ["notes.txt", "adapter_model.safetensors", "model.fp16.safetensors", ".git/HEAD", "old/model.safetensors"],
)
def test_overwrite_never_deletes_what_we_would_not_have_written(tmp_path, model, foreign):
    weightcast.convert(model, out := tmp_path / "out")
    (out / foreign).parent.mkdir(exist_ok=True)
    (out / foreign).write_text("mine")
    with pytest.raises(weightcast.DestinationExistsError, match=f"would not write.*'{foreign}'"):
        weightcast.convert(model, out, overwrite=True)
    assert (out / foreign).read_text() == "mine"


@pytest.mark.parametrize("destination", ["modèle", "modèle/bf16", "modèle/merged.safetensors", ".", "alias/bf16"])
def test_a_destination_that_is_holds_or_lies_inside_the_source_is_refused(tmp_path, model, destination):
    (tmp_path / "alias").symlink_to(model)
    with pytest.raises(UnsupportedError, match="destination is the source"):
        weightcast.convert(model, tmp_path / destination, overwrite=True)


def test_ties_stay_in_one_shard_or_are_recorded_in_the_index(tmp_path):
    weight = pt.tensor(normal(100))
    source = pt.save(tmp_path / "in.pt", {"wte": weight, "mid": pt.tensor(normal(100)), "head": weight})
    weightcast.convert(source, tmp_path / "bin", to="pytorch", max_shard_size=400)
    assert weightcast.open(tmp_path / "bin").fetch("head").tied_to == "wte"
    weightcast.convert(source, tmp_path / "safe", tied="first", max_shard_size=400)
    assert json.loads((tmp_path / "safe/model.safetensors.index.json").read_text())["metadata"] == {
        "head": "wte",
        "total_size": 800,
    }


def test_more_shards_than_may_be_open_at_once(tmp_path):
    shards = [{f"w{n}": np.float32([n])} for n in range(150)]
    save_sharded(tmp_path / "many", shards)
    arguments = "convert", tmp_path / "many", tmp_path / "out", "--max-shard-size", "4", "--no-fsync"
    assert run(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))).returncode == 0
    assert contents(tmp_path / "out") == described({name: array for shard in shards for name, array in shard.items()})


def test_an_adapter_and_files_that_only_sound_like_weights_are_carried(tmp_path, model):
    for name in ("adapter_model.safetensors", "consolidated_results.json", "optimizer.safetensors"):
        (model / name).write_text(name)
    assert "optimizer.safetensors" in weightcast.convert(model, tmp_path / "out").left_out_files
    assert {"adapter_model.safetensors", "consolidated_results.json"} <= set(listing(tmp_path / "out"))


def test_a_component_is_never_dropped_and_diff_renames_within_it(tmp_path, model):
    (model / "2_Dense").mkdir()
    save_safetensors(model / "2_Dense/model.safetensors", {"layers.9.weight": normal(2)})
    with pytest.raises(UnsupportedError, match=r"only a part of its folder.*'2_Dense/model\.safetensors'"):
        weightcast.convert(model / "pytorch_model.bin.index.json", tmp_path / "out")
    weightcast.convert(model, tmp_path / "out", strip_prefix="layers.")
    assert weightcast.diff(model, tmp_path / "out", strip_prefix="layers.").equal
