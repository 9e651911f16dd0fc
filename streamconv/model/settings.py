"""How a config spells an Architecture. Each setting is declared once and runs both ways.

Whether a config can express a model is not declared at all: the model is written, read back and compared.
"""

import functools
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from streamconv.errors import RefusedError
from streamconv.model.architecture import MOST_EXPERTS_IN_ALL, Architecture, Rope, architecture_class, defaults
from streamconv.model.block import Kinds, shipped_kinds

Config = Mapping[str, Any]
Constant = bool | int | float | str | tuple[Any, ...] | Rope | Mapping[str, Any]


class Required(Enum):
    REQUIRED = "required"


REQUIRED = Required.REQUIRED


class Fields:
    """An Architecture while it is read: a setting may look at any other field."""

    def __init__(self, dialect: "Dialect", config: Config) -> None:
        self._settings, self._class, self._config = dialect.settings, dialect.architecture_class, flattened(config)

    def __getattr__(self, field: str) -> Any:
        if field not in self._settings:
            return defaults(self._class)[field]
        setting = self._settings[field]
        value = setting.read(self._config, self) if isinstance(setting, Key | Derived) else setting
        try:
            value = msgspec.convert(value, _types(self._class)[field])
            setattr(self, field, value)
        except msgspec.ValidationError as error:
            raise ValueError(f"{_label(setting, field)} cannot be {value!r:.80} ({error})") from None
        return value


Default = Constant | Callable[[Fields], Constant] | Required


class Key(Struct, frozen=True):
    """A field under a key, or under any of `aliases`.

    `default` stands for an absent key and `null` for a null one; either may be a function of the other fields. With
    `choices`, the key holds another word for each value, and the first word for a value is the one written.
    """

    name: str
    default: Default = REQUIRED
    null: Default = REQUIRED
    aliases: tuple[str, ...] = ()
    choices: Mapping[Any, Any] | None = None

    def read(self, config: Config, fields: Fields) -> Any:
        given = [config[name] for name in (self.name, *self.aliases) if config.get(name) is not None]
        if any(value != given[0] for value in given):
            raise ValueError(f"{self.name} and {' and '.join(self.aliases)} disagree")
        if given:
            value = given[0]
        elif self.name in config and self.null is not REQUIRED:
            value = self.null
        else:
            value = self.default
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
    """A field that takes several keys, or none. `name` is the key that messages point to.

    `read(config, fields)` gives the value, or raises ValueError with the cause. `write(value, arch)` gives keys.
    """

    name: str
    read: Callable[[Config, Fields], object]
    write: Callable[[Any, Any], dict[str, Any]] = lambda value, architecture: {}


Setting = Key | Derived | Constant
Settings = Mapping[str, Setting]


class Dialect(Struct, frozen=True):
    """How one kind of config spells an Architecture. `settings` gives each field a Key, a Derived or a constant.

    `only` lists the keys that would change the arithmetic in ways that have no field, each with its harmless value.
    `own_kinds` are blocks besides those that ship.
    """

    settings: Settings
    only: Mapping[str, object] = {}
    own_kinds: Kinds = ()

    @property
    def architecture_class(self) -> type[Architecture]:
        return architecture_class((*shipped_kinds(), *self.own_kinds))

    def read(self, config: Config, where: str) -> Architecture:
        config = flattened(config)
        problems = [
            f"{key} is {config[key]!r:.80}, which changes the model in a way that streamconv cannot carry"
            for key, harmless in self.only.items()
            if config.get(key) not in (None, harmless)
        ]
        fields, values = Fields(self, config), {}
        for field, setting in self.settings.items():
            try:
                values[field] = getattr(fields, field)
            except ValueError as error:
                problems.append(str(error))
            except (TypeError, LookupError, ArithmeticError, AttributeError):
                problems.append(f"{_label(setting, field)} is malformed")
        if not problems:
            architecture = self.architecture_class(**values)
            problems = self._contradictions(architecture)
        if problems:
            raise RefusedError(*(f"In {where}, {problem}." for problem in dict.fromkeys(problems)))
        return architecture

    def write(self, architecture: Architecture) -> dict[str, Any]:
        config: dict[str, Any] = {}
        if type(architecture) is not self.architecture_class:  # it was read with other kinds of blocks
            known = self.architecture_class.__struct_fields__
            architecture = self.architecture_class(**{k: v for k, v in asdict(architecture).items() if k in known})
        for field, setting in self.settings.items():
            if isinstance(setting, Key | Derived):
                for key, value in setting.write(getattr(architecture, field), architecture).items():
                    section, _, name = key.rpartition(".")
                    (config.setdefault(section, {}) if section else config)[name] = value
        return config

    def cannot_express(self, architecture: Architecture) -> list[str]:
        """The fields that would be lost by writing `architecture` in this dialect."""
        fields, values = Fields(self, self.write(architecture)), {}
        for field in self.settings:
            try:
                values[field] = getattr(fields, field)
            except ValueError:
                return [field]
        return architecture.differences(self.architecture_class(**values))

    def require_expressible(self, arch: Architecture, target: str, source: "Dialect | None" = None) -> None:
        """Refuses an architecture that this dialect cannot express.

        The message uses the source's word for a field where there is one.
        """
        if lost := self.cannot_express(arch):
            raise RefusedError(
                *(
                    f"{target} cannot express this model's {(source or self).label(field)} ({describe(arch, field)}). "
                    "Choose another format."
                    for field in lost
                )
            )

    def label(self, field: str) -> str:
        return _label(self.settings.get(field), field)

    def _contradictions(self, arch: Architecture) -> list[str]:
        problems = []
        if arch.heads % arch.kv_heads:
            problems.append(f"{self.label('kv_heads')} ({arch.kv_heads}) does not divide the {arch.heads} heads")
        experts = {type(block): max((p.experts for p in block.parameters(arch)), default=0) for block in arch.used}
        if sum(experts[type(block)] for _, block in arch.blocks) > MOST_EXPERTS_IN_ALL:
            problems.append(f"{self.label('experts')} is past the limit of {MOST_EXPERTS_IN_ALL:,} experts in all")
        return problems


def flattened(config: Config) -> Config:
    """The config, with each key of a section also under `section.key`."""
    sections = {name: value for name, value in config.items() if isinstance(value, dict)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()} | {**config}


def unless_usual(key: Key) -> Derived:
    """A key that is not written when it has its default."""
    return Derived(key.name, key.read, lambda value, arch: {} if value == key.default else key.write(value, arch))


def also_read_as(alias: str, key: Key) -> Derived:
    """A key that is also read under `alias`, as transformers accepts its common names for a family's own."""
    return Derived(key.name, replace(key, aliases=(alias,)).read, key.write)


def describe(architecture: Architecture, field: str) -> str:
    """A field's value, for a message."""
    value = getattr(architecture, field, "absent")
    if isinstance(value, Rope):
        return f"{value.kind} with theta {value.theta:g}" + "".join(f", {k} {v}" for k, v in value.scaling.items())
    if isinstance(value, dict):
        return ", ".join(f"{key}={item!r}" for key, item in value.items()) or "as usual"
    return f"{value!r:.120}"


@functools.lru_cache(64)
def _types(composed: type[Architecture]) -> dict[str, Any]:
    return composed.__annotations__ | Architecture.__annotations__


def _label(setting: object, field: str) -> str:
    return setting.name if isinstance(setting, Key | Derived) else field
