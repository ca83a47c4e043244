"""--quantize: declares the options, and hands the Models to the scheme that was named.

Each runtime has its own schemes, whose code is imported only when the option is given.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from weightcast.common.globs import shell_pattern
from weightcast.common.options import NUMBER, TEXT, option
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import origin_of
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.models.model import Model
from weightcast.transforms.base import Keeping, Outcome, PlanContext
from weightcast.transforms.runtime import RuntimeOption, runtime_for, runtime_named, runtimes
from weightcast.transforms.sizing import FitOption
from weightcast.transforms.ties import recorded_ties

if TYPE_CHECKING:
    from weightcast.transforms.quantization.scheme import Scheme


def _scheme_names() -> Iterable[str]:
    return dict.fromkeys(name for runtime in runtimes() for name in runtime.schemes())


def _scheme_named(given: object, chosen: str | None) -> "Scheme":
    """Runtimes may have different schemes of one name, so the chosen one is asked first."""
    name = str(given).lower().replace("-", "_")
    for runtime in chain([runtime_named(chosen)] if chosen else [], runtimes()):
        if scheme := runtime.schemes().get(name):
            return scheme
    if name in ("f32", "f16", "bf16"):
        # llama-quantize takes these as schemes.
        raise OptionError(
            f"{quoted(given)} is a dtype, and not a scheme", f"Pass --dtype {name} in place of --quantize."
        )
    names = runtime_named(chosen).schemes() if chosen else _scheme_names()
    raise OptionError(f"unknown scheme {quoted(given)}", f"For --quantize, choose from {', '.join(names)}.")


def _ensure_runtime_has(scheme: "Scheme", context: PlanContext) -> None:
    name, runtime = scheme.name.lower(), runtime_for(context)
    if name in runtime.schemes():
        return
    owners = [each for each in runtimes() if name in each.schemes()]
    names, format = " and ".join(", ".join(each.name for each in owners).rsplit(", ", 1)), owners[0].formats[0]
    way = f"Pass --runtime {' or '.join(each.name for each in owners)}"
    if context.output and context.output.writer.format not in owners[0].formats:
        way += f", with --to {format}" + (f" or a destination that ends with .{format}" * owners[0].embeds_side_files)
    raise OptionError(
        f"{name} is a scheme of {names}, not of {runtime.name}",
        f"{way}. For {runtime.name}, choose from {', '.join(runtime.schemes())}.",
    )


def _ensure_suits_denoiser(scheme: "Scheme", models: Sequence[Model]) -> None:
    """In a pipeline, a scheme of transformers may be meant for the text encoders."""
    is_described = any("model_type" in (model.config or {}) for model in models)
    if not (scheme.suits_denoisers or is_described) and any(may_hold_denoiser(model.tensors) for model in models):
        from weightcast.families.diffusion.contents import Contents
        from weightcast.transforms.quantization.scaled_fp8 import unknown_denoiser

        if not any(Contents.of(model).denoiser for model in models):
            raise unknown_denoiser(models[0])
        raise UnsupportedError(
            "this is a diffusion model, and a scheme for transformers or vLLM would give a file that nothing loads",
            "For ComfyUI's scaled FP8, pass --quantize fp8 --runtime comfyui, and end the destination with "
            ".safetensors. For a file that diffusers loads too, end it with .gguf, and choose q8_0 or a smaller mix.",
        )


def _scheme_help() -> str:
    return (
        f"Quantize linear layers: {', '.join(_scheme_names())}. q*, iq* and *_moe are for GGUF; *bit and mxfp4 for MLX."
    )


@dataclass(frozen=True, eq=False)
class Quantizing(Keeping, RuntimeOption, FitOption):
    """The base of the transforms that must know how the weights will be quantized."""

    needs_output = True

    quantize: "Scheme | None" = option(TEXT, "SCHEME", _scheme_help)
    group_size: int | None = option(
        NUMBER, "N", "Weights per scale in w8a16, w4a16, w4a16_asym and 3bit to 8bit.  [default: 128, and 64 for MLX]"
    )

    def __post_init__(self) -> None:
        if self.fit and (self.quantize is not None or self.group_size is not None):
            raise OptionError(
                "--fit chooses each tensor's type and groups itself, so it takes no --quantize or --group-size",
                "Leave out those, or --fit. To settle the types of some tensors, add --cast or --keep.",
            )
        if self.quantize is not None:
            object.__setattr__(self, "quantize", _scheme_named(self.quantize, self.runtime))
        if self.group_size is not None:
            if self.quantize is None:
                raise OptionError("--group-size means nothing without a scheme", "Add one, such as --quantize w4a16.")
            object.__setattr__(self, "quantize", self.quantize.with_group_size(self.group_size))


class Quantize(Quantizing):
    """This runs after casts and renaming, so it gives what quantizing their output in a second run would."""

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if self.fit:
            from weightcast.transforms.sizing.choice import fitted

            results = fitted(models, self.fit, self.keep, DTypeConverter(self.on_overflow), context)
        elif self.quantize:
            _ensure_suits_denoiser(self.quantize, models)
            _ensure_runtime_has(self.quantize, context)
            results = self.quantize.apply(models, self.keep, DTypeConverter(self.on_overflow), context)
        else:
            return models
        for model, result in zip(models, results, strict=True):
            _ensure_ties_stay_dense(model, result)
        return results

    def review(self, outcome: Outcome) -> Iterable[Remark]:
        if self.fit:
            from weightcast.transforms.quantization.scheme import refuse_unfit

            refuse_unfit(outcome)
        return self.quantize.review(outcome) if self.quantize else ()


def _ensure_ties_stay_dense(model: Model, result: Model) -> None:
    for name, owner in recorded_ties(model).items():
        if owner not in result.tensors or result.tensors[owner].marks.scheme:
            origin = origin_of(model.tensors[owner]).name
            raise UnsupportedError(
                f"the metadata ties {quoted(name)} to it, and that name would be left with codes but no scales",
                f"Add --keep {shell_pattern(origin)}.",
                tensor=origin,
            )
