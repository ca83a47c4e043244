"""A pickle interpreter that imports and calls nothing.

Whatever a pickle would construct becomes a record of the request: a `Name` for an import, a `Call` for a call. Nothing
from the file is hashed either, so dicts and sets are plain sequences and any object can be a key.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError

_HIGHEST_PROTOCOL = 5


class Name:
    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class Dict:
    __slots__ = ("flat",)

    def __init__(self, flat: list[object]) -> None:
        # Keys and values alternate.
        self.flat = flat

    def pairs(self) -> Iterator[tuple[object, object]]:
        return zip(self.flat[::2], self.flat[1::2], strict=False)

    def by_text(self) -> dict[str, object]:
        return {key: value for key, value in self.pairs() if isinstance(key, str)}


class Call:
    """An object that the pickle would get by calling `function`, with what it would then put into it."""

    __slots__ = ("arguments", "elements", "function", "items", "name", "state")

    def __init__(self, function: object, arguments: tuple[object, ...]) -> None:
        self.function = function
        self.name = function.text if isinstance(function, Name) else ""
        self.arguments = arguments
        self.state: object = None
        self.items: Dict | None = None
        self.elements: list[object] | None = None


class Persistent:
    """A reference to something outside the pickle."""

    __slots__ = ("id",)

    def __init__(self, persistent_id: object) -> None:
        self.id = persistent_id


class Pickle(NamedTuple):
    root: object
    end: int
    persistents: list[Persistent]
    names: list[str]


class UnfinishedPickleError(DamagedError):
    """The data ended before the pickle did."""


def load(data: bytes, start: int = 0) -> Pickle:
    machine = _Machine(data)
    position = start
    try:
        for _ in range(limits.PICKLE_OPERATIONS.most):
            position = _OPERATIONS[data[position]](machine, position + 1)
            if position < 0:
                return Pickle(machine.stack.pop(), -position, machine.persistents, sorted(machine.names))
    except Error:
        raise
    except (LookupError, TypeError, ValueError, struct.error) as error:
        if position + _LONGEST_FIXED_ARGUMENT >= len(data) or isinstance(error, _OutOfDataError):
            raise UnfinishedPickleError("the pickle ends before it is complete") from None
        raise DamagedError(f"the pickle is malformed at byte {position:,}") from None
    raise limits.PICKLE_OPERATIONS.exceeded()


class _OutOfDataError(ValueError):
    pass


_LONGEST_FIXED_ARGUMENT = 8
_U32 = struct.Struct("<I").unpack_from

# Takes the position after the opcode and returns that of the next one, negated at the end of the pickle.
_Operation = Callable[["_Machine", int], int]
# Takes the data and a position, and returns a value and the position after it.
_Argument = Callable[[bytes, int], tuple[Any, int]]


class _Machine:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.stack: list[Any] = []
        self.marks: list[int] = []
        # Picklers number their memo from 0 upward, and a list takes a fraction of a dict's memory.
        self.memo: list[object] = []
        self.scattered_memo: dict[int, object] = {}
        self.persistents: list[Persistent] = []
        self.names: set[str] = set()

    def take(self, count: int) -> list[Any]:
        if count > len(self.stack):
            raise IndexError
        taken = self.stack[-count:]
        del self.stack[-count:]
        return taken

    def take_marked(self) -> list[Any]:
        mark = self.marks.pop()
        taken = self.stack[mark:]
        del self.stack[mark:]
        return taken

    def name(self, module: object, name: object) -> Name:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError
        longest = limits.NAME_LENGTH.most
        text = f"{_PYTHON_2_MODULES.get(module, module)[:longest]}.{name[:longest]}"
        self.names.add(text)
        return Name(text)

    def persistent(self, persistent_id: object) -> Persistent:
        self.persistents.append(Persistent(persistent_id))
        return self.persistents[-1]

    # These are most of the operations in a checkpoint, so they are written out for speed.

    def mark(self, position: int) -> int:
        self.marks.append(len(self.stack))
        return position

    def push_byte(self, position: int) -> int:
        self.stack.append(self.data[position])
        return position + 1

    def get_by_byte(self, position: int) -> int:
        _get(self, self.data[position])
        return position + 1

    def put_by_long(self, position: int) -> int:
        _put(self, _U32(self.data, position)[0])
        return position + 4

    def push_text(self, position: int) -> int:
        end: int = position + 4 + _U32(self.data, position)[0]
        if end > len(self.data):
            raise _OutOfDataError
        self.stack.append(self.data[position + 4 : end].decode("utf-8", "surrogatepass"))
        return end

    def push_pair(self, position: int) -> int:
        second = self.stack.pop()
        self.stack[-1] = self.stack[-1], second
        return position

    def push_tuple(self, position: int) -> int:
        mark = self.marks.pop()
        self.stack[mark:] = (tuple(self.stack[mark:]),)
        return position

    def call(self, position: int) -> int:
        arguments = self.stack.pop()
        if type(arguments) is not tuple:
            raise TypeError
        self.stack[-1] = Call(self.stack[-1], arguments)
        return position


_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def _number(layout: str) -> _Argument:
    packing = struct.Struct(layout)
    return lambda data, position: (packing.unpack_from(data, position)[0], position + packing.size)


def _sized(layout: str, decode: Callable[[bytes], object]) -> _Argument:
    packing = struct.Struct(layout)

    def argument(data: bytes, position: int) -> tuple[object, int]:
        start = position + packing.size
        end = start + packing.unpack_from(data, position)[0]
        if end > len(data):
            raise _OutOfDataError
        return decode(data[start:end]), end

    return argument


def _lines(count: int, decode: Callable[..., object]) -> _Argument:
    def argument(data: bytes, position: int) -> tuple[object, int]:
        lines = []
        for _ in range(count):
            end = data.find(b"\n", position)
            if end < 0:
                raise _OutOfDataError
            lines.append(data[position:end])
            position = end + 1
        return decode(*lines), position

    return argument


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def python_2_text(data: bytes) -> str:
    """Python 2 had one type for text and bytes. `python_2_bytes` undoes this."""
    return data.decode("utf-8", "surrogateescape")


def python_2_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _quoted_text(line: bytes) -> str:
    """Undo the escapes that Python 2's `repr` makes."""
    return python_2_text(re.sub(rb"\\(x..|.)", _unescaped, line[1:-1]))


