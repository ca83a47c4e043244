"""A shortcut through the run of some thirty pickle operations that torch.save writes for each plain tensor.

One pattern matches the whole run, which takes far less time than interpreting it. The result is what the
operations would have made one by one, and any other spelling is left to them.
"""

import re
import struct
from functools import lru_cache

from weightcast.formats.pytorch.pickle_budget import OBJECT_COSTS, OPERATION_COST

# BININT1, BININT2 or BININT.
INT = rb"(?:K.|M..|J....)"
# A tuple of one to eight of those.
COUNTS = rb"(%s(?:\x85|%s(?:\x86|%s\x87))|\(%s{4,8}t)" % ((INT,) * 4)
# BINGET or LONG_BINGET.
GET = rb"(h.|j....)"
# LONG_BINPUT.
_PUT = rb"r(....)"
_RECORD = re.compile(
    # The persistent id: "storage", the storage's class, its key, its device and its size.
    rb"\(\(" + GET + GET + rb"X(.)\0\0\0([0-9]{1,20})" + _PUT + GET + rb"(" + INT + rb")t" + _PUT + rb"Q"
    # The offset, the shape, the strides and `requires_grad`.
    rb"(" + INT + rb")" + COUNTS + _PUT + COUNTS + _PUT + rb"([\x88\x89])"
    # The call that makes the empty dict of hooks, and the end of the arguments.
    + GET + rb"\)R" + _PUT + rb"t" + _PUT,
    re.DOTALL,
)  # fmt: skip
_MEMO_KEYS = struct.Struct("<6I")
_NEWTRUE = b"\x88"


def _cost(opcodes: bytes) -> int:
    return sum(OPERATION_COST + OBJECT_COSTS[opcode] for opcode in opcodes)


# What the budget is charged for a record, apart from its shape and strides. Its numbers are taken to be large.
_RECORD_COST = _cost(b"((hhXrhJtrQJrr\x89h)Rrtr")

# The offset, the shape, the strides and `requires_grad`.
Layout = tuple[int, tuple[int, ...], tuple[int, ...], bool]
# The persistent id, the layout, the class of the hooks, the cost, and where the record ends.
Record = tuple[tuple[object, ...], Layout, object, int, int]


def match_record(data: bytes, start: int, memo: list[object]) -> Record | None:
    """Match the arguments of a tensor's call, if their six new objects are to take the next places in the memo."""
    match = _RECORD.match(data, start)
    if match is None:
        return None
    tag, kind, length, key, put1, device, size, put2, offset, shape, put3, strides, put4, grad, hooks, put5, put6 = (
        match.groups()
    )
    at = len(memo)
    expected_puts = _MEMO_KEYS.pack(at, at + 1, at + 2, at + 3, at + 4, at + 5)
    if length[0] != len(key) or b"".join((put1, put2, put3, put4, put5, put6)) != expected_puts:
        return None
    tag_at, kind_at, device_at, hooks_at, count, layout, cost = _decoded(
        tag, kind, device, size, offset, shape, strides, grad, hooks
    )
    try:
        fields = memo[tag_at], memo[kind_at], key.decode(), memo[device_at], count
        return fields, layout, memo[hooks_at], cost, match.end()
    except IndexError:
        return None


@lru_cache(maxsize=256)
def _decoded(*operations: bytes) -> tuple[int, int, int, int, int, Layout, int]:
    """Tensors of one type and shape differ in nothing here."""
    tag, kind, device, size, offset, shape, strides, grad, hooks = operations
    (counts, shape_cost), (steps, strides_cost) = decoded_counts(shape), decoded_counts(strides)
    places = decoded_number(tag), decoded_number(kind), decoded_number(device), decoded_number(hooks)
    cost = _RECORD_COST + shape_cost + strides_cost
    return *places, decoded_number(size), (decoded_number(offset), counts, steps, grad == _NEWTRUE), cost


def decoded_number(operation: bytes) -> int:
    """The argument that follows an opcode. Only BININT's has a sign."""
    return int.from_bytes(operation[1:], "little", signed=operation.startswith(b"J"))


@lru_cache(maxsize=256)
def decoded_counts(operations: bytes) -> tuple[tuple[int, ...], int]:
    """A tuple of numbers, and its cost. Tensors of one shape share it, which also saves memory."""
    numbers = re.findall(INT, operations[:-1].removeprefix(b"("), re.DOTALL)
    opcodes = bytes(number[0] for number in numbers) + (b"(t" if operations.startswith(b"(") else operations[-1:])
    return tuple(map(decoded_number, numbers)), _cost(opcodes)
