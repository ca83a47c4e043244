"""--fit: what counts towards the size, which tensors get the bits, and what is refused."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightcast
from support import GOLDEN, normal
from support.adapters import config_in
from support.clusters import files_of
from support.imatrix_files import figures_for, save_imatrix
from support.language_models import (
    MIXTRAL,
    arrays_in,
    assert_close,
    metadata_in,
    save_language_model,
    types_in,
    weights,
)
from support.plain_files import save_safetensors
from support.remedies import flags_in, refusal, succeed
from support.vision_model import save_vision_model
from weightcast.transforms.sizing import samples
from weightcast.transforms.sizing.allocation import Offer, allocate

MLX = {"runtime": "mlx"}
DOWN = "model.layers.1.mlp.down_proj.weight"
WEIGHTS = sum(array.size for array in weights().values())
FROZEN_SIZES = {"num_hidden_layers": 1, "intermediate_size": 32}
BITS = {"Q2_K": 2, "Q3_K": 3, "MXFP4": 4, "IQ4_XS": 4, "IQ4_NL": 4, "Q4_0": 4, "Q4_1": 4, "Q4_K": 4}
BITS |= {"Q5_0": 5, "Q5_1": 5, "Q5_K": 5, "Q6_K": 6, "Q8_0": 8, "BF16": 16, "F16": 16, "F32": 32}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("fit") / "source")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def fit(source, destination, size, **options):
    return weightcast.convert(source, destination, fit=size, fsync=False, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.gguf", {"metadata": {"general.description": "long " * 2000}}),
        ("m.gguf", {"max_shard_size": "20kB", "checksums": True}),
        ("m", MLX | {"max_shard_size": "20kB"}),
    ],
)
def test_every_file_counts_and_little_is_left(source, out, name, options):
    report = fit(source, out / name, "150kB", **options)
    assert 147_000 < size_of(out) <= 150_000
    assert [each.fields["size"] for each in report.remarks if each.code == "fitted"] == [size_of(out)]


def test_bits_for_each_weight_count_the_header_too(source, out):
    fit(source, out / "m.gguf", "6.5bpw")
    assert 6.4 < 8 * size_of(out) / WEIGHTS <= 6.5


@pytest.mark.parametrize(("name", "options"), [("m.gguf", []), ("m", ["--runtime", "mlx"])])
@pytest.mark.parametrize("size", ["1kB", "1bpw"])
def test_the_least_size_works_when_it_is_typed_back(source, out, name, options, size):
    command = "convert", source, out / name, *options
    _, least = flags_in(refusal(*command, "--fit", size).splitlines()[-1], "--fit")
    less = f"{float(least[:-3]) - 0.01:.2f}bpw" if "bpw" in size else int(least) - 1
    assert "can't be made to fit" in refusal(*command, "--fit", less, "--dry-run")
    succeed(*command, "--fit", least)
    assert size_of(out) <= (float(least[:-3]) * WEIGHTS / 8 if "bpw" in size else int(least))


def test_a_dry_run_says_that_it_read_samples(source, out):
    printed = succeed("convert", source, out / "m.gguf", "--fit", "6bpw", "--dry-run")
    assert "only samples of the values were read" in printed
    assert "no values were read" in succeed("convert", source, out / "m.gguf", "--quantize", "q8_0", "--dry-run")


def test_a_vision_part_counts_in_bytes_but_not_in_bits(tmp_path, out):
    source = save_vision_model(tmp_path / "source")
    weightcast.convert(source, out / "m.gguf", quantize="q8_0")
    limit, projector = size_of(out), types_in(out / "mmproj-m.gguf")
    fit(source, out / "m.gguf", limit, overwrite=True)
    assert size_of(out) <= limit
    assert types_in(out / "mmproj-m.gguf") == projector
    assert weightcast.diff(source, out / "mmproj-m.gguf", fit=limit).equal
    report = fit(source, out / "m.gguf", "100bpw", overwrite=True)
    assert [each.fields["size"] for each in report.remarks if each.code == "fitted"] == [
        (out / "m.gguf").stat().st_size
    ]


@pytest.mark.parametrize(("name", "options"), [("m.gguf", {}), ("m", MLX)])
def test_a_size_beyond_the_dense_model_quantizes_nothing(source, out, name, options):
    report = fit(source, out / name, "1TB", strict=True, **options)
    assert not any(tensor.quantized for tensor in report.tensors)
    assert set(types_in(out / name).values()) <= {"BF16", "F32"}


def test_cast_and_keep_win(source, out):
    fit(source, out / "m.gguf", "170kB", keep=DOWN, cast={"lm_head.*": "q4_1"})
    types = types_in(out / "m.gguf")
    assert (types["blk.1.ffn_down.weight"], types["output.weight"]) == ("BF16", "Q4_1")
    assert size_of(out) <= 170_000
    fit(source, out / "m", "200kB", keep=DOWN, cast={"lm_head.*": "f16"}, **MLX)
    types = types_in(out / "m")
    assert (types[DOWN], types["lm_head.weight"], types["model.embed_tokens.weight"]) == ("BF16", "F16", "U32")


def test_the_report_and_the_file_type_tell_the_choice(source, out):
    report = fit(source, out / "m.gguf", "9.3bpw")
    [chosen] = [each.fields["types"] for each in report.remarks if each.code == "fitted"]
    assert chosen == {name: kind for name, kind in types_in(out / "m.gguf").items() if "norm" not in name}
    assert any(note.startswith("The types are token_embd: ") for note in report.notes)
    assert metadata_in(out / "m.gguf")["general.file_type"] == 7


def test_gradients_decide_where_the_bits_go(source, out, tmp_path):
    figures = {name: np.ones_like(each) for name, each in figures_for(source).items()}
    shares = {"blk.0.ffn_up.weight": 1e-8, "blk.1.ffn_up.weight": 10}
    gradients = {name: each * shares.get(name, 1e-4) for name, each in figures.items()}
    fit(source, out / "m.gguf", "7.5bpw", imatrix=save_imatrix(tmp_path / "matrix.gguf", figures, gradients))
    types = types_in(out / "m.gguf")
    assert [BITS[types[name]] for name in shares] == [4, 16]


def test_an_expert_that_is_not_sampled_still_counts(out, tmp_path):
    source = save_language_model(tmp_path / "source", **MIXTRAL)
    figures = {name: np.ones_like(each) for name, each in figures_for(source).items()}
    gradients = {name: each * 1e-5 for name, each in figures.items()}
    gradients["blk.1.ffn_up_exps.weight"][1] = 1
    fit(source, out / "m.gguf", "6.5bpw", imatrix=save_imatrix(tmp_path / "matrix.gguf", figures, gradients))
    types = types_in(out / "m.gguf")
    assert BITS[types["blk.1.ffn_up_exps.weight"]] >= 8 > BITS[types["blk.0.ffn_up_exps.weight"]]


def test_massive_activations_earn_more_bits_and_not_fewer(out, tmp_path):
    source = save_language_model(tmp_path / "source", num_hidden_layers=4)
    figures = {name: np.ones_like(each) for name, each in figures_for(source).items()}
    figures["blk.2.ffn_down.weight"][0, 7] = 1e7
    fit(source, out / "m.gguf", "5.6bpw", imatrix=save_imatrix(tmp_path / "matrix.gguf", figures))
    types = types_in(out / "m.gguf")
    assert BITS[types["blk.2.ffn_down.weight"]] > BITS[types["blk.1.ffn_down.weight"]]


def test_bare_weights_get_the_types_that_their_rows_allow(out, tmp_path):
    arrays = {"long": normal(40, 256), "short": normal(3, 96), "odd": normal(5, 33), "zeros": np.zeros((2, 32), "f4")}
    source = save_safetensors(tmp_path / "in.safetensors", arrays | {"vector": normal(64), "empty": normal(0, 32)})
    fit(source, out / "m.gguf", 5200)
    types = types_in(out / "m.gguf")
    assert [types[name] for name in ("long", "vector")] == ["Q2_K", "F32"]
    assert size_of(out) <= 5200


def test_weights_that_are_not_finite_are_refused_with_a_remedy(out, tmp_path):
    source = save_safetensors(tmp_path / "in.safetensors", {"a": normal(64, 256), "b": np.full((8, 32), np.nan, "f4")})
    command = "convert", source, out / "m.gguf", "--fit", "12kB"
    succeed(*command, *flags_in(refusal(*command), "--keep"), may_warn=True)
    assert types_in(out / "m.gguf")["b"] == "F32"


@pytest.mark.parametrize(("name", "options"), [("m.gguf", {}), ("m", MLX)])
def test_threads_chunks_and_workers_change_nothing_and_diff_proves_it(source, tmp_path, monkeypatch, name, options):
    options = options | {"max_shard_size": "60kB"}
    for folder in "ab":
        (tmp_path / folder).mkdir()
    fit(source, tmp_path / "a" / name, "140kB", threads=1, **options)
    calls, measure = [], samples.judge_samples
    monkeypatch.setattr(samples, "judge_samples", lambda *given: calls.append(1) or measure(*given))
    with ThreadPoolExecutor(2) as pool:
        fit(source, tmp_path / "b" / name, "140kB", threads=3, chunk_bytes=1000, executor=pool, **options)
    first, second = (tmp_path / folder / ("m" if "runtime" in options else "") for folder in "ab")
    assert files_of(first) == files_of(second)
    assert len(calls) == 1
    result = first if "runtime" in options else min(first.iterdir())
    assert weightcast.diff(source, result, fit="140kB", runtime=options.get("runtime")).equal
    with pytest.raises(weightcast.OptionError, match="size that the model was converted with"):
        weightcast.diff(source, result, fit="100kB", runtime=options.get("runtime"))


def test_a_program_can_fit_its_own_tensors(out):
    with weightcast.create(out / "m.gguf", fit="5bpw") as writer:
        for number in range(4):
            writer.add_tensor(f"w{number}", normal(16, 256, seed=number))
    assert 4.7 < 8 * size_of(out) / (4 * 16 * 256) <= 5


def test_little_of_a_remote_model_is_read_to_choose(tmp_path, mock_s3):
    shapes = {"a": (2048, 256), "b": (8, 512, 256)}
    source = save_safetensors(tmp_path / "in.safetensors", {name: normal(*each) for name, each in shapes.items()})
    weightcast.convert(source, mock_s3 / "in.safetensors")
    mock_s3.reset_counts()
    fit(mock_s3 / "in.safetensors", tmp_path / "m.gguf", "5bpw", dry_run=True)
    assert mock_s3.bytes_sent < source.stat().st_size / 10


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--fit", "4.5"], "is not a size"),
        (["--fit", "-3bpw"], "is not a size"),
        (["--fit", "0"], "is not a size"),
        (["--fit", "1GB", "--quantize", "q8_0"], "takes no --quantize"),
        (["--fit", "1GB", "--group-size", "64"], "takes no --quantize or --group-size"),
        (["--fit", "1GB"], "is for GGUF and MLX"),
    ],
)
def test_refusals(source, out, options, words):
    assert words in refusal("convert", source, out / "m", *options)


def test_the_allocation_is_near_the_best_of_all_choices():
    generator = random.Random(0)
    for _ in range(10):
        tensors = [(size, generator.lognormvariate(0, 2)) for size in (40, 9, 3, 2, 1)]
        offers = [[Offer(size * bits, worth / 4**bits, "") for bits in (3, 4, 5, 8)] for size, worth in tensors]
        room = generator.randrange(55 * 3, 55 * 8)
        fitting = (each for each in itertools.product(*offers) if sum(offer.nbytes for offer in each) <= room)
        best = min(math.fsum(offer.damage for offer in each) for each in fitting)
        chosen = allocate(offers, room - 55 * 3)
        assert sum(offer.nbytes for offer in chosen) <= room
        assert math.fsum(offer.damage for offer in chosen) <= 1.05 * best


def test_the_frozen_folder_still_opens(tmp_path):
    frozen = GOLDEN / "frozen/mlx-fitted"
    assert len({each["bits"] for each in config_in(frozen)["quantization"].values() if isinstance(each, dict)}) > 1
    weightcast.convert(frozen, tmp_path / "back", dequantize=True)
    given = weights(**FROZEN_SIZES)
    # Only these are neither folded nor given few bits.
    names = ("lm_head.weight", "model.norm.weight")
    assert_close(
        {name: arrays_in(tmp_path / "back")[name] for name in names}, {name: given[name] for name in names}, 0.05
    )
