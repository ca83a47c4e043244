"""DeepSpeed checkpoints, against the whole arrays that they were cut from."""

import resource
import shutil

import numpy as np
import pytest

import weightcast
from support import contents, described, flip_bit, listing, normal, run
from support import torch_files as pt
from support.remedies import folder_in, follow, refusal, succeed
from support.training_files import BF16, save_files, save_zero, zero_files
from weightcast.formats.io.local_file import DescriptorSource

GROUPS = [
    {"emb.weight": normal(11, 7), "up.weight": normal(50, 7, seed=1)},
    {"gain": normal(), "up.bias": normal(5, seed=2), "none": normal(0, 3)},
]
TRAINED = GROUPS[0] | GROUPS[1]
FROZEN = {"frozen.weight": normal(5, 5, dtype=BF16)}
BUFFERS = {"table": normal(3, dtype=BF16), "ids": np.arange(4)}
EXTRAS = {"frozen": FROZEN, "buffers": BUFFERS, "ties": {"head.weight": "emb.weight", "twin.weight": "frozen.weight"}}
WHOLE = TRAINED | FROZEN | BUFFERS | {"head.weight": TRAINED["emb.weight"], "twin.weight": FROZEN["frozen.weight"]}
WITH_MASTERS = WHOLE | {"table": BUFFERS["table"].astype(np.float32)}
AS_TRAINED = {name: each.astype(BF16) if each.dtype == np.float32 else each for name, each in WHOLE.items()}
RANK_FILE = "global_step2/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL_FILE = "global_step2/zero_pp_rank_{}_mp_rank_00_model_states.pt"


@pytest.mark.parametrize("ranks", [1, 2, 3, 12])
@pytest.mark.parametrize(("stage", "gap"), [(1, 0), (2, 0), (2, 3), (3, 0)])
def test_each_stage_gives_the_whole_model(tmp_path, stage, gap, ranks):
    folder = save_zero(tmp_path / "run", GROUPS, stage, ranks, gap=gap, **EXTRAS)
    assert contents(folder, chunk_bytes=40) == described(WITH_MASTERS)
    weightcast.convert(folder / "global_step2", tmp_path / "out.zt", chunk_bytes=64, threads=3, fsync=False)
    assert contents(tmp_path / "out.zt") == described(WITH_MASTERS)
    ties = {each.name: each.tied_to for each in weightcast.inspect(folder).tensors if each.tied_to}
    assert ties == EXTRAS["ties"]


def test_ties_that_an_early_release_does_not_list_still_get_the_master_weights(tmp_path):
    assert contents(save_zero(tmp_path, GROUPS, 2, 2, shared_params=None, **EXTRAS)) == described(WITH_MASTERS)


