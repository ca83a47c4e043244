"""One file for each rank: DTensors, ShardedTensors, distributed safetensors and DCP's variants."""

import json
import shutil

import numpy as np
import pytest

import weightcast
from support import contents, described, flip_bit, normal
from support import torch_files as pt
from support import training_files as training
from support.training_files import PARTIAL, REPLICATE, chunks, dtensor, mesh, save_ranks, shard, write_files

ARRAYS = {"emb.weight": normal(11, 7), "gate.weight": normal(1, 7, seed=1), "up.bias": normal(5, dtype=np.float16)}
FILE = "model_world_size_{}_rank_{}.pt"


def fsdp2(folder, ranks, release="new", arrays=ARRAYS, **options):
    return save_ranks(folder, ranks, lambda rank: training.fsdp2_state(arrays, ranks, rank, release), **options)


def fsdp1(folder, ranks, arrays=ARRAYS, **options):
    return save_ranks(folder, ranks, lambda rank: training.fsdp1_state(arrays, ranks, rank), **options)


def hybrid(folder, arrays=ARRAYS):
    return save_ranks(folder, 4, lambda rank: training.fsdp2_state(arrays, 2, rank, replicas=2))


@pytest.mark.parametrize("ranks", [1, 2, 3, 12])
@pytest.mark.parametrize("release", ["new", "old", "bare"])
def test_dtensors_of_any_release_are_joined(tmp_path, release, ranks):
    assert contents(fsdp2(tmp_path, ranks, release), chunk_bytes=20) == described(ARRAYS)


@pytest.mark.parametrize("ranks", [1, 2, 12])
def test_sharded_tensors_are_joined(tmp_path, ranks):
    assert contents(fsdp1(tmp_path, ranks)) == described(ARRAYS)


def test_replicas_are_read_once(tmp_path):
    assert contents(hybrid(tmp_path)) == described(ARRAYS)


def test_fsdp_over_tensor_parallelism(tmp_path):
    whole = normal(13, 5)

    def state(rank):
        outer, inner, both = rank // 3, rank % 3, mesh((2, 3), rank)
        return {
            "rows": dtensor(whole, chunks(chunks(whole, 3)[inner], 2)[outer], both, [shard(0, 3), shard(0)]),
            "columns": dtensor(whole, chunks(chunks(whole, 3, 1)[inner], 2)[outer], both, [shard(0), shard(-1)]),
            "nested": dtensor(whole, chunks(chunks(whole, 2)[outer], 3)[inner], both, [shard(0), shard(0)]),
            "fsdp only": dtensor(
                whole, chunks(whole, 2)[outer], mesh((2,), rank, ranks=(inner, inner + 3)), [shard(0)]
            ),
        }

    expected = dict.fromkeys(("rows", "columns", "nested", "fsdp only"), whole)
    assert contents(save_ranks(tmp_path, 6, state), chunk_bytes=24) == described(expected)


@pytest.mark.parametrize(
    "name",
    [
        "{rank}.pt",
        "model_and_optim_{rank}.pt",
        "shard{rank:03}.pth",
        "step_5-r{rank}.ckpt",
        "rank_{rank}/model.pt",
        "pytorch_model_fsdp_0_rank{rank}.bin",
    ],
)
def test_any_names_that_differ_only_in_the_rank(tmp_path, name):
    assert contents(fsdp2(tmp_path, 11, name=name)) == described(ARRAYS)


def test_the_content_says_which_rank_a_file_is(tmp_path):
    save_ranks(tmp_path, 3, lambda number: training.fsdp2_state(ARRAYS, 3, 2 - number))
    assert contents(tmp_path) == described(ARRAYS)


