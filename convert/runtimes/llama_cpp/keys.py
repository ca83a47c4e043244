"""What a family tells llama.cpp's runtime: its architecture, and the steps between a config and a file's keys."""

import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from weightcast.families.family import Block, Fields, Spec
from weightcast.families.rules import Rule
from weightcast.families.settings import Settings
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.dtypes.dtype import DType
from weightcast.models.config import CONFIG_NAME

NOT_IN_GGUF_REMEDY = "GGUF can't express this model. Write it as safetensors, for transformers or vLLM."
BARE_REMEDY = f"To write the weights alone, under their own names, add --exclude-files '*{CONFIG_NAME}'."
SINGLE_FILE_REMEDY = "To get the tensors under their GGUF names, name a single file as the destination."

# The keys that nearly every architecture has, without its prefix, each with its field of the config.
USUAL_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "vocab_size": "vocab_size",
}
EXPERT_COUNTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
USUAL_REALS = {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
CAUSAL_KEY, POOLING_KEY = "attention.causal", "pooling_type"
# llama.cpp does not read this key. It names the family, where nothing else tells it from another of its architecture.
MODEL_TYPE_KEY = "transformers.model_type"
# The only settings whose keys lack the architecture's prefix.
XIELU_PREFIX = "xielu."
SILU = {"hidden_act": ["silu", "swish"]}

# Gives the values of a tensor that stands for settings, which must have this length, or None if the file lacks it.
ReadVector = Callable[[str, int], Sequence[float] | None]


class Keys(Settings):
    """The keys of a GGUF file that belong to its architecture, without that prefix."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str, tensors: Collection[str] = ()) -> None:
        # The names of the file's tensors, for the settings that have no key.
        self.tensors = tensors
        prefix = architecture + "."
        own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        super().__init__(own, "the file", prefix)

    def count(self, name: str, default: int | None = None) -> int:
        """A key may have a count for each layer, which is zero in the layers that lack that part."""
        counts = self.get(name)
        if isinstance(counts, list) and (sizes := list(filter(None, counts))) and sizes.count(sizes[0]) == len(sizes):
            return Settings({name: sizes[0]}, self._where, self._prefix).count(name)
        return super().count(name, default)

    def real(self, name: str, default: float | None = None) -> float:
        return shortest_decimal(super().real(name, default))

    def replace(self, name: str, value: Any) -> None:
        self._values = {**self._values, name: value}


class Description:
    """What a GGUF file says of a model, apart from its weights and its tokenizer."""

    def __init__(self) -> None:
        # Without the architecture's prefix.
        self.keys: dict[str, Any] = {}
        # The small F32 tensors that stand for settings, by name.
        self.vectors: dict[str, Sequence[float]] = {}
        # Further keys, for what llama.cpp can't compute: a limit that keeps it right, and what the way back needs.
        self.recorded: dict[str, Any] = {}
        self.remarks: list[Remark] = []


class Step(Protocol):
    """Translates the settings that a table of names can't."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        """Add to the description, or refuse what llama.cpp would compute otherwise."""

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        """Add to the config, which already has the fields of `counts` and `reals`."""
        return


class Readout(NamedTuple):
    """What llama.cpp can compute after an architecture's last layer, besides pooling."""

    # The tensors of a sequence classifier with this many labels, each with its name in GGUF.
    classifier: Callable[[Fields, int], Iterable[tuple[str, Spec]]] | None = None
    # As `Architecture.assumed`, for the fields that only the classifier reads.
    assumed: Mapping[str, Sequence[Any]] = {}
    # Whether llama.cpp gives the softmax of the scores. It can then also score by the tokens for yes and no.
    takes_softmax: bool = False
    # How many Dense modules of sentence-transformers it applies to the pooled vector.
    dense_modules: int = 0
    # Matches the start of the names of other heads, which an embedder does without.
    spare: str = "(?!)"


class Fillers(NamedTuple):
    """The tensors that llama.cpp demands but never reads. They are written as zeros."""

    blocks: Callable[[Fields], Iterable[Block]] = lambda config: ()
    # Without this, they have the embedding's type.
    dtype: DType | None = None


class InKey(NamedTuple):
    """A small tensor whose values llama.cpp wants as a list in a key."""

    # With its prefix.
    key: str
    name: str
    shape: tuple[int, ...]
    # F32 or I64.
    dtype: DType
    # Whether each layer has a tensor of this name. The list then has them all, in order.
    is_in_layers: bool = False


class SpeculativeHead(NamedTuple):
    """A head for speculative decoding."""

    # Its blocks have the number after the last layer's.
    blocks: Callable[[Fields], Iterable[Block]] = lambda config: ()
    # Whether llama.cpp can use it. Otherwise it is never written, and only comes back from others' files.
    is_run: bool = False
    # The field of the config that counts such heads.
    field: str = "mtp_num_hidden_layers"


class NeedsNewerBuild(Step):
    def __init__(self, architecture: str) -> None:
        self._text = f"This file needs a recent llama.cpp: build 9222 does not know the architecture {architecture!r}."

    def to_keys(self, fields: Fields, description: Description) -> None:
        description.remarks.append(note("needs-newer-build", self._text))


class Architecture(NamedTuple):
    """A family's layout for llama.cpp. It serves both directions."""

    name: str

    # The settings.

    steps: Sequence[Step]
    # Keys without the architecture's prefix, each with its field of the config. Counts are u32, and reals f32.
    counts: Mapping[str, str] = USUAL_COUNTS
    reals: Mapping[str, str] = USUAL_REALS
    # The fields among the reals whose key may be absent.
    optional: Sequence[str] = ()
    # The fields that llama.cpp ignores, each with the values for which it is still right.
    assumed: Mapping[str, Sequence[Any]] = SILU
    # The fields that change nothing.
    unused: Sequence[str] = ()
    # The fields that have no key, since a layer shows them by having any of these tensors.
    switches: Mapping[str, Sequence[str]] = {}
    # The values of `is_causal` that llama.cpp computes rightly. The first is the default.
    causal: Sequence[bool] = (True,)

    # The tensors.

    # GGUF's name for each module or tensor that `layout.USUAL_NAMES` lacks, or has otherwise.
    names: Mapping[str, str] = {}
    # For the tensors that need more than a new name: those of the layer with this number, or with None the rest.
    rules: Callable[[Fields, int | None], Iterable[Rule]] = lambda config, number: ()
    fillers: Fillers = Fillers()
    in_keys: Callable[[Fields], Iterable[InKey]] = lambda config: ()
    speculative: SpeculativeHead = SpeculativeHead()
    readout: Readout = Readout()
    # Whether llama.cpp knows no tie here, so that the embedding must be written again as the head.
    needs_head: bool = False
    # The mixes leave a matrix in its own type if its name has one of these in it.
    unquantized: Sequence[str] = ()
    # The modules, by GGUF's names, whose adapters llama.cpp applies elsewhere, but here ignores or aborts on.
    ignores_adapters_on: Sequence[str] = ()

    # The choice among several.

    # Where a family has several architectures, a config takes the first that suits it. This must raise no error.
    suits: Callable[[Fields], bool] = lambda config: True
    # Where an architecture has several families, the keys that only this one's files have. Counts of experts always do.
    telling_keys: Sequence[str] = ()

    @property
    def is_encoder(self) -> bool:
        return True not in self.causal


def computes_otherwise(settings: Settings, name: str, instead: str) -> UnsupportedError:
    """The refusal of a field that llama.cpp would ignore. `instead` says what llama.cpp does."""
    return UnsupportedError(
        f"{settings.describe(name)}, but llama.cpp {instead}, so it would compute a different model", NOT_IN_GGUF_REMEDY
    )


def not_in_transformers(keys: Keys, name: str) -> UnsupportedError:
    """The refusal of a key on the way back."""
    cause = f"{keys.describe(name)}, which a config of transformers can't express here"
    return UnsupportedError(cause, SINGLE_FILE_REMEDY)


def shortest_decimal(value: float) -> float:
    """The number that a config had before it was rounded to F32: 1e-05 rather than 9.999999747378752e-06."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((each for each in candidates if struct.pack("<f", each) == struct.pack("<f", value)), value)
