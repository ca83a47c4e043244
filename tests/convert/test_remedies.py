"""Each message that names a command or a flag is followed to the letter, and must lead to the right model.

The messages about wrapped names, --strict, side files in `diff` and batches are followed in those features' tests.
"""

import ast
import json
import re
from pathlib import Path

import click
import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, ROOT, contents, described, normal
from support import torch_files as pt
from support.mock_hub import MockHub
from support.places import ObjectSite
from support.plain_files import Generation2, dense, load_safetensors, save_safetensors, save_sharded
from support.remedies import attempt, command_in, flags_in, follow, refusal, succeed, tensor_in
from weightcast.cli.commands import weightcast as group
from weightcast.places.stores.objects import ObjectPlace

W = {"w": normal(2, 3)}
FP8 = ml_dtypes.float8_e4m3fn
SCALED = {"a.weight": np.array([[1, 2], [3, 4]], FP8), "a.weight_scale_inv": np.float32([[0.5]])}
UNSCALED = {"a.weight": np.array([[0.5, 1], [1.5, 2]], ml_dtypes.bfloat16)}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(arrays, name="in"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return save_safetensors(Path(name), arrays)


# Messages about how to run a GGUF file name these.
LLAMA_CPP_FLAGS = {"--embd-normalize", "--lora", "--lora-scaled", "--mmproj", "--pooling"}


def test_every_flag_that_a_message_names_exists():
    context = click.Context(group)
    flags = {flag for command in group.commands.values() for each in command.get_params(context) for flag in each.opts}
    named = set()
    for path in (*(ROOT / "convert").rglob("*.py"), *(ROOT / "formats").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        # The flags of other programs stand in a command of theirs, between backticks.
        ours = re.sub(r"`(?!weightcast|--)[^`\n]*`", "", "\n".join(text for text in texts if " " in text))
        named.update(re.findall(r"(?<![\w(!|-])--[a-z][a-z-]+", ours))
    assert len(named) > 15
    assert named - flags == LLAMA_CPP_FLAGS


def test_keep_leaves_what_would_overflow():
    large = {"it's [big]": np.float32([1e9]), "also*": np.float32([-1e9])}
    follow("--keep", "convert", save({**large, "also fine": np.float32([1])}), "out.zt", "--dtype", "f16")
    assert contents("out.zt") == described({**large, "also fine": np.float16([1])})


def test_keep_names_a_tie_by_both_its_names_as_patterns_see_them():
    pt.save("in.pt", {"model": dict.fromkeys(("old.a", "old.b"), pt.tensor(np.float32([1e9])))})
    follow("--keep", "convert", "in.pt", "out.zt", "--dtype", "f16", "--strip-prefix", "old.")
    assert contents("out.zt") == described(dict.fromkeys("ab", np.float32([1e9])))


def test_keep_names_a_tensor_of_a_component_with_its_folder():
    save({"w": np.float32([1e9])}, "in/unet/model.safetensors")
    save({"w": np.float32([1])}, "in/vae/model.safetensors")
    follow("--keep", "convert", "in", "out", "--dtype", "f16")
    assert contents("out") == described({"unet/w": np.float32([1e9]), "vae/w": np.float16([1])})


def test_saturating_gives_the_largest_value():
    follow("--on-overflow", "convert", save({"w": np.float32([1e9])}), "out.zt", "--dtype", "f16", may_warn=True)
    assert contents("out.zt") == described({"w": np.float16([65504])})


def test_saturating_also_covers_the_arithmetic_before_a_cast():
    source = save({"a.weight": np.array([[448]], FP8), "a.weight_scale": np.float32([3e38])})
    follow("--on-overflow", "convert", source, "out.zt", "--dequantize", may_warn=True)
    assert contents("out.zt") == described({"a.weight": np.float32([[np.finfo(np.float32).max]])})


def test_dequantize_applies_the_scales():
    follow("--dequantize", "convert", save(SCALED), "out.zt", "--dtype", "bf16")
    assert contents("out.zt") == described(UNSCALED)


@pytest.mark.parametrize("number", [1, 2], ids=["weight", "scale"])
def test_a_shard_without_its_partner_points_to_its_folder(number):
    save_sharded(Path("in"), [{name: array} for name, array in SCALED.items()])
    Path("in/config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    message = refusal("convert", f"in/model-0000{number}-of-00002.safetensors", "out.zt", "--dtype", "bf16")
    assert "whole folder" in message
    succeed("convert", "in", "out.zt", "--dtype", "bf16", *flags_in(message, "--dequantize"))
    assert contents("out.zt") == described(UNSCALED)


@pytest.mark.parametrize("name", ["out.zt", "folder"])
def test_overwrite_replaces_the_destination(name):
    succeed("convert", GOLDEN / "model.pt", name)
    follow("--overwrite", "convert", save(W), name)
    assert contents(name) == described(W)


def test_overwrite_is_not_advised_where_it_would_be_refused():
    save(W, "folder/theirs.txt")
    assert "Pass --overwrite" not in refusal("convert", save(W), "folder")


def test_a_destination_with_no_known_suffix_can_be_mended_in_each_way():
    message = refusal("convert", save(W), "out.weights")
    suffixes = re.findall(r" (\.[a-z]+)", message)
    assert len(suffixes) >= 3
    for ending in (*suffixes, "/"):
        succeed("convert", "in", f"new.weights{ending}", may_warn=ending == ".gguf")
        assert contents(f"new.weights{ending}") == described(W)
    succeed("convert", "in", "out.weights", *flags_in(message, "--to", "ztensor"))
    assert contents("out.weights") == described(W)


def test_a_level_gets_its_compression():
    follow("--compress", "convert", save(W), "out.zt", "--level", "9")
    assert contents("out.zt") == described(W)


def test_the_variant_in_the_error_is_one_that_the_folder_has():
    save(W, "in/model.fp16.safetensors")
    follow("--variant", "convert", "in", "out.zt")
    assert contents("out.zt") == described(W)


def test_a_folder_with_no_variants_is_converted_without_the_flag():
    save(W, "in/model.safetensors")
    assert "leave out --variant" in refusal("convert", "in", "out", "--variant", "fp16")
    succeed("convert", "in", "out")
    assert contents("out") == described(W)


def test_the_variant_in_the_error_of_diff_reaches_the_side_that_needs_it():
    save(W, "a/model.safetensors")
    for variant in ("bf16", "fp16"):
        save(W, f"b/model.{variant}.safetensors")
    assert "Equal" in follow("--variant", "diff", "a", "b")


def test_include_chooses_within_components_where_a_key_cannot():
    save({"ema.w": W["w"], "other": normal(1)}, "in/unet/model.safetensors")
    message = refusal("convert", "in", "out", "--key", "unet/ema")
    succeed("convert", "in", "out", *flags_in(message, "--include", "unet/ema.*"))
    assert contents("out") == described({"unet/ema.w": W["w"]})


def test_the_keys_that_an_error_lists_can_be_taken():
    pt.save("in.pt", {"net": pt.tensors(W)})
    [key] = re.findall(r"'(\w+)'", refusal("convert", "in.pt", "out.zt", "--key", "model").splitlines()[1])
    succeed("convert", "in.pt", "out.zt", "--key", key)
    assert contents("out.zt") == described(W)


def test_all_reaches_what_the_default_key_left_out():
    pt.save("in.pt", {"model": pt.tensors({"v": normal(1)}), "ema": pt.tensors(W)})
    follow("--all", "convert", "in.pt", "out.zt", "--include", "ema.*")
    assert contents("out.zt") == described({"ema.w": W["w"]})
    with weightcast.open("in.pt") as checkpoint, pytest.raises(KeyError, match="all=True"):
        checkpoint.fetch("ema.w")
    assert "ema.w" in contents("in.pt", all=True)


def test_inspect_shows_the_names_as_an_error_promises():
    with weightcast.open(save(W)) as checkpoint, pytest.raises(KeyError) as raised:
        checkpoint.fetch("typo")
    assert "\nw " in succeed(*command_in(raised.value.remedy), "in")
    pt.save("empty.pt", {})
    assert "0 tensors" in succeed(*command_in(refusal("convert", "empty.pt", "out.zt")), "empty.pt")


def meta():
    return pt.Object("torch._utils._rebuild_meta_tensor_no_storage", (pt.Global("torch.float32"), (2,), (1,), False))


def nested():
    parts = normal(2), np.int64([[2]]), np.int64([[1]]), np.int64([0])
    return pt.Object("torch._utils._rebuild_nested_tensor", tuple(map(pt.tensor, parts)))


def with_bad(bad):
    return lambda: pt.save("in", {"old.w": pt.tensor(W["w"]), **bad})


def with_bad_object(shape, dtype, data, fields=None, **part_fields):
    def write():
        file = Generation2()
        good = dense(W["w"].shape, file.part("f32", W["w"].tobytes()))
        file.save(
            Path("in"), {"old.w": good, "old.bad": dense(shape, file.part(dtype, data, **part_fields)) | (fields or {})}
        )

    return write


UNFIT = {
    "meta": (with_bad({"old.bad": meta()}), "out.zt"),
    "nested": (with_bad({"old.bad": nested()}), "out.zt"),
    "one name twice": (with_bad({"old.bad": pt.tensor(normal(1)), "old": pt.tensors({"bad": normal(1)})}), "out.zt"),
    "no such dtype": (with_bad({"old.bad": pt.tensor(np.complex128([1]))}), "out.safetensors"),
    "stray bools": (with_bad({"old.bad": pt.tensor(np.uint8([2]).view(bool))}), "out.zt"),
    "unknown layout": (with_bad_object([1], "u8", b"1", {"layout": "vendor.new/1"}), "out.zt"),
    "half a byte": (with_bad_object([1], "u8", b"\1", type="f4_e2m1"), "out.safetensors"),
    "half a pair": (with_bad_object([1], "u8", b"\1", type="f4_e2m1"), "out.pt"),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_exclude_takes_the_name_in_the_error_even_after_renaming(kind):
    write, destination = UNFIT[kind]
    write()
    arguments = "convert", "in", destination, "--strip-prefix", "old."
    message = refusal(*arguments)
    succeed(*arguments, *flags_in(message, "--exclude", tensor_in(message)))
    assert contents(destination) == described(W)


@pytest.mark.parametrize("kind", ["meta", "nested", "unknown layout"])
def test_diff_can_leave_out_what_it_cannot_compare(kind):
    UNFIT[kind][0]()
    message = refusal("diff", "in", "in")
    shown = succeed("diff", "in", "in", *flags_in(message, "--exclude"), *flags_in(message, "--ignore-extra"))
    assert "Equal: 1 tensor compared" in shown


@pytest.mark.parametrize("kind", ["meta", "one name twice"])
def test_verify_names_a_command_that_checks_the_rest(kind):
    UNFIT[kind][0]()
    assert "old.w" in succeed(*command_in(refusal("verify", "in")))


def test_rename_takes_the_name_in_the_error():
    pt.save("in.pt", {"old.__metadata__": pt.tensor(W["w"])})
    arguments = "convert", "in.pt", "out.safetensors", "--strip-prefix", "old."
    message = refusal(*arguments)
    succeed(*arguments, *flags_in(message, "--rename", f"^{tensor_in(message)}$=w"))
    assert contents("out.safetensors") == described(W)


def test_tied_first_saves_what_the_note_says():
    pt.save("in.pt", dict.fromkeys("wv", pt.tensor(W["w"])))
    note = succeed("convert", "in.pt", "copy.safetensors")
    assert "would save 24 bytes" in note
    succeed("convert", "in.pt", "first.safetensors", *flags_in(note, "--tied"))
    assert load_safetensors(Path("first.safetensors"))[0] == described(W)


def test_unfold_and_json_show_what_a_summary_leaves_out():
    save({f"layers.{number}.w": normal(1) for number in range(30)})
    assert "layers.29.w" in succeed("inspect", "in", *flags_in(succeed("inspect", "in"), "--unfold"))
    arguments = "diff", "in", save(W, "other")
    report = attempt(*arguments, *flags_in(attempt(*arguments).stdout, "--json")).stdout
    assert len(json.loads(report)["missing"]) == 30


def test_diff_checks_an_upload_that_verify_cannot(monkeypatch):
    site = ObjectSite()
    monkeypatch.setattr(ObjectPlace, "at", lambda url: site.place(url.removeprefix("s3://bucket/")))
    paths = save(W), "s3://bucket/out.zt"
    message = refusal("convert", *paths, "--verify")
    succeed("convert", *paths)
    assert "Equal" in succeed(*command_in(message), *paths)


def test_a_bare_model_name_is_pointed_to_the_hub(monkeypatch, tmp_path):
    with MockHub() as hub:
        hub.point_client_here(monkeypatch, tmp_path / "hf")
        hub.put("model.safetensors", save(W).read_bytes())
        url = refusal("convert", "owner/model", "out.zt").split()[-1]
        succeed("convert", url, "out.zt")
    assert contents("out.zt") == described(W)


@pytest.mark.parametrize("path", ["model", "absent/model.pt", "runs/typo", "./a/b", "a/b/c", "/a/b"])
def test_an_ordinary_missing_path_is_not(path):
    Path("runs").mkdir()
    assert "hf://" not in refusal("inspect", path)


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B", "owner/model@v1.0"])
def test_a_name_with_dots_or_a_revision_is(name):
    assert refusal("inspect", name).endswith(f"hf://{name}\n")
