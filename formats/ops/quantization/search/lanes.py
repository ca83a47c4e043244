"""A vector of sixteen F32 for numba, so that code which reads as if for one group searches sixteen at once.

LLVM splits it into whatever registers the CPU has. Each operation is one of IEEE's and none is fused, so the results
are the same everywhere. A number on either side of an operator stands for all lanes.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

COUNT = 16
# These types exist only in compiled code.
Lanes = Any
Mask = Any

_Builder = Any
_FLOATS, _INTEGERS, _BYTES, _BITS = (
    ir.VectorType(kind, COUNT) for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(8), ir.IntType(1))
)


class _Vector(types.Type):  # type: ignore[misc]
    """The name is that of a field of `_IN_LLVM`."""


_IN_LLVM = {"lanes": _FLOATS, "mask": _BITS}
_LANES, _MASK = map(_Vector, _IN_LLVM)
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _IN_LLVM[kind.name]))


def _define(function: Any, result: Any, build: Callable[..., Any], *accepted: Any) -> None:
    """Have compiled code call `build` for `function`, with an array as its address and any number as lanes."""

    def argument(context: Any, builder: _Builder, kind: Any, value: Any, wanted: Any) -> Any:
        if wanted is types.Array:
            return context.make_array(kind)(context, builder, value).data
        if isinstance(kind, types.Number) and wanted is not types.Integer:
            first = builder.insert_element(_FLOATS(None), context.cast(builder, value, kind, types.float32), _word(0))
            return _shuffled(builder, first, first, [0] * COUNT)
        return value

    @lower_builtin(function, *accepted)  # type: ignore[untyped-decorator]
    def lower(context: Any, builder: _Builder, signature: Any, values: Any) -> Any:
        given = zip(signature.args, values, accepted, strict=True)
        value = build(builder, *(argument(context, builder, *each) for each in given))
        return context.get_dummy_value() if result is types.none else value

    def typer(*kinds: Any) -> Any:
        fits = all(each is types.Any or isinstance(kind, each) for kind, each in zip(kinds, accepted, strict=True))
        return result if fits else None

    names = (inspect.Parameter(f"x{number}", inspect.Parameter.POSITIONAL_ONLY) for number in range(len(accepted)))
    typer.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]
    type_callable(function)(lambda context: typer)


def _primitive(result: Any, *accepted: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorated function builds the instructions. Compiled code calls it without its first argument."""

    def decorate(build: Callable[..., Any]) -> Callable[..., Any]:
        _define(build, result, build, *accepted)
        return build

    return decorate


def _word(value: int) -> Any:
    return ir.IntType(32)(value)


def _shuffled(builder: _Builder, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, _INTEGERS(order))


def _masked(builder: _Builder, lanes: Any, bits: int) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(lanes, _INTEGERS), _INTEGERS([bits] * COUNT)), _FLOATS)


def _call(builder: _Builder, intrinsic: str, lanes: Any) -> Any:
    name, module = f"llvm.{intrinsic}.v{COUNT}f32", builder.module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(_FLOATS, [_FLOATS]), name)
    return builder.call(function, [lanes])


def _address(builder: _Builder, array: Any, at: Any, vector: Any = _FLOATS) -> Any:
    return builder.bitcast(builder.gep(array, [at]), vector.as_pointer())


def _define_operator(function: Any, result: Any, instruction: str, *first: str) -> None:
    for accepted in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        _define(function, result, lambda builder, *pair: getattr(builder, instruction)(*first, *pair), *accepted)


_define_operator(operator.add, _LANES, "fadd")
_define_operator(operator.iadd, _LANES, "fadd")
_define_operator(operator.sub, _LANES, "fsub")
_define_operator(operator.mul, _LANES, "fmul")
_define_operator(operator.truediv, _LANES, "fdiv")
_define_operator(operator.lt, _MASK, "fcmp_ordered", "<")
_define_operator(operator.gt, _MASK, "fcmp_ordered", ">")
_define(operator.neg, _LANES, lambda builder, lanes: builder.fneg(lanes), _Vector)
_define(abs, _LANES, lambda builder, lanes: _masked(builder, lanes, 0x7FFF_FFFF), _Vector)


@_primitive(_LANES, types.Number)
def filled(builder: _Builder, number: Any) -> Lanes:
    return number


