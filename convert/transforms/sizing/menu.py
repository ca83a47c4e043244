"""What --fit asks of a runtime: the types that each matrix may have, and how to give it one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from weightcast.common.globs import Globs
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.ops.quantization.search.recipes import Recipe
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext


class Candidate(NamedTuple):
    """One type for one tensor."""

    name: str
    # All that the tensor then takes, with its scales and padding.
    nbytes: int
    # How to quantize a sample. A float type has none.
    recipe: Recipe | None = None
    # For a float type, the mean square of its rounding errors as a part of that of the weights.
    noise: float = 0.0


class TypeMenu(ABC):
    @abstractmethod
    def candidates(self, model: Model, keep: Globs) -> Mapping[str, Sequence[Candidate]]:
        """For each tensor whose type is still open. One candidate leaves it dense."""

    @abstractmethod
    def with_types(
        self, model: Model, types: Mapping[str, str], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Model:
        """`types` has the name of a candidate for each of those tensors."""

    @abstractmethod
    def types_in(self, model: Model) -> Mapping[str, str]:
        """The types that `with_types` gave to a Model, which may have been written and opened again since."""
