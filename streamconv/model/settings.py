"""How a config spells an Architecture. Each setting is declared once and runs both ways.

Whether a config can express a model is not declared at all: the model is written, read back and compared.
"""

from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

import msgspec
from msgspec import Struct

from streamconv.errors import RefusedError
from streamconv.model.architecture import MOST_EXPERTS_IN_ALL, Architecture

Config = Mapping[str, Any]
REQUIRED: Any = object()
_TYPES = get_type_hints(Architecture, include_extras=True)


class Fields:
    """An Architecture while it is read: a setting may look at any other field."""

    def __init__(self, settings: Mapping[str, Any], config: Config) -> None:
        self._settings, self._config = settings, flattened(config)

    def __getattr__(self, field: str) -> Any:
        setting = self._settings[field]
        value = setting.read(self._config, self) if isinstance(setting, Key | Derived) else setting
        try:
            setattr(self, field, value := msgspec.convert(value, _TYPES[field]))
        except msgspec.ValidationError as error:
            raise ValueError(f"{_label(setting, field)} cannot be {value!r:.80} ({error})") from None
        return value


class Key(Struct, frozen=True):
    """A field under a key, or under any of `aliases`.

    `default` stands for an absent key and `null` for a null one; either may be a function of the other fields. With
    `choices`, the key holds another word for each value, and the first word for a value is the one written.
    """

    name: str
    default: Any = REQUIRED
    null: Any = REQUIRED
    aliases: tuple[str, ...] = ()
    choices: Mapping[Any, Any] | None = None

    def read(self, config: Config, fields: Fields) -> Any:
        given = [config[name] for name in (self.name, *self.aliases) if config.get(name) is not None]
        if any(value != given[0] for value in given):
            raise ValueError(f"{self.name} and {' and '.join(self.aliases)} disagree")
        value = given[0] if given else self.null if self.name in config and self.null is not REQUIRED else self.default
        if value is REQUIRED:
            raise ValueError(f"{self.name} is missing")
        if callable(value):
            return value(fields)
        if self.choices is not None and value not in list(self.choices):
            raise ValueError(
                f"{self.name} cannot be {value!r:.80}; streamconv knows {', '.join(map(str, self.choices))}"
            )
        return value if self.choices is None else self.choices[value]

    def write(self, value: Any, architecture: Architecture) -> dict[str, Any]:
        if self.choices is not None:
            value = next((word for word, meaning in self.choices.items() if meaning == value), next(iter(self.choices)))
        elif not callable(self.null) and value == self.null:
            value = None
        return dict.fromkeys((self.name, *self.aliases), value)


class Derived(Struct, frozen=True):
    """A field that takes several keys, or none. `name` is the key that messages point to."""

    name: str
    read: Callable[[Config, Any], Any]
    write: Callable[[Any, Architecture], dict[str, Any]] = lambda value, architecture: {}


class Dialect(Struct, frozen=True):
    """`settings` gives each field a Key, a Derived or a constant.

    `only` lists the keys that would change the arithmetic in ways that have no field, each with its harmless value.
    """

    settings: Mapping[str, Any]
    only: Mapping[str, Any] = {}

    def read(self, config: Config, where: str) -> Architecture:
        config = flattened(config)
        problems = [
            f"{key} is {config[key]!r:.80}, which changes the model in a way that streamconv cannot carry"
            for key, harmless in self.only.items()
            if config.get(key) not in (None, harmless)
        ]
        fields, values = Fields(self.settings, config), {}
        for field, setting in self.settings.items():
            try:
                values[field] = getattr(fields, field)
            except ValueError as error:
                problems.append(str(error))
            except (TypeError, LookupError, ArithmeticError, AttributeError):
                problems.append(f"{_label(setting, field)} is malformed")
        if not problems:
            architecture = Architecture(**values)
            problems = self._contradictions(architecture)
        if problems:
            raise RefusedError(*(f"In {where}, {problem}." for problem in dict.fromkeys(problems)))
        return architecture

    def write(self, architecture: Architecture) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for field, setting in self.settings.items():
            if isinstance(setting, Key | Derived):
                for key, value in setting.write(getattr(architecture, field), architecture).items():
                    section, _, name = key.rpartition(".")
                    (config.setdefault(section, {}) if section else config)[name] = value
        return config

    def cannot_express(self, architecture: Architecture) -> list[str]:
        """The fields that would be lost."""
        fields, values = Fields(self.settings, self.write(architecture)), {}
        for field in self.settings:
            try:
                values[field] = getattr(fields, field)
            except ValueError:
                return [field]
        return architecture.differences(Architecture(**values))

    def label(self, field: str) -> str:
        return _label(self.settings.get(field), field)

    def _contradictions(self, arch: Architecture) -> list[str]:
        problems = []
        if arch.heads % arch.kv_heads:
            problems.append(f"{self.label('kv_heads')} ({arch.kv_heads}) does not divide the {arch.heads} heads")
        if arch.experts * len(arch.expert_layers) > MOST_EXPERTS_IN_ALL:
            problems.append(f"{self.label('experts')} is past the limit of {MOST_EXPERTS_IN_ALL:,} experts in all")
        return problems


def flattened(config: Config) -> Config:
    """A key within a section is `section.key`."""
    sections = {name: value for name, value in config.items() if isinstance(value, dict)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()} | {**config}


def unless_usual(key: Key) -> Derived:
    """A key that is not written when it has its default."""
    return Derived(key.name, key.read, lambda value, arch: {} if value == key.default else key.write(value, arch))


def also_read_as(alias: str, key: Key) -> Derived:
    """transformers takes its common names for a family's own."""
    return Derived(key.name, msgspec.structs.replace(key, aliases=(alias,)).read, key.write)


def describe(architecture: Architecture, field: str) -> str:
    """A field's value, for a message."""
    value = getattr(architecture, field)
    if field == "rope":
        return f"{value.kind} with theta {value.theta:g}" + "".join(f", {k} {v}" for k, v in value.scaling.items())
    if field == "extras":
        return ", ".join(f"{key}={item!r}" for key, item in value.items()) or "as usual"
    return f"{value!r:.120}"


def _label(setting: object, field: str) -> str:
    return setting.name if isinstance(setting, Key | Derived) else field
