"""--delta-from and --base, as people use them: on folders, on training checkpoints and in chains."""

import io
import json
import random
import resource
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import weightcast
from support import GOLDEN, contents, described, flip_bit, listing, normal, peak_mib, run, sha256
from support import torch_files as pt
from support.adapters import lora, save_adapter
from support.delta_files import assembled, delta_of
from support.language_models import HIDDEN, save_language_model, weights
from support.mock_hub import MockHub
from support.places import ObjectSite
from support.plain_files import load_safetensors, save_safetensors, save_sharded
from support.remedies import flags_in, refusal, succeed, warning
from support.training_files import dcp_files, save_zero, write_files
from weightcast.common.stopping import Threads
from weightcast.engine import machine
from weightcast.formats.gguf.metadata import I16, U64, Array
from weightcast.formats.ztensor.delta import FRAME_BYTES, ROW, digest_of_frames
from weightcast.places.stores.objects import ObjectPlace

BF16 = ml_dtypes.bfloat16
# The manifest, the index and the frames each begin on a page of their own.
LEAST_BYTES = 4 * 4096


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(arrays, seed):
    """One value in a hundred changes."""
    chance = np.random.default_rng(seed)
    masks = {name: chance.random(array.shape) < 0.01 for name, array in arrays.items()}
    return {name: np.where(masks[name], array * 1.1, array).astype(array.dtype) for name, array in arrays.items()}


def steps(first, count):
    found = [first]
    while len(found) < count:
        found.append(trained(found[-1], len(found)))
    return found


def in_bf16(arrays):
    return {name: array.astype(BF16) for name, array in arrays.items()}


def files_in(folder):
    return {name: (Path(folder) / name).read_bytes() for name in listing(Path(folder))}


