"""A pickle interpreter that imports and calls nothing.

Whatever a pickle would construct becomes a record of the request: a `Name` for an import, a `Call` for a call. Nothing
from the file is hashed either, so dicts and sets are plain sequences and any object can be a key.

The pickle is read a window at a time, and the data of the arrays in it is stepped over and recorded as a `Span`. So
memory grows with the number of objects, which `pickle_budget` bounds, and not with the size of the arrays.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.io.byte_source import ByteSource, MemorySource
from weightcast.formats.pytorch.pickle_budget import OBJECT_COSTS, OPERATION_COST, Budget
from weightcast.formats.pytorch.tensor_records import match_record

# Binary data of this many bytes or more becomes a Span.
SPAN_BYTES = 256
# Protocols before 3 have no bytes, and spell them as a call of this on Latin-1 text.
ENCODE = "_codecs.encode"

_HIGHEST_PROTOCOL = 5
_SMALLEST_WINDOW, _LARGEST_WINDOW = 4 << 10, 1 << 20
# The budget is charged after this many operations.
_BATCH = range(512)
# A memo of this length means over a hundred tensors, from where on the shortcut through each is worth trying.
_LONG_MEMO = 1024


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


class Span:
    """Binary data that was left where it lies. If `is_text`, it is the UTF-8 of text with one character a byte."""

    __slots__ = ("is_text", "offset", "size", "source")

    def __init__(self, source: ByteSource, offset: int, size: int, is_text: bool = False) -> None:
        self.source = source
        self.offset = offset
        self.size = size
        self.is_text = is_text

    def head(self, size: int) -> bytes:
        """The first bytes that it stands for, at most `size` of them."""
        if not self.is_text:
            return self.source.read(self.offset, min(size, self.size))
        text = self.source.read(self.offset, min(2 * size + 1, self.size)).decode(errors="replace")
        return text[:size].encode("latin-1", "replace")


class Pickle(NamedTuple):
    root: object
    end: int
    persistents: list[Persistent]
    names: list[str]
    # How much of it was stepped over as binary data.
    span_bytes: int = 0


class Dialect:
    """What a kind of file adds to plain pickles. Each method may give another object for the pickle to go on with."""

    def called(self, call: Call) -> object:
        return call

    def built(self, call: Call, offset: int) -> tuple[object, int]:
        """`call` has just got its state, and the pickle goes on at `offset`, unless another offset is returned."""
        return call, offset

    def referred_to(self, persistent: Persistent) -> object:
        return persistent

    def take_shortcut(self, data: bytes, position: int, stack: list[object], memo: list[object]) -> tuple[int, int]:
        """After an object has got its state, do at once what the next operations in `data` would do one by one.

        Return the position at which the pickle goes on, and the memory that the new objects take.
        """
        return position, 0


class UnfinishedPickleError(DamagedError):
    """The data ended before the pickle did."""


def read(source: ByteSource, start: int = 0, budget: Budget | None = None, dialect: Dialect | None = None) -> Pickle:
    """Interpret the pickle that begins at `start`. The pickles of one file should share a budget."""
    return _Machine(source, budget or Budget(source.stored_size), dialect).run(start)


_U32 = struct.Struct("<I").unpack_from

# Takes the position after the opcode and returns that of the next one, negated at the end of the pickle. It reads its
# argument before it changes anything, so that it can be run again once the window holds more.
_Operation = Callable[["_Machine", int], int]


class _Machine:
    def __init__(self, source: ByteSource, budget: Budget, dialect: Dialect | None) -> None:
        self.source = source
        self.budget = budget
        self.dialect = dialect
        # The window, and its offset in the source. Positions count from there.
        self.data = b""
        self.base = 0
        # What the budget has yet to hear of: memory beyond the operations' fixed costs, and bytes stepped over.
        self.spent = 0
        self.skipped = 0
        self.span_bytes = 0
        self.stack: list[Any] = []
        self.marks: list[int] = []
        # Picklers number their memo from 0 upward, and a list takes a fraction of a dict's memory.
        self.memo: list[object] = []
        self.scattered_memo: dict[int, object] = {}
        # A dialect's shortcut may remember what a number in the memo stands for.
        self.is_memo_overwritten = False
        self.persistents: list[Persistent] = []
        self.names: set[str] = set()

    def run(self, start: int) -> Pickle:
        position = self._move_window(start, _SMALLEST_WINDOW)
        while position >= 0:
            position = self._run_batch(position)
        if not self.stack:
            raise DamagedError("the pickle holds nothing")
        return Pickle(self.stack.pop(), self.base - position, self.persistents, sorted(self.names), self.span_bytes)

    def _run_batch(self, position: int) -> int:
        data, stack, memo, operations, costs = self.data, self.stack, self.memo, _OPERATIONS, OBJECT_COSTS
        first, spent, done, needed = position, 0, 0, None
        try:
            for done in _BATCH:  # noqa: B007
                # The first three are more than half of the operations in a checkpoint.
                opcode = data[position]
                if opcode == 0x72 and _U32(data, position + 1)[0] == len(memo):  # LONG_BINPUT
                    memo.append(stack[-1])
                    position += 5
                elif opcode == 0x68 and data[position + 1] < len(memo):  # BINGET
                    stack.append(memo[data[position + 1]])
                    position += 2
                elif opcode == 0x4B:  # BININT1
                    stack.append(data[position + 1])
                    position += 2
                else:
                    position = operations[opcode](self, position + 1)
                    spent += costs[opcode]
                    if position < 0:
                        break
        except Error:
            raise
        except (LookupError, TypeError, ValueError, struct.error) as error:
            needed = self._end_of_operation(position, error)
        self.budget.charge(spent + self.spent + OPERATION_COST * done, abs(position) - first - self.skipped)
        self.span_bytes += self.skipped
        self.spent = self.skipped = 0
        return position if needed is None else self._read_on(position, needed)

    def _end_of_operation(self, position: int, error: Exception) -> int:
        """An operation failed. If that is because the window ends, say how far it must reach at least."""
        end = len(self.data)
        if isinstance(error, OutOfDataError):
            return max(error.end, end + 1)
        if isinstance(error, struct.error) or self.data[position : position + 2] in (b"", b"h", b"K"):
            return max(position, end) + 1
        raise DamagedError(f"the pickle is malformed at byte {self.base + position:,}") from None

    def _read_on(self, position: int, needed: int) -> int:
        if self.base + needed > self.source.size:
            raise UnfinishedPickleError("the pickle ends before it is complete")
        limits.PICKLE_BYTES.enforce(needed - position)
        # After an array there is often just a little pickle before the next one.
        held = len(self.data)
        size = _SMALLEST_WINDOW if position > held else max(min(2 * held, _LARGEST_WINDOW), 2 * (held - position))
        return self._move_window(self.base + position, max(size, needed - position))

    def _move_window(self, offset: int, size: int) -> int:
        self.base = offset
        self.data = self.source.read(offset, max(0, min(size, self.source.size - offset)))
        return 0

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
        self.spent += 4 * len(text)
        return Name(text)

    def persistent(self, persistent_id: object) -> object:
        self.persistents.append(Persistent(persistent_id))
        return self.dialect.referred_to(self.persistents[-1]) if self.dialect else self.persistents[-1]

    def leave_in_file(self, start: int, end: int, is_text: bool = False) -> int:
        if self.base + end > self.source.size:
            raise OutOfDataError(end)
        self.stack.append(Span(self.source, self.base + start, end - start, is_text))
        self.skipped += end - start
        self.spent += _SPAN_COST
        return end

    def expects_text_of_bytes(self) -> bool:
        return bool(self.stack) and isinstance(self.stack[-1], Name) and self.stack[-1].text == ENCODE

    def expects_array_data(self) -> bool:
        """In an array's state, the data follows the dtype and the flag for Fortran order."""
        return len(self.stack) > 1 and isinstance(self.stack[-2], Call) and self.stack[-2].name == "numpy.dtype"

    # These are common in a checkpoint, so they are written out for speed.

    def mark(self, position: int) -> int:
        is_long = len(self.memo) >= _LONG_MEMO
        if is_long and self.data[position : position + 1] == b"(" and (end := self.push_tensor_arguments(position - 1)):
            return end
        self.marks.append(len(self.stack))
        return position

    def push_tensor_arguments(self, start: int) -> int | None:
        """Do all that the arguments of a plain tensor's call ask for, if they begin here. Return where they end."""
        record = None if self.dialect else match_record(self.data, start, self.memo)
        if record is None:
            return None
        fields, (offset, shape, strides, requires_grad), hooks_class, cost, end = record
        persistent, hooks = Persistent(fields), Call(hooks_class, ())
        arguments = persistent, offset, shape, strides, requires_grad, hooks
        self.persistents.append(persistent)
        self.memo += fields[2], fields, shape, strides, hooks, arguments
        self.stack.append(arguments)
        self.spent += cost
        return end

    def memoize(self, position: int) -> int:
        if self.scattered_memo:
            _put(self, len(self.memo) + len(self.scattered_memo))
        else:
            self.memo.append(self.stack[-1])
        return position

    def push_text(self, position: int) -> int:
        start = position + 4
        end: int = start + _U32(self.data, position)[0]
        if end - start >= SPAN_BYTES and self.expects_text_of_bytes():
            return self.leave_in_file(start, end, is_text=True)
        if end > len(self.data):
            raise OutOfDataError(end)
        self.stack.append(self.data[start:end].decode("utf-8", "surrogatepass"))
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
        call = Call(self.stack[-1], arguments)
        self.stack[-1] = self.dialect.called(call) if self.dialect else call
        return position

    def build(self, position: int) -> int:
        state = self.stack.pop()
        target = self.stack[-1]
        if not isinstance(target, Call):
            raise TypeError
        target.state = state
        if self.dialect is None:
            return position
        self.stack[-1], offset = self.dialect.built(target, self.base + position)
        if offset != self.base + position or self.scattered_memo or self.is_memo_overwritten:
            self.skipped += offset - self.base - position
            return offset - self.base
        position, cost = self.dialect.take_shortcut(self.data, position, self.stack, self.memo)
        self.spent += cost
        return position


