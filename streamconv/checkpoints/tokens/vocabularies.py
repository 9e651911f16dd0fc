"""The files that hold a tokenizer's vocabulary, read without their libraries."""

import codecs
from collections.abc import Collection, Iterator, Mapping

import msgspec
from msgspec import Struct

from streamconv.containers.damage import LARGEST_HEADER, require_at_most
from streamconv.storage import File

UNREADABLE = (ValueError, TypeError, IndexError, RecursionError, msgspec.MsgspecError)
# The fields of SentencePiece's ModelProto, and those of its TrainerSpec with their defaults.
PIECES, TRAINER_SPEC, PIECE_TEXT = 1, 2, 1
ROLE_FIELDS = {"bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}


class Vocabulary(Struct, frozen=True):
    """What is kept of a vocabulary: one more than its largest id, and the ids of the tokens that were asked for.

    `roles` are the ids of bos, eos and pad, if the file itself says which they are. `samples` are a few tokens, by
    which the same vocabulary is known in another form.
    """

    size: int = 0
    ids: dict[str, int] = {}
    is_exact: bool = False
    roles: dict[str, int] = {}
    samples: dict[str, int] = {}


class AddedToken(Struct, gc=False):
    id: int
    content: str


class _Model(Struct):
    vocab: msgspec.Raw


class _Fast(Struct):
    """Of a tokenizer.json, only this is built. The merges, which are most of it, are skipped."""

    model: _Model
    added_tokens: list[AddedToken] = []


class _TekkenConfig(Struct):
    default_vocab_size: int


class _Tekken(Struct):
    config: _TekkenConfig


def read(file: File, wanted: Collection[str]) -> Vocabulary:
    """Reads one file. Of one that is not understood, nothing is known."""
    try:
        require_at_most(file.size, 2 * LARGEST_HEADER, "bytes")
        return _fast(file, wanted) if file.name == "tokenizer.json" else _parsed(file.name, _data(file), wanted)
    except UNREADABLE:
        return Vocabulary()


def _data(file: File) -> bytes:
    return file.read().removeprefix(codecs.BOM_UTF8)


def _parsed(name: str, data: bytes, wanted: Collection[str]) -> Vocabulary:
    if name == "tekken.json":
        return Vocabulary(msgspec.json.decode(data, type=_Tekken).config.default_vocab_size, is_exact=True)
    if name.endswith(".json"):
        return _of(msgspec.json.decode(data, type=dict[str, int]), wanted)
    if name == "vocab.txt":
        return _of({line.decode(): n for n, line in enumerate(data.splitlines())}, wanted)
    if data.startswith(b"\n"):
        return _sentencepiece(data, wanted)
    # tiktoken has a token and its rank on each line. Its special tokens come after those, and only code knows them.
    return Vocabulary(max(int(line.split()[1]) for line in data.splitlines() if line) + 1)


def _of(ids: Mapping[str, int], wanted: Collection[str]) -> Vocabulary:
    size, found = max(ids.values(), default=-1) + 1, {token: ids[token] for token in wanted if token in ids}
    return Vocabulary(size, found, True, samples={token: n for token, n in ids.items() if _is_sampled(n)})


def _is_sampled(number: int) -> bool:
    return number % 47 == 46  # the first few are special tokens, which libraries may rename


def _fast(file: File, wanted: Collection[str]) -> Vocabulary:
    tokenizer = msgspec.json.decode(_data(file), type=_Fast)
    tokenizer.model.vocab = tokenizer.model.vocab.copy()  # this frees the file's bytes before the tokens are built
    vocab = msgspec.json.decode(tokenizer.model.vocab, type=dict[str, int] | list[tuple[str, float]])
    ids = vocab if isinstance(vocab, dict) else {piece: n for n, (piece, _) in enumerate(vocab)}
    size = max(len(vocab), max(ids.values(), default=-1) + 1, *(token.id + 1 for token in tokenizer.added_tokens))
    ids.update((token.content, token.id) for token in tokenizer.added_tokens)
    return Vocabulary(size, {token: ids[token] for token in wanted if token in ids}, is_exact=True)


def _sentencepiece(data: bytes, wanted: Collection[str]) -> Vocabulary:
    size, ids, spec, samples = 0, {}, {}, {}
    for number, value in _fields(data):
        if number == PIECES and isinstance(value, bytes):
            text = next((text for field, text in _fields(value) if field == PIECE_TEXT), None)
            piece = text.decode(errors="replace") if isinstance(text, bytes) else ""
            if piece in wanted:
                ids[piece] = size
            if _is_sampled(size):
                samples[piece] = size
            size += 1
        elif number == TRAINER_SPEC and isinstance(value, bytes):
            spec = dict(_fields(value))
    roles = {role: spec.get(field, default) for role, (field, default) in ROLE_FIELDS.items()}
    return Vocabulary(
        size, ids, True, {role: n for role, n in roles.items() if type(n) is int and 0 <= n < size}, samples
    )


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yields the number and the value of each field of a protocol buffer."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            yield number, value
            continue
        length, position = _varint(message, position) if wire_type == 2 else ({1: 8, 5: 4}.get(wire_type, -1), position)
        if not 0 <= length <= len(message) - position:
            raise ValueError("it is no protocol buffer")
        yield number, message[position : position + length]
        position += length


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number has no end")
