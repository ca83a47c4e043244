"""Finds a delta's tensors in its base, when it is written and when it is read.

A base is taken as it lies, with no options of its own. It may be the training checkpoint that has the weights in F32
under `model.module.`, or the release that was made from that. So names are lined up by their prefixes, and floats are
cast. No choice here can give a wrong value, since a delta records the digests of the very values that it was given.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

from weightcast.formats.common import limits
from weightcast.formats.core.tensor import Tensor, as_numbers, is_decodable, unreadable
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.streaming.values import Values, peek
from weightcast.models.open import Bases, Source

# A training checkpoint has a few copies of the model's names, such as its averages and the optimizer's states.
_MOST_PREFIXES = 8
# Each level of a prefix takes a search of the base's names.
_DEEPEST_PREFIX = 16


class BaseTensors:
    """The tensors of a base, under the full names that it stores, and if need be as a model folder would have them."""

    def __init__(self, base: Source, bases: Bases) -> None:
        self._stored = _Names(base.index.tensors, base.index.default_key)
        self._published = cache(lambda config: _Names(bases.as_published(base, config), None))

    def pairings(
        self, wanted: Sequence[Tensor], config: Values | None, *spellings: Sequence[str]
    ) -> list[dict[str, Tensor]]:
        """Each way to find the tensors here, the likeliest first. A spelling has a name for each of them.

        A pairing gives the base's tensor by the name of the one that owns the values, and may lack some.
        `config` is the file that the delta carries, since a training checkpoint has none of its own.
        """
        found = list(self._stored.pairings(wanted, spellings))
        if wanted and max(map(len, found), default=0) < len({tensor.owner for tensor in wanted}):
            found += self._published(_bytes_of(config)).pairings(wanted, spellings)
        return found


def _bytes_of(file: Values | None) -> bytes | None:
    is_readable = file and not file.refusal() and file.size <= limits.INDEX_BYTES.most
    return b"".join(map(bytes, peek(file, 1))) if file and is_readable else None


class _Names:
    def __init__(self, tensors: Sequence[Tensor], usual_key: str | None) -> None:
        self._by_name = {tensor.name: tensor for tensor in tensors}
        self._usual_prefix = f"{usual_key}." if usual_key else ""
        self._prefixes: dict[str, list[tuple[str, str]]] = {}

    def pairings(self, wanted: Sequence[Tensor], spellings: Sequence[Sequence[str]]) -> Iterator[dict[str, Tensor]]:
        if not wanted:
            return
        landmarks = 0, max(range(len(wanted)), key=lambda number: wanted[number].nbytes)
        changes = [(spelling, "", "") for spelling in spellings]
        for spelling in spellings:
            found = dict.fromkeys(pair for number in landmarks for pair in self._prefixes_for(spelling[number]))
            changes += [(spelling, *pair) for pair in found if pair != ("", "")]
        earlier = []
        for spelling, ours, theirs in changes:
            pairing: dict[str, Tensor] = {}
            for tensor, name in zip(wanted, spelling, strict=True):
                other = self._by_name.get(theirs + name.removeprefix(ours))
                if other and _can_stand_for(other, tensor):
                    pairing.setdefault(tensor.owner, other)
            if pairing and pairing not in earlier:
                earlier.append(pairing)
                yield pairing

    def _prefixes_for(self, name: str) -> list[tuple[str, str]]:
        """Pairs of what to take from the front of this name and what to put there, to get one of the base's."""
        if name not in self._prefixes:
            pairs: list[tuple[str, str]] = []
            for start in (0, *(dot.end() for dot in islice(re.finditer(r"\.", name), _DEEPEST_PREFIX))):
                end = name[start:]
                others = (each for each in self._by_name if each.endswith(end))
                prefixes = (each.removesuffix(end) for each in others)
                whole = (each for each in prefixes if each[-1:] in "./")
                if pairs := [(name[:start], each) for each in islice(whole, _MOST_PREFIXES)]:
                    break
            self._prefixes[name] = sorted(pairs, key=lambda pair: not pair[1].startswith(self._usual_prefix))
        return self._prefixes[name]


def _can_stand_for(other: Tensor, tensor: Tensor) -> bool:
    if other.shape != tensor.shape:
        return False
    is_same = (other.dtype, other.block_type) == (tensor.dtype, tensor.block_type)
    is_float = tensor.dtype in CASTABLE and (other.dtype in CASTABLE or is_decodable(other))
    return (is_same or is_float) and not unreadable(other)


def values_like(other: Tensor, tensor: Tensor) -> Values:
    """The values of a base's tensor, in the type of the one that it is paired with."""
    if tensor.dtype is None or other.dtype is tensor.dtype:
        return other.values
    other = as_numbers(other)
    assert other.dtype
    # A release of this base was either saturated or had no overflow, so this gives the same values as that.
    return unreported(cast(other.values, other.dtype, tensor.dtype, DTypeConverter("saturate")))


def paired_bytes(pairing: Mapping[str, Tensor], wanted: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in wanted if tensor.name in pairing)