# Takes the data and a position, and returns a value and the position after it.
_Argument = Callable[[bytes, int], tuple[Any, int]]


class OutOfDataError(ValueError):
    """An argument goes on beyond the data at hand. `end` is where it ends, if the pickle says."""

    def __init__(self, end: int = 0) -> None:
        self.end = end


def _number(layout: str) -> _Argument:
    packing = struct.Struct(layout)
    return lambda data, position: (packing.unpack_from(data, position)[0], position + packing.size)


def _sized(layout: str, decode: Callable[[bytes], object]) -> _Argument:
    packing = struct.Struct(layout)

    def argument(data: bytes, position: int) -> tuple[object, int]:
        start = position + packing.size
        end = start + packing.unpack_from(data, position)[0]
        if end > len(data):
            raise OutOfDataError(end)
        return decode(data[start:end]), end

    return argument


def _lines(count: int, decode: Callable[..., object]) -> _Argument:
    def argument(data: bytes, position: int) -> tuple[object, int]:
        found = []
        for _ in range(count):
            end = data.find(b"\n", position)
            if end < 0:
                raise OutOfDataError
            found.append(data[position:end])
            position = end + 1
        return decode(*found), position

    return argument


def _utf_8(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def python_2_text(data: bytes) -> str:
    """Python 2 had one type for text and bytes. `python_2_bytes` undoes this."""
    return data.decode("utf-8", "surrogateescape")


def python_2_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _unquoted(line: bytes) -> bytes:
    """Undo the quotes and escapes that Python 2's `repr` makes."""
    # The codec would only warn of an escape that `repr` never makes.
    if re.search(rb"""\\[^xnrt'"]""", line.replace(b"\\\\", b"")):
        raise ValueError
    return line[1:-1].decode("unicode_escape").encode("latin-1")


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _decimal(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _memo_key(line: bytes) -> int:
    return int(line) & 0xFFFFFFFF


_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_SPAN_COST = 80
_SCATTERED_MEMO_COST = 128


def _binary(
    layout: str, decode: Callable[[bytes], object], is_data: Callable[[_Machine], bool] = lambda _: True
) -> _Operation:
    """Push a value that follows its size. If it is large and `is_data` says so, leave it in the file."""
    size_of, push = _number(layout), _push(_sized(layout, decode))

    def operation(machine: _Machine, position: int) -> int:
        size, start = size_of(machine.data, position)
        if size >= SPAN_BYTES and is_data(machine):
            return machine.leave_in_file(start, start + size)
        return push(machine, position)

    return operation


# Protocol 0 escapes its data, which therefore can't stay in the file.


def _push_quoted(machine: _Machine, data: bytes) -> None:
    is_data = len(data) >= SPAN_BYTES and machine.expects_array_data()
    machine.stack.append(_held(machine, data) if is_data else python_2_text(data))


def _push_escaped(machine: _Machine, text: str) -> None:
    is_data = len(text) >= SPAN_BYTES and machine.expects_text_of_bytes()
    machine.stack.append(_held(machine, text.encode("latin-1")) if is_data else text)


def _held(machine: _Machine, data: bytes) -> Span:
    machine.spent += 8 * _SPAN_COST
    return Span(MemorySource(data, machine.source.path), 0, len(data))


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
        machine.memo[key], machine.is_memo_overwritten = machine.stack[-1], True
    else:
        machine.scattered_memo[key] = machine.stack[-1]
        machine.spent += _SCATTERED_MEMO_COST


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


def _refuse_outside_buffer(machine: _Machine) -> None:
    raise UnsupportedError(
        "the pickle's data was saved out of band, and is not in this file", "Save it again without `buffer_callback`."
    )


def _unknown(machine: _Machine, position: int) -> int:
    raise DamagedError(
        f"the pickle has the unknown operation {machine.data[position - 1]:#04x} "
        f"at byte {machine.base + position - 1:,}"
    )


_QUALIFIED = _lines(2, lambda module, name: (_utf_8(module), _utf_8(name)))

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
    b"K": _push(_number("B")),  # BININT1
    b"M": _push(_number("<H")),  # BININT2
    b"J": _push(_number("<i")),  # BININT
    b"I": _push(_lines(1, _decimal)),  # INT
    b"L": _push(_lines(1, _decimal)),  # LONG
    b"\x8a": _push(_sized("B", _long)),  # LONG1
    b"\x8b": _push(_sized("<I", _long)),  # LONG4
    b"F": _push(_lines(1, float)),  # FLOAT
    b"G": _push(_number(">d")),  # BINFLOAT
    b"S": _with(_lines(1, _unquoted), _push_quoted),  # STRING
    b"U": _push(_sized("B", python_2_text)),  # SHORT_BINSTRING
    b"T": _binary("<I", python_2_text, _Machine.expects_array_data),  # BINSTRING
    b"V": _with(_lines(1, lambda line: line.decode("raw_unicode_escape")), _push_escaped),  # UNICODE
    b"\x8c": _push(_sized("B", _utf_8)),  # SHORT_BINUNICODE
    b"X": _Machine.push_text,  # BINUNICODE
    b"\x8d": _push(_sized("<Q", _utf_8)),  # BINUNICODE8
    b"C": _push(_sized("B", bytes)),  # SHORT_BINBYTES
    b"B": _binary("<I", bytes),  # BINBYTES
    b"\x8e": _binary("<Q", bytes),  # BINBYTES8
    b"\x96": _binary("<Q", bytes),  # BYTEARRAY8
    b"\x97": _do(_refuse_outside_buffer),  # NEXT_BUFFER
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
    b"r": _with(_number("<I"), _put),  # LONG_BINPUT
    b"\x94": _Machine.memoize,  # MEMOIZE
    b"g": _with(_lines(1, _memo_key), _get),  # GET
    b"h": _with(_number("B"), _get),  # BINGET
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
    b"b": _Machine.build,  # BUILD
    b"P": _with(_lines(1, _utf_8), lambda machine, text: machine.stack.append(machine.persistent(text))),  # PERSID
    b"Q": _make(lambda machine: machine.persistent(machine.stack.pop())),  # BINPERSID
}
_OPERATIONS = [_BY_OPCODE.get(bytes([opcode]), _unknown) for opcode in range(256)]
