"""The schemes of mlx-lm, and the tensors and config entries that each makes of a Model that is laid out for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightcast.common.globs import Globs
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor, computed, marked, readable_dtype, renamed
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.affine import affine
from weightcast.formats.ops.quantization.affine_grid import AffineGrid
from weightcast.formats.ops.quantization.grid import Grid, Method
from weightcast.formats.ops.quantization.quantize import quantized
from weightcast.formats.ops.quantization.search.parts import searched_affine, searched_grid
from weightcast.formats.streaming.values import Values
from weightcast.models.model import Model
from weightcast.runtimes.mlx.layout import Width, bits_for
from weightcast.transforms.base import PlanContext, is_kept
from weightcast.transforms.quantization.scheme import Scheme, ensure_dense, for_search, has_calibration
from weightcast.transforms.quantization.weight_types import as_it_would_load, with_kept_tensors_rounded

_AFFINE, _MXFP4 = "affine", "mxfp4"
# MLX has kernels for no others.
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class MlxScheme(Scheme):
    bits: int
    group_size: int = 64
    mode: str = _AFFINE

    @property
    def name(self) -> str:
        return f"{self.bits}bit" if self.mode == _AFFINE else self.mode

    def with_group_size(self, group_size: int) -> Scheme:
        if self.mode != _AFFINE:
            return self if group_size == self.group_size else super().with_group_size(group_size)
        if group_size not in GROUP_SIZES:
            raise OptionError(f"MLX can't run groups of {group_size:,}", "Pass --group-size 32, 64 or 128.")
        return replace(self, group_size=group_size)

    def apply(
        self, models: Sequence[Model], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Sequence[Model]:
        return [self._apply_to(model, keep, converter, context) for model in models]

    def _apply_to(self, model: Model, keep: Globs, converter: DTypeConverter, context: PlanContext) -> Model:
        if not (packed := _packed_experts(model)):
            ensure_dense(model)
        model = with_kept_tensors_rounded(model, keep, converter)
        widths = {name: width for name in model.tensors if name not in packed and (width := bits_for(model, name))}
        kept = [name for name in widths if is_kept(model.tensors[name], keep)]
        wanted = {
            name: self._scheme_for(width, model.tensors[name]) for name, width in widths.items() if name not in kept
        }
        chosen = {name: scheme for name, scheme in wanted.items() if scheme.fits(model.tensors[name])}
        ragged = [model.tensors[name] for name in wanted if name not in chosen]
        if not chosen:
            cause = f"no row is a multiple of {self.group_size}" if ragged else "every layer is kept"
            remedy = (self._smaller_group(ragged) or "Leave out --quantize.") if ragged else "Keep fewer layers."
            raise UnsupportedError(f"{self.name} would quantize nothing, since {cause}", remedy)
        self._describe(model, chosen, kept, ragged, context)
        return self.with_layers_quantized(model, chosen, converter)

    def with_layers_quantized(
        self, model: Model, chosen: Mapping[str, "MlxScheme"], converter: DTypeConverter
    ) -> Model:
        """The config states this scheme, and lists the modules that have another."""
        tensors: dict[str, Tensor] = {}
        for name, tensor in model.tensors.items():
            tensors |= {
                each.name: each for each in (chosen[name].parts(tensor, converter) if name in chosen else [tensor])
            }
        schemes = {**_packed_experts(model), **chosen}
        others = {module_of(name): each.settings() for name, each in schemes.items() if each != self}
        return with_settings(replace(model, tensors=tensors), self.settings() | others)

    def _scheme_for(self, width: Width | bool, weight: Tensor) -> "MlxScheme":
        if isinstance(width, bool):
            return self
        wide = MlxScheme(*width)
        return wide if wide.fits(weight) else replace(wide, group_size=self.group_size)

    def fits(self, weight: Tensor) -> bool:
        return bool(weight.size) and weight.shape[-1] % self.group_size == 0

    def settings(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def parts(self, weight: Tensor, converter: DTypeConverter) -> Iterator[Tensor]:
        """A stack of experts is quantized as one matrix of all their rows."""
        weight = marked(as_it_would_load(weight, None, converter), scheme=self.name)
        dtype, (*leading, columns) = readable_dtype(weight), weight.shape
        grids: Sequence[Values]
        blocks = Grid(Method.MXFP4, dtype, columns, 1, self.group_size)
        if weight.marks.importance and self.mode == _AFFINE:
            codes, *grids = searched_affine(for_search(weight), self.bits, self.group_size, weight.name)
        elif weight.marks.importance:
            codes, *grids = searched_grid(for_search(weight), blocks, weight.name)
        elif self.mode == _AFFINE:
            grid = AffineGrid(dtype, columns, self.group_size, self.bits)
            codes, *grids = affine(weight.values, grid, weight.name, converter)
        else:
            codes, *grids = quantized(weight.values, blocks, weight.name)
        # The codes also report what was lost in rounding the weights to their type.
        yield computed(weight, codes, DType.U32, shape=(*leading, columns * self.bits // 32), rounds_to=dtype)
        kind, shape = dtype if self.mode == _AFFINE else DType.U8, (*leading, columns // self.group_size)
        for suffix, values in zip(("scales", "biases"), grids, strict=False):
            yield renamed(computed(weight, values, kind, shape=shape), f"{module_of(weight.name)}.{suffix}")

    def _smaller_group(self, ragged: Sequence[Tensor]) -> str | None:
        """The advice for these weights, if some group size fits any of them."""
        widths = {weight.shape[-1] for weight in ragged if weight.shape[-1] % min(GROUP_SIZES) == 0}
        size = max(size for size in GROUP_SIZES if not any(width % size for width in widths))
        return f"Pass --group-size {size}." if widths and self.mode == _AFFINE else None

    def _describe(
        self,
        model: Model,
        chosen: Mapping[str, "MlxScheme"],
        kept: Sequence[str],
        ragged: Sequence[Tensor],
        context: PlanContext,
    ) -> None:
        share = sum(model.tensors[name].size for name in chosen) / sum(each.size for each in model.tensors.values())
        text = f"Quantized {counted(len(chosen), 'layer')} to {self.name} in groups of {self.group_size}."
        context.note("quantized", f"{text} They hold {share:.0%} of the parameters.")
        if wide := [module_of(name) for name, scheme in chosen.items() if scheme.name != self.name]:
            context.note("quantized", f"Of those, {listed(wide, 2)} got more bits, as mlx-lm gives them.")
        if kept:
            context.note("quantized", f"Left dense, as --keep asks: {listed([module_of(name) for name in kept], 2)}.")
        if names := [module_of(weight.name) for weight in ragged]:
            text = f"Left dense, since their rows are no multiple of {self.group_size}: {listed(names, 2)}."
            if advice := self._smaller_group(ragged):
                context.warn("left-dense", f"{text} {advice}", tensors=[weight.name for weight in ragged])
            else:
                context.note("quantized", text)
        if self.bits <= 4 and not has_calibration(model.tensors.values()):
            context.note("quantized", "So few bits without calibration cost quality, so evaluate the model first.")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def with_settings(model: Model, settings: Mapping[str, Any]) -> Model:
    # mlx-lm reads the first key, and the Hub the second.
    return model.with_config({**(model.config or {}), "quantization": settings, "quantization_config": settings})


def _packed_experts(model: Model) -> dict[str, MlxScheme]:
    """The weights that were laid out with the source's own codes."""
    return {name: MXFP4 for name, each in model.tensors.items() if each.marks.scheme and name != module_of(name)}


MXFP4 = MlxScheme(4, 32, _MXFP4)
SCHEMES: Mapping[str, Scheme] = {scheme.name: scheme for scheme in (*map(MlxScheme, (3, 4, 5, 6, 8)), MXFP4)}
