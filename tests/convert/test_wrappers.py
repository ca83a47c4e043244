"""Optimizer state and wrappers' names are warned of, and each warning's advice gives the plain model."""

import itertools
import json

import numpy as np
import pytest

import weightcast
from support import SAMPLES, contents, described, normal
from support import torch_files as pt
from support.plain_files import save_safetensors
from support.remedies import attempt, flags_in, succeed, warning

WEIGHTS = {"fc.weight": normal(2, 3), "fc.bias": normal(2, seed=1)}
OTHER = {name: array + 1 for name, array in WEIGHTS.items()}
MENDING = ("--key", "--exclude", "--strip-prefix", "--rename")


def prefixed(prefix, arrays=WEIGHTS):
    return {prefix + name: array for name, array in arrays.items()}


def weights(prefix="", arrays=WEIGHTS):
    return pt.tensors(prefixed(prefix, arrays))


def adam():
    moments = {"step": np.float32(1), "exp_avg": normal(2, 3), "exp_avg_sq": normal(2, 3)}
    return {"state": {0: pt.tensors(moments)}, "param_groups": [{"lr": 0.1}]}


def scalar():
    return pt.tensor(np.float32(0.5))


def advice(message):
    return [argument for flag in MENDING if f"{flag} " in message for argument in flags_in(message, flag)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


LAYOUTS = {
    "tutorial": ({"model_state_dict": weights(), "optimizer_state_dict": adam(), "loss": scalar()}, "model_state_dict"),
    "only a loss": ({"model": weights(), "loss": scalar()}, "model"),
    "a generator's state": ({"model": weights(), "rng": pt.tensor(np.zeros(99, np.uint8))}, "model"),
    "model before ema": ({"ema": weights("", OTHER), "model": weights(), "best": scalar()}, "model"),
    "yolo": ({"model": None, "ema": pt.module(modules={"fc": pt.module(pt.tensors(
        {"weight": WEIGHTS["fc.weight"], "bias": WEIGHTS["fc.bias"]}))}), "optimizer": adam()}, "ema"),
    "basicsr": ({"params": weights("", OTHER), "params_ema": weights()}, "params_ema"),
    "any one name": ({"my net": weights(), "epoch": 3}, "'my net'"),
    "an optimizer by another name": ({"G": weights(), "opt": adam()}, "G"),
    "averaged": ({"n_averaged": scalar(), **weights("module.")}, "module"),
    "a list": ([weights(), adam()], "0"),
    "two levels": ({"app": {"model": weights(), "optim": adam()}}, "app.model"),
    "within the default": ({"model": {"state_dict": weights(), "optimizer": adam()}}, "model.state_dict"),
    "also compiled": ({"net": weights("module._orig_mod."), "optimizer": adam()}, "net"),
    "an optimizer within": ({"net": {**weights(), "optimizer": adam()}}, "net"),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_key_in_the_warning_gives_the_weights(tmp_path, out, layout):
    root, key = LAYOUTS[layout]
    source = pt.save(tmp_path / "in.pt", root)
    message = warning("convert", source, out, "--dry-run")
    assert f"--key {key} " in message
    assert warning("inspect", source) == message
    succeed("convert", source, out, *advice(message))
    assert contents(out) == described(WEIGHTS)
    succeed("inspect", source, *advice(message))
    succeed("convert", source, out, "--dry-run", "--overwrite", *flags_in(message, "--all"))


def test_a_distributed_checkpoint_names_its_key(tmp_path, out):
    arrays = {**prefixed("app.model."), "app.optim.state.fc.bias.exp_avg": normal(2)}
    whole = {name: (array, [tuple(slice(0, count) for count in array.shape)]) for name, array in arrays.items()}
    source = pt.save_distributed(tmp_path / "dcp", whole)
    succeed("convert", source, out, *advice(warning("inspect", source)))
    assert contents(out) == described(WEIGHTS)


def test_the_names_stay_as_they_were_released(tmp_path, out):
    source = pt.save(tmp_path / "in.pt", {"model": weights(), "loss": scalar()})
    weightcast.convert(source, out)
    assert set(contents(out)) == {"model.fc.weight", "model.fc.bias", "loss"}


def test_a_file_that_was_converted_whole_is_warned_of_again(tmp_path, out):
    weightcast.convert(pt.save(tmp_path / "in.pt", {"model": weights(), "optimizer": adam()}), out, all=True)
    succeed("convert", out, tmp_path / "again.zt", *advice(warning("inspect", out)))
    assert contents(tmp_path / "again.zt") == described(WEIGHTS)


def test_weights_with_no_one_key_are_all_kept(tmp_path, out):
    arrays = {**prefixed("model."), "lm_head.weight": normal(3)}
    source = save_safetensors(tmp_path / "in", {**arrays, "optimizer.state.0.exp_avg": normal(3)})
    succeed("convert", source, out, *advice(warning("inspect", source)))
    assert contents(out) == described(arrays)


def test_several_parts_can_be_kept_together_or_taken_alone(tmp_path, out):
    source = pt.save(tmp_path / "in.pt", {"G": weights(), "D": weights("", OTHER), "G_optim": adam(), "optD": adam()})
    message = warning("inspect", source)
    succeed("convert", source, out, *flags_in(message, "--exclude"))
    assert contents(out) == described(prefixed("G.") | prefixed("D.", OTHER))
    succeed("convert", source, out, "--overwrite", *flags_in(message, "--key"))
    assert contents(out) == described(WEIGHTS)


def test_the_parts_that_the_key_would_leave_out_are_named(tmp_path):
    source = pt.save(tmp_path / "in.pt", {"generator": weights(), "critic": weights("", OTHER)})
    assert "also weights under 'critic'" in warning("inspect", source)


def test_a_part_that_patterns_chose_is_stripped_since_a_key_would_upset_them(tmp_path, out):
    arguments = "convert", pt.save(tmp_path / "in.pt", LAYOUTS["basicsr"][0]), out, "--include", "params_ema.*"
    succeed(*arguments, *advice(warning(*arguments, "--dry-run")))
    assert contents(out) == described(WEIGHTS)


def test_a_component_is_mended_without_a_key(tmp_path):
    (tmp_path / "pipe/unet").mkdir(parents=True)
    pt.save(tmp_path / "pipe/unet/diffusion_pytorch_model.bin", LAYOUTS["tutorial"][0])
    succeed("convert", tmp_path / "pipe", tmp_path / "out", *advice(warning("inspect", tmp_path / "pipe")))
    assert contents(tmp_path / "out") == described(prefixed("unet/"))


def test_an_optimizer_alone_is_no_model(tmp_path):
    source = pt.save(tmp_path / "optimizer.pt", adam())
    message = warning("inspect", source)
    assert "holds no weights" in message
    succeed("inspect", source, *flags_in(message, "--all"))


@pytest.mark.parametrize(
    "options",
    [
        {"all": True},
        {"key": "optimizer_state_dict"},
        {"include": "model_state_dict.*", "strip_prefix": "model_state_dict."},
        {"exclude": ["optimizer*", "loss"], "rename": "^model_state_dict=net"},
    ],
    ids=str,
)
def test_options_that_settle_the_matter_silence_it(tmp_path, out, options):
    assert weightcast.convert(pt.save(tmp_path / "in.pt", LAYOUTS["tutorial"][0]), out, **options).warnings == ()


def test_mended_names_do_not_silence_the_optimizer(tmp_path, out):
    source = pt.save(tmp_path / "in.pt", {"ema": weights(), "optimizer": adam()})
    arguments = "convert", source, out, "--strip-prefix", "ema."
    succeed(*arguments, *advice(warning(*arguments, "--dry-run")))
    assert contents(out) == described(WEIGHTS)


@pytest.mark.parametrize(
    "root",
    [
        weights("model."),
        {**weights("model."), **weights("model_ema."), "betas": pt.tensor(normal(9))},
        {**weights("optimizer."), **weights("encoder.")},
        {**weights("net."), **weights("net.module.")},
        {"encoder": weights(), "decoder": weights()},
        {"model": weights("model."), "optimizer": adam()},
        {"layers": [pt.tensors({"w": normal(2), "b": normal(2)})]},
        pt.module(modules={"model": pt.module(pt.tensors({"weight": normal(2)}))}),
        pt.tensors({"hidden_state.0.weight": normal(2), "state.sum": normal(2), "opt.fc.weight": normal(2)}),
    ],
    ids=["flat", "ldm", "a layer", "inner module", "two parts", "the default", "a tree", "a module", "like state"],
)
def test_a_plain_model_gets_no_warning(tmp_path, root):
    assert weightcast.inspect(pt.save(tmp_path / "in.pt", root)).warnings == ()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_the_prefixes_in_the_warning_come_off(tmp_path, out, prefix):
    source = save_safetensors(tmp_path / "in", prefixed(prefix))
    succeed("convert", source, out, *advice(warning("convert", source, out, "--dry-run")))
    assert contents(out) == described(WEIGHTS)


def test_a_prefix_that_is_there_twice_is_given_twice(tmp_path, out):
    source, flags = save_safetensors(tmp_path / "in", prefixed("module.module.")), "--strip-prefix module. " * 2
    assert flags in warning("inspect", source)
    succeed("convert", source, out, *flags.split())
    assert contents(out) == described(WEIGHTS)


@pytest.mark.parametrize("part", ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"])
def test_a_wrapper_around_one_layer_comes_off(tmp_path, out, part):
    source = save_safetensors(
        tmp_path / "in", {f"fc.{part}.weight": WEIGHTS["fc.weight"], "fc.bias": WEIGHTS["fc.bias"]}
    )
    succeed("convert", source, out, *advice(warning("inspect", source)))
    assert contents(out) == described(WEIGHTS)


@pytest.mark.parametrize("order", [*itertools.permutations(["module.", "_orig_mod.", "model."])], ids="".join)
def test_stacked_prefixes_strip_in_any_order_and_each_once(tmp_path, out, order):
    source = save_safetensors(tmp_path / "in", prefixed("module._orig_mod.model.model."))
    assert weightcast.convert(source, out, strip_prefix=order).warnings == ()
    assert contents(out) == described(prefixed("model."))


@pytest.mark.parametrize("options", [("--strip-prefix", "module"), ("--rename", "^module=")], ids=["strip", "rename"])
def test_a_dot_that_is_left_over_comes_off(tmp_path, out, options):
    arguments = "convert", save_safetensors(tmp_path / "in", prefixed("module.")), out, *options
    message = warning(*arguments, "--dry-run")
    assert "'.fc.weight'" in message
    succeed(*arguments, *advice(message))
    assert contents(out) == described(WEIGHTS)


def test_open_has_the_warnings_and_takes_their_advice(tmp_path):
    source = pt.save(tmp_path / "in.pt", LAYOUTS["also compiled"][0])
    with weightcast.open(source) as checkpoint:
        assert checkpoint.warnings == weightcast.inspect(source).warnings != ()
    with weightcast.open(source, key="net", strip_prefix=["module.", "_orig_mod."]) as checkpoint:
        assert checkpoint.warnings == ()
        assert np.array_equal(checkpoint["fc.bias"], WEIGHTS["fc.bias"])


@pytest.mark.skipif(not SAMPLES.exists(), reason="The samples are not here.")
@pytest.mark.parametrize("name", ["root_metric", "yolo_last", "params_ema"])
def test_the_reported_checkpoints_warn_of_their_key(out, name):
    case = json.loads((SAMPLES / "reported/cases.json").read_text())[name]
    source = SAMPLES / "reported" / case["convert"][0]
    message = attempt("convert", source, out).stderr
    assert [text for text in case["warns"] if text not in message] == []
    succeed("convert", source, out, "--overwrite", *advice(message))


def test_a_scalar_beside_wrapped_names_does_not_hide_them(tmp_path, out):
    source = pt.save(tmp_path / "in.pt", {**weights("module."), "epoch": scalar()})
    message = warning("convert", source, out, "--dry-run")
    succeed("convert", source, out, *advice(message))
    assert set(contents(out)) == {*WEIGHTS, "epoch"}
