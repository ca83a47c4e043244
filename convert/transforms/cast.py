"""Which dtype each tensor gets: --keep beats --cast, whose first match beats --dtype."""

from weightcast.common.arguments import Patterns, Rules, as_list, as_pairs
from weightcast.common.globs import Globs, PatternCount
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType, castable


class Casting:
    def __init__(self, dtype: str | None, keep: Patterns, cast: Rules, on_overflow: str) -> None:
        self.dtype = None if dtype is None else castable(dtype)
        self.converter = DTypeConverter(on_overflow)
        rules = as_pairs(cast, "--cast", "GLOB=DTYPE")
        self._keep = Globs("--keep", as_list(keep))
        self._cast = Globs("--cast", [pattern for pattern, _ in rules])
        self._targets = [castable(target) for _, target in rules]

    def target(self, name: str, source: DType) -> DType | None:
        """None where nothing asks for a type; `source` where --keep does."""
        kept, rule = self._keep.matches(name), self._cast.first_match(name)
        if kept or source not in CASTABLE:
            return source
        return self.dtype if rule is None else self._targets[rule]

    def counts(self) -> list[PatternCount]:
        return [*self._keep.counts(), *self._cast.counts()]
