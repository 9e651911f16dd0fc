"""Pickles as data. Nothing is imported and nothing is called: a class is a name, and an object is a record.

The standard unpickler will not do, even with `find_class` replaced: one damaged memo index makes it allocate
gigabytes, and a deeply nested key crashes the interpreter. The standard pickler needs the real classes to name them.
"""

import pickle as op
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from streamconv.containers.damage import DEEPEST_NESTING, LARGEST_PICKLE, MOST_AXES, MOST_TENSORS, require_at_most


class Global(NamedTuple):
    module: str
    name: str


class Persistent(NamedTuple):
    """A reference to something outside the pickle."""

    key: Any


class Spelt(NamedTuple):
    """Opcodes that were written once, for a value that recurs."""

    data: bytes


class Record:
    """An object that was never built. `called` tells `kind(*args)` from `kind.__new__(kind, *args)`."""

    __slots__ = ("args", "called", "kind", "state")

    def __init__(self, kind: Global, args: tuple[Any, ...] = (), state: Any = None, called: bool = True) -> None:
        self.kind, self.args, self.state, self.called = kind, args, state, called

    @staticmethod
    def instance(module: str, name: str, state: Any) -> "Record":
        return Record(Global(module, name), (), state, called=False)


class Truncated(ValueError):
    pass


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


_SIZED: dict[bytes, tuple[int, Callable[[bytes], Any]]] = {  # the bytes of the length, and how to read the value
    op.BINUNICODE: (4, _decode),
    op.SHORT_BINUNICODE: (1, _decode),
    op.BINUNICODE8: (8, _decode),
    op.SHORT_BINSTRING: (1, _decode),
    op.BINSTRING: (4, _decode),
    op.SHORT_BINBYTES: (1, bytes),
    op.BINBYTES: (4, bytes),
    op.BINBYTES8: (8, bytes),
    op.BYTEARRAY8: (8, bytes),
    op.LONG1: (1, _integer),
}
_NUMBERS = {op.BININT1: "<B", op.BININT2: "<H", op.BININT: "<i", op.BINFLOAT: ">d"}
_GETS = {op.BINGET: "<B", op.LONG_BINGET: "<I"}
_PUTS = {op.BINPUT: "<B", op.LONG_BINPUT: "<I"}
_OPERANDS = {code: struct.Struct(form) for code, form in (_NUMBERS | _GETS | _PUTS).items()}
_EMPTY: dict[bytes, Callable[[], Any]] = {
    op.NONE: type(None),
    op.NEWTRUE: lambda: True,
    op.NEWFALSE: bool,
    op.EMPTY_TUPLE: tuple,
    op.EMPTY_DICT: dict,
    op.EMPTY_LIST: list,
    op.EMPTY_SET: list,
}
_COUNTED = {op.TUPLE1: 1, op.TUPLE2: 2, op.TUPLE3: 3, op.APPEND: 1, op.SETITEM: 2}
_TUPLES = {op.TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3, op.FROZENSET}
_SETTERS = {op.SETITEM, op.SETITEMS}
_COLLECTING = {*_TUPLES, *_SETTERS, op.APPEND, op.APPENDS, op.ADDITEMS, op.POP_MARK}
_SKIPPED = {op.PROTO: 1, op.FRAME: 8}


def loads(data: bytes, at: int = 0) -> tuple[Any, int]:
    """The object of a binary pickle that starts at `at`, and where that pickle ends."""
    require_at_most(len(data) - at, LARGEST_PICKLE, "bytes of pickle")
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    try:
        while (code := data[at : at + 1]) != op.STOP:
            at += 1
            if code == op.MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif operand := _OPERANDS.get(code):
                (number,) = operand.unpack_from(data, at)
                at += operand.size
                if code in _PUTS:
                    memo[number] = stack[-1]
                else:
                    stack.append(memo[number] if code in _GETS else number)
            elif code in _SIZED:
                width, decode = _SIZED[code]
                start = at + width
                at = start + int.from_bytes(data[at:start], "little")
                stack.append(decode(data[start:at]) if at <= len(data) else None)
            elif code in _EMPTY:
                stack.append(_EMPTY[code]())
                require_at_most(len(stack), 4 * MOST_TENSORS, "objects")
            elif code == op.MARK:
                marks.append(len(stack))
                require_at_most(len(marks), 2 * DEEPEST_NESTING, "levels of nesting")
            elif code in _COLLECTING:
                start = -_COUNTED[code] if code in _COUNTED else marks.pop()
                items = stack[start:]
                del stack[start:]
                _collect(code, stack, items)
            elif code == op.GLOBAL:
                middle = data.find(b"\n", at)
                end = data.find(b"\n", middle + 1)
                if end <= middle or middle < 0:
                    raise Truncated("its pickle is cut short")
                stack.append(Global(_decode(data[at:middle]), _decode(data[middle + 1 : end])))
                at = end + 1
            elif code in _SKIPPED:
                at += _SKIPPED[code]
            else:
                _combine(code, stack)
    except struct.error:
        raise Truncated("its pickle is cut short") from None
    return stack.pop(), at + 1