def save(arrays, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return save_safetensors(Path(name), arrays)


def size_of(path):
    return Path(path).stat().st_size


F32 = steps({"a.weight": normal(256, 256), "b.weight": normal(128, 256, seed=1), "b.bias": normal(128, seed=2)}, 4)
PLAIN = list(map(in_bf16, F32))
MODELS = steps(weights(), 3)
NOISE = random.Random(0).randbytes(100_000).hex()


@pytest.fixture
def chain():
    """0.safetensors to 3.safetensors, and deltas/1.zt to deltas/3.zt."""
    Path("deltas").mkdir()
    for number, arrays in enumerate(PLAIN):
        save(arrays, f"{number}.safetensors")
        if number:
            weightcast.convert(f"{number}.safetensors", f"deltas/{number}.zt", delta_from=f"{number - 1}.safetensors")


@pytest.fixture
def folders():
    """run/step-100 to run/step-102, and deltas/101.zt and deltas/102.zt."""
    for number, arrays in enumerate(MODELS, start=100):
        folder = save_language_model(Path(f"run/step-{number}"), arrays, architectures=["LlamaForCausalLM"])
        (folder / "README.md").write_text(NOISE)
    for number in (101, 102):
        succeed("convert", f"run/step-{number}", f"deltas/{number}.zt", "--delta-from", f"run/step-{number - 1}")


BASES = "--base", "run/step-100", "--base", "deltas/101.zt"


@pytest.mark.usefixtures("folders")
class TestFolders:
    @pytest.mark.parametrize("options", [(), ("--quantize", "fp8"), ("--max-shard-size", "50kB")])
    def test_a_chain_converts_as_its_checkpoint_does(self, options):
        succeed("convert", "deltas/102.zt", "served", *BASES, *options)
        succeed("convert", "run/step-102", "expected", *options)
        assert files_in("served") == files_in("expected")

    def test_it_converts_to_gguf_as_its_checkpoint_does(self):
        succeed("convert", "deltas/102.zt", "served.gguf", *BASES, "--metadata", "general.name=x")
        succeed("convert", "run/step-102", "expected.gguf", "--metadata", "general.name=x")
        assert Path("served.gguf").read_bytes() == Path("expected.gguf").read_bytes()

    def test_files_that_equal_the_bases_take_no_room(self):
        assert size_of("deltas/101.zt") < LEAST_BYTES + 5000

    def test_a_delta_from_a_delta_is_the_same_file(self):
        succeed("convert", "run/step-102", "again.zt", "--delta-from", "deltas/101.zt", *BASES[:2], "--verify")
        assert Path("again.zt").read_bytes() == Path("deltas/102.zt").read_bytes()

    def test_new_changed_and_removed_files_follow_the_chain(self):
        Path("run/step-101/README.md").write_text(NOISE[::-1])
        Path("run/step-101/gone.txt").write_text("gone")
        Path("run/step-102/README.md").write_text(NOISE[::-1])
        Path("run/step-102/new.txt").write_text("")
        for step in (101, 102):
            weightcast.convert(
                f"run/step-{step}", f"deltas/{step}.zt", delta_from=f"run/step-{step - 1}", overwrite=True
            )
        succeed("convert", "deltas/102.zt", "served", *BASES)
        found, expected = files_in("served"), files_in("run/step-102")
        assert found | {"model.safetensors": b""} == expected | {"model.safetensors": b""}

    @pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip_bit(path, 5)], ids=["missing", "changed"])
    @pytest.mark.parametrize(("file", "destination"), [("README.md", "served"), ("tokenizer.json", "served.gguf")])
    def test_a_file_that_is_no_longer_in_the_base_is_refused(self, harm, file, destination):
        harm(Path("run/step-100", file))
        message = refusal("convert", "deltas/102.zt", destination, *BASES)
        assert f"it takes '{file}' from the folder that it was made from" in message
        assert not Path(destination).exists()
        succeed("convert", "deltas/102.zt", destination, *BASES, "--base", "run/step-102")

    def test_such_a_file_can_be_left_out(self):
        Path("run/step-100/README.md").unlink()
        arguments = "convert", "deltas/102.zt", "served", *BASES
        succeed(*arguments, *flags_in(refusal(*arguments), "--exclude-files"))
        assert "README.md" not in listing(Path("served"))

    def test_settings_that_are_optional_are_not_taken_for_absent(self):
        for step in (100, 101):
            Path(f"run/step-{step}/generation_config.json").write_text('{"temperature": 0.5}')
        weightcast.convert("run/step-101", "own.zt", delta_from="run/step-100")
        Path("run/step-100/generation_config.json").unlink()
        assert "generation_config.json" in refusal("convert", "own.zt", "out.gguf", "--base", "run/step-100")

    def test_verify_checks_the_files_too(self):
        flip_bit(Path("run/step-100/README.md"), 5)
        assert "'README.md'" in refusal("verify", "deltas/102.zt", *BASES)

    def test_bare_weights_are_enough_of_a_base_for_bare_weights(self):
        weightcast.convert("run/step-100", "elsewhere/weights.pt")
        weightcast.convert("deltas/101.zt", "out.safetensors", base="elsewhere/weights.pt")
        assert load_safetensors(Path("out.safetensors"))[0] == described(MODELS[1])

    @pytest.mark.parametrize("made_from", ["run/step-100", "100.gguf"])
    def test_a_base_may_be_laid_out_for_llama_cpp(self, made_from):
        weightcast.convert("run/step-100", "100.gguf")
        report = weightcast.convert("run/step-101", "own.zt", delta_from=made_from)
        assert "delta-stored-whole" not in [each.code for each in report.remarks]
        assert contents("own.zt", base="100.gguf") == described(MODELS[1])

    @pytest.mark.parametrize("destination", ["out.gguf", "out"])
    def test_a_gguf_model_stays_one(self, destination):
        for step in (100, 101):
            weightcast.convert(f"run/step-{step}", f"{step}.gguf")
        weightcast.convert("101.gguf", "own.zt", delta_from="100.gguf", verify=True, strict=True)
        weightcast.convert("own.zt", f"back/{destination}", base="100.gguf", strict=True)
        weightcast.convert("101.gguf", f"expected/{destination}")
        assert files_in("back") == files_in("expected")

    def test_a_link_may_be_laid_out_for_llama_cpp(self):
        for step in (100, 101):
            weightcast.convert(f"run/step-{step}", f"{step}.gguf")
        weightcast.convert("101.gguf", "1.zt", delta_from="100.gguf")
        weightcast.convert("run/step-102", "2.zt", delta_from="1.zt", base="100.gguf", strict=True)
        assert contents("2.zt", base=["100.gguf", "1.zt"]) == described(MODELS[2])

    @pytest.mark.parametrize("name", ["Shot at 1\u202fPM.png", "a\\\\b.txt"])
    def test_a_file_may_have_an_odd_name(self, name):
        Path("run/step-101", name).write_text("odd")
        weightcast.convert("run/step-101", "own.zt", delta_from="run/step-100")
        weightcast.convert("own.zt", "back", base="run/step-100")
        assert Path("back", name).read_text() == "odd"

    def test_large_files_need_no_temporary_folder(self, monkeypatch):
        for step, name in ((100, "kept.png"), (101, "kept.png"), (101, "new.png")):
            Path(f"run/step-{step}", name).write_text(NOISE * 12)
        weightcast.convert("run/step-101", "own.zt", delta_from="run/step-100")
        monkeypatch.setattr(tempfile, "tempdir", "absent")
        weightcast.convert("own.zt", "back", base="run/step-100")
        assert Path("back/kept.png").read_text() == Path("back/new.png").read_text() == NOISE * 12

    def test_verify_finds_damage_in_a_file_of_an_earlier_delta(self):
        for step in (101, 102):
            Path(f"run/step-{step}/README.md").write_text(NOISE[::-1])
        weightcast.convert("run/step-101", "1.zt", delta_from="run/step-100")
        weightcast.convert("run/step-102", "2.zt", delta_from="run/step-101")
        flip_bit(Path("1.zt"), 50_000)
        for command in (("verify", "2.zt"), ("convert", "2.zt", "out")):
            assert "error: 1.zt: " in refusal(*command, "--base", "run/step-100", "1.zt")

    def test_a_frozen_delta_gives_its_folder(self):
        save_language_model(Path("base"), MODELS[0])
        Path("base/README.md").write_text(NOISE)
        weightcast.convert(GOLDEN / "frozen/delta-of-folder.zt", "back", base="base")
        assert load_safetensors(Path("back/model.safetensors"))[0] == described(MODELS[1])
        assert Path("back/README.md").read_text() == NOISE
        assert json.loads(Path("back/config.json").read_text())["model_type"] == "llama"

    def test_private_files_stay_out(self):
        Path("run/step-101/.env").write_text("KEY=1")
        report = weightcast.convert("run/step-101", "own.zt", delta_from="run/step-100")
        assert report.left_out_files == (".env",)
        Path("run/step-101/notes.txt").write_text("hf_" + "aB3dE5gH7jK9mN1pQ2sT4vW6yZ8bC0eFxy")
        assert "would be published" in refusal("convert", "run/step-101", "other.zt", "--delta-from", "run/step-100")

    def test_the_delta_does_not_name_its_base(self):
        assert b"step-100" not in Path("deltas/101.zt").read_bytes()

    def test_a_side_file_is_checked_against_its_sum(self):
        weightcast.convert("run/step-101", "summed", checksums=True)
        flip_bit(Path("summed/tokenizer.json"), size_of("summed/tokenizer.json") // 2)
        assert "SHA-256" in refusal("convert", "summed", "own.zt", "--delta-from", "run/step-100")

    def test_diff_compares_either_side_with_its_files(self):
        assert weightcast.diff("deltas/102.zt", "run/step-102", base=["run/step-100", "deltas"], files=True)
        assert weightcast.diff("run/step-102", "deltas/102.zt", base=["run/step-100", "deltas"], files=True)
        assert not weightcast.diff("deltas/101.zt", "deltas/102.zt", base=["run/step-100", "deltas"])

    def test_inspect_tells_the_family_without_a_base(self):
        assert weightcast.inspect("deltas/102.zt").family == "llama"

    def test_workers_write_the_same_shards(self):
        options = {"base": ["run/step-100", "deltas/101.zt"], "max_shard_size": "50kB"}
        with ThreadPoolExecutor(2) as executor:
            weightcast.convert("deltas/102.zt", "spread", executor=executor, **options)
        weightcast.convert("deltas/102.zt", "local", **options)
        assert files_in("spread") == files_in("local")

    def test_all_of_it_may_lie_in_a_bucket(self, monkeypatch):
        site = ObjectSite()
        monkeypatch.setattr(ObjectPlace, "at", lambda url: site.place(url.removeprefix("s3://bucket/")))
        weightcast.convert("run/step-100", "s3://bucket/100")
        bases = ["s3://bucket/100"]
        for step in (101, 102):
            weightcast.convert(f"run/step-{step}", url := f"s3://bucket/d/{step}.zt", delta_from=bases[-1], base=bases)
            bases.append(url)
        weightcast.convert(url, "served", base=["s3://bucket/d", "s3://bucket/100"])
        weightcast.convert("run/step-102", "expected")
        assert files_in("served") == files_in("expected")

    def test_the_base_may_be_on_the_hub(self, monkeypatch, tmp_path):
        with MockHub() as hub:
            hub.point_client_here(monkeypatch, tmp_path / "hf")
            for name, data in files_in("run/step-100").items():
                hub.put(name, data)
            weightcast.convert("run/step-101", "own.zt", delta_from="hf://owner/model")
            weightcast.convert("own.zt", "served", base="hf://owner/model")
        assert Path("own.zt").read_bytes() == Path("deltas/101.zt").read_bytes()
        assert weightcast.diff("run/step-101", "served", files=True)

    @pytest.mark.parametrize("option", [("--quantize", "fp8"), ("--quantize", "w4a16", "--group-size", "32")])
    def test_a_quantized_delta_needs_a_quantized_base(self, option):
        arguments = "convert", "run/step-101", "own.zt", *option, "--delta-from"
        assert "Convert it with the same options first" in refusal(*arguments, "run/step-100")
        for step in (100, 101):
            succeed("convert", f"run/step-{step}", f"served-{step}", *option)
        succeed(*arguments, "served-100")
        succeed("convert", "own.zt", "back", "--base", "served-100")
        assert files_in("back") == files_in("served-101")

    def test_an_adapter_may_be_a_delta(self):
        for step, arrays in enumerate(steps(lora("model.layers.0.self_attn.q_proj", HIDDEN, HIDDEN)[0], 2)):
            save_adapter(Path(f"lora-{step}"), arrays)
        weightcast.convert("lora-1", "lora.zt", delta_from="lora-0")
        weightcast.convert("run/step-100", "merged", adapter="lora.zt", base="lora-0")
        weightcast.convert("run/step-100", "expected", adapter="lora-1")
        assert files_in("merged") == files_in("expected")


def test_a_frozen_delta_gives_its_gguf_file():
    weightcast.convert(GOLDEN / "frozen/delta-of-gguf.zt", "back.gguf", base=save(PLAIN[0], "0"), strict=True)
    weightcast.convert(save(PLAIN[1], "1"), "1.gguf", metadata={"general.name": "step", "general.alignment": "64"})
    assert Path("back.gguf").read_bytes() == Path("1.gguf").read_bytes()


def test_the_keys_of_a_gguf_file_keep_their_types():
    keys = {"wide": U64(1), "signed": Array(I16, [1]), "general.alignment": 64, "llama.context_length": 8}
    for number in (0, 1):
        weightcast.convert(save(PLAIN[number], str(number)), f"{number}.gguf", metadata=keys)
    changes = {"metadata": {"llama.context_length": "16"}}
    weightcast.convert("1.gguf", "1.zt", delta_from="0.gguf", **changes)
    weightcast.convert("1.zt", "back.gguf", base="0.gguf")
    weightcast.convert("1.gguf", "expected.gguf", **changes)
    assert Path("back.gguf").read_bytes() == Path("expected.gguf").read_bytes()


def save_pipeline(folder, arrays, name="diffusion_pytorch_model.safetensors"):
    for component, own in (("unet", arrays), ("vae", PLAIN[0])):
        save(own, f"{folder}/{component}/{name}")
        Path(folder, component, "config.json").write_text(json.dumps({"_class_name": component}))
    Path(folder, "model_index.json").write_text('{"_class_name": "Pipeline"}')


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline_keeps_its_components(variant):
    for number in (0, 1):
        save_pipeline(str(number), PLAIN[number], f"diffusion_pytorch_model{'.fp16' * bool(variant)}.safetensors")
    weightcast.convert("1", "1.zt", delta_from="0", variant=variant)
    weightcast.convert("1.zt", "back", base="0")
    weightcast.convert("1", "expected", variant=variant)
    assert files_in("back") == files_in("expected")


def test_an_overflow_in_a_component_is_refused():
    save_pipeline("0", F32[0])
    save_pipeline("1", F32[1] | {"b.bias": np.full(128, 1e9, np.float32)})
    with pytest.raises(weightcast.CastOverflowError, match=r"unet/b\.bias"):
        weightcast.convert("1", "1.zt", delta_from="0", dtype="f16")


def wrapped(arrays):
    return {f"module.{name}": array for name, array in arrays.items()}


def save_pt(name, arrays):
    others = pt.tensors(wrapped({key: -array for key, array in arrays.items()}))
    return pt.save(f"{name}.pt", {"teacher": others, "model": pt.tensors(wrapped(arrays)), "optimizer": others})


def save_dcp(name, arrays):
    write_files(Path(name), dcp_files(wrapped(arrays), 2))
    return name


TRAINING = {
    "pt": (save_pt, {"key": "model"}),
    "zero": (lambda name, arrays: save_zero(Path(name), [wrapped(arrays)], 3, 2), {}),
    "dcp": (save_dcp, {"key": "model"}),
}


@pytest.mark.parametrize("read_with", ["training", "release"])
@pytest.mark.parametrize("made_from", ["training", "release"])
@pytest.mark.parametrize("kind", TRAINING)
def test_a_training_checkpoint_and_its_release_serve_alike(kind, made_from, read_with):
    save_step, options = TRAINING[kind]
    bases = {"training": save_step("old", F32[0]), "release": save_sharded(Path("release"), [PLAIN[0]]) and "release"}
    options = {**options, "dtype": "bf16", "strip_prefix": "module."}
    weightcast.convert(save_step("new", F32[1]), "new.zt", delta_from=bases[made_from], **options)
    assert size_of("new.zt") < LEAST_BYTES + 3000
    assert contents("new.zt", base=bases[read_with]) == described(PLAIN[1])


def test_experts_that_training_stacks_are_matched_with_the_published_ones():
    settings = {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2}
    published = steps(weights(**settings), 2)
    for number, arrays in enumerate(published):
        stacked = {name: array for name, array in arrays.items() if "block_sparse_moe" not in name}
        for layer in ("model.layers.0", "model.layers.1"):
            gate, down, up = (
                np.stack([arrays[f"{layer}.block_sparse_moe.experts.{expert}.{kind}.weight"] for expert in (0, 1)])
                for kind in ("w1", "w2", "w3")
            )
            stacked[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
            stacked[f"{layer}.mlp.experts.down_proj"] = down
            stacked[f"{layer}.mlp.gate.weight"] = arrays[f"{layer}.block_sparse_moe.gate.weight"]
        pt.save(f"{number}.pt", {"model": pt.tensors(wrapped(stacked))})
    release = save_language_model(Path("release"), published[0], **settings)
    report = weightcast.convert("1.pt", "1.zt", delta_from="0.pt", files_from=release)
    assert "delta-stored-whole" not in [each.code for each in report.remarks]
    assert contents("1.zt", base="0.pt") == contents("1.zt", base=release) == described(published[1])
    # The base is fitted to the config of the delta that was made from it, which a later one need not have.
    weightcast.convert(save(published[0], "bare"), "2.zt", delta_from="1.zt", base="0.pt")
    assert contents("2.zt", base=["0.pt", "1.zt"]) == described(published[0])


def test_averages_are_matched_with_the_bases_averages():
    for number in (0, 1):
        raw = {name: normal(*array.shape, seed=9 + number) for name, array in F32[0].items()}
        pt.save(f"{number}.pt", {"model": pt.tensors(raw), "ema": pt.tensors(F32[number])})
    weightcast.convert("1.pt", "1.zt", delta_from="0.pt", ema=True, dtype="bf16")
    assert size_of("1.zt") < LEAST_BYTES + 3000
    assert contents("1.zt", base="0.pt") == described(PLAIN[1])


def test_a_renamed_tensor_is_found_under_both_names():
    renamed = [{name.replace("a.", "first."): array for name, array in each.items()} for each in PLAIN]
    weightcast.convert(save(PLAIN[1], "1"), "1.zt", delta_from=save(PLAIN[0], "0"), rename={r"^a\.": "first."})
    assert contents("1.zt", base="0") == described(renamed[1])
    assert contents("1.zt", base=save(renamed[0], "release")) == described(renamed[1])


def test_a_narrower_base_is_widened_with_a_note():
    shown = succeed("convert", save(F32[1], "1"), "1.zt", "--delta-from", save(PLAIN[0], "0"))
    assert contents("1.zt", base="0") == described(F32[1])
    succeed("convert", "1", "small.zt", "--delta-from", "0", *flags_in(shown, "--dtype"))
    assert size_of("small.zt") < LEAST_BYTES + 3000


@pytest.mark.parametrize(
    "options",
    [
        [{}, {"dtype": "bf16"}],
        [{}, {"dtype": "bf16"}, {}],
        [{}, {"dtype": "f16"}, {"dtype": "bf16"}],
        [{"dtype": "bf16", "keep": "a.*"}, {"dtype": "bf16", "keep": "b.*"}],
    ],
)
def test_a_chain_may_change_its_types(options):
    bases = [save(F32[0], "0")]
    for number, own in enumerate(options, 1):
        source, delta = save(F32[number], str(number)), f"{number}.zt"
        weightcast.convert(source, delta, delta_from=bases[-1], base=bases, **own)
        bases.append(delta)
    weightcast.convert(source, "expected.zt", **own)
    assert contents(delta, base=bases) == contents(delta, base=bases[::-1]) == contents("expected.zt")


@pytest.mark.parametrize("dtype", ["f16", "f8_e4m3"])
def test_a_base_may_overflow_and_have_nans(dtype):
    base = save(F32[0] | {"b.bias": np.float32([np.nan, np.inf, 1e30, -1e30] * 32)}, "0")
    weightcast.convert(save(F32[1], "1"), "1.zt", delta_from=base, dtype=dtype)
    weightcast.convert("1", "expected.zt", dtype=dtype)
    assert contents("1.zt", base=base) == contents("expected.zt")


def test_new_reshaped_removed_and_tied_tensors():
    arrays = {"a.weight": PLAIN[1]["a.weight"], "b.bias": normal(7), "count": np.int64([3]), "empty": normal(0)}
    tensors = pt.tensors(arrays)
    source = pt.save("1.pt", {"head": tensors["a.weight"], **tensors})
    report = weightcast.convert(source, "1.zt", delta_from=save(PLAIN[0], "0"), verify=True)
    assert [each.fields["tensors"] for each in report.remarks] == [["b.bias", "count", "empty"]]
    assert contents("1.zt", base="0") == described({"head": arrays["a.weight"], **arrays})


def test_a_step_that_changes_nothing_with_an_empty_tensor_and_a_scalar():
    source = save(arrays := {"empty": normal(0, 3), "scalar": normal(), **PLAIN[0]}, "0")
    weightcast.convert(source, "1.zt", delta_from=source)
    assert contents("1.zt", base=source) == described(arrays)


def test_a_release_may_lack_one_name_of_a_tie():
    for number in (0, 1):
        tensors = pt.tensors({f"old_{name}": array for name, array in PLAIN[number].items()})
        pt.save(f"{number}.pt", {"old_head": tensors["old_a.weight"], **tensors})
    weightcast.convert("1.pt", "1.zt", delta_from="0.pt", strip_prefix="old_")
    assert contents("1.zt", base=save(PLAIN[0], "release")) == described({"head": PLAIN[1]["a.weight"], **PLAIN[1]})


def test_a_base_with_other_names_is_refused_until_they_fit():
    save({name.replace(".", "_"): array for name, array in PLAIN[0].items()}, "0")
    arguments = "convert", save(PLAIN[1], "1"), "1.zt", "--delta-from", "0"
    message = refusal(*arguments)
    assert "0: a delta would save nothing" in message
    succeed(*arguments, *flags_in(message, "--rename", r"\.=_"))


def test_a_base_that_has_the_smaller_part_is_a_warning():
    base = save({"b.weight": PLAIN[0]["b.weight"]}, "0")
    assert "Stored 2 tensors whole" in warning("convert", save(PLAIN[1], "1"), "1.zt", "--delta-from", base)


@pytest.mark.usefixtures("chain")
class TestChains:
    @pytest.mark.parametrize("seed", range(3))
    def test_any_order_will_do_with_unneeded_ones_among_them(self, seed):
        bases = ["0.safetensors", "3.safetensors", "deltas/1.zt", "deltas/2.zt", "deltas/3.zt"]
        random.Random(seed).shuffle(bases)
        assert contents("deltas/2.zt", base=bases) == described(PLAIN[2])

    def test_a_pattern_of_the_shell_is_taken_whole(self):
        Path("deltas/1.zt.sha256").write_text(f"{sha256(Path('deltas/1.zt').read_bytes())}  1.zt\n")
        Path("deltas/4.zt").write_bytes(Path("deltas/3.zt").read_bytes()[:5000])
        succeed("convert", "deltas/3.zt", "out.pt", "--base", *Path("deltas").iterdir(), "0.safetensors", "--verify")
        assert contents("out.pt") == described(PLAIN[3])

    def test_a_delta_may_join_the_folder_of_its_bases(self):
        for number, base in ((1, "0.safetensors"), (2, "own/1.zt"), (3, "own/2.zt")):
            bases = ["0.safetensors", "own"] if number > 1 else []
            weightcast.convert(f"{number}.safetensors", f"own/{number}.zt", delta_from=base, base=bases)
        assert files_in("own") == files_in("deltas")

    def test_the_arguments_may_follow_a_base(self):
        succeed("convert", "--base", "0.safetensors", "deltas/1.zt", "out.pt")
        assert contents("out.pt") == described(PLAIN[1])

    def test_the_latest_whole_checkpoint_is_used(self):
        report = weightcast.convert("deltas/3.zt", "out.zt", base=["0.safetensors", "1.safetensors", "deltas"])
        assert set(report.other_inputs) == {"1.safetensors", "deltas/2.zt"}

    def test_a_base_that_differs_only_in_a_large_tensor_is_passed_over(self):
        alike = save(PLAIN[0] | {"a.weight": PLAIN[3]["a.weight"]}, "alike")
        assert contents("deltas/1.zt", base=[alike, "0.safetensors"]) == described(PLAIN[1])

    def test_steps_may_change_nothing_or_go_back(self):
        order = [0, 1, 1, 0, 2]
        for number, (old, new) in enumerate(pairwise(order)):
            weightcast.convert(f"{new}.safetensors", f"loop/{number}.zt", delta_from=f"{old}.safetensors")
        for number, step in enumerate(order[1:]):
            assert contents(f"loop/{number}.zt", base=["loop", "0.safetensors"]) == described(PLAIN[step])

    @pytest.mark.parametrize(
        ("bases", "words"),
        [
            ([], "deltas/3.zt: this is a delta, and the checkpoint that it was made from is not given"),
            (["deltas"], "deltas/1.zt: the chain breaks off at this delta, which was made from none of the bases"),
            (["0.safetensors", "deltas/2.zt"], "deltas/2.zt: .* breaks off .*\nA delta in between may be missing"),
            (["0.safetensors", "3.safetensors"], "made from none of '0.safetensors', '3.safetensors'"),
            ([GOLDEN / "model.pt"], "deltas/3.zt: tensor 'a.weight': .*model.pt' lacks this tensor"),
            (["typo", "deltas"], "typo: can't open"),
        ],
    )
    def test_a_wrong_or_missing_base_is_refused_by_name(self, bases, words):
        with pytest.raises(weightcast.Error, match=words):
            weightcast.convert("deltas/3.zt", "out.zt", base=bases)

    @pytest.mark.parametrize(("file", "offset"), [("0.safetensors", 1000), ("deltas/2.zt", 4200)])
    @pytest.mark.parametrize("command", [("convert", "deltas/3.zt", "out.zt"), ("verify", "deltas/3.zt")])
    def test_a_damaged_base_is_refused_by_name(self, file, offset, command):
        flip_bit(Path(file), offset)
        assert file in refusal(*command, "--base", "0.safetensors", "deltas")
        assert not Path("out.zt").exists()

    @pytest.mark.parametrize("base", [None, "0.safetensors"])
    def test_a_delta_never_replaces_a_file_with_the_values_that_it_needs(self, base):
        weightcast.convert("1.safetensors", "latest.zt", delta_from=base)
        with pytest.raises(weightcast.UnsupportedError, match="holds the very values"):
            weightcast.convert("2.safetensors", "latest.zt", delta_from="1.safetensors", overwrite=True)
        assert contents("latest.zt", base=base) == described(PLAIN[1])
        for _ in range(2):
            weightcast.convert("3.safetensors", "latest.zt", delta_from="2.safetensors", overwrite=True)

    def test_a_delta_never_replaces_a_base_that_is_named(self):
        with pytest.raises(weightcast.UnsupportedError, match="the destination is the base"):
            weightcast.convert(
                "3.safetensors", "deltas/1.zt", delta_from="2.safetensors", base="deltas/1.zt", overwrite=True
            )

    def test_tensors_in_memory_are_not_taken_for_paths(self):
        with pytest.raises(weightcast.OptionError, match="takes paths, and not tensors"):
            weightcast.open("deltas/1.zt", base=PLAIN[0])

    def test_a_link_that_is_cut_short_is_named(self):
        Path("deltas/2.zt").write_bytes(Path("deltas/2.zt").read_bytes()[:5000])
        assert "error: deltas/2.zt: " in refusal("verify", "deltas/3.zt", "--base", "0.safetensors", "deltas")

    def test_without_a_base_inspect_lists_and_says_what_it_needs(self):
        report = weightcast.inspect("deltas/1.zt")
        assert [each.name for each in report.tensors] == list(PLAIN[1])
        assert [(each.code, each.fields["tensors"]) for each in report.remarks] == [("delta-needs-base", [*PLAIN[0]])]

    def test_hashes_need_the_base(self):
        assert "--base" in refusal("inspect", "deltas/1.zt", "--hash")
        report = weightcast.inspect("deltas/1.zt", hash=True, base="0.safetensors")
        assert [each.sha256 for each in report.tensors] == [sha256(each.tobytes()) for each in PLAIN[1].values()]

    def test_values_need_the_base(self):
        with weightcast.open("deltas/1.zt") as checkpoint, pytest.raises(weightcast.OptionError, match="--base"):
            checkpoint["a.weight"]
        with weightcast.open("deltas/1.zt", base="0.safetensors") as checkpoint:
            part = checkpoint.read_tensor(checkpoint.fetch("a.weight").T[5:9])
        assert part.tobytes() == PLAIN[1]["a.weight"].T[5:9].tobytes()

    def test_verify_says_what_it_could_check(self):
        total = sum(each.nbytes for each in PLAIN[1].values())
        alone, whole = weightcast.verify("deltas/1.zt"), weightcast.verify("deltas/1.zt", base="0.safetensors")
        assert (alone.checked_bytes, alone.unchecked_bytes, len(alone.warnings)) == (0, total, 1)
        assert (whole.checked_bytes, whole.unchecked_bytes, len(whole.warnings)) == (total, 0, 0)

    def test_verify_finds_damage_without_a_base(self):
        flip_bit(Path("deltas/1.zt"), 4200)
        assert "checksum" in refusal("verify", "deltas/1.zt")

    @pytest.mark.parametrize(
        "arguments",
        [
            ("2.safetensors", "1.zt", "--delta-from", "1.zt"),
            ("deltas/2.zt", "1.zt", "--base", "1.zt"),
            ("deltas/2.zt", "deltas/1.zt", "--base", "0.safetensors", "deltas"),
            ("3.safetensors", "deltas/1.zt", "--delta-from", "deltas/2.zt", "--base", "0.safetensors", "deltas"),
        ],
    )
    def test_no_base_is_overwritten(self, arguments):
        weightcast.convert("1.safetensors", "1.zt")
        assert "the destination is the input" in refusal("convert", *arguments, "--overwrite")

    @pytest.mark.parametrize(
        "arguments",
        [
            ("convert", "1.safetensors", "out.zt", "--delta-from"),
            ("convert", "deltas/1.zt", "out.zt", "--base"),
            ("verify", "deltas/1.zt", "--base"),
        ],
    )
    def test_a_base_is_checked_against_its_sum(self, arguments):
        Path("0.safetensors.sha256").write_text(f"{'0' * 64}  0.safetensors\n")
        assert "SHA-256" in refusal(*arguments, "0.safetensors")

    @pytest.mark.parametrize(("source", "option"), [("1.safetensors", "delta_from"), ("deltas/1.zt", "base")])
    def test_a_base_that_changes_meanwhile_is_refused(self, source, option):
        def append(done, total):
            with Path("0.safetensors").open("ab") as file:
                file.write(b" ")

        with pytest.raises(weightcast.Error, match="changed while"):
            weightcast.convert(source, "out.zt", progress=append, **{option: "0.safetensors"})

    def test_a_batch_redoes_a_job_whose_base_has_changed(self):
        job = 'source = "deltas/2.zt"\ndestination = "out.zt"\nbase = ["0.safetensors", "deltas/1.zt"]'
        Path("jobs.toml").write_text(f"[[job]]\n{job}")
        statuses = [weightcast.batch("jobs.toml", workers=1).jobs[0].status for _ in range(2)]
        save(PLAIN[3], "0.safetensors")
        assert [*statuses, weightcast.batch("jobs.toml", workers=1).jobs[0].status] == [
            "converted",
            "skipped",
            "failed",
        ]

    def test_a_delta_can_be_averaged(self):
        weightcast.convert("deltas/1.zt", "out.zt", average="deltas/3.zt", base=["0.safetensors", "deltas"])
        weightcast.convert("1.safetensors", "expected.zt", average="3.safetensors")
        assert contents("out.zt") == contents("expected.zt")

    def test_a_delta_passes_through_file_objects(self):
        weightcast.convert("1.safetensors", output := io.BytesIO(), to="ztensor", delta_from="0.safetensors")
        assert contents(output, base="0.safetensors") == described(PLAIN[1])

    def test_create_writes_the_same_delta(self):
        with weightcast.create("own.zt", delta_from="deltas/1.zt", base="0.safetensors") as writer:
            for name, array in PLAIN[2].items():
                writer.add_tensor(name, array)
        assert Path("own.zt").read_bytes() == Path("deltas/2.zt").read_bytes()

    @pytest.mark.parametrize("arguments", [("out",), ("out.safetensors",), ("out/", "--to", "ztensor")])
    def test_a_delta_is_one_ztensor_file(self, arguments):
        message = refusal("convert", "1.safetensors", *arguments, "--delta-from", "0.safetensors")
        assert "End the destination with .zt" in message

    def test_a_base_for_no_delta_is_a_warning(self):
        assert "--delta-from writes one" in warning("convert", "1.safetensors", "out.zt", "--base", "0.safetensors")


def save_by_hand(path, file, component, frame_count=0):
    """A folder's delta with one side file, which is so many frames of zeros."""
    after = xxh3_64_intdigest(bytes(FRAME_BYTES))
    entry = {"name": f"weightcast.file/{file}", "type": "U8", "shape": [frame_count * FRAME_BYTES]}
    rows = ROW.pack(0, 0, after) * frame_count
    entry |= {"length": len(rows), "digest": digest_of_frames([after] * frame_count)}
    metadata = {"weightcast.folder": {"components": [{"stem": "model", **component}]}}
    Path(path).write_bytes(assembled([entry], rows, metadata))


@pytest.mark.parametrize(
    ("file", "component"),
    [
        *((file, {}) for file in ("../x", "/x", "a/./x", "..\\x", "a//x")),
        *(("x", {"folder": folder}) for folder in ("../", ".git/", "a/.ssh/")),
        *(("x", {"stem": stem}) for stem in ("../x", ".x", 1)),
    ],
)
def test_a_path_that_leaves_the_folder_or_hides_weights_is_refused(file, component):
    save_by_hand("bad.zt", file, component)
    with pytest.raises(weightcast.DamagedError, match=r"not inside its folder|'stem' must be|can't be called"):
        weightcast.inspect("bad.zt")


def test_a_vast_config_is_refused_unread():
    save_by_hand("bad.zt", "config.json", {}, frame_count=100_000)
    assert "over the limit" in refusal("convert", "bad.zt", "out")


def test_a_small_delta_may_not_have_a_vast_index():
    Path("bad.zt").write_bytes(assembled(b"\x9a\x00\x40\0\0" + b"\xa0" * (1 << 22), b""))
    assert "the ratio of a delta's large index" in refusal("inspect", "bad.zt")


@pytest.mark.parametrize(("threads", "most"), [(None, 4), (6, 6)])
def test_few_threads_are_the_default_on_many_cores(monkeypatch, threads, most):
    monkeypatch.setattr(machine, "usable_cores", lambda: 64)
    started = []
    monkeypatch.setattr(
        Threads, "start", lambda *each, start=Threads.start, **more: started.append(start(*each, **more))
    )
    save({"sampled": normal(2, 2), "w": np.zeros(12 << 20, np.uint8)}, "0")
    for source, destination, option in (("0", "1.zt", "delta_from"), ("1.zt", "back.zt", "base")):
        started.clear()
        weightcast.convert(source, destination, threads=threads, **{option: "0"})
        assert 0 < len(started) <= most


def save_chain(array, count):
    save({"w": array}, "first")
    Path("deltas").mkdir()
    for number in range(1, count + 1):
        before, array = array, array.copy()
        array[number % 97 :: 97] += 1
        Path(f"deltas/{number}.zt").write_bytes(delta_of(array, before))
    return {"w": array}


def test_a_chain_of_50_rebuilds_exactly_in_flat_memory():
    last = save_chain(normal(600_000, dtype=BF16), 50)
    short, long = (
        peak_mib("convert", f"deltas/{number}.zt", f"{number}.safetensors", "--base", "first", "deltas")
        for number in (2, 50)
    )
    assert load_safetensors(Path("50.safetensors"))[0] == described(last)
    assert long < short + 10


def test_a_chain_of_1000_needs_few_descriptors():
    last = save_chain(np.zeros(97, np.int32), 1000)

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    result = run("convert", "deltas/1000.zt", "out.safetensors", "--base", "first", "deltas", preexec_fn=limit)
    assert result.returncode == 0, result.stderr
    assert load_safetensors(Path("out.safetensors"))[0] == described(last)
