"""Joins what the ranks have saved under one name into the whole tensor."""

from collections.abc import Mapping

from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Unreadable
from weightcast.formats.core.view import View
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.concat import Part, concat
from weightcast.formats.ops.share import share
from weightcast.formats.pytorch.sharded import Sharded
from weightcast.formats.training import ranks
from weightcast.formats.training.saved import differ


def join(name: str, by_file: Mapping[str, Sharded]) -> Tensor:
    """`by_file` is in the order of the ranks. Of several copies of one box, the first is read."""
    first = next(iter(by_file.values()))
    dtype, shape = first.dtype, first.shape
    if dtype.bits < 8:
        refusal = UnsupportedError(f"sharded {dtype} tensors can't be joined", "Leave it out with --exclude.")
        return Tensor(name, dtype, shape, dense_strides(shape), Unreadable(refusal))
    sizes = _mesh_sizes(name, by_file)
    boxes: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[str, Tensor]] = {}
    with located(tensor=name):
        for file, sharded in by_file.items():
            for corner, local in sharded.boxes(sizes):
                if local.dtype is not dtype:
                    raise DamagedError(f"it is {dtype}, but its piece in {quoted(file)} is {local.dtype}")
                holder, copy = boxes.setdefault((corner, local.shape), (file, local))
                if copy is not local and differ((copy, local)):
                    raise ranks.foreign(file, f"it should be a replica of {quoted(holder)}, but has other values")
        parts = [_part(corner, local, dtype) for (corner, size), (_, local) in boxes.items() if 0 not in size]
        return Tensor(name, dtype, shape, dense_strides(shape), concat(shape, dtype.itemsize, parts))


def _part(corner: tuple[int, ...], local: Tensor, dtype: DType) -> Part:
    """FSDP pads its storages, and such a view would otherwise be read twice, once for its checksum."""
    values = local.values
    if isinstance(values, View) and not values.axes and values.size < values.storage.size:
        values = share(values, dtype.itemsize, 0, local.size)
    return Part(corner, local.shape, values)


def _mesh_sizes(name: str, by_file: Mapping[str, Sharded]) -> tuple[int, ...]:
    """Where the files don't state the sizes in a form that we know, the largest coordinates give them."""
    meshes = {file: each.mesh for file, each in by_file.items() if each.mesh and each.mesh.coordinate is not None}
    if not meshes:
        return ()
    layouts = {file: (len(mesh.coordinate or ()), by_file[file].cuts, mesh.sizes) for file, mesh in meshes.items()}
    _, _, sizes = ranks.agreed(layouts, f"sharding of {quoted(name)}", None)
    return sizes or tuple(max(axis) + 1 for axis in zip(*(m.coordinate or () for m in meshes.values()), strict=True))
