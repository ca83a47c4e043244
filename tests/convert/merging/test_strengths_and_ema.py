"""--adapter-scale, --average-weights and --ema."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import weightcast
from support import contents, described, normal
from support import torch_files as pt
from support.adapters import arrays_in, lora, save_adapter, save_model
from support.plain_files import save_safetensors
from support.remedies import flags_in, refusal, succeed

W, EMBED = normal(5, 8), "model.embed_tokens.weight"


def scaled(tmp_path, base, keys, scale, config=None, **settings):
    source = save_model(tmp_path / "base", base, **config or {})
    adapter = save_adapter(tmp_path / "adapter", keys, **settings)
    weightcast.convert(source, tmp_path / "out", adapter=adapter, adapter_scale=scale)
    assert weightcast.diff(source, tmp_path / "out", adapter=adapter, adapter_scale=[scale])
    return arrays_in(tmp_path / "out")


def test_each_adapter_has_its_own_strength(tmp_path):
    (one, first), (other, second) = lora("q", 5, 8), lora("q", 5, 8, seed=1)
    base, out = save_model(tmp_path / "base", {"q.weight": W}), tmp_path / "out"
    adapters = ["--adapter", save_adapter(tmp_path / "1", one), "--adapter", save_adapter(tmp_path / "2", other)]
    succeed("convert", base, out, *adapters, "--adapter-scale", "0.7", "--adapter-scale", "-2")
    assert_allclose(arrays_in(out)["q.weight"], W + 0.7 * first - 2 * second, atol=1e-5)


@pytest.mark.parametrize("scale", [0, 0.25])
def test_the_strength_of_dora_scales_the_finished_change(tmp_path, scale):
    (keys, delta), lengths = lora("q", 5, 8), normal(5) + 3
    trained = (W + delta) * (lengths / np.linalg.norm(W + delta, axis=1))[:, None]
    result = scaled(tmp_path, {"q.weight": W}, keys | {"q.lora_magnitude_vector": lengths}, scale, use_dora=True)
    assert_allclose(result["q.weight"], W + scale * (trained - W), atol=1e-6)


def test_saved_modules_move_part_of_the_way_and_new_rows_all_of_it(tmp_path):
    grown, norm = normal(7, 8, seed=1), normal(8, seed=2)
    base, keys = {EMBED: W, "model.norm.weight": W[0]}, {EMBED: grown, "model.norm.weight": norm}
    result = scaled(tmp_path, base, keys, 0.5, {"vocab_size": 5}, modules_to_save=["norm"])
    assert_allclose(result[EMBED], np.vstack([(W + grown[:5]) / 2, grown[5:]]), atol=1e-6)
    assert_allclose(result["model.norm.weight"], (W[0] + norm) / 2, atol=1e-6)


def test_trained_tokens_move_part_of_the_way(tmp_path):
    row, expected = normal(1, 8, seed=1), W.copy()
    keys = {"model.embed_tokens.token_adapter.trainable_tokens_delta": row}
    expected[3] = (W[3] + row[0]) / 2
    assert_allclose(scaled(tmp_path, {EMBED: W}, keys, 0.5, trainable_token_indices=[3])[EMBED], expected, atol=1e-6)


@pytest.fixture
def three(tmp_path):
    def save(*arrays):
        paths = [tmp_path / f"{number}.safetensors" for number in range(3)]
        for path, array in zip(paths, arrays, strict=True):
            save_safetensors(path, {"w": array})
        return paths

    return save


@pytest.mark.parametrize("weights", [(1, 1, -1), (3, 0.5, 0), (-1, -2, -3)])
def test_weights_are_divided_by_their_sum(tmp_path, three, weights):
    arrays, out = [normal(5, 8, seed=seed, dtype=np.float16) for seed in range(3)], tmp_path / "out.safetensors"
    source, *others = three(*arrays)
    job = {"source": source, "destination": out, "average": others, "average_weights": weights}
    weightcast.batch([job], workers=1)
    expected = np.average(np.float64(arrays), axis=0, weights=weights)
    assert contents(out) == described({"w": np.float16(np.float32(expected))})
    assert weightcast.diff(source, out, average=others, average_weights=",".join(map(str, weights)))


def test_a_difference_keeps_a_mask_and_may_overflow(tmp_path, three):
    source, *others = three(*np.float32([[-np.inf, 3e38], [-np.inf, 3e38], [-np.inf, 0]]))
    out, options = tmp_path / "out.safetensors", {"average": others, "average_weights": [1, 1, -1]}
    with pytest.raises(weightcast.Error, match=r"too large|overflow"):
        weightcast.convert(source, out, **options)
    weightcast.convert(source, out, on_overflow="saturate", **options)
    assert arrays_in(out)["w"].tolist() == [-np.inf, np.finfo(np.float32).max]


def test_a_nan_in_a_weighted_input_is_refused(tmp_path, three):
    source, *others = three(*np.float32([[1], [np.nan], [0]]))
    with pytest.raises(weightcast.DamagedError, match="NaN"):
        weightcast.convert(source, tmp_path / "out.safetensors", average=others, average_weights=[1, 1, -1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--adapter-scale 1", "--lora-scaled"),
        ("--adapter a --adapter b --adapter-scale 1", "1 number for 2 adapters"),
        ("--adapter a --adapter-scale nan", "takes numbers"),
        ("--adapter a --adapter-scale 70%", "takes numbers"),
        ("--average-weights 1", "needs an --average"),
        ("--average a --average-weights 1", "1 number for 2 checkpoints"),
        ("--average a --average b --average-weights 0.1,0.2,-0.3", "which is 0"),
    ],
)
def test_numbers_that_do_not_fit_are_refused(options, cause):
    assert cause in refusal("convert", "in.safetensors", "out.safetensors", *options.split())


RAW = {"net.in_layer.weight": W, "net.in_layer.bias": W[:, 0].copy(), "net.out.weight": W.T.copy()}
AVERAGES = {name: array + 1 for name, array in RAW.items()}


def under(key, arrays, dot="."):
    return {key + name.replace(".", dot): array for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("raw", "ema", "dot"),
    [
        ("model.", "model_ema.", ""),
        ("", "ema.module.", "."),
        ("params.", "params_ema.", "."),
        ("ema.online_model.", "ema.ema_model.", "."),
        ("online_model.", "ema_model.", "."),
        ("", "ema_", "_"),
    ],
)
def test_ema_weights_are_pointed_out_and_taken(tmp_path, raw, ema, dot):
    source, out, rest = tmp_path / "in.safetensors", tmp_path / "out.safetensors", {"vae.weight": W}
    counter = {f"{ema}decay": np.float32([0.999])}
    save_safetensors(source, under(raw, RAW) | rest | under(ema, AVERAGES, dot) | counter)
    [text] = [each.text for each in weightcast.inspect(source).remarks if each.code == "ema-found"]
    succeed("convert", source, out, "--ema", may_warn=True)
    assert contents(out) == described(under(raw, AVERAGES) | rest)
    assert weightcast.diff(source, out, ema=True)
    succeed("convert", source, out, "--overwrite", *flags_in(text, "--exclude"), may_warn=True)
    assert contents(out) == described(under(raw, RAW) | rest)


def test_ema_weights_may_lie_outside_the_key_that_is_taken(tmp_path):
    nested = {"state_dict": RAW, "state_dict_ema": AVERAGES}
    pt.save(
        tmp_path / "in.pt",
        {key: {name: pt.tensor(each) for name, each in part.items()} for key, part in nested.items()},
    )
    assert "ema-found" in [each.code for each in weightcast.inspect(tmp_path / "in.pt", key="state_dict").remarks]
    weightcast.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", ema=True, key="state_dict")
    assert contents(tmp_path / "out.safetensors") == described(AVERAGES)


def test_both_names_of_a_tie_get_the_average(tmp_path):
    tensors = {name: pt.tensor(each) for name, each in (RAW | under("ema.", AVERAGES)).items()}
    pt.save(tmp_path / "in.pt", {"state_dict": tensors | {"head.weight": tensors["net.out.weight"]}})
    weightcast.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", ema=True)
    assert contents(tmp_path / "out.safetensors") == described(AVERAGES | {"head.weight": AVERAGES["net.out.weight"]})


def test_an_average_takes_the_ema_weights_of_those_inputs_that_have_them(tmp_path):
    paths = [tmp_path / f"{name}.safetensors" for name in ("full", "pruned", "out")]
    save_safetensors(paths[0], RAW | under("ema.", AVERAGES))
    save_safetensors(paths[1], AVERAGES)
    weightcast.convert(paths[0], paths[2], average=paths[:2], average_weights=[1, 1, 2], ema=True)
    assert contents(paths[2]) == described(AVERAGES)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (RAW | {"codebook.ema_sums": W, "model_ema.decay": np.float32([1])}, "no EMA weights"),
        (under("a.", RAW) | under("b.", RAW) | under("ema.", AVERAGES), "don't tell"),
        (RAW | under("ema.", AVERAGES | {"more": W}), "no raw tensor"),
        (RAW | under("ema_1.", AVERAGES) | under("ema_2.", AVERAGES), "several averages"),
    ],
)
def test_ema_weights_without_certain_twins_are_refused(tmp_path, arrays, cause):
    save_safetensors(tmp_path / "in.safetensors", arrays)
    with pytest.raises(weightcast.UnsupportedError, match=cause):
        weightcast.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", ema=True)
