"""The model from a distributed checkpoint of many ranks, with Adam's state beside it. Only the index is large."""

import io
from functools import cache
from pathlib import Path

from case import Case, Target, after_imports, ours

LAYER_PARTS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    "input_layernorm",
    "post_attention_layernorm",
)


def with_adam(path: Path, ranks: int = 128, layers: int = 32) -> None:
    """One process plays each rank in turn. torch plans the save, and writes the index."""
    import torch
    from torch.distributed.checkpoint import FileSystemWriter
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
    from torch.distributed.checkpoint.storage import WriteResult

    names = [f"layers.{number}.{part}.weight" for number in range(layers) for part in LAYER_PARTS]
    paths = [("model", name) for name in names]
    paths += [("optimizer", "state", name, state) for name in names for state in ("step", "exp_avg", "exp_avg_sq")]

    def item(keys: tuple[str, ...], rank: int) -> WriteItem:
        name = ".".join(keys)
        own = () if keys[-1] == "step" else (4,) if "norm" in name else (4, 24 if "mlp" in name else 8)
        corner = [rank * count if axis == 0 else 0 for axis, count in enumerate(own)]
        whole = [ranks * count if axis == 0 else count for axis, count in enumerate(own)]
        chunk = ChunkStorageMetadata(torch.Size(corner), torch.Size(own))
        data = TensorWriteData(chunk, TensorProperties(torch.float32), torch.Size(whole))
        return WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data)

    @cache
    def saved(shape: torch.Size, rank: int) -> bytes:
        torch.save(torch.full(shape, float(rank)), buffer := io.BytesIO())
        return buffer.getvalue()

    # Ranks share no objects, which decides what the index's pickle repeats. Only rank 0 saves what is replicated.
    plans = [SavePlan([item(keys, rank) for keys in paths if keys[-1] != "step" or not rank]) for rank in range(ranks)]
    plans, metadata = create_default_global_save_plan(plans)
    metadata.planner_data = {".".join(keys): keys for keys in paths}
    path.mkdir()
    results = []
    for rank, plan in enumerate(plans):
        with (path / (name := f"__{rank}_0.distcp")).open("wb") as file:
            for each in plan.items:
                start, length = file.tell(), file.write(saved(each.tensor_data.chunk.sizes, rank))
                results.append(WriteResult(each.index, length, _StorageInfo(name, start, length)))
    FileSystemWriter(path, sync_files=False).finish(metadata, [results])


def read_index(folder: str) -> None:
    from torch.distributed.checkpoint import FileSystemReader

    with after_imports():
        FileSystemReader(folder).read_metadata()


INPUTS = {"dcp-128": with_adam}
CASES = {
    "dcp-128": Case(
        "The model from a DCP of 128 ranks with Adam's state, 111,000 chunks",
        {
            "weightcast": ours("dcp-128", "--key model"),
            "weightcast --dry-run": ours("dcp-128", "--key model --dry-run"),
            "torch, the index alone": "peer many_ranks.read_index <dcp-128",
        },
        (Target("torch, the index alone", 1.5, "weightcast --dry-run"),),
        96,
        runs=3,
    )
}
