"""Heads that guess a further token, for speculative decoding. GGUF has such a head as one more layer.

A model computes the same without its head. So a head that is not whole is left out, and is never a reason to refuse.
"""

from collections.abc import Iterator

from weightcast.families.family import SPECULATIVE, Fields
from weightcast.families.inventory import Inventory
from weightcast.formats.common.errors import Error
from weightcast.formats.core.tensor import Tensor
from weightcast.runtimes.llama_cpp.layout import Placed, layout_of, placed_rules

HEAD_COUNT_KEY = "nextn_predict_layers"


def placed_head(config: Fields) -> Iterator[Placed]:
    return placed_rules(config, layout_of(config.family).speculative.blocks(config))


def head_for_llama_cpp(inventory: Inventory, config: Fields) -> dict[str, Tensor]:
    """Takes the head from among the ignored tensors, if llama.cpp can use it."""
    if SPECULATIVE not in inventory.ignored or not layout_of(config.family).speculative.is_run:
        return {}
    made: dict[str, Tensor] = {}
    offered = Inventory({}, (), config)
    offered.left = {tensor.name: tensor for tensor in inventory.ignored[SPECULATIVE]}
    try:
        for placed in placed_head(config):
            made |= placed.made_from(offered)
    except Error:
        return {}
    del inventory.ignored[SPECULATIVE]
    if offered.left:
        inventory.ignored[SPECULATIVE] = list(offered.left.values())
    return made
