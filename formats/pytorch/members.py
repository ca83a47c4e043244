"""Lists the members of an object in a pickle, each with a key. A tensor's name is the path of keys that leads to it."""

import re
import struct
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain

from weightcast.formats.common import limits
from weightcast.formats.common.wording import quoted
from weightcast.formats.pytorch.arrays import object_elements
from weightcast.formats.pytorch.rebuild import python_state
from weightcast.formats.pytorch.unpickler import Call, Dict, Name, Span, python_2_text

_DEEPEST = 3
_MOST_PARTS = 8
_NUMPY_LAYOUTS = dict(zip("i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 b1".split(), "bhiqBHIQefd?", strict=True))  # noqa: SIM905


def key_text(key: object, position: int) -> str:
    """A key that has no text of its own, such as a tensor, is known by its position."""
    text = _text(key, _DEEPEST)
    return str(position) if text is None else text[: limits.NAME_LENGTH.most + 1]


def _text(key: object, depth: int) -> str | None:
    longest = limits.NAME_LENGTH.most + 1
    match key:
        case str():
            return key[:longest]
        case bytes():
            return python_2_text(key[:longest])
        case (Span() as span) | Call(name="_codecs.encode", arguments=(Span() as span, "latin1")):
            return python_2_text(span.head(longest))
        case Name():
            return key.text
        case None | int() | float():
            return quoted(key)
        case Call(name="_codecs.encode", arguments=(str(text), "latin1")):
            return python_2_text(text[:longest].encode("latin-1", "replace"))
        case Call(arguments=(Call(name="numpy.dtype", arguments=(str(code), *_)), data)) if depth:
            return _numpy_scalar(code, _text(data, 0))
        # An enum member or a path is best known by what it was made from.
        case (tuple() as parts) | Call(arguments=parts) if depth and 0 < len(parts) <= _MOST_PARTS:
            texts = [_text(part, depth - 1) for part in parts]
            return None if None in texts else ".".join(text or "" for text in texts)
    return None


def _numpy_scalar(code: str, text: str | None) -> str | None:
    try:
        data = (text or "").encode("utf-8", "surrogateescape")
        if code.startswith("U"):
            return data.decode("utf-32-le").rstrip("\0")
        return quoted(struct.unpack("<" + _NUMPY_LAYOUTS[code], data)[0])
    except (KeyError, UnicodeError, struct.error):
        return None


class Role(Enum):
    PLAIN = auto()
    # A parameter, buffer or submodule: a part of a module's state_dict().
    STATE = auto()
    # Any other attribute of a module or a tensor.
    INCIDENTAL = auto()


Member = tuple[str, object, Role]

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
_TRACED_MODULE = "torch.fx.graph_module.reduce_graph_module"
# A quantized convolution pickles its state as a tuple, in which the weight and the bias are items 10 and 11.
_QUANTIZED_CONVOLUTION = r"^torch\.[\w.]{0,40}quantized\.[\w.]{0,40}\.Conv\w+$"
_CONVOLUTION_STATE = {"10": "weight", "11": "bias"}
_SCRIPTED = "__torch__."
_MAPPINGS = ("collections.OrderedDict", "builtins.dict")
# These functions return their first argument, so their other arguments hold no weights.
_PASS_THROUGH = ("torch.jit._pickle.restore_type_tag", "torch._utils._rebuild_parameter")


def is_module(node: object) -> bool:
    if not isinstance(node, Call) or not isinstance(state := _state(node), Dict):
        return False
    return node.name.startswith(_SCRIPTED) or {*_MODULE_TABLES} <= state.by_text().keys()


