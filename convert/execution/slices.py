"""Where several tensors take slices of one node, only the first gets its findings, such as a count of overflows.

Files that share a scratch settle that as they are written. A worker or a resumed run writes only some of the files, and
learns from the plan which nodes are another's to report.
"""

from collections.abc import Container, Mapping

from weightcast.formats.streaming.values import Values
from weightcast.planning.files import Content
from weightcast.planning.weights import WeightsFile


class FirstSlices:
    def __init__(self, files: Mapping[str, Content]) -> None:
        """`files` are all of a plan's."""
        self._first_files: dict[Values, str] = {}
        # By identity, since a stack of hundreds of experts is slow to hash. The nodes are kept so that it stays unique.
        self._seen: dict[int, Values] = {}
        for name, content in files.items():
            for tensor in content.arranged if isinstance(content, WeightsFile) else ():
                self._visit(tensor.values, name, is_sliced=False)

    def outside(self, names: Container[str]) -> set[Values]:
        """The nodes whose first slice is in none of these files."""
        return {node for node, name in self._first_files.items() if name not in names}

    def _visit(self, node: Values, name: str, *, is_sliced: bool) -> None:
        if is_sliced:
            if id(node) in self._seen:
                return
            self._seen[id(node)] = node
            if node.has_findings:
                self._first_files.setdefault(node, name)
        for each in node.reported_inputs:
            self._visit(each, name, is_sliced=is_sliced or node.is_slice)
