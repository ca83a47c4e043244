"""What a family tells the MLX runtime: how mlx-lm lays it out, and which of its settings mlx-lm heeds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightcast.families.family import Fields
from weightcast.families.rules import Operation, Rule
from weightcast.families.settings import Settings
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.remarks import Remark

NOT_IN_MLX_REMEDY = "mlx-lm can't run this model. Leave out --runtime, to write it for transformers and vLLM."
# For `assumed`, where mlx-lm builds attention without biases.
NO_BIAS: Mapping[str, Sequence[Any]] = {"attention_bias": [False, None]}
# For `reads`, where it builds them as the config says.
BIASES = {"attention_bias": False, "mlp_bias": False}


class Draft(NamedTuple):
    """The language model's config as it will be written, and what the user should know about it."""

    config: dict[str, Any]
    remarks: list[Remark]


# A step writes settings as mlx-lm reads them, or refuses what it would compute otherwise.
Step = Callable[[Fields, Draft], None]


class MlxLayout(NamedTuple):
    """A family without one is refused. Experts are stacked and convolutions transposed without any rule."""

    steps: Sequence[Step]
    # The fields that mlx-lm heeds, beyond the family's defaults, each with its value where a config lacks it. It
    # ignores the other fields that llama.cpp ignores, and those of `assumed`, which lists the values that are right.
    reads: Mapping[str, Any] = {}
    assumed: Mapping[str, Sequence[Any]] = {}
    # mlx-lm's names for fields, each with the family's.
    spellings: Mapping[str, str] = {}
    # For the tensors that need more than a new name: those of the layer with this number, or with None the rest.
    rules: Callable[[Fields, int | None], Iterable[Rule]] = lambda config, number: ()
    # Regular expressions that turn whole names into mlx-lm's. Each is applied in turn.
    names: Mapping[str, str] = {}
    # Whether mlx-lm knows no tie here, so that the embedding must be written again as the head.
    needs_head: bool = False
    # Whether it insists on the family's `unused` tensors, which are then written as zeros.
    needs_unused: bool = False
    # The model types with towers in which mlx-lm finds this language model, each with that model's own type.
    wrappers: Mapping[str, str] = {}
    # Whether it knows the language model only within one of those.
    needs_wrapper: bool = False
    # What stands before each name there.
    prefix: str = "language_model."
    # These match the ends of mlx-lm's names: of the modules that get 8 bits in every scheme, of those that it can't
    # quantize, and of the tensors that keep their type in a cast.
    wide: tuple[str, ...] = ()
    dense: tuple[str, ...] = ()
    uncast: tuple[str, ...] = ()


def mlx_differs(settings: Settings, name: str, instead: str) -> UnsupportedError:
    """The refusal of a field that mlx-lm would ignore. `instead` says what mlx-lm does."""
    cause = f"{settings.describe(name)}, but mlx-lm {instead}, so it would compute a different model"
    return UnsupportedError(cause, NOT_IN_MLX_REMEDY)


def parted(inward: str, outward: str, module: str, parting: Sequence[Operation], *rest: Operation) -> Iterator[Rule]:
    """From two tensors to the three of a gated network. `parting` splits the first, and `rest` is for the second."""
    yield Rule(inward, [f"{module}.{name}_proj.weight" for name in ("gate", "up")], parting)
    yield Rule(outward, f"{module}.down_proj.weight", rest)