def members(node: object) -> Iterable[Member]:
    if not isinstance(node, Call):
        return _plain(_contents(node))
    attributes = list(_attributes(_state(node)))
    if {key for key, _ in attributes} >= {*_MODULE_TABLES}:
        return _module_members(attributes)
    if node.name.startswith(_SCRIPTED) and isinstance(node.state, Dict):
        # A TorchScript module's pickle does not say which attributes belong to its state_dict(). We count tensors and
        # submodules, since a list or a dict is never a parameter or a buffer.
        return [(key, value, Role.STATE if _is_scripted_state(value) else Role.INCIDENTAL) for key, value in attributes]
    if node.name in _MAPPINGS:
        # A state dict's `_metadata` holds only the version numbers of its modules.
        return _plain(chain(mapping_items(node), (pair for pair in attributes if pair[0] != "_metadata")))
    if isinstance(node.state, tuple) and re.search(_QUANTIZED_CONVOLUTION, node.name):
        return [(_CONVOLUTION_STATE.get(key, key), value, Role.STATE) for key, value in attributes]
    if (elements := object_elements(node)) is not None:
        return _plain(_contents(elements))
    if (state := python_state(node)) is not None:
        return _plain(_attributes(state))
    held = [*_contents(node.items), *_contents(node.elements)]
    # A dict subclass may repeat its items as attributes or as constructor arguments. Each is listed only once.
    keyed = {(key, id(value)) for key, value in held}
    held += [(key, value) for key, value in attributes if (key, id(value)) not in keyed]
    known = {id(value) for _, value in held}
    return _plain(held + [(key, value) for key, value in _constructor_inputs(node) if id(value) not in known])


def _state(call: Call) -> object:
    return call.arguments[0] if call.name == _TRACED_MODULE and call.arguments else call.state


def _is_scripted_state(value: object) -> bool:
    return isinstance(value, Call) and not value.name.startswith("torch.jit._pickle.")


def tensor_members(tensor: Call) -> list[Member]:
    state = python_state(tensor)
    return [] if state is None else [(key, value, Role.INCIDENTAL) for key, value in _attributes(state)]


def mapping_items(node: object) -> Iterator[tuple[str, object]]:
    if isinstance(node, Call):
        # Python 2 hands an OrderedDict its items as a list of pairs.
        pairs = node.arguments[0] if node.arguments else None
        if isinstance(pairs, list | tuple):
            yield from (
                (key_text(pair[0], place), pair[1])
                for place, pair in enumerate(pairs)
                if isinstance(pair, list | tuple) and len(pair) == 2
            )
        elif isinstance(pairs, Dict):
            yield from _contents(pairs)
        node = node.items
    if isinstance(node, Dict):
        yield from _contents(node)


def _plain(pairs: Iterable[tuple[str, object]]) -> Iterator[Member]:
    # Looking up a member of an enum is slow.
    role = Role.PLAIN
    return ((key, value, role) for key, value in pairs)


def _contents(node: object) -> Iterator[tuple[str, object]]:
    if isinstance(node, Dict):
        return (
            (key if type(key) is str else key_text(key, place), value)
            for place, (key, value) in enumerate(node.pairs())
        )
    if isinstance(node, list | tuple):
        return ((str(index), value) for index, value in enumerate(node))
    return iter(())


def _attributes(state: object) -> Iterator[tuple[str, object]]:
    match state:
        case None:
            return iter(())
        case (Dict() | None as attributes, Dict() as slots) if isinstance(state, tuple):
            return chain(_contents(attributes), _contents(slots))
        case Call() if state.items is not None or state.name in _MAPPINGS:
            return mapping_items(state)
        case Call():
            return iter([("state", state)])
    return _contents(state)


def _constructor_inputs(call: Call) -> Iterator[tuple[str, object]]:
    arguments = call.arguments
    if call.name == "copyreg._reconstructor":
        arguments = arguments[2:]
    elif call.name in _PASS_THROUGH:
        arguments = arguments[:1]
    if len(arguments) == 1 and isinstance(arguments[0], Dict | list | tuple):
        return _contents(arguments[0])
    return _contents(arguments)


def _module_members(attributes: list[tuple[str, object]]) -> list[Member]:
    transient = dict(attributes).get(_TRANSIENT_BUFFERS)
    if isinstance(transient, Call) and transient.arguments:
        transient = transient.arguments[0]
    left_out = {name for _, name in _contents(transient) if isinstance(name, str)}
    found = [
        (key, value, Role.INCIDENTAL if table == "_buffers" and key in left_out else Role.STATE)
        for table in _MODULE_TABLES
        for name, contents in attributes
        if name == table
        for key, value in mapping_items(contents)
    ]
    return found + [(key, value, Role.INCIDENTAL) for key, value in attributes if key not in _MODULE_TABLES]
