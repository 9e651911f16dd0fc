"""How many tokens a tokenizer has, and the ids of its special ones, as transformers finds them in its files."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from streamconv.checkpoints.checkpoint import Tokenizer
from streamconv.checkpoints.side_files.names import FAST_TOKENIZER, TOKENIZER_CONFIG, is_vocabulary
from streamconv.checkpoints.tokens import vocabularies
from streamconv.checkpoints.tokens.vocabularies import UNREADABLE, AddedToken, Vocabulary
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError
from streamconv.storage import File

ROLES = ("bos", "eos", "pad")
LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
HEAD_SIZE = 2 << 20


class Count(Struct, frozen=True):
    """One more than a tokenizer's largest id. If it is not exact, the tokenizer may have more."""

    tokens: int
    is_exact: bool


class Special(Struct, frozen=True):
    """The ids of bos, eos and pad, as far as the tokenizer has them, and those of all its added tokens."""

    roles: dict[str, int]
    added: frozenset[int]


def count(tokenizer: Tokenizer, more: Collection[str] = ()) -> Count:
    """Counts the tokens. A special token that the files name and lack is added on loading, and so are `more`."""
    files = tokenizer.files
    settings, added = _settings(files), _added(files)
    named = {*_named_tokens(settings), *more}
    found = vocabulary_of(files, named)
    tokens = max([found.size, *(n + 1 for n in added.values())])
    if found.is_exact:
        tokens += len(named - found.ids.keys() - added.keys())
    has_own_code = bool(settings.get("auto_map")) and FAST_TOKENIZER not in files
    return Count(tokens, found.is_exact and not has_own_code)


def special(tokenizer: Tokenizer) -> Special:
    """Finds the special tokens. The vocabulary is read only for those that are not among the added ones."""
    files = tokenizer.files
    settings, ids = _settings(files), _added(files)
    named = {role: text for role in ROLES if (text := _text(settings.get(f"{role}_token")))}
    if FAST_TOKENIZER in files and not ids.keys() >= set(named.values()):
        ids = _added_at_head(files[FAST_TOKENIZER]) | ids
    roles: dict[str, int] = {}
    if not ids.keys() >= set(named.values()) or not (named or FAST_TOKENIZER in files):
        found = vocabulary_of(files, set(named.values()))
        ids, roles = found.ids | ids, {} if named else found.roles
    roles = roles | {role: ids[text] for role, text in named.items() if text in ids}
    return Special(roles, frozenset(ids.values()))


def vocabulary_of(files: Mapping[str, File], wanted: Collection[str]) -> Vocabulary:
    """The vocabulary of tokenizer.json, which transformers prefers, and without one the largest."""
    names = [FAST_TOKENIZER] if FAST_TOKENIZER in files else filter(is_vocabulary, files)
    found = (vocabularies.read(files[name], wanted) for name in names)
    return max(found, key=lambda vocabulary: vocabulary.size, default=Vocabulary())


def _settings(files: Mapping[str, File]) -> dict[str, Any]:
    """The tokenizer's config. One without `added_tokens_decoder` gives way to the older special_tokens_map.json."""
    config, older = _document(files, TOKENIZER_CONFIG), _document(files, "special_tokens_map.json")
    return older | config if "added_tokens_decoder" in config else config | older


def _added(files: Mapping[str, File]) -> dict[str, int]:
    ids = {text: n for text, n in _document(files, "added_tokens.json").items() if type(n) is int}
    decoder = _document(files, TOKENIZER_CONFIG).get("added_tokens_decoder")
    for key, token in decoder.items() if isinstance(decoder, dict) else ():
        if key.isdecimal() and len(key) < 19:
            ids[_text(token)] = max(int(key), ids.get(_text(token), 0))
    return ids


def _added_at_head(file: File) -> dict[str, int]:
    """The added tokens of a tokenizer.json, which the tokenizers library writes before the vocabulary."""
    _, _, rest = file.read(0, HEAD_SIZE).decode(errors="ignore").partition('"added_tokens":')
    with suppress(*UNREADABLE):
        listed, _ = json.JSONDecoder().raw_decode(rest.lstrip())
        return {token.content: token.id for token in msgspec.convert(listed, list[AddedToken])}
    return {}


def _named_tokens(settings: Mapping[str, Any]) -> list[str]:
    tokens = [value for key, value in settings.items() if key.endswith("_token")]
    for listed in (settings.get(key) for key in LISTS):
        if isinstance(listed, list | dict):
            tokens += listed.values() if isinstance(listed, dict) else listed
    return list(filter(None, map(_text, tokens)))


def _text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _document(files: Mapping[str, File], name: str) -> dict[str, Any]:
    """A JSON file of the tokenizer. One that is damaged stops the job, as it may have had more tokens."""
    if name not in files:
        return {}
    try:
        return read_json(files[name])
    except RefusedError as error:
        raise RefusedError(*(f"{problem} Or move it away." for problem in error.problems)) from None
