"""The widths among which --fit chooses for an MLX folder. The config gives each module its own."""

from collections import Counter
from collections.abc import Mapping, Sequence

from weightcast.common.globs import Globs
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.ops.quantization.search.recipes import affine
from weightcast.models.config import CONFIG_NAME, config_or_empty
from weightcast.models.model import Model
from weightcast.runtimes.mlx.layout import Width, bits_for
from weightcast.runtimes.mlx.schemes import GROUP_SIZES, MlxScheme, module_of
from weightcast.transforms.base import PlanContext, is_kept
from weightcast.transforms.quantization.weight_types import as_it_would_load, with_kept_tensors_rounded
from weightcast.transforms.sizing.menu import Candidate, TypeMenu

_DENSE = "dense"


def _name(bits: object, group_size: object) -> str:
    return f"{bits}bit/{group_size}"


_SCHEMES = {_name(bits, size): MlxScheme(bits, size) for bits in (2, 3, 4, 5, 6, 8) for size in GROUP_SIZES}


class MlxMenu(TypeMenu):
    def candidates(self, model: Model, keep: Globs) -> Mapping[str, Sequence[Candidate]]:
        return {
            name: _candidates(tensor, width)
            for name, tensor in model.tensors.items()
            if (width := bits_for(model, name)) and not tensor.marks.final_type and not is_kept(tensor, keep)
            if MlxScheme(8, min(GROUP_SIZES)).fits(tensor)
        }

    def with_types(
        self, model: Model, types: Mapping[str, str], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Model:
        model = with_kept_tensors_rounded(model, keep, converter)
        if not (chosen := {name: _SCHEMES[kind] for name, kind in types.items() if kind != _DENSE}):
            return model
        context.note("quantized", f"Quantized {counted(len(chosen), 'layer')}, each to its own bits and group size.")
        [(usual, _)] = Counter(chosen.values()).most_common(1)
        return usual.with_layers_quantized(model, chosen, converter)

    def types_in(self, model: Model) -> Mapping[str, str]:
        settings = (model.config or config_or_empty(model.place.child(CONFIG_NAME))).get("quantization")

        def type_of(module: str) -> str:
            if f"{module}.scales" not in model.tensors or not isinstance(settings, Mapping):
                return _DENSE
            own = settings[module] if isinstance(settings.get(module), Mapping) else settings
            return _name(own.get("bits"), own.get("group_size"))

        return {name: type_of(module_of(name)) for name in model.tensors if name != module_of(name)}


def _candidates(tensor: Tensor, width: Width | bool) -> list[Candidate]:
    """A module to which mlx-lm gives more bits in every scheme, such as a router, never gets fewer."""
    dtype = readable_dtype(as_it_would_load(tensor, None, DTypeConverter()))
    found = [Candidate(_DENSE, tensor.nbytes)]
    for name, scheme in _SCHEMES.items():
        if scheme.fits(tensor) and (isinstance(width, bool) or scheme.bits >= width.bits):
            nbytes = tensor.size * scheme.bits // 8 + 2 * dtype.nbytes(tensor.size // scheme.group_size)
            found.append(Candidate(name, nbytes, affine(scheme.bits, scheme.group_size, dtype)))
    return found