def test_ties_buffers_and_keys_are_as_in_one_file(tmp_path):
    def state(rank):
        weights = training.fsdp2_state(ARRAYS, 2, rank) | {"steps": pt.tensor(np.int64(3))}
        parameter = pt.Object("torch._utils._rebuild_parameter", (weights["emb.weight"], True, None))
        ema = training.fsdp2_state({"w": normal(4)}, 2, rank)
        return {"model": weights | {"head.weight": parameter}, "ema": ema, "rng": [pt.tensor([rank])], "step": 7}

    report = weightcast.inspect(save_ranks(tmp_path, 2, state))
    assert contents(tmp_path) == described(ARRAYS | {"steps": np.int64(3), "head.weight": ARRAYS["emb.weight"]})
    assert report.tensors[-1].tied_to == "emb.weight"
    assert report.warnings == ()
    assert contents(tmp_path, key="ema") == described({"w": normal(4)})


def test_a_plain_tensor_in_which_the_ranks_differ_is_a_warning(tmp_path):
    save_ranks(tmp_path, 2, lambda rank: training.fsdp2_state(ARRAYS, 2, rank) | {"mean": pt.tensor([rank])})
    assert contents(tmp_path)["mean"] == described({"mean": np.int64([0])})["mean"]
    assert "The ranks differ in 'mean'" in weightcast.inspect(tmp_path).warnings[0]


def test_files_of_plain_tensors_must_be_copies(tmp_path):
    assert contents(save_ranks(tmp_path / "copies", 2, lambda rank: pt.tensors(ARRAYS))) == described(ARRAYS)
    slices = save_ranks(tmp_path / "slices", 2, lambda rank: pt.tensors({"w": normal(4, seed=rank)}))
    with pytest.raises(weightcast.UnsupportedError, match="different values for 'w'"):
        weightcast.open(slices)


@pytest.mark.parametrize("name", ["epoch_{rank}.pt", "lora_rank{rank}8.pt"])
def test_numbered_whole_files_are_not_ranks(tmp_path, name):
    with pytest.raises(weightcast.UnsupportedError, match="Name the file to read"):
        weightcast.open(save_ranks(tmp_path, 2, lambda rank: pt.tensors(ARRAYS), name))


@pytest.mark.parametrize("save", [fsdp2, fsdp1, lambda folder, ranks, **name: fsdp2(folder, ranks, "old", **name)])
@pytest.mark.parametrize("name", ["model_world_size_{ranks}_rank_{rank}.pt", "part{rank:02}.pt"])
@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_missing_rank_is_named(tmp_path, save, name, rank):
    file = name.format(ranks=4, rank=rank)
    (save(tmp_path, 4, name=name) / file).unlink()
    with pytest.raises(weightcast.DamagedError, match=f"rank {rank} of 4 is missing: '{file}'"):
        weightcast.open(tmp_path)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_missing_rank_shows_in_the_shapes_where_the_mesh_is_unknown(tmp_path, rank):
    (fsdp2(tmp_path, 3, "bare", name="{rank}.pt") / f"{rank}.pt").unlink()
    with pytest.raises(weightcast.DamagedError, match=r"all ranks|Some ranks"):
        weightcast.open(tmp_path)


@pytest.mark.parametrize("save", [fsdp2, fsdp1])
def test_a_doubled_rank_is_named(tmp_path, save):
    shutil.copy(save(tmp_path, 3) / FILE.format(3, 0), tmp_path / FILE.format(3, 2))
    with pytest.raises(weightcast.DamagedError, match=f"rank 0 is doubled: .*{FILE.format(3, 2)}"):
        weightcast.open(tmp_path)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (training.fsdp2_state(ARRAYS, 4, 1), "number of ranks is 4"),
        (training.fsdp2_state({"other": normal(3)}, 3, 1), "tensors' names"),
        (training.fsdp2_state(ARRAYS | {"up.bias": normal(5)}, 3, 1), r"'up.bias' is sharded F32 \[5\]"),
        (training.fsdp2_state(ARRAYS, 3, 1) | {"step": 9}, "step"),
    ],
)
def test_a_foreign_rank_is_named(tmp_path, state, cause):
    pt.save(fsdp2(tmp_path, 3) / FILE.format(3, 1), state)
    with pytest.raises(weightcast.DamagedError, match=f"'{FILE.format(3, 1)}' is from another save: .*{cause}"):
        weightcast.open(tmp_path)


