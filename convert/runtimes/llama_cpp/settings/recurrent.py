"""Models in which some layers carry a state in place of attention. llama.cpp tells those by their lack of key heads."""

from collections.abc import Callable, Collection, Sequence

from weightcast.families.attention import FULL
from weightcast.families.family import Fields
from weightcast.families.settings import Settings
from weightcast.formats.common import limits
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.gguf.metadata import I32, Array
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import NOT_IN_GGUF_REMEDY, Description, Keys, computes_otherwise

KEY_HEADS_KEY = "attention.head_count_kv"


def kinds_of_layers(
    config: Fields, kind_of: Callable[[Fields, int], str], known: Collection[str], field: str = "layer_types"
) -> list[str]:
    limits.TENSORS.enforce(layers := config.count("num_hidden_layers"))
    kinds = [kind_of(config, number) for number in range(layers)]
    if not set(kinds) <= set(known):
        raise computes_otherwise(config, field, f"knows only {', '.join(known)} in this architecture")
    return kinds


def ensure_both_kinds(kinds: Sequence[str], recurrent: str) -> None:
    for kind in (FULL, recurrent):
        if kind not in kinds:
            cause = f"by its {CONFIG_NAME}, no layer of the model has {kind}, and llama.cpp aborts on that"
            raise UnsupportedError(cause, NOT_IN_GGUF_REMEDY)


def ensure_convolves(config: Settings, field: str) -> None:
    if config.get(field) == 1:
        raise computes_otherwise(config, field, "needs a convolution over two tokens or more")


def limit_to_layers(description: Description, key: str, kinds: Sequence[str], *having: str) -> None:
    """Turn a count into one for each layer, which is zero unless the layer is of these kinds."""
    description.keys[key] = Array(I32, [description.keys[key] if kind in having else 0 for kind in kinds])


def layers_having(keys: Keys, key: str) -> list[bool]:
    """For each layer, whether its count is above zero. A single count stands for all."""
    counts, layers = keys.get(key), keys.count("block_count")
    if not isinstance(counts, list):
        return [counts != 0] * layers
    # Speculative heads may follow.
    if len(counts) < layers:
        raise keys.invalid(key, "a list with an entry for each layer")
    return [bool(count) for count in counts[:layers]]
