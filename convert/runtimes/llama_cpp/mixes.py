"""llama.cpp's mixes, such as Q4_K_M, and the making of blocks.

A mix only chooses each tensor's type. `with_blocks` then encodes those, and the ones that --cast asks for.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from weightcast.common.globs import Globs
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.tensor import Tensor, computed, origin_of, readable_dtype
from weightcast.formats.dtypes.blocks import (
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    SEARCHED,
    BlockType,
)
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.gguf.metadata import FILE_TYPE_KEY, FILE_TYPES, U32, file_type_of
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.quantization.gguf_blocks import encoded
from weightcast.formats.ops.quantization.search.nodes import searched_blocks
from weightcast.models.model import Model
from weightcast.runtimes.llama_cpp.catalog import architectures, families_run_as
from weightcast.runtimes.llama_cpp.layout import (
    EMBEDDING,
    HEAD,
    architecture_of,
    is_diffusion_model,
    is_for_comfyui,
    layout_of,
)
from weightcast.runtimes.llama_cpp.precision import FLOATS, ensure_runnable, is_vector
from weightcast.transforms.base import Outcome, PlanContext, is_kept
from weightcast.transforms.quantization.comfyui import with_true_shapes
from weightcast.transforms.quantization.quantize import Quantize
from weightcast.transforms.quantization.scheme import Scheme, ensure_dense, for_search, has_calibration
from weightcast.transforms.runtime import source_layout

_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(?:indexer\.)?(\w+)\.weight")
_VALUES = ("attn_v", "attn_qkv")

Kind = DType | BlockType

# For rows that blocks of 256 don't divide. Each has blocks of 32, and an error that is about as small or smaller.
_FALLBACKS = {Q2_K: Q4_0, Q3_K: Q4_0, IQ4_XS: IQ4_NL, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}
# The mixes that give more bits to attention's output, and to the last matrix of a feed-forward network, in every layer.
_WIDER_OUTPUTS = {"Q2_K": Q3_K, "Q3_K_M": Q4_K, "Q3_K_L": Q5_K}


@dataclass(frozen=True)
class Mix(Scheme):
    title: str
    base: BlockType
    makes_blocks = suits_denoisers = True

    @property
    def name(self) -> str:
        return self.title

    def apply(
        self, models: Sequence[Model], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Sequence[Model]:
        # A vision part is small, and loses much when it is quantized.
        return [model if model.is_projector else self._with_types_chosen(model, keep, context) for model in models]

    def review(self, outcome: Outcome) -> Iterable[Remark]:
        # The transform that encodes the blocks reviews them.
        return ()

    def _with_types_chosen(self, model: Model, keep: Globs, context: PlanContext) -> Model:
        ensure_dense(model)
        chosen: dict[str, Kind]
        if is_diffusion_model(model):
            from weightcast.runtimes.llama_cpp.denoisers import types_of_mix

            model = with_true_shapes(model, context)
            chosen = types_of_mix(model, keep, self.title, self.base)
        else:
            tensors, sizes = open_to_a_mix(model, keep, "--quantize"), _Sizes(model)
            chosen = {
                name: DType.F32 if is_vector(each) else self._type_of(name, sizes) for name, each in tensors.items()
            }
        if not any(isinstance(kind, BlockType) for kind in chosen.values()):
            cause = f"{self.name} would quantize nothing: no float matrix is left that --keep and --cast don't match"
            raise UnsupportedError(cause, "Leave out --quantize, or keep fewer tensors.")
        model = with_mix(model, chosen)
        return replace(model, metadata={**model.metadata, FILE_TYPE_KEY: U32(FILE_TYPES[self.name])})

    def _type_of(self, name: str, sizes: "_Sizes") -> BlockType:
        # Build 9222 of llama-quantize also gives MXFP4 to attn_k_b and attn_v_b. Later builds leave them in Q8_0.
        if self.base in (Q8_0, MXFP4):
            return self.base if "_exps." in name else Q8_0
        if name in sizes.heads:
            return Q6_K
        found = _IN_LAYER.fullmatch(name)
        if not found or not sizes.layers:
            return self.base
        layer, role = int(found[1]), found[2]
        if sizes.has_eight_experts and role in ("attn_k", *_VALUES):
            return Q8_0
        if role in _VALUES:
            # Only the layers that have attention are counted.
            kind = self._type_of_values(sizes.layers_with_values.index(layer), sizes)
            return Q5_K if sizes.is_70b and kind in (Q3_K, Q4_K) else kind
        if "ffn_down" in role:
            return self._type_of_down(layer, sizes)
        if role == "attn_output" and sizes.has_eight_experts:
            is_widened = self.base in (Q2_K, Q3_K, Q4_K, IQ4_NL, IQ4_XS) and self.title != "Q3_K_L"
            return Q5_K if is_widened else self.base
        return _WIDER_OUTPUTS.get(self.title, self.base) if role == "attn_output" else self.base

    def _type_of_values(self, layer: int, sizes: "_Sizes") -> BlockType:
        if self.title in ("Q4_K_M", "Q5_K_M") and _is_favoured(layer, len(sizes.layers_with_values)):
            return Q6_K
        if layer < {"Q4_K_S": 4, "Q3_K_M": 2}.get(self.title, 0):
            return Q5_K
        if sizes.shares_values_widely and self.base in (Q2_K, IQ4_NL, IQ4_XS):
            return Q4_K if self.base is Q2_K else Q5_K
        return _WIDER_OUTPUTS.get(self.title, self.base)

    def _type_of_down(self, layer: int, sizes: "_Sizes") -> BlockType:
        """For the last matrix of a feed-forward network."""
        if self.title in ("Q4_K_M", "Q5_K_M") and _is_favoured(layer, sizes.layers):
            return Q6_K
        if self.title == "Q3_K_M" and layer < sizes.layers // 16:
            return Q5_K
        if layer < sizes.layers // 8:
            if self.title == "Q4_K_S" or (self.base in (IQ4_NL, IQ4_XS) and not sizes.has_importance_matrix):
                return Q5_K
            if self.base in (Q4_0, Q5_0) and sizes.has_importance_matrix:
                return Q4_1 if self.base is Q4_0 else Q5_1
        return _WIDER_OUTPUTS.get(self.title, self.base)


def open_to_a_mix(model: Model, keep: Globs, flag: str) -> dict[str, Tensor]:
    """The float tensors whose type neither llama.cpp nor the user has settled."""
    if is_diffusion_model(model):
        from weightcast.runtimes.llama_cpp.denoisers import open_to_blocks

        return {name: model.tensors[name] for name in open_to_blocks(model, keep)}
    if architecture_of(model) and architecture_of(model) not in architectures():
        raise UnsupportedError(
            f"it is not known which tensors of the architecture {quoted(architecture_of(model))} may be quantized",
            f"The known ones are {', '.join(architectures())}. Use llama-quantize, or choose the tensors yourself "
            f"with --cast GLOB=TYPE in place of {flag}.",
        )
    unquantized = {part for family in families_run_as(architecture_of(model)) for part in layout_of(family).unquantized}
    return {
        name: tensor
        for name, tensor in model.tensors.items()
        if tensor.dtype in CASTABLE and not tensor.marks.final_type and not is_kept(tensor, keep)
        if not any(part in name for part in unquantized)
    }


def with_mix(model: Model, types: Mapping[str, Kind]) -> Model:
    # llama-quantize records its importance matrix, which has no part in the new blocks.
    metadata = {key: value for key, value in model.metadata.items() if not str(key).startswith("quantize.imatrix.")}
    return replace(model, metadata=metadata).with_marks("final_type", types)


def _is_favoured(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers, and every third between them."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


class _Sizes:
    """What the mixes ask about a model. Bare weights have none of these keys, and all get the base type."""

    def __init__(self, model: Model) -> None:
        def key(name: str) -> int:
            value = model.metadata.get(f"{architecture_of(model)}.{name}")
            return value if isinstance(value, int) else 0

        def heads_in_first_layer(name: str) -> int:
            counts = model.metadata.get(f"{architecture_of(model)}.attention.{name}")
            return key(f"attention.{name}") or (int(counts[0]) if isinstance(counts, Sequence) and counts else 0)

        self.layers = key("block_count")
        self.shares_values_widely = 0 < 4 * heads_in_first_layer("head_count_kv") <= heads_in_first_layer("head_count")
        self.has_importance_matrix = has_calibration(model.tensors.values())
        in_layers = filter(None, map(_IN_LAYER.fullmatch, {*model.tensors, *model.unselected}))
        self.layers_with_values = sorted(int(found[1]) for found in in_layers if found[2] in _VALUES)
        self.has_eight_experts = key("expert_count") == 8
        # Where the embedding serves as the head, llama.cpp gives the layers' own embedding as many bits.
        self.heads = (HEAD,) if HEAD in model.tensors else (EMBEDDING, f"per_layer_{EMBEDDING}")
        has_grouped_heads = key("attention.head_count_kv") not in (0, key("attention.head_count"))
        is_grouped_llama = architecture_of(model) == "llama" and has_grouped_heads and not self.has_eight_experts
        # llama.cpp tells these by their depth. Their values are so small a part that more bits cost little.
        self.is_70b = self.layers == 80 and (architecture_of(model) == "qwen2" or is_grouped_llama)


_BASES = {kind.name: kind for kind in (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1)}
_BASES |= {"Q4_K_S": Q4_K, "Q4_K_M": Q4_K, "Q5_K_S": Q5_K, "Q5_K_M": Q5_K, "Q6_K": Q6_K}
_BASES |= {"Q2_K": Q2_K, "Q3_K_S": Q3_K, "Q3_K_M": Q3_K, "Q3_K_L": Q3_K}
_BASES |= {"IQ4_NL": IQ4_NL, "IQ4_XS": IQ4_XS, "MXFP4_MOE": MXFP4}
MIXES: Mapping[str, Mix] = {name.lower(): Mix(name, base) for name, base in _BASES.items()}


def with_blocks(model: Model, converter: DTypeConverter, context: PlanContext) -> Model:
    mix = scheme.name if (scheme := context.earlier(Quantize).quantize) and not model.is_projector else None
    tensors, quantized = dict(model.tensors), {}
    # The tensors whose rows their chosen type does not divide, by the type that they get instead.
    fallen: dict[Kind, list[str]] = {}
    for name, tensor in model.tensors.items():
        if (wanted := tensor.marks.final_type) is None:
            continue
        kind = _fitting(wanted, tensor.shape)
        if kind != wanted:
            fallen.setdefault(kind, []).append(name)
        if kind != tensor.dtype:
            tensors[name] = _converted(tensor, kind, converter)
        if isinstance(kind, BlockType):
            quantized[name] = kind.name
    if quantized:
        context.note("quantized", _describe_types(tensors, quantized, mix))
    for remark in _describe_fallbacks(fallen, tensors):
        # A mix always falls back in this way, but whoever names a type expects to get it.
        (context.note if mix else context.warn)("block-type-changed", remark)
    model = replace(model, tensors=tensors).with_marks("scheme", quantized)
    is_changed = any(_kind_of(tensor) != _kind_of(origin_of(tensor)) for tensor in tensors.values())
    if architecture_of(model) and (is_changed or source_layout(model) is None):
        if not is_for_comfyui(model):
            ensure_runnable(model, context)
    elif not quantized:
        return model
    return replace(model, metadata={**model.metadata, **_keys_for(model, bool(quantized), mix)})


def _fitting(kind: Kind, shape: tuple[int, ...]) -> Kind:
    if not isinstance(kind, BlockType):
        return kind
    row = shape[-1] if shape else 1
    return next((each for each in (kind, _FALLBACKS.get(kind)) if each and not row % each.values), DType.F16)


def _converted(tensor: Tensor, kind: Kind, converter: DTypeConverter) -> Tensor:
    dtype = readable_dtype(tensor)
    if not isinstance(kind, BlockType):
        return computed(tensor, cast(tensor.values, dtype, kind, converter), kind)
    source = dtype if dtype in FLOATS else DType.F32
    values = cast(tensor.values, dtype, source, converter)
    if tensor.marks.importance or kind in SEARCHED:
        values = searched_blocks(for_search(computed(tensor, values, source)), kind)
    else:
        values = encoded(values, source, kind)
    # The blocks also report what was lost in rounding the weights to this type.
    return computed(tensor, values, kind, rounds_to=source)


def _kind_of(tensor: Tensor) -> Kind | None:
    return tensor.block_type or tensor.dtype


def _describe_types(tensors: Mapping[str, Tensor], quantized: Mapping[str, str], mix: str | None) -> str:
    types = ", ".join(f"{count:,} to {kind}" for kind, count in Counter(quantized.values()).most_common())
    weights = sum(tensor.size for tensor in tensors.values())
    bits = 8 * sum(tensor.nbytes for tensor in tensors.values()) / max(weights, 1)
    subject = counted(len(quantized), "tensor") + (f" as {mix}" if mix else "")
    return f"Quantized {subject}: {types}. The file has {bits:.2f} bits for each weight."


def _describe_fallbacks(fallen: Mapping[Kind, list[str]], tensors: Mapping[str, Tensor]) -> Iterator[str]:
    for kind, names in fallen.items():
        length = 256 if isinstance(kind, BlockType) else 32
        yield (
            f"Used {kind} for {counted(len(names), 'tensor')} whose rows are not a multiple of {length} long: "
            f"{listed([origin_of(tensors[name]).name for name in names], 1)}."
        )


def _keys_for(model: Model, is_quantized: bool, mix: str | None) -> Mapping[str, U32]:
    keys = {"general.quantization_version": U32(2)} if is_quantized else {}
    # A mix has named itself, and so has a source whose own blocks are copied.
    is_named = mix or any(tensor.block_type and not tensor.origins for tensor in model.tensors.values())
    if not is_named and (file_type := file_type_of(model.tensors.values())) is not None:
        keys[FILE_TYPE_KEY] = file_type
    return keys