def test_a_replica_with_other_values_is_foreign(tmp_path):
    later = hybrid(tmp_path / "later", {name: array + 1 for name, array in ARRAYS.items()})
    shutil.copy(later / FILE.format(4, 2), hybrid(tmp_path / "run"))
    with pytest.raises(weightcast.DamagedError, match=f"'{FILE.format(4, 2)}' is from another save"):
        weightcast.open(tmp_path / "run")


def test_the_files_of_two_saves_are_refused(tmp_path):
    with pytest.raises(
        weightcast.UnsupportedError, match=f"several saves: '{FILE.format(2, 0)}', '{FILE.format(3, 0)}'"
    ):
        weightcast.open(fsdp2(fsdp2(tmp_path, 2), 3))


@pytest.mark.parametrize(
    ("placements", "ranks", "spec", "cause"),
    [
        ([PARTIAL, shard(0)], None, {}, "Partial"),
        ([pt.Object("somewhere.Ragged"), shard(0)], None, {}, "'Ragged' is unknown"),
        ([shard(0, 2), REPLICATE], None, {}, "_StridedShard"),
        ([shard(0, 3), shard(0)], None, {}, "_StridedShard"),
        ([shard(0), shard(0)], (0, 2, 1, 3), {}, "ascending"),
        ([shard(0), shard(0)], None, {"shard_order": (pt.Object("torch.Entry", (0, (1, 0))),)}, "shard_order"),
    ],
)
def test_what_we_cannot_place_is_refused_by_name(tmp_path, placements, ranks, spec, cause):
    save_ranks(
        tmp_path, 4, lambda n: {"w": dtensor(normal(8), normal(2), mesh((2, 2), n, ranks=ranks), placements, **spec)}
    )
    with pytest.raises(weightcast.UnsupportedError, match=f"'w': .*{cause}"):
        weightcast.open(tmp_path)


def test_one_list_of_shards_under_many_names_is_refused_quickly(tmp_path):
    state = training.fsdp1_state({"w": normal(2)}, 2, 0)
    shards = state["w"].arguments[3][0]
    shards *= 1000
    pt.save(tmp_path / FILE.format(2, 0), {str(number): state["w"] for number in range(1000)})
    with pytest.raises(weightcast.UnsupportedError, match="over the limit"):
        weightcast.open(tmp_path)


def test_a_flat_parameter_is_refused(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match="flat parameter"):
        weightcast.open(fsdp1(tmp_path, 2, {"block._flat_param": normal(8)}))


def test_a_damaged_piece_names_its_file(tmp_path):
    file = fsdp2(tmp_path / "run", 2) / FILE.format(2, 1)
    flip_bit(file, file.read_bytes().index(ARRAYS["emb.weight"][-1].tobytes()))
    with pytest.raises(weightcast.DamagedError, match=f"{file.name}: .*CRC-32"):
        weightcast.convert(tmp_path / "run", tmp_path / "out.zt")


def test_a_rank_file_that_changes_meanwhile_is_refused(tmp_path):
    last = fsdp2(tmp_path / "run", 40) / FILE.format(40, 39)
    with pytest.raises(weightcast.DamagedError, match=f"{last.name}: .*changed"):
        weightcast.convert(tmp_path / "run", tmp_path / "out.zt", progress=lambda *_: last.touch())


FILES = [{"model.embed_tokens.weight": normal(12, 6)}, ARRAYS]
PIECE = "shard-{:05}-model-{:05}-of-00002.safetensors"


