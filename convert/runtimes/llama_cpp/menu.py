"""The types among which --fit chooses for a GGUF file."""

from collections.abc import Mapping, Sequence

from weightcast.common.globs import Globs
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.blocks import TYPES
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.metadata import DEFAULT_ALIGNMENT
from weightcast.formats.ops.quantization.search.recipes import BLOCKS
from weightcast.models.model import Model
from weightcast.runtimes.llama_cpp.mixes import open_to_a_mix, with_mix
from weightcast.runtimes.llama_cpp.precision import FLOATS, is_vector
from weightcast.transforms.base import PlanContext
from weightcast.transforms.sizing.menu import Candidate, TypeMenu

_TYPES = {str(kind): kind for kind in TYPES.values()}
_NOISE_OF_F16 = 2.0**-24


class GgufMenu(TypeMenu):
    def candidates(self, model: Model, keep: Globs) -> Mapping[str, Sequence[Candidate]]:
        return {name: _candidates(each) for name, each in open_to_a_mix(model, keep, "--fit").items() if each.size}

    def with_types(
        self, model: Model, types: Mapping[str, str], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Model:
        return with_mix(model, {name: _TYPES[kind] for name, kind in types.items()})

    def types_in(self, model: Model) -> Mapping[str, str]:
        return {name: str(tensor.block_type or tensor.dtype) for name, tensor in model.tensors.items()}


def _candidates(tensor: Tensor) -> list[Candidate]:
    def padded(nbytes: int) -> int:
        return nbytes + -nbytes % DEFAULT_ALIGNMENT

    dense = tensor.dtype if tensor.dtype in FLOATS and not is_vector(tensor) else DType.F32
    found = [Candidate(str(dense), padded(dense.nbytes(tensor.size)))]
    if is_vector(tensor):
        return found
    if dense is DType.F32:
        found.append(Candidate(str(DType.F16), padded(DType.F16.nbytes(tensor.size)), noise=_NOISE_OF_F16))
    return found + [
        Candidate(kind.name, padded(tensor.size // kind.values * kind.nbytes), recipe)
        for kind, recipe in BLOCKS.items()
        if tensor.shape[-1] % kind.values == 0
    ]
