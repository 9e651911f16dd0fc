"""Reading a pickle as data. Nothing is imported and nothing is called.

The standard unpickler will not do, even with `find_class` replaced: one damaged memo index makes it allocate
gigabytes, and a deeply nested key crashes the interpreter.
"""

import functools
import pickle as op
import re
import struct
from collections.abc import Callable
from typing import Any

from streamconv.containers.damage import DEEPEST_NESTING, LARGEST_PICKLE, MOST_AXES, MOST_TENSORS, require_at_most
from streamconv.containers.pickles import Global, Persistent, Record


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
_TUPLES = (op.TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3, op.FROZENSET)
_FILLING = (op.SETITEM, op.SETITEMS, op.APPEND, op.APPENDS, op.ADDITEMS, op.POP_MARK)
_SKIPPED = {op.PROTO: 1, op.FRAME: 8}
_TWO_LINES = re.compile(rb"(.*+)\n(.*+)\n")


def _by_number() -> list[tuple[Any, Any]]:
    """A list indexed by opcode: the table above that has the opcode, and its entry there.

    This makes dispatch fast: a large checkpoint has millions of opcodes.
    """
    needs: dict[bytes, tuple[Any, Any]] = {code: (_TUPLES, _COUNTED.get(code)) for code in _TUPLES}
    needs |= {code: (table, entry) for table in (_SIZED, _EMPTY) for code, entry in table.items()}
    for table in _NUMBERS, _GETS, _PUTS:
        needs |= {code: (table, (struct.Struct(f).unpack_from, struct.calcsize(f))) for code, f in table.items()}
    return [needs.get(code := bytes([number]), (None, code)) for number in range(256)]


_OPCODES = _by_number()


def loads(data: bytes, at: int = 0) -> tuple[Any, int]:
    """The object of a binary pickle that starts at `at`, and where that pickle ends."""
    require_at_most(len(data) - at, LARGEST_PICKLE, "bytes of pickle")
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    try:
        while True:
            table, entry = _OPCODES[data[at]]
            at += 1
            if table is _GETS:
                stack.append(memo[entry[0](data, at)[0]])
                at += entry[1]
            elif table is _NUMBERS:
                stack += entry[0](data, at)
                at += entry[1]
            elif table is _PUTS:
                memo[entry[0](data, at)[0]] = stack[-1]
                at += entry[1]
            elif table is _TUPLES:
                start = -entry if entry else marks.pop()
                stack[start:] = (tuple(stack[start:]),)
            elif table is _SIZED:
                start = at + entry[0]
                at = start + int.from_bytes(data[at:start], "little")
                stack.append(entry[1](data[start:at]) if at <= len(data) else None)
            elif table is _EMPTY:
                stack.append(entry())
                require_at_most(len(stack), 4 * MOST_TENSORS, "objects")
            elif entry == op.MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif entry == op.MARK:
                marks.append(len(stack))
                require_at_most(len(marks), 2 * DEEPEST_NESTING, "levels of nesting")
            elif entry in _FILLING:
                _fill(entry, stack, -_COUNTED[entry] if entry in _COUNTED else marks.pop())
            elif entry == op.GLOBAL:
                if not (lines := _TWO_LINES.match(data, at)):
                    raise Truncated("its pickle is cut short")
                stack.append(_global(lines[1], lines[2]))
                at = lines.end()
            elif entry in _SKIPPED:
                at += _SKIPPED[entry]
            elif entry == op.STOP:
                return stack.pop(), at
            else:
                _combine(entry, stack)
    except (struct.error, IndexError) as error:
        if at < len(data) and isinstance(error, IndexError):
            raise
        raise Truncated("its pickle is cut short") from None


@functools.lru_cache(64)
def _global(module: bytes, name: bytes) -> Global:
    return Global(_decode(module), _decode(name))


def _fill(code: bytes, stack: list[Any], start: int) -> None:
    items = stack[start:]
    del stack[start:]
    if code == op.POP_MARK or isinstance(stack[-1], Record):
        pass  # the items of an unknown container are discarded
    elif code in (op.SETITEM, op.SETITEMS):
        stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
    else:
        stack[-1].extend(items)


def _key(key: Any, depth: int = 0) -> Any:
    """Returns `key` if it is safe to hash. Hashing a tuple recurses without a limit, so only small ones are."""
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
    else:
        raise ValueError(f"its pickle has the opcode {code!r}, which is not of protocol 2 to 5")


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
