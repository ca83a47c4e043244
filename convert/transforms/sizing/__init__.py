"""--fit: the option, and the size that it asks for. The code that chooses types is imported only when it is given."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from weightcast.common.arguments import size_in_bytes
from weightcast.common.options import SIZE, option
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or of bits for each weight."""

    nbytes: int | None = None
    # As it was written, since a float would round it.
    bits: str | None = None
    # The type of each tensor by name, where the choice has been made already. A worker gets it from its caller, and
    # `diff` from the converted model, so neither has to measure anything.
    types: Mapping[str, str] | None = None

    def bytes_for(self, weights: int) -> int:
        from fractions import Fraction

        return self.nbytes or Fraction(self.bits or 0) * weights // 8


def _parse(given: Budget | int | str, flag: str) -> Budget:
    if isinstance(given, Budget):
        return given
    if isinstance(given, str) and (
        found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,20})?) *bpw", given.strip().lower())
    ):
        return Budget(bits=found[1])
    try:
        # A bare 4.5 has lost its unit, and does not mean four bytes.
        if not (isinstance(given, str) and re.fullmatch(r"[0-9]*\.[0-9]*", given.strip())):
            return Budget(size_in_bytes(given, flag))
    except OptionError:
        pass
    remedy = "Write it like 4.5GB, 512MiB or 1048576, or in bits for each weight, like 4.8bpw."
    raise OptionError(f"{flag} is not a size: {quoted(given)}", remedy)


@dataclass(frozen=True, eq=False)
class FitOption:
    fit: Budget | None = option(
        SIZE, "SIZE", "For GGUF and MLX: choose the best types within a size, such as 4.5GB or 4.8bpw.", _parse
    )
