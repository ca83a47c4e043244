"""Which of a plan's files may be written at once, and how many."""

from collections.abc import Sequence

from weightcast.engine.pipeline import Pipeline
from weightcast.engine.remote import OPEN_SOURCES
from weightcast.execution.write_file import storages_of
from weightcast.formats.io.scratch_folder import free_bytes
from weightcast.planning.files import Copy
from weightcast.planning.plan import Plan
from weightcast.planning.weights import WeightsFile


def independent_groups(plan: Plan) -> list[list[str]]:
    """Cut the plan's files into groups of neighbours that can be written at once, because no two share a storage.

    Whatever one file leaves for another, such as a spill, a partial check or a finding, then stays within a group.
    """
    storages = {name: storages_of(content) for name, content in plan.files.items()}
    if not all(each.source.reads_are_cheap for of_file in storages.values() for each in of_file):
        return [list(plan.files)]
    last_readers = {
        each.envelope or each: number for number, of_file in enumerate(storages.values()) for each in of_file
    }
    groups: list[list[str]] = [[]]
    # The number of the last file that the latest group must take in, once that group has weights.
    reach: int | None = None
    for number, (name, of_file) in enumerate(storages.items()):
        if of_file:
            if reach is not None and reach < number:
                groups.append([])
            reach = max(reach or 0, *(last_readers[each.envelope or each] for each in of_file))
        groups[-1].append(name)
    return groups


def files_at_once(plan: Plan, pipeline: Pipeline) -> int:
    """Remote files are fetched ahead in order, as an input's sum is computed, and a plug-in may expect no threads."""
    destination = plan.options.destination
    weights = [content for content in plan.files.values() if isinstance(content, WeightsFile)]
    places = destination.place, *(content.place for content in plan.files.values() if isinstance(content, Copy))
    is_remote = OPEN_SOURCES or any(place.is_remote for place in places)
    if len(weights) < 2 or is_remote or pipeline.follow or not destination.format.is_built_in:
        return 1
    tensors = (tensor for content in weights for tensor in content.tensors)
    at_once = pipeline.files_at_once(tensors, compresses=weights[0].template.is_heavy)
    return min(at_once, _room_for_scratch(plan, weights)) if at_once > 1 else 1


def _room_for_scratch(plan: Plan, weights: Sequence[WeightsFile]) -> int:
    """For how many files at once the disk has room beside the output, if each needs twice its size in scratch."""
    sizes = [sum(tensor.nbytes for tensor in content.tensors) for content in weights]
    try:
        free = free_bytes(plan.options.scratch_dir() or "")
    except OSError:
        return 1
    return max(1, (free - sum(sizes)) // (2 * max(sizes) or 1))
