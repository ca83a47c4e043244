"""Writes what DeepSpeed, FSDP and DCP would, from whole numpy arrays. tests/interop checks real runs as well."""

import io
import json

import ml_dtypes
import numpy as np

from support import LABELS
from support import torch_files as pt

BF16 = ml_dtypes.bfloat16
_PLACEMENTS = "torch.distributed.tensor.placement_types"
REPLICATE, PARTIAL = pt.Object(f"{_PLACEMENTS}.Replicate", state={}), pt.Object(f"{_PLACEMENTS}.Partial", state={})


def size(shape):
    return pt.Object("torch.Size", (tuple(shape),))


def chunks(array, count, axis=0):
    """As torch.chunk, but with empty chunks for the ranks that are left over."""
    most = -(-array.shape[axis] // count)
    return np.split(array, [most * number for number in range(1, count)], axis)


def padded_shares(array, count):
    flat = array.reshape(-1)
    return np.pad(flat, (0, -flat.size % count)).reshape(count, -1)


def zero_files(groups, stage, ranks, *, frozen=None, buffers=None, ties=None, step=2, gap=0, **model_keys):
    """Each file's object by its name. `groups` are dicts of F32 arrays; training is in BF16."""
    frozen, buffers, ties = frozen or {}, buffers or {}, ties or {}
    parameters = {name: array.astype(BF16) for group in groups for name, array in group.items()} | frozen
    module = pt.tensors({name: np.zeros(0, BF16) if stage == 3 else array for name, array in parameters.items()})
    module |= pt.tensors(buffers) | {alias: module[name] for alias, name in ties.items()}
    config = {"ds_config": {"zero_optimization": {"stage": stage}}, "ds_version": "0.20.3"}
    files = {}
    for rank in range(ranks if stage == 3 else 1):
        fragments = {name: padded_shares(each, ranks)[rank] if stage == 3 else each for name, each in frozen.items()}
        files[f"zero_pp_rank_{rank}_" * (stage == 3) + "mp_rank_00_model_states.pt"] = {
            "module": module,
            "buffer_names": list(buffers),
            "param_shapes": [{name: size(each.shape) for name, each in group.items()} for group in groups],
            "frozen_param_shapes": {name: size(each.shape) for name, each in frozen.items()} if stage > 1 else None,
            "frozen_param_fragments": pt.tensors(fragments) if stage > 1 else None,
            "shared_params": ties if rank == 0 else {},
            "global_steps": step,
            "mp_world_size": 1,
            **config,
            **model_keys,
        }
    if stage == 3:
        flats = [np.concatenate([padded_shares(each, ranks) for each in group.values()], 1) for group in groups]
    else:
        runs = [np.concatenate([np.pad(each.reshape(-1), (0, gap)) for each in group.values()]) for group in groups]
        flats = [np.pad(run, (0, -run.size % (2 * ranks))).reshape(ranks, -1) for run in runs]
    for rank in range(ranks if stage else 0):
        moments = {
            number: pt.tensors({"step": np.float32(step), "exp_avg": np.full(flat.shape[1], 77, np.float32)})
            for number, flat in enumerate(flats)
        }
        if stage == 3:
            masters = [pt.tensor(flat[rank]) for flat in flats]
            state = {"fp32_flat_groups": masters, "partition_count": ranks, "optimizer_state_dict": {"state": moments}}
        else:
            lengths = [
                chunks(np.arange(flat.size) < run.size, ranks)[rank].sum()
                for run, flat in zip(runs, flats, strict=True)
            ]
            state = {
                "single_partition_of_fp32_groups": [
                    pt.view(pt.Storage(flat[rank]), 0, [int(length)], [1])
                    for flat, length in zip(flats, lengths, strict=True)
                ],
                "partition_count": [ranks] * len(groups),
                "base_optimizer_state": {"state": moments},
                **({"param_alignment_paddings": [[gap] * len(group) for group in groups]} if gap else {}),
            }
        files[f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"] = {"optimizer_state_dict": state, **config}
    return files


def save_files(folder, files):
    for name, root in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pt.save(folder / name, root)
    return folder


def save_zero(folder, groups, stage, ranks, *, tag="global_step2", **options):
    save_files(folder / tag, zero_files(groups, stage, ranks, **options))
    (folder / "latest").write_text(tag)
    return folder


def shard(axis, split_factor=None):
    if split_factor is None:
        return pt.Object(f"{_PLACEMENTS}.Shard", state={"dim": axis})
    return pt.Object(f"{_PLACEMENTS}._StridedShard", state={"dim": axis, "split_factor": split_factor})


def mesh(sizes, rank, release="new", ranks=None):
    """Releases of torch save a mesh in different forms. The form `bare` stands for one that we have never seen."""
    ranks = tuple(range(int(np.prod(sizes))) if ranks is None else ranks)
    state = {"_coordinate_on_dim": tuple(map(int, np.unravel_index(ranks.index(rank), sizes)))}
    if release == "new":
        axes = tuple(pt.Object("torch.distributed._mesh_layout._FlatLayout", state={"shape": (n,)}) for n in sizes)
        layout = pt.Object("torch.distributed._mesh_layout._MeshLayout", state={"axes": axes})
        state |= {"_layout": layout, "_rank_map": pt.tensor(np.int32(ranks)), "_flatten_rank_map": ranks, "_rank": rank}
    elif release == "old":
        state |= {"mesh": pt.tensor(np.int32(ranks).reshape(sizes)), "_flatten_mesh_list": ranks}
    return pt.Object("torch.distributed.device_mesh.DeviceMesh", state=state)


def _wrapper(kind, whole, state):
    described = pt.Global(kind), pt.Global(f"torch.{whole.dtype.name}"), whole.shape
    rebuild = pt.Global("torch._utils._rebuild_wrapper_subclass")
    return pt.Object("torch._tensor._rebuild_from_type_v2", (rebuild, pt.Global(kind), described, state))


def dtensor(whole, local, device_mesh, placements, **spec):
    state = {"mesh": device_mesh, "placements": tuple(placements), **spec}
    spec = pt.Object("torch.distributed.tensor._dtensor_spec.DTensorSpec", state=state)
    local = local if isinstance(local, pt.Object) else pt.tensor(local)
    return _wrapper("torch.distributed.tensor.DTensor", whole, (None, {"_local_tensor": local, "_spec": spec}))


def fsdp2_state(arrays, ranks, rank, release="new", replicas=1):
    """Each local tensor views a padded storage."""
    sizes, placements = ((replicas, ranks), [REPLICATE, shard(0)]) if replicas > 1 else ((ranks,), [shard(0)])
    device_mesh, state = mesh(sizes, rank, release), {}
    for name, array in arrays.items():
        local = chunks(array, ranks)[rank % ranks]
        storage = np.zeros(chunks(array, ranks)[0].size, array.dtype)
        storage[: local.size] = local.reshape(-1)
        strides = [stride // array.itemsize for stride in np.ascontiguousarray(array).strides]
        state[name] = dtensor(array, pt.view(pt.Storage(storage), 0, local.shape, strides), device_mesh, placements)
    return state


def fsdp1_state(arrays, ranks, rank):
    package, state = "torch.distributed._shard.sharded_tensor", {}
    group = pt.Object(f"{package}.api.ProcessGroupState", state={"global_rank": rank, "global_world_size": ranks})
    for name, array in arrays.items():
        parts = chunks(array, ranks)
        box = {"shard_offsets": [sum(map(len, parts[:rank])), *[0] * (array.ndim - 1)]}
        metadata = pt.Object("torch.distributed._shard.metadata.ShardMetadata", state=(None, box))
        local = pt.Object(
            f"{package}.shard.Shard", state=(None, {"tensor": pt.tensor(parts[rank]), "metadata": metadata})
        )
        shards = [local] if len(parts[rank]) else []
        state[name] = _wrapper(f"{package}.api.ShardedTensor", array, (shards, None, group, None, False))
    return state


def save_ranks(folder, ranks, state_of, name="model_world_size_{ranks}_rank_{rank}.pt"):
    return save_files(folder, {name.format(ranks=ranks, rank=rank): state_of(rank) for rank in range(ranks)})


def save_fsdp2(folder, arrays, ranks, **options):
    return save_ranks(folder, ranks, lambda rank: fsdp2_state(arrays, ranks, rank), **options)


def pieces_of(arrays, ranks, rank, axis=0):
    """Each name's corner and piece."""
    pieces = {}
    for name, array in arrays.items():
        cut = min(axis, array.ndim - 1)
        parts, corner = chunks(array, ranks, cut), [0] * array.ndim
        corner[cut] = sum(part.shape[cut] for part in parts[:rank])
        pieces[name] = corner, parts[rank]
    return pieces


def safetensors_bytes(pieces):
    corners = {name: {"saved_offsets": corner} for name, (corner, _) in pieces.items()}
    header, data = (
        {"__metadata__": {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(corners)}},
        b"",
    )
    for name, (_, piece) in pieces.items():
        offsets = [len(data), len(data) + piece.nbytes]
        header[name] = {"dtype": LABELS[piece.dtype], "shape": piece.shape, "data_offsets": offsets}
        data += piece.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def safetensors_files(files, ranks, axis=0):
    """`files` has the arrays of each of a rank's files."""
    return {
        f"shard-{rank + 1:05}-model-{number + 1:05}-of-{len(files):05}.safetensors": safetensors_bytes(
            pieces_of(arrays, ranks, rank, axis)
        )
        for rank in range(ranks)
        for number, arrays in enumerate(files)
    }


def dcp_files(arrays, ranks, *, safetensors=False, metadata_per_rank=False, replicated=None, key="model"):
    package, files = "torch.distributed.checkpoint.metadata", {}
    wholes = {f"{key}.{name}": array for name, array in (arrays | (replicated or {})).items()}
    listed, places = {}, {}
    for rank in range(ranks):
        pieces = pieces_of(arrays, ranks, rank)
        if metadata_per_rank or rank == 0:
            listed, places = {}, {}
            pieces |= {name: ([0] * array.ndim, array) for name, array in (replicated or {}).items()}
        pieces = {f"{key}.{name}": piece for name, piece in pieces.items()}
        file, data = f"__{rank}_0.distcp", pt.save(io.BytesIO(), 3).getvalue()
        item = pt.Object(f"{package}.MetadataIndex", state={"fqn": "epoch"})
        places[item] = pt.Object("dcp._StorageInfo", state={"relative_path": file, "offset": 0, "length": len(data)})
        for name, (corner, piece) in pieces.items():
            stored = b"" if safetensors else pt.save(io.BytesIO(), pt.tensor(piece)).getvalue()
            place = {"relative_path": file, "offset": len(data), "length": len(stored) or piece.nbytes}
            data += stored
            item = pt.Object(f"{package}.MetadataIndex", state={"fqn": name, "offset": size(corner)})
            places[item] = pt.Object("dcp._StorageInfo", state=place)
            box = {"offsets": size(corner), "sizes": size(piece.shape)}
            listed.setdefault(name, []).append(pt.Object(f"{package}.ChunkStorageMetadata", state=box))
        files[file] = data + (safetensors_bytes(pieces) if safetensors else b"")
        descriptions = {"epoch": pt.Object(f"{package}.BytesStorageMetadata")}
        for name, array in wholes.items():
            properties = pt.Object(f"{package}.TensorProperties", state=(pt.Global(f"torch.{array.dtype.name}"),))
            state = {"properties": properties, "size": size(array.shape), "chunks": listed[name]}
            descriptions[name] = pt.Object(f"{package}.TensorStorageMetadata", state=state)
        paths = {name: tuple(name.split(".", 1)) for name in descriptions}
        state = {"state_dict_metadata": descriptions, "storage_data": places, "planner_data": paths}
        metadata = pt.dumps(pt.Object(f"{package}.Metadata", state=state), 4)[0]
        files[f"__{rank}.metadata" if metadata_per_rank else ".metadata"] = metadata
    return files


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