def _collect(code: bytes, stack: list[Any], items: list[Any]) -> None:
    if code in _TUPLES:
        stack.append(tuple(items))
    elif code == op.POP_MARK or isinstance(stack[-1], Record):
        pass  # the items of an unknown container are as inert as the container
    elif code in _SETTERS:
        stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
    else:
        stack[-1].extend(items)


def _key(key: Any, depth: int = 0) -> Any:
    """Hashing a tuple recurses without a limit, so only small ones may be keys."""
    if isinstance(key, tuple):
        require_at_most(len(key), MOST_AXES, "parts in one key")
        require_at_most(depth, 2, "levels of nesting in one key")
        for part in key:
            _key(part, depth + 1)
    return key


def _combine(code: bytes, stack: list[Any]) -> None:
    if code in (op.REDUCE, op.NEWOBJ, op.NEWOBJ_EX):
        if code == op.NEWOBJ_EX:
            stack.pop()
        args = stack.pop()
        stack[-1] = _call(stack[-1], tuple(args), code == op.REDUCE)
    elif code == op.BUILD:
        state = stack.pop()
        if isinstance(stack[-1], Record):  # a state dict has attributes too, which say nothing of its tensors
            stack[-1].state = state
    elif code == op.STACK_GLOBAL:
        name = stack.pop()
        stack[-1] = Global(text(stack[-1]), text(name))
    elif code == op.BINPERSID:
        stack[-1] = Persistent(stack[-1])
    elif code == op.POP:
        stack.pop()
    elif code:
        raise ValueError(f"its pickle has the opcode {code!r}, which is not of protocol 2 to 5")
    else:
        raise Truncated("its pickle is cut short")


def _call(kind: Any, args: tuple[Any, ...], called: bool) -> Any:
    if not isinstance(kind, Global):
        return Record(Global("", ""), args)
    if kind.name in ("OrderedDict", "defaultdict", "dict"):
        pairs = args[0] if args and isinstance(args[0], list) else ()
        return {_key(key): value for key, value in pairs}
    if kind == ("torch", "Size"):
        return tuple(args[0])
    if kind == ("_codecs", "encode"):  # how protocol 2 spells bytes
        return text(args[0]).encode("latin-1")
    return Record(kind, args, called=called)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("its pickle has something else where text belongs")
    return value


def dumps(value: Any, convert: Callable[[Any], Any] | None = None) -> bytes:
    """Protocol 2, in the opcodes that `torch.load(weights_only=True)` reads. `convert` spells other types in these."""
    return op.PROTO + b"\x02" + spell(value, convert, {}).data + op.STOP


def spell(value: Any, convert: Callable[[Any], Any] | None = None, memo: dict[Any, bytes] | None = None) -> Spelt:
    """With a `memo`, a name or a text that recurs is written once. A part of a pickle can have none."""
    out = bytearray()
    write = out.extend

    def save_all(values: Any) -> None:
        write(op.MARK)
        for item in values:
            save(item)

    def save(item: Any) -> None:
        kind = type(item)
        if memo and kind in (str, Global) and item in memo:
            write(memo[item])
        elif kind in (str, Global):
            if kind is str:
                encoded = item.encode("utf-8", "surrogatepass")
                write(op.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded)
            else:
                write(op.GLOBAL + f"{item.module}\n{item.name}\n".encode())
            if memo is not None:
                number = len(memo).to_bytes(4, "little")
                write(op.LONG_BINPUT + number)
                memo[item] = op.LONG_BINGET + number
        elif kind is Spelt:
            write(item.data)
        elif kind is int:
            size = item.bit_length() // 8 + 1
            write(op.LONG1 + bytes([size]) + item.to_bytes(size, "little", signed=True))
        elif kind is tuple:
            save_all(item)
            write(op.TUPLE)
        elif kind is Record:
            save(item.kind)
            save(item.args)
            write(op.REDUCE if item.called else op.NEWOBJ)
            if item.state is not None:
                save(item.state)
                write(op.BUILD)
        elif item is None or kind is bool:
            write({None: op.NONE, True: op.NEWTRUE, False: op.NEWFALSE}[item])
        elif kind is dict:
            write(op.EMPTY_DICT)
            save_all(part for pair in item.items() for part in pair)
            write(op.SETITEMS)
        elif kind is list:
            write(op.EMPTY_LIST)
            save_all(item)
            write(op.APPENDS)
        elif kind is float:
            write(op.BINFLOAT + struct.pack(">d", item))
        elif kind is Persistent:
            save(item.key)
            write(op.BINPERSID)
        elif convert:
            save(convert(item))
        else:
            raise TypeError(f"cannot pickle {kind.__name__}")

    save(value)
    return Spelt(bytes(out))
