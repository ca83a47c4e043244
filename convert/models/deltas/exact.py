"""The base of a step in a batch's chain: exactly what the delta of the step before gives.

Any other base is lined up by prefixes and cast, and a reader does the same to the checkpoint that it is given. Here
that checkpoint may be deleted tomorrow, so a delta may need only values that the delta before it has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.ops.passthrough import unreported
from weightcast.models.folder_files import FolderFiles
from weightcast.models.open import GIVEN_FORMAT, GIVEN_PATH, GivenSource, Source
from weightcast.places.base import InMemory, Nowhere, Place


class _Files(Nowhere):
    def __init__(self, files: Mapping[str, Place | bytes]) -> None:
        super().__init__(GIVEN_PATH)
        self._files = files

    def files(self) -> list[str]:
        return sorted(self._files)

    def child(self, name: str) -> Place:
        content = self._files[name]
        return InMemory(f"{self.path}/{name}", content) if isinstance(content, bytes) else content


class ExactBase(GivenSource):
    """With no tensors, it makes a delta that needs no base."""

    def __init__(
        self,
        tensors: Sequence[Tensor] = (),
        files: Mapping[str, Place | bytes] | None = None,
        lenders: Sequence[Source] = (),
    ) -> None:
        super().__init__(Index(GIVEN_FORMAT, tensors), lenders)
        self.is_folder, self.folder = True, _Files(files or {})
        self._files = FolderFiles(self.folder)

    def pairing(self, wanted: Sequence[Tensor]) -> dict[str, Tensor]:
        """The tensor of the same name, type and shape for each that has one. Its overflows were counted before."""
        own = self.models[0].tensors
        return {
            tensor.name: replace(other, values=unreported(other.values))
            for tensor in wanted
            if (other := own.get(tensor.name))
            and (other.dtype, other.block_type, other.shape) == (tensor.dtype, tensor.block_type, tensor.shape)
        }