@_primitive(_LANES, _Vector, types.Any, types.Any)
def where(builder: _Builder, mask: Mask, chosen: Lanes, other: Lanes) -> Lanes:
    return builder.select(mask, chosen, other)


@_primitive(_LANES, _Vector, types.Any)
def lesser(builder: _Builder, first: Lanes, second: Lanes) -> Lanes:
    """Gives `second` where `first` is NaN."""
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


@_primitive(_LANES, _Vector, types.Any)
def greater(builder: _Builder, first: Lanes, second: Lanes) -> Lanes:
    """Gives `second` where `first` is NaN."""
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@_primitive(_LANES, _Vector)
def square_root(builder: _Builder, lanes: Lanes) -> Lanes:
    return _call(builder, "sqrt", lanes)


@_primitive(_LANES, _Vector)
def rounded(builder: _Builder, lanes: Lanes) -> Lanes:
    """The nearest whole number, and of two such the even one."""
    return _call(builder, "rint", lanes)


@_primitive(_LANES, _Vector)
def power_of_two(builder: _Builder, lanes: Lanes) -> Lanes:
    """The greatest power of two that is at most the magnitude."""
    return _masked(builder, lanes, 0x7F80_0000)


@_primitive(_LANES, _Vector)
def exponent(builder: _Builder, lanes: Lanes) -> Lanes:
    """The biased exponent of a positive number."""
    return builder.sitofp(builder.lshr(builder.bitcast(lanes, _INTEGERS), _INTEGERS([23] * COUNT)), _FLOATS)


@_primitive(_LANES, _Vector, types.Integer)
def partner(builder: _Builder, lanes: Lanes, distance: Any) -> Lanes:
    """Each lane gets the one whose number differs from its own in the bit `distance`."""
    result = lanes
    for bit in (1, 2, 4, 8):
        exchanged = _shuffled(builder, lanes, lanes, [lane ^ bit for lane in range(COUNT)])
        result = builder.select(builder.icmp_signed("==", distance, distance.type(bit)), exchanged, result)
    return result


@_primitive(_LANES, types.UniTuple, _Vector)
def looked_up(builder: _Builder, table: Any, places: Lanes) -> Lanes:
    """The entries at these whole places, in a table of up to sixteen signed bytes."""
    entries = found = _BYTES(None)
    for place in range(table.type.count):
        entry = builder.trunc(builder.extract_value(table, place), _BYTES.element)
        entries = builder.insert_element(entries, entry, _word(place))
    indices = builder.and_(builder.trunc(builder.fptosi(places, _INTEGERS), _BYTES), _BYTES([COUNT - 1] * COUNT))
    # On x86, LLVM makes one shuffle of this loop.
    for lane in map(_word, range(COUNT)):
        entry = builder.extract_element(entries, builder.extract_element(indices, lane))
        found = builder.insert_element(found, entry, lane)
    return builder.sitofp(found, _FLOATS)


@_primitive(_LANES, types.Array, types.Integer)
def load(builder: _Builder, array: Any, at: Any) -> Lanes:
    return builder.load(_address(builder, array, at), align=1)


@_primitive(types.none, types.Array, types.Integer, _Vector)
def store(builder: _Builder, array: Any, at: Any, lanes: Lanes) -> None:
    builder.store(lanes, _address(builder, array, at), align=1)


@_primitive(types.none, types.Array, types.Integer, _Vector)
def store_bytes(builder: _Builder, array: Any, at: Any, lanes: Lanes) -> None:
    """The lanes hold whole numbers from 0 to 255."""
    narrow = builder.trunc(builder.fptosi(lanes, _INTEGERS), _BYTES)
    builder.store(narrow, _address(builder, array, at, _BYTES), align=1)


@_primitive(types.none, types.Array, types.Integer)
def transpose(builder: _Builder, array: Any, at: Any) -> None:
    """Transposes the square of sixteen vectors that begins there, by interleaving its halves four times."""
    places = [_address(builder, array, builder.add(at, at.type(COUNT * row))) for row in range(COUNT)]
    rows, half = [builder.load(place, align=1) for place in places], COUNT // 2
    orders = [[start + lane // 2 + lane % 2 * COUNT for lane in range(COUNT)] for start in (0, half)]
    for _ in range(4):
        rows = [_shuffled(builder, rows[row], rows[row + half], order) for row in range(half) for order in orders]
    for row, place in zip(rows, places, strict=True):
        builder.store(row, place, align=1)
