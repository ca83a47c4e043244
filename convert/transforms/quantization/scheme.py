"""What --quantize asks of a scheme, whichever kind of file it is for."""

import glob
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from weightcast.common.extras import require
from weightcast.common.globs import Globs, keep_flags, shell_pattern
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.importance import UNKNOWN
from weightcast.formats.ops.quantization.search.nodes import Weights
from weightcast.models.model import Model
from weightcast.transforms.base import Outcome, PlanContext
from weightcast.transforms.quantization.settings import SIDE_FILE_KEYS, scheme_in

_NUMBER = re.compile(r"\.\d+\.")


class Scheme(ABC):
    """A scheme marks the tensors that it makes with its name, and its kernels return a `Distortion`.

    The report then has each tensor's scheme and error, and the summary names the worst.
    """

    # Whether the scales lie inside blocks, and not in tensors of their own.
    makes_blocks = False
    # Whether it can quantize the denoiser of a diffusion model, in one file.
    suits_denoisers = False

    @property
    def is_searched(self) -> bool:
        """Whether it heeds `marks.importance`."""
        return True

    @property
    def gains_by_folding(self) -> bool:
        """Whether --tune is to scale the columns."""
        return True

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def apply(
        self, models: Sequence[Model], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Sequence[Model]: ...

    def with_group_size(self, group_size: int) -> "Scheme":
        raise OptionError(f"{self.name} has no group size to choose", "Leave out --group-size.")

    def kept_along(self, model: Model, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """All that --keep must match for these quantized tensors of the Model to stay dense."""
        return tensors

    def review(self, outcome: Outcome) -> Iterable[Remark]:
        refuse_unfit(outcome, self.kept_along)
        return ()


def ensure_dense(model: Model) -> None:
    """A source's own blocks are pinned. Those that the runtime has repacked are not, and the rest may be quantized."""
    if model.has_pinned or scheme_in(model.config, SIDE_FILE_KEYS):
        raise UnsupportedError(
            "the checkpoint is quantized already",
            "Start from the model that it was made from. Or add --dequantize, and the two errors will add up.",
        )


def for_search(weight: Tensor) -> Weights:
    """What the search for scales is given. It is refused now if the search could not run."""
    require("tune", "numba")
    return Weights(weight.values, readable_dtype(weight), weight.shape, weight.marks.importance or UNKNOWN)


def has_calibration(weights: Iterable[Tensor]) -> bool:
    """Whether an importance matrix has measured the inputs of any of these."""
    return any(known.columns and not known.is_guess for each in weights if (known := each.marks.importance))


def refuse_unfit(
    outcome: Outcome, kept_along: Callable[[Model, Sequence[Tensor]], Sequence[Tensor]] = lambda model, own: own
) -> None:
    """Refuse the conversion if a kernel met weights that it could not quantize."""
    found = outcome.found(Distortion)
    unfit = [tensor for tensor, each in found.items() if each.is_not_finite or each.is_too_large]
    if not unfit:
        return
    patterns = []
    for model in outcome.models:
        own = [tensor for tensor in unfit if model.tensors.get(tensor.name) is tensor]
        patterns += patterns_for(kept_along(model, own), model)
    if found[unfit[0]].is_not_finite:
        cause = "it holds NaN or infinite weights, which can't be quantized"
    else:
        cause = "it holds weights so near the limit of their type or its scales that they could come back as infinity"
    if others := len(unfit) - 1:
        cause += f"; {counted(others, 'more tensor')} can't be quantized either"
    remedy = f"The checkpoint may be damaged. To leave that dense, add {keep_flags(patterns)}."
    raise UnsupportedError(cause, remedy, tensor=origin_of(unfit[0]).name)


def patterns_for(tensors: Sequence[Tensor], model: Model) -> list[str]:
    """Globs for a shell that match these tensors and no others. Where that allows, `*` stands for numbers."""
    names = dict.fromkeys(origin_of(tensor).name for tensor in tensors)
    others = {origin_of(tensor).name for tensor in model.tensors.values()} - names.keys()
    patterns: dict[str, str] = {}
    for count in (0, 1):
        # First every number is tried as a wildcard, and then only the last, such as an expert's.
        groups: dict[str, list[str]] = {}
        for name in names:
            if name not in patterns:
                groups.setdefault(_NUMBER.sub(".*.", glob.escape(name)[::-1], count=count)[::-1], []).append(name)
        for pattern, members in groups.items():
            if len(members) > 1 and not any(map(Globs(pattern, "--keep").matches, others)):
                patterns |= dict.fromkeys(members, shlex.quote(pattern))
    return [patterns.get(name) or shell_pattern(name) for name in names]
