"""What one rank saves: its boxes of a DTensor or ShardedTensor, and other signs that a file is part of a model."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.reader import EXPORT_REMEDY, Index, Partial
from weightcast.formats.core.tensor import Tensor, checked_counts, listed_as
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides, dot
from weightcast.formats.pytorch.arguments import dtype_of, size_of
from weightcast.formats.pytorch.members import mapping_items
from weightcast.formats.pytorch.rebuild import Rebuilder, is_tensor, sharded_call
from weightcast.formats.pytorch.tree import find_tensors
from weightcast.formats.pytorch.unpickler import Call, Dict

GATHER_REMEDY = (
    "Load the checkpoint in its training program, and save the full state dict, for which torch has "
    "get_model_state_dict with full_state_dict=True."
)

_Counts = tuple[int, ...]


class Position(NamedTuple):
    """Which rank saved a file, and which ranks took part."""

    rank: int
    world: Sequence[int]


class Mesh(NamedTuple):
    """A DeviceMesh as one rank sees it. Releases of torch differ in how much of this they save."""

    # None for a rank that is not in the mesh.
    coordinate: _Counts | None
    sizes: _Counts | None
    position: Position | None


class Cut(NamedTuple):
    """One axis of the mesh divides this axis of the tensor."""

    mesh_axis: int
    axis: int
    # For a strided shard, the number of pieces that a later cut has made first.
    split_factor: int | None


class Sharded(NamedTuple):
    """One rank's part of a tensor. `dtype` and `shape` are those of the whole."""

    dtype: DType
    shape: _Counts
    local_tensors: Sequence[Tensor]
    position: Position | None
    # A ShardedTensor states the corner of each local tensor. A DTensor's follows from its mesh and cuts.
    corners: Sequence[_Counts] = ()
    mesh: Mesh | None = None
    cuts: tuple[Cut, ...] = ()

    @property
    def is_whole(self) -> bool:
        return [(each.dtype, each.shape) for each in self.local_tensors] == [(self.dtype, self.shape)]

    def boxes(self, mesh_sizes: _Counts) -> list[tuple[_Counts, Tensor]]:
        """Each local tensor with its corner."""
        if self.mesh is None:
            return list(zip(self.corners, self.local_tensors, strict=True))
        if self.mesh.coordinate is None:
            return []
        corner, shape = [0] * len(self.shape), list(self.shape)
        for mesh_axis, axis, _ in _in_order_of_effect(self.cuts, mesh_sizes):
            most = -(-shape[axis] // mesh_sizes[mesh_axis])
            start = min(self.mesh.coordinate[mesh_axis] * most, shape[axis])
            corner[axis] += start
            shape[axis] = min(most, shape[axis] - start)
        [local] = self.local_tensors
        if local.shape != tuple(shape) and (local.size or prod(shape)):
            raise DamagedError(
                f"its piece has the shape {list(local.shape)}, but its place in the mesh calls for {shape}",
                "Check that the files of all ranks are there, and come from one save.",
            )
        return [(tuple(corner), local)]


class ShardedParser:
    """Parses the sharded tensors of one file, which mostly share one mesh."""

    def __init__(self, rebuilder: Rebuilder) -> None:
        self._rebuilder = rebuilder
        # A pickle can share one long list among many objects. So each is parsed only once.
        self._meshes: dict[int, Mesh] = {}
        self._rank_lists: dict[int, Sequence[int]] = {}
        self._shard_lists: dict[int, tuple[list[Tensor], list[_Counts]]] = {}
        self._repeats = 0

    def parse(self, node: Call, name: str) -> Sharded:
        call = sharded_call(node)
        arguments = call.arguments[2] if call else None
        if call is None or not isinstance(arguments, tuple) or len(arguments) < 3:
            raise DamagedError("its dtype and shape are missing")
        if name.endswith("_flat_param"):
            raise UnsupportedError(
                "it is a flat parameter of FSDP's local state dict, which records no names or shapes", GATHER_REMEDY
            )
        dtype, shape, state = dtype_of(arguments[1]), size_of(arguments[2]), call.arguments[3]
        if isinstance(state, tuple) and len(state) > 2:
            return self._sharded_tensor(dtype, shape, state)
        fields = _attributes(state)
        spec = _fields(fields.get("_spec"))
        if (key := id(spec.get("mesh"))) not in self._meshes:
            self._meshes[key] = self._parse_mesh(_fields(spec.get("mesh")))
        mesh, local = self._meshes[key], self._local(fields.get("_local_tensor"))
        return Sharded(dtype, shape, [local], mesh.position, mesh=mesh, cuts=_cuts(spec, mesh, len(shape)))

    def _sharded_tensor(self, dtype: DType, shape: _Counts, state: tuple[object, ...]) -> Sharded:
        if id(state[0]) in self._shard_lists:
            self._repeats += len(_items(state[0]))
            limits.PICKLE_FAN_OUT.enforce(self._repeats)
        else:
            shards = [_fields(shard) for shard in _items(state[0])]
            corners = [size_of(_fields(shard.get("metadata")).get("shard_offsets")) for shard in shards]
            self._shard_lists[id(state[0])] = [self._local(shard.get("tensor")) for shard in shards], corners
        local_tensors, corners = self._shard_lists[id(state[0])]
        group, position = _fields(state[2]), None
        if "global_rank" in group:
            rank, count = checked_counts([group["global_rank"], group.get("global_world_size")], "rank")
            position = Position(rank, range(count))
        return Sharded(dtype, shape, local_tensors, position, corners)

    def _local(self, node: object) -> Tensor:
        if isinstance(node, Call) and not is_tensor(node):
            raise UnsupportedError(
                "its piece is a tensor subclass, such as a quantized one, and not a plain tensor", GATHER_REMEDY
            )
        return self._rebuilder.tensor(node)

    def _parse_mesh(self, fields: dict[str, object]) -> Mesh:
        if "_coordinate_on_dim" not in fields:
            raise UnsupportedError("its device mesh does not say which rank saved this file", GATHER_REMEDY)
        if fields["_coordinate_on_dim"] is None:
            return Mesh(None, None, None)
        coordinate, sizes = checked_counts(fields["_coordinate_on_dim"], "mesh coordinate"), self._mesh_sizes(fields)
        if sizes is not None and (len(sizes) != len(coordinate) or any(map(int.__ge__, coordinate, sizes))):
            raise DamagedError("its coordinate lies outside its device mesh")
        listed = fields.get("_flatten_rank_map", fields.get("_flatten_mesh_list"))
        if id(listed) not in self._rank_lists:
            self._rank_lists[id(listed)] = _ranks(listed)
        ranks, rank = self._rank_lists[id(listed)], fields.get("_rank")
        if rank is None and sizes is not None and len(ranks) == prod(sizes):
            rank = ranks[dot(coordinate, dense_strides(sizes))]
        return Mesh(coordinate, sizes, Position(rank, ranks) if type(rank) is int and rank in ranks else None)

    def _mesh_sizes(self, fields: dict[str, object]) -> _Counts | None:
        if axes := _items(_fields(fields.get("_layout")).get("axes")):
            limits.RANK.enforce(len(axes))
            return tuple(prod(size_of(_fields(axis).get("shape"))) for axis in axes)
        return self._rebuilder.tensor(fields["mesh"]).shape if "mesh" in fields else None


def _ranks(node: object) -> Sequence[int]:
    ranks = [rank for rank in _items(node) if type(rank) is int and 0 <= rank < 1 << 31]
    if any(map(int.__ge__, ranks, ranks[1:])):
        raise UnsupportedError(
            "the ranks of its device mesh are not in ascending order, and torch itself gathers such a tensor wrongly",
            "Save it from a mesh that init_device_mesh has made.",
        )
    # Each of a thousand files would otherwise keep its own list of a thousand ranks.
    return range(ranks[0], ranks[-1] + 1) if ranks and ranks[-1] - ranks[0] < len(ranks) else tuple(ranks)


def _cuts(spec: dict[str, object], mesh: Mesh, dimensions: int) -> tuple[Cut, ...]:
    placements, cuts = _items(spec.get("placements")), []
    limits.RANK.enforce(len(placements))
    if mesh.coordinate is not None and len(placements) != len(mesh.coordinate):
        raise DamagedError("its placements don't match its device mesh")
    for mesh_axis, placement in enumerate(placements):
        kind = placement.name.rpartition(".")[2] if isinstance(placement, Call) else ""
        if kind.endswith("Partial"):
            raise UnsupportedError(
                "its placement is Partial, so the ranks hold terms of a sum and not pieces", GATHER_REMEDY
            )
        if kind in ("Shard", "_StridedShard"):
            fields = _fields(placement)
            axis = fields.get("dim", fields.get("0"))
            if type(axis) is not int or not -dimensions <= axis < dimensions:
                raise DamagedError("it is sharded on an axis that it does not have")
            factor = None
            if kind == "_StridedShard":
                [factor] = checked_counts([fields.get("split_factor", fields.get("1"))], "split factor")
            cuts.append(Cut(mesh_axis, axis % dimensions, factor))
        elif kind != "Replicate":
            raise UnsupportedError(f"its placement {quoted(kind)} is unknown", GATHER_REMEDY)
    if len(cuts) > 1 and all(cut.split_factor is None for cut in cuts):
        _ensure_usual_order(spec.get("shard_order"))
    return tuple(cuts)


def _ensure_usual_order(entries: object) -> None:
    limits.RANK.enforce(len(_items(entries)))
    for fields in map(_fields, _items(entries)):
        mesh_axes = checked_counts(fields.get("mesh_dims", fields.get("1", ())), "shard order")
        if list(mesh_axes) != sorted(mesh_axes):
            raise UnsupportedError("its shard_order is not the order of the mesh's axes", GATHER_REMEDY)


def _in_order_of_effect(cuts: tuple[Cut, ...], mesh_sizes: _Counts) -> list[Cut]:
    """FSDP shards what tensor parallelism has already cut, although it comes first in the mesh."""
    if len(cuts) == 1 and cuts[0].split_factor is None:
        return list(cuts)
    for cut in (cut for cut in cuts if cut.split_factor is not None):
        others = [other for other in cuts if other.axis == cut.axis and other is not cut]
        later = prod(mesh_sizes[other.mesh_axis] for other in others)
        follows_plain_cuts = all(other.split_factor is None and other.mesh_axis > cut.mesh_axis for other in others)
        if not follows_plain_cuts or later != cut.split_factor:
            raise UnsupportedError(
                "it has a _StridedShard placement other than that of FSDP over tensor parallelism", GATHER_REMEDY
            )
    return sorted(cuts, key=lambda cut: cut.split_factor is not None)


def _fields(node: object) -> dict[str, object]:
    """An object's attributes, or else its state or arguments by their positions. `members` would take far longer."""
    return _attributes(node.arguments if node.state is None else node.state) if isinstance(node, Call) else {}


def _attributes(state: object) -> dict[str, object]:
    # An object with slots has a pair of states.
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], Dict):
        return state[1].by_text() | (state[0].by_text() if isinstance(state[0], Dict) else {})
    return state.by_text() if isinstance(state, Dict) else dict(zip("012", _items(state), strict=False))


