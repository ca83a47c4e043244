"""Block types, whose values are stored in groups that share their scales. A format lists its own."""

from typing import NamedTuple


class BlockType(NamedTuple):
    """For example, Q4_K stores 256 values in 144 bytes. Blocks run along a tensor's last axis."""

    name: str
    values: int
    nbytes: int

    def __str__(self) -> str:
        return self.name