@pytest.mark.parametrize("axis", [0, 1])
def test_distributed_safetensors_are_joined(tmp_path, axis):
    assert contents(write_files(tmp_path, training.safetensors_files(FILES, 3, axis))) == described(FILES[0] | ARRAYS)
    assert weightcast.inspect(tmp_path).metadata == {"format": "pt"}


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ([(2, 1), (2, 2)], PIECE.format(2, 1)),
        ([(1, 1), (1, 2)], PIECE.format(1, 1)),
        ([(3, 2)], PIECE.format(3, 2)),
        ([(1, 2), (2, 2), (3, 2)], "file 2 of every rank"),
        ([(3, 1), (3, 2)], "the last ranks are missing: the pieces have 8 rows"),
    ],
)
def test_missing_safetensors_pieces_are_named(tmp_path, lost, cause):
    write_files(
        tmp_path, training.safetensors_files(FILES, 3) | {"config.json": json.dumps({"vocab_size": 12}).encode()}
    )
    for numbers in lost:
        (tmp_path / PIECE.format(*numbers)).unlink()
    with pytest.raises(weightcast.DamagedError, match=cause):
        weightcast.open(tmp_path)


def test_the_safetensors_of_one_rank_alone_are_a_warning(tmp_path):
    write_files(
        tmp_path, {name: data for name, data in training.safetensors_files(FILES, 2).items() if "d-00001" in name}
    )
    assert "how many ranks" in weightcast.inspect(tmp_path).warnings[0]


def test_doubled_and_foreign_safetensors_pieces_are_named(tmp_path):
    files, name = training.safetensors_files(FILES, 3), PIECE.format(2, 1)
    with pytest.raises(weightcast.DamagedError, match=f"doubled: .*{name}"):
        weightcast.open(write_files(tmp_path, files | {name: files[PIECE.format(1, 1)]}))
    with pytest.raises(weightcast.DamagedError, match=f"{name}.* missing or foreign"):
        weightcast.open(write_files(tmp_path, files | {name: training.safetensors_files(FILES, 4)[name]}))


@pytest.mark.parametrize("safetensors", [False, True])
@pytest.mark.parametrize("metadata_per_rank", [False, True])
@pytest.mark.parametrize("subfolder", ["", "pytorch_model_fsdp_0"])
def test_each_kind_of_dcp(tmp_path, safetensors, metadata_per_rank, subfolder):
    buffers = {"steps": np.int64(4), "mask": np.eye(2, dtype=bool)}
    files = training.dcp_files(
        ARRAYS, 3, safetensors=safetensors, metadata_per_rank=metadata_per_rank, replicated=buffers
    )
    folder = write_files(tmp_path / subfolder, files)
    assert contents(tmp_path) == described(ARRAYS | buffers)
    assert contents(folder / ("__1.metadata" if metadata_per_rank else ".metadata")) == described(ARRAYS | buffers)


@pytest.mark.parametrize("file", ["__0.metadata", "__2.metadata", "__1_0.distcp"])
def test_a_missing_file_of_a_dcp_with_metadata_for_each_rank_is_named(tmp_path, file):
    (write_files(tmp_path, training.dcp_files(ARRAYS, 3, metadata_per_rank=True)) / file).unlink()
    with pytest.raises(weightcast.DamagedError, match=f"missing: '{file}'|'{file}' is missing"):
        weightcast.open(tmp_path)


def test_doubled_and_foreign_dcp_metadata_are_named(tmp_path):
    files = training.dcp_files(ARRAYS, 3, metadata_per_rank=True)
    with pytest.raises(weightcast.DamagedError, match=r"rank 0 is doubled: .*'__2.metadata'"):
        weightcast.open(write_files(tmp_path, files | {"__2.metadata": files["__0.metadata"]}))
    other = training.dcp_files(ARRAYS | {"emb.weight": normal(12, 7)}, 3, metadata_per_rank=True)
    with pytest.raises(weightcast.DamagedError, match=r"'__2.metadata' is from another save"):
        weightcast.open(write_files(tmp_path, files | {"__2.metadata": other["__2.metadata"]}))