def _items(node: object) -> Sequence[object]:
    return node if isinstance(node, list | tuple) else ()


# The keys under which a ZeRO rank keeps its master weights: in stages 1 and 2, and in stage 3.
PARTITION_KEY, FLAT_GROUPS_KEY = "single_partition_of_fp32_groups", "fp32_flat_groups"
MOE = "MoE layers, whose experts are spread over the ranks"


def deepspeed_partial(root: object) -> Partial | None:
    saved = dict(mapping_items(root))
    optimizer = dict(mapping_items(saved.get("optimizer_state_dict")))
    if PARTITION_KEY in optimizer or FLAT_GROUPS_KEY in optimizer:
        return Partial("one rank's file of a DeepSpeed ZeRO checkpoint, with a nameless slice of the weights")
    if "module" not in saved:
        return None
    if parallelism := deepspeed_parallelism(saved):
        return Partial(f"one file of a DeepSpeed checkpoint with {parallelism}", remedy=EXPORT_REMEDY)
    if deepspeed_stage(saved) == 3:
        return Partial("the model file of a DeepSpeed ZeRO-3 checkpoint, in which the parameters are empty")
    return None


def deepspeed_parallelism(saved: dict[str, object]) -> str | None:
    """The kind of parallelism, other than ZeRO's, that a model file was saved with."""
    if saved.get("num_experts") or saved.get("ds_autoep_layers") is not None:
        return MOE
    if saved.get("module") is None or saved.get("mp_world_size") not in (None, 1):
        return "tensor or pipeline parallelism"
    return None