@pytest.mark.parametrize("stage", [0, 2])
def test_without_rank_files_the_model_file_gives_the_weights_as_trained(tmp_path, stage):
    folder = save_zero(tmp_path, GROUPS, stage, 2, **EXTRAS)
    for file in folder.glob("*/*optim_states.pt"):
        file.unlink()
    assert contents(folder) == described(AS_TRAINED)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_missing_rank_is_named(tmp_path, stage, ranks):
    folder = save_zero(tmp_path / "run", GROUPS, stage, 4)
    (folder / RANK_FILE.format(ranks)).unlink()
    message = refusal("convert", folder, tmp_path / "out")
    assert f"rank {ranks} of 4 is missing: '{RANK_FILE.format(ranks)}'" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("*rank_1_*model_states.pt", "rank 1 of 2 is missing: .*zero_pp_rank_1_mp_rank_00_model_states"),
        ("*model_states.pt", "the model file.* is missing"),
        ("*optim_states.pt", "all of the '_optim_states.pt' files are missing"),
    ],
)
def test_stage_3_needs_all_of_its_files(tmp_path, pattern, cause):
    for file in save_zero(tmp_path, GROUPS, 3, 2, **EXTRAS).glob(f"*/{pattern}"):
        file.unlink()
    with pytest.raises(weightcast.DamagedError, match=cause):
        weightcast.open(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("copy", [RANK_FILE.format(1), RANK_FILE.format(0).replace("bf16_", "")])
def test_a_doubled_rank_is_named(tmp_path, stage, copy):
    folder = save_zero(tmp_path, GROUPS, stage, 3)
    shutil.copy(folder / RANK_FILE.format(0), folder / copy)
    with pytest.raises(weightcast.DamagedError, match=f"rank 0 is doubled.*{copy}"):
        weightcast.open(folder)


def test_ranks_may_hold_the_same_constant(tmp_path):
    ones = {"w": np.ones((40, 4), np.float32)}
    assert contents(save_zero(tmp_path, [ones], 3, 2)) == described(ones)


@pytest.mark.parametrize(
    ("file", "other", "cause"),
    [
        (RANK_FILE.format(1), {"step": 4}, "optimizer step"),
        (RANK_FILE.format(1), {"ranks": 4}, "number of ranks is 4"),
        (RANK_FILE.format(3), {"ranks": 4}, "number of ranks is 4"),
        (RANK_FILE.format(1), {"stage": 2}, "ZeRO stage"),
        (RANK_FILE.format(1), {"groups": [{"a": normal(90)}, GROUPS[1]]}, "number of weights"),
        (MODEL_FILE.format(1), {"step": 4}, "training step is 4"),
        (MODEL_FILE.format(1), {"groups": GROUPS[:1]}, "parameters"),
    ],
)
def test_a_foreign_rank_is_named(tmp_path, file, other, cause):
    own = {"groups": GROUPS, "stage": 3, "ranks": 3}
    shutil.copy(save_zero(tmp_path / "other", **own | other) / file, save_zero(tmp_path / "run", **own) / file)
    with pytest.raises(weightcast.DamagedError, match=f"'{file}' is from another save: .*{cause}"):
        weightcast.open(tmp_path / "run")


def test_a_model_file_of_another_model_is_refused(tmp_path):
    file = "global_step2/mp_rank_00_model_states.pt"
    other = save_zero(tmp_path / "other", [{"a": normal(300)}, GROUPS[1]], 2, 2)
    shutil.copy(other / file, save_zero(tmp_path / "run", GROUPS, 2, 2) / file)
    with pytest.raises(weightcast.DamagedError, match="describes 300 weights where the rank files hold 427"):
        weightcast.open(tmp_path / "run")


@pytest.mark.parametrize(
    ("keys", "file", "cause"),
    [
        ({"num_experts": [2]}, None, "MoE"),
        ({"ds_autoep_layers": []}, None, "MoE"),
        ({}, "layer_0_expert_0_mp_rank_00_model_states.pt", "MoE"),
        ({"mp_world_size": 2}, None, "tensor or pipeline"),
        ({"module": None}, None, "tensor or pipeline"),
        ({}, "mp_rank_01_model_states.pt", "tensor or pipeline"),
        ({"param_shapes": None}, None, "no param_shapes"),
    ],
)
def test_what_we_cannot_join_is_refused_by_name(tmp_path, keys, file, cause):
    save_files(tmp_path, zero_files(GROUPS, 2, 2, **keys) | ({file: {}} if file else {}))
    with pytest.raises(weightcast.UnsupportedError, match=cause):
        weightcast.open(tmp_path)


def test_a_lost_parameter_is_refused_until_it_is_excluded(tmp_path):
    files = zero_files(GROUPS, 3, 2)
    files["zero_pp_rank_0_mp_rank_00_model_states.pt"]["module"]["lost.bias"] = pt.tensor(np.zeros(0, BF16))
    follow("--exclude", "convert", save_files(tmp_path / "run", files), tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described(TRAINED)


def test_excluded_frozen_parameters_are_a_warning(tmp_path):
    files = zero_files(GROUPS, 3, 2, frozen_param_shapes=None, shared_params={"twin.weight": "frozen.weight"})
    files["zero_pp_rank_0_mp_rank_00_model_states.pt"]["module"]["twin.weight"] = pt.tensor(np.zeros(0, BF16))
    assert contents(save_files(tmp_path, files)) == described(TRAINED)
    assert "exclude_frozen_parameters" in weightcast.inspect(tmp_path).warnings[0]


def test_an_adapter_under_its_training_names_is_a_warning(tmp_path):
    save_zero(tmp_path, [{"base_model.model.q.lora_A.default.weight": normal(2, 8)}], 3, 2)
    assert "peft" in weightcast.inspect(tmp_path).warnings[0]


@pytest.mark.parametrize("latest", [None, "global_step77"])
def test_where_latest_does_not_choose_the_last_save_is_suggested(tmp_path, latest):
    folder = save_zero(tmp_path / "run", [{"old": normal(9)}], 3, 2, tag="global_step900")
    save_zero(folder, GROUPS, 3, 2, tag="global_step1000")
    (folder / "latest").write_text(latest) if latest else (folder / "latest").unlink()
    succeed("convert", folder_in(refusal("convert", folder, tmp_path / "out.zt")), tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described(TRAINED)


def test_latest_chooses_among_saves(tmp_path):
    save_zero(tmp_path, [{"new": normal(9)}], 3, 2, tag="b")
    save_zero(tmp_path, GROUPS, 3, 2, tag="a")
    (tmp_path / "latest").write_text("a\n")
    assert contents(tmp_path) == described(TRAINED)


def damage(file, array):
    flip_bit(file, file.read_bytes().index(array.tobytes()))


def test_only_verify_reads_the_moments(tmp_path):
    folder = save_zero(tmp_path / "run", GROUPS, 3, 2)
    assert weightcast.verify(folder).unchecked_bytes == 0
    damage(folder / RANK_FILE.format(1), np.float32([77, 77]))
    weightcast.convert(folder, tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described(TRAINED)
    with pytest.raises(weightcast.DamagedError, match="CRC-32"):
        weightcast.verify(folder)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 300}, {"include": "up.weight"}, {"dtype": "bf16"}])
def test_a_damaged_master_weight_is_refused(tmp_path, stage, options):
    folder = save_zero(tmp_path / "run", GROUPS, stage, 2)
    damage(folder / RANK_FILE.format(0), TRAINED["emb.weight"][0])
    with pytest.raises(weightcast.DamagedError, match=r"rank_0_mp_rank_00_optim_states.pt: .*CRC-32"):
        weightcast.convert(folder, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_weights_are_read_once_even_for_many_shards(tmp_path, monkeypatch, stage):
    weights = {f"w{number}": normal(100_001, seed=number) for number in range(6)}
    folder, lengths, read_into = save_zero(tmp_path / "run", [weights], stage, 4), [], DescriptorSource.read_into
    monkeypatch.setattr(DescriptorSource, "read_into", lambda *call: lengths.append(len(call[1])) or read_into(*call))
    weightcast.convert(folder, tmp_path / "out", max_shard_size="500kB", fsync=False)
    assert sum(lengths) == pytest.approx(6 * 400_004, rel=0.01)
    assert len(listing(tmp_path / "out")) == 7


def test_hundreds_of_rank_files_need_few_descriptors(tmp_path):
    weights = {"w": normal(150, 40), "b": normal(7)}
    folder = save_zero(tmp_path / "run", [weights], 3, 150)
    result = run(
        "convert", folder, tmp_path / "out.zt", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    assert result.returncode == 0, result.stderr
    assert contents(tmp_path / "out.zt") == described(weights)
