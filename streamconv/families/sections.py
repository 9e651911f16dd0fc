"""A language model within a multimodal config, which has its settings in a section, `text_config`."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.model import config_keys
from streamconv.model.family import Family
from streamconv.model.settings import Config, Derived, Key, Setting

TEXT = "text_config."
# For the families that were released with `language_model` before `model`: the names that transformers has in memory.
LANGUAGE_MODEL_FIRST = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}


class _Section(Mapping[str, Any]):
    """The keys of a flattened config that begin with TEXT, without it."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def __getitem__(self, key: str) -> Any:
        return self._config[TEXT + key]

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(TEXT) for key in self._config if key.startswith(TEXT))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def in_section(setting: Setting) -> Setting:
    if not isinstance(setting, Key | Derived):
        return setting

    def read(config: Config, fields: Any) -> object:
        return setting.read(_Section(config), fields)

    def write(value: Any, arch: Any) -> dict[str, Any]:
        return _prefixed(setting.write(value, arch))

    name = setting.name if " " in setting.name else TEXT + setting.name
    return Derived(name, read, write, tuple(TEXT + key for key in setting.keys))


def around(text: Family, tied: bool = False) -> Family:
    """The parent of a family that has `text` in that section. The outer config says whether the head is tied."""
    settings = {field: in_section(setting) for field, setting in text.settings.items()}
    return replace(
        text,
        settings=settings | {"tied": Key("tie_word_embeddings", tied)},
        only=_prefixed({**config_keys.ONLY, **text.only}),
        inert=tuple(TEXT + key for key in (*config_keys.INERT, *text.inert, "tie_word_embeddings")),
        noted=_prefixed({**config_keys.NOTED, **text.noted}),
        classifiers={},
        formats=(),
        other_bases=(),
    )


def _prefixed(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {TEXT + key: value for key, value in keys.items()}