def deepspeed_stage(saved: dict[str, object]) -> int | None:
    config = dict(mapping_items(saved.get("ds_config")))
    stage = dict(mapping_items(config.get("zero_optimization"))).get("stage")
    return stage if type(stage) is int else None


def with_sharded_tensors(index: Index, root: object, rebuilder: Rebuilder) -> Index:
    """`index` has each sharded tensor as the tensors that it wraps.

    If a single rank has saved them, they are whole and get their own names. Otherwise the file is marked as partial.
    """
    tree, parser = find_tensors(root, keeps_sharded=True), ShardedParser(rebuilder)
    names = {found.name for found in tree.tensors if sharded_call(found.call)}
    if not names:
        return index
    try:
        sharded = {found.name: parser.parse(found.call, found.name) for found in tree.tensors if found.name in names}
    except Error as error:
        what = f"one rank's file of sharded tensors that can't be joined, because for one of them {error.cause}"
        return replace(index, partial=Partial(what, _wrapped_by(names, index.tensors), GATHER_REMEDY))
    if not all(each.is_whole for each in sharded.values()):
        kind = "ShardedTensor" if all(each.mesh is None for each in sharded.values()) else "DTensor"
        what = f"one rank's file, with only that rank's slice of each {kind}"
        return replace(index, partial=Partial(what, _wrapped_by(names, index.tensors)))
    tensors = [
        listed_as(sharded[name].local_tensors[0], name) if name in names else rebuilder.tensor_or_array(call, name)
        for name, call, _ in tree.tensors
    ]
    storages = [storage for tensor in index.tensors for storage in tensor.values.find_storages()]
    return tree.as_index(index.format, tensors, [*index.other_storages, *storages], index.classes)


def _wrapped_by(names: set[str], tensors: Sequence[Tensor]) -> frozenset[str]:
    return frozenset(
        tensor.name
        for tensor in tensors
        if any(tensor.name[:place] in names for place, char in enumerate(tensor.name) if char == ".")
    )
