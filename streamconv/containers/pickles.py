"""Pickles as data, where a class is a name and an object is a record, and how to write them.

The standard pickler needs the real classes to name them.
"""

import pickle as op
import struct
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

from msgspec import Struct


class Global(NamedTuple):
    module: str
    name: str


class Persistent(NamedTuple):
    """A reference to something outside the pickle."""

    key: Any


class Spelt(Struct, frozen=True, gc=False):
    """Pickle opcodes that are encoded already, for a value that recurs."""

    data: bytes


class Pairs(NamedTuple):
    """A dict whose items are made while it is written."""

    items: Iterable[tuple[Any, Any]]


class Built(Struct, frozen=True, gc=False):
    """The value `build(*parts)`, pickled through a template that all values of one `build` share.

    The value must have each part once, and in that order.
    """

    build: Callable[..., Any]
    parts: tuple[Any, ...]


class Record:
    """A pickled object as data, never instantiated. `called` tells `kind(*args)` from `kind.__new__(kind, *args)`."""

    __slots__ = ("args", "called", "kind", "state")

    def __init__(self, kind: Global, args: tuple[Any, ...] = (), state: Any = None, called: bool = True) -> None:
        self.kind, self.args, self.state, self.called = kind, args, state, called

    @staticmethod
    def instance(module: str, name: str, state: Any) -> "Record":
        return Record(Global(module, name), (), state, called=False)


_PLACEHOLDER = Spelt(b"<a part goes here>")


def dumps(value: Any, convert: Callable[[Any], Any] | None = None) -> bytes:
    """Pickles `value` with protocol 2, in the opcodes that `torch.load(weights_only=True)` reads.

    `convert` turns a value of any other type into a supported one.
    """
    return op.PROTO + b"\x02" + _Encoder(convert, {}).spell(value) + op.STOP


def spell(value: Any) -> Spelt:
    """Encodes `value` as opcodes that can be a part of any pickle."""
    return Spelt(_WITHOUT_MEMO.spell(value))


class _Encoder:
    """Encodes values as pickle opcodes. With a `memo`, a name or a text that recurs is written once."""

    def __init__(self, convert: Callable[[Any], Any] | None, memo: dict[Any, bytes] | None) -> None:
        self.convert, self.memo = convert, memo
        self.templates: dict[Callable[..., Any], bytes] = {}

    def spell(self, item: Any) -> bytes:
        kind = type(item)
        if kind is str or kind is Global:
            return (self.memo and self.memo.get(item)) or self._spell_name(item)
        if kind is Built:
            template = self.templates.get(item.build)
            return template % tuple(map(self.spell, item.parts)) if template else self._spell_first(item)
        if kind is Spelt:
            return item.data  # type: ignore[no-any-return]
        if kind is int:
            size = item.bit_length() // 8 + 1
            return b"%b%c%b" % (op.LONG1, size, int.to_bytes(item, size, "little", signed=True))
        if item is None or kind is bool:
            return op.NONE if item is None else op.NEWTRUE if item else op.NEWFALSE
        if kind is tuple:
            return self._spell_all(item) + op.TUPLE if item else op.EMPTY_TUPLE
        if kind is Record:
            made = self.spell(item.kind) + self.spell(item.args) + (op.REDUCE if item.called else op.NEWOBJ)
            return made if item.state is None else made + self.spell(item.state) + op.BUILD
        if kind is dict or kind is Pairs:
            items = chain.from_iterable(item.items() if kind is dict else item.items)
            return op.EMPTY_DICT + self._spell_all(items) + op.SETITEMS
        if kind is list:
            return op.EMPTY_LIST + self._spell_all(item) + op.APPENDS
        if kind is float:
            return op.BINFLOAT + struct.pack(">d", item)
        if kind is Persistent:
            return self.spell(item.key) + op.BINPERSID
        if self.convert:
            return self.spell(self.convert(item))
        raise TypeError(f"cannot pickle {kind.__name__}")

    def _spell_all(self, items: Iterable[Any]) -> bytes:
        spelt = bytearray(op.MARK)
        for data in map(self.spell, items):
            spelt += data
        return bytes(spelt)

    def _spell_first(self, item: Built) -> bytes:
        """Encodes the first value of a `build`, entering its names in the memo, and keeps a template for the rest."""
        data = self.spell(item.build(*item.parts))
        around = self.spell(item.build(*[_PLACEHOLDER] * len(item.parts))).split(_PLACEHOLDER.data)
        self.templates[item.build] = b"%b".join(piece.replace(b"%", b"%%") for piece in around)
        return data

    def _spell_name(self, name: str | Global) -> bytes:
        if isinstance(name, str):
            encoded = name.encode("utf-8", "surrogatepass")
            data = op.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded
        else:
            data = op.GLOBAL + f"{name.module}\n{name.name}\n".encode()
        if self.memo is None:
            return data
        number = len(self.memo).to_bytes(4, "little")
        self.memo[name] = op.LONG_BINGET + number
        return data + op.LONG_BINPUT + number


_WITHOUT_MEMO = _Encoder(None, None)