def _unescaped(match: re.Match[bytes]) -> bytes:
    escape = match[1]
    return (
        bytes([int(escape[1:], 16)]) if len(escape) > 1 else {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(escape, escape)
    )


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _decimal(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _memo_key(line: bytes) -> int:
    return int(line) & 0xFFFFFFFF


def _with(argument: _Argument, act: Callable[[_Machine, Any], object]) -> _Operation:
    def operation(machine: _Machine, position: int) -> int:
        value, position = argument(machine.data, position)
        act(machine, value)
        return position

    return operation


def _push(argument: _Argument) -> _Operation:
    def operation(machine: _Machine, position: int) -> int:
        value, position = argument(machine.data, position)
        machine.stack.append(value)
        return position

    return operation


def _make(make: Callable[[_Machine], object]) -> _Operation:
    def operation(machine: _Machine, position: int) -> int:
        machine.stack.append(make(machine))
        return position

    return operation


def _do(act: Callable[[_Machine], object]) -> _Operation:
    def operation(machine: _Machine, position: int) -> int:
        act(machine)
        return position

    return operation


def _put(machine: _Machine, key: int) -> None:
    if key == len(machine.memo):
        machine.memo.append(machine.stack[-1])
    elif key < len(machine.memo):
        machine.memo[key] = machine.stack[-1]
    else:
        machine.scattered_memo[key] = machine.stack[-1]


def _get(machine: _Machine, key: int) -> None:
    machine.stack.append(machine.memo[key] if key < len(machine.memo) else machine.scattered_memo[key])


def _pop(machine: _Machine) -> None:
    (machine.marks if machine.marks and machine.marks[-1] == len(machine.stack) else machine.stack).pop()


def _append(machine: _Machine, elements: list[object]) -> None:
    target = machine.stack[-1]
    if isinstance(target, Call):
        target.elements = target.elements or []
        target = target.elements
    if not isinstance(target, list):
        raise TypeError
    target.extend(elements)


def _set_items(machine: _Machine, flat: list[object]) -> None:
    target = machine.stack[-1]
    if isinstance(target, Call):
        target.items = target.items or Dict([])
        target = target.items
    if not isinstance(target, Dict) or len(flat) % 2:
        raise TypeError
    target.flat.extend(flat)


def _build(machine: _Machine) -> None:
    state = machine.stack.pop()
    if not isinstance(machine.stack[-1], Call):
        raise TypeError
    machine.stack[-1].state = state


def _call_with_keywords(machine: _Machine) -> Call:
    function, arguments, keywords = machine.take(3)
    return Call(function, (arguments, keywords))


def _call_marked(machine: _Machine) -> Call:
    function, *arguments = machine.take_marked()
    return Call(function, tuple(arguments))


def _instantiate(machine: _Machine, name: tuple[str, str]) -> None:
    machine.stack.append(Call(machine.name(*name), tuple(machine.take_marked())))


def _push_extension(machine: _Machine, code: int) -> None:
    machine.stack.append(machine.name("copyreg", f"extension_{code}"))


def _check_protocol(machine: _Machine, protocol: int) -> None:
    if protocol > _HIGHEST_PROTOCOL:
        raise UnsupportedError(f"pickle protocol {protocol} is unknown", "Save it again with protocol 5 or lower.")


def _unknown(machine: _Machine, position: int) -> int:
    raise DamagedError(
        f"the pickle has the unknown operation {machine.data[position - 1]:#04x} at byte {position - 1:,}"
    )


_QUALIFIED = _lines(2, lambda module, name: (_text(module), _text(name)))

_BY_OPCODE: dict[bytes, _Operation] = {
    b"\x80": _with(_number("B"), _check_protocol),  # PROTO
    b"\x95": lambda machine, position: position + 8,  # FRAME
    b".": lambda machine, position: -position,  # STOP
    b"(": _Machine.mark,  # MARK
    b"0": _do(_pop),  # POP
    b"1": _do(_Machine.take_marked),  # POP_MARK
    b"2": _make(lambda machine: machine.stack[-1]),  # DUP
    b"N": _make(lambda machine: None),  # NONE
    b"\x88": _make(lambda machine: True),  # NEWTRUE
    b"\x89": _make(lambda machine: False),  # NEWFALSE
    b"K": _Machine.push_byte,  # BININT1
    b"M": _push(_number("<H")),  # BININT2
    b"J": _push(_number("<i")),  # BININT
    b"I": _push(_lines(1, _decimal)),  # INT
    b"L": _push(_lines(1, _decimal)),  # LONG
    b"\x8a": _push(_sized("B", _long)),  # LONG1
    b"\x8b": _push(_sized("<I", _long)),  # LONG4
    b"F": _push(_lines(1, float)),  # FLOAT
    b"G": _push(_number(">d")),  # BINFLOAT
    b"S": _push(_lines(1, _quoted_text)),  # STRING
    b"U": _push(_sized("B", python_2_text)),  # SHORT_BINSTRING
    b"T": _push(_sized("<I", python_2_text)),  # BINSTRING
    b"V": _push(_lines(1, lambda line: line.decode("raw_unicode_escape"))),  # UNICODE
    b"\x8c": _push(_sized("B", _text)),  # SHORT_BINUNICODE
    b"X": _Machine.push_text,  # BINUNICODE
    b"\x8d": _push(_sized("<Q", _text)),  # BINUNICODE8
    b"C": _push(_sized("B", bytes)),  # SHORT_BINBYTES
    b"B": _push(_sized("<I", bytes)),  # BINBYTES
    b"\x8e": _push(_sized("<Q", bytes)),  # BINBYTES8
    b"\x96": _push(_sized("<Q", bytes)),  # BYTEARRAY8
    b"\x98": lambda machine, position: position,  # READONLY_BUFFER
    b")": _make(lambda machine: ()),  # EMPTY_TUPLE
    b"\x85": _make(lambda machine: (machine.stack.pop(),)),  # TUPLE1
    b"\x86": _Machine.push_pair,  # TUPLE2
    b"\x87": _make(lambda machine: tuple(machine.take(3))),  # TUPLE3
    b"t": _Machine.push_tuple,  # TUPLE
    b"]": _make(lambda machine: []),  # EMPTY_LIST
    b"l": _make(_Machine.take_marked),  # LIST
    b"a": _do(lambda machine: _append(machine, machine.take(1))),  # APPEND
    b"e": _do(lambda machine: _append(machine, machine.take_marked())),  # APPENDS
    b"\x8f": _make(lambda machine: []),  # EMPTY_SET
    b"\x90": _do(lambda machine: _append(machine, machine.take_marked())),  # ADDITEMS
    b"\x91": _make(_Machine.take_marked),  # FROZENSET
    b"}": _make(lambda machine: Dict([])),  # EMPTY_DICT
    b"d": _make(lambda machine: Dict(machine.take_marked())),  # DICT
    b"s": _do(lambda machine: _set_items(machine, machine.take(2))),  # SETITEM
    b"u": _do(lambda machine: _set_items(machine, machine.take_marked())),  # SETITEMS
    b"p": _with(_lines(1, _memo_key), _put),  # PUT
    b"q": _with(_number("B"), _put),  # BINPUT
    b"r": _Machine.put_by_long,  # LONG_BINPUT
    b"\x94": _do(lambda machine: _put(machine, len(machine.memo) + len(machine.scattered_memo))),  # MEMOIZE
    b"g": _with(_lines(1, _memo_key), _get),  # GET
    b"h": _Machine.get_by_byte,  # BINGET
    b"j": _with(_number("<I"), _get),  # LONG_BINGET
    b"c": _with(_QUALIFIED, lambda machine, name: machine.stack.append(machine.name(*name))),  # GLOBAL
    b"\x93": _make(lambda machine: machine.name(*machine.take(2))),  # STACK_GLOBAL
    b"\x82": _with(_number("B"), _push_extension),  # EXT1
    b"\x83": _with(_number("<H"), _push_extension),  # EXT2
    b"\x84": _with(_number("<i"), _push_extension),  # EXT4
    b"R": _Machine.call,  # REDUCE
    b"\x81": _Machine.call,  # NEWOBJ
    b"\x92": _make(_call_with_keywords),  # NEWOBJ_EX
    b"o": _make(_call_marked),  # OBJ
    b"i": _with(_QUALIFIED, _instantiate),  # INST
    b"b": _do(_build),  # BUILD
    b"P": _with(_lines(1, _text), lambda machine, text: machine.stack.append(machine.persistent(text))),  # PERSID
    b"Q": _make(lambda machine: machine.persistent(machine.stack.pop())),  # BINPERSID
}
_OPERATIONS = [_BY_OPCODE.get(bytes([opcode]), _unknown) for opcode in range(256)]
