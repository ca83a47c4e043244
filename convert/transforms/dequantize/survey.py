"""What a scheme's module is given, and what it gives back.

A scheme's `finder` looks through `survey.unclaimed` and calls `survey.claim` for each layer that it recognises.
That goes by names and dtypes alone, because it also runs when a checkpoint is only copied. It raises if the
settings describe something that it can't read. A layer's `decode` runs only for --dequantize: it checks the shapes,
may read tiny descriptors, and returns the weight in F32.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from weightcast.families.model_types import has_conv1d
from weightcast.formats.common.errors import Error, UnsupportedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.roles import CONV1D_LAYERS, is_weight_of
from weightcast.formats.core.tensor import Tensor, computed, origin_of
from weightcast.formats.dtypes.converter import DTypeConverter, OverflowPolicy
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.streaming.values import Values
from weightcast.models.config import CONFIG_NAME, config_dtype, config_in
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.dequantize.parts import checked
from weightcast.transforms.quantization.comfyui import LAYER_TENSOR, listed_layers
from weightcast.transforms.quantization.schemes import SCHEMES
from weightcast.transforms.quantization.settings import START_AGAIN, Settings, find_settings

# The methods whose config may stand over weights that are all dense or FP8.
MAY_BE_DENSE = (None, "fp8", "fbgemm_fp8", "mxfp8", "modelopt", "compressed-tensors", "compressed_tensors")

_METHODS = {method for scheme in SCHEMES for method in scheme.methods}
# Keys that tell the method of settings that name none, in the order in which they are tried.
_TELLING_KEYS = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "desc_act": "gptq",
    "zero_point": "awq",
    "group_size": "mlx",
}


class Layer(NamedTuple):
    # The name that the dense weight gets.
    name: str
    # The other tensors that the weight is made from.
    parts: tuple[str, ...]
    decode: Callable[[], Tensor]
    # False where the codes are floats. Then a checkpoint's other tensors may still be cast.
    is_packed: bool = True


class Survey:
    """One Model's tensors, selected or not, as they are divided among layers."""

    def __init__(self, model: Model, context: PlanContext, on_overflow: OverflowPolicy = "error") -> None:
        # False for a lone file, which may be one shard of many.
        self.is_whole = is_whole = context.source.is_model_folder
        # Beside a lone shard, the config is the only sign that its weights or scales have partners elsewhere.
        config = config_in(model.place.child(CONFIG_NAME)) if model.config is None and not is_whole else model.config
        self.tensors = {**model.tensors, **model.unselected}
        self.comfyui_layers = listed_layers(model.metadata)
        self.settings = find_settings(config, model.place)
        self.method = _method_of(self.settings)
        # compressed-tensors' groups, and what each says of its weights.
        self.groups = sections_in(self.settings.get("config_groups"))
        self.weight_settings = [each["weights"] for each in self.groups if isinstance(each.get("weights"), dict)]
        self.context, self.converter = context, DTypeConverter(on_overflow)
        self._dtype, self._has_conv1d = config_dtype(config), bool(has_conv1d(config))
        self.unclaimed = dict(self.tensors)
        # By the names of the tensors that hold their codes, by which patterns and reports know the weights too.
        self.layers: dict[str, Layer] = {}
        # The layers' parts, and the other tensors that mean nothing once the weights are dense.
        self.auxiliaries: set[str] = set()
        # The tensors that not even --dequantize would get right, each with the reason.
        self.refusals: dict[str, Error] = {}
        # The metadata keys that describe the scheme begin so.
        self.metadata_prefixes: tuple[str, ...] = ()
        # What to tell a user who dequantizes.
        self.warnings: list[Remark] = []

    def close(self) -> None:
        """Each layer refers to this survey, and that cycle would keep all of them until a garbage collection."""
        self.layers.clear()

    def with_ending(self, ending: str) -> list[str]:
        """What comes before this ending in the names of unclaimed tensors."""
        return [name.removesuffix(ending) for name in self.unclaimed if name.endswith(ending)]

    def claim(
        self,
        name: str,
        codes: str,
        parts: Iterable[str],
        decode: Callable[[], Tensor],
        optional: Iterable[str] = (),
        is_packed: bool = True,
    ) -> None:
        """A layer that lacks its codes or one of its `parts` is refused instead."""
        needed = [codes, *parts]
        present = list(filter(self.tensors.__contains__, (*needed, *optional)))
        if present[: len(needed)] != needed:
            self.refuse(present, self.missing(next(each for each in needed if each not in self.tensors)))
        elif name != codes and name in self.tensors:
            cause = f"it is a packed form of {quoted(origin_of(self.tensors[name]).name)}, which is also here"
            self.refuse(present, UnsupportedError(cause, START_AGAIN))
        else:
            self.layers[codes] = Layer(name, tuple(present[1:]), decode, is_packed)
            self.unclaimed.pop(codes, None)
            self.drop(present[1:])

    def drop(self, names: Iterable[str]) -> None:
        """Take those of these tensors that exist for auxiliaries."""
        for name in names:
            if self.unclaimed.pop(name, None):
                self.auxiliaries.add(name)

    def refuse(self, names: Iterable[str], error: Error) -> None:
        for name in names:
            self.unclaimed.pop(name, None)
            self.refusals.setdefault(name, error)

    def missing(self, name: str) -> UnsupportedError:
        remedy = self.where_to_look("That", "The checkpoint is incomplete. Download it again.")
        return UnsupportedError(f"it is a part of a quantized layer, but {quoted(name)} is not here", remedy)

    def where_to_look(self, part: str, if_whole: str = START_AGAIN) -> str:
        elsewhere = f"{part} may lie in another shard: convert the whole folder, with --dequantize."
        return if_whole if self.is_whole else elsewhere

    def part(self, name: str, dtypes: Collection[DType], shape: Sequence[int | None] | None = None) -> Tensor:
        if name not in self.tensors:
            raise self.missing(name)
        return checked(self.tensors[name], dtypes, shape)

    def dense(self, stored: Tensor, values: Values, shape: tuple[int, ...], dtype: DType | None) -> Tensor:
        """`dtype` is the type that the scheme's own library gives, which counts only where no config names one."""
        return computed(stored, values, DType.F32, shape=shape, rounds_to=self._dtype or dtype)

    def is_conv1d(self, name: str) -> bool:
        return self._has_conv1d and is_weight_of(name, CONV1D_LAYERS)

    def is_packed(self) -> bool:
        """Whether there are packed layers, or parts of them. Then no tensor at all may be cast."""
        if any(layer.is_packed for layer in self.layers.values()):
            return True
        if self.method not in MAY_BE_DENSE:
            return bool(self.refusals)
        return bool(self.settings) and any(self.tensors[name].dtype not in CASTABLE for name in self.refusals)

    def is_from_comfyui(self, name: str) -> bool:
        """Whether this tensor's layer is marked as ComfyUI's, whose layouts look like those of other libraries."""
        module = name.rpartition(".")[0]
        return module in self.comfyui_layers or f"{module}.{LAYER_TENSOR}" in self.tensors


def sections_in(by_name: object) -> list[Settings]:
    return [each for each in by_name.values() if isinstance(each, dict)] if isinstance(by_name, dict) else []


def unreadable_layout(description: str) -> UnsupportedError:
    return UnsupportedError(
        f"the checkpoint is quantized with {description}, which can't be cast or dequantized", START_AGAIN
    )


def _method_of(settings: Settings) -> str | None:
    """One of the `methods` of the table, or None without settings. Any other method is refused."""
    if not settings:
        return None
    named = settings.get("quant_method")
    if str(named).lower() in _METHODS:
        return str(named).lower()
    if settings.get("qformat_weight") == "fp8_e4m3":
        return "fp8"
    named = named or settings.get("qformat_weight")
    if not named or "quant_algo" in settings:
        for key, method in _TELLING_KEYS.items():
            if key in settings:
                return method
    raise unreadable_layout(quoted(named) if named else "an unnamed method")
