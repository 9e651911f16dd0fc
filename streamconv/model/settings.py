"""How a config spells an Architecture. Each setting is declared once and runs both ways.

Whether a config can express a model is not declared at all: the model is written, read back and compared.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import Enum
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from streamconv.errors import RefusedError
from streamconv.model.architecture import MOST_EXPERTS_IN_ALL, Architecture, Rope, architecture_class, defaults
from streamconv.model.block import Kinds, shipped_kinds
from streamconv.model.ignoring import IgnoredSettings

Config = Mapping[str, Any]
Constant = bool | int | float | str | tuple[Any, ...] | Rope | Mapping[str, Any]


class Required(Enum):
    REQUIRED = "required"


REQUIRED = Required.REQUIRED


class Watched(Mapping[str, Any]):
    """A config that records which of its keys a setting asks for."""

    def __init__(self, config: Config, asked: list[str]) -> None:
        self._config, self._asked = config, asked

    def __getitem__(self, key: str) -> Any:
        self._asked.append(key)
        return self._config[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._config)

    def __len__(self) -> int:
        return len(self._config)


class Fields:
    """An Architecture while it is read: a setting may look at any other field."""

    def __init__(self, dialect: "Dialect", config: Config) -> None:
        self._settings, self._class, self._config = dialect.settings, dialect.architecture_class, flattened(config)
        self._asked: dict[str, list[str]] = {}  # the keys that each field has asked for

    def __getattr__(self, field: str) -> Any:
        if field not in self._settings:
            return defaults(self._class)[field]
        setting = self._settings[field]
        try:
            value: Any = setting
            if isinstance(setting, Key | Derived):
                value = setting.read(Watched(self._config, self._asked.setdefault(field, [])), self)
            if not _is_finite(value):
                raise ValueError(f"{_label(setting, field)} cannot be {_shown(value)} (it is not a finite number)")
            # A size may be written as 64.0.
            value = msgspec.convert(value, _types(self._class)[field], strict=not isinstance(value, float))
        except SettingError:
            raise
        except msgspec.ValidationError as error:
            raise self._error(field, f"{_label(setting, field)} cannot be {value!r:.80} ({error})") from None
        except ValueError as error:
            raise self._error(field, str(error)) from None
        setattr(self, field, value)
        return value

    def _read_all(self) -> tuple[dict[str, Any], list["SettingError"]]:
        """The fields that can be read from a config that may be malformed, and why the others cannot."""
        values, errors = {}, []
        for field, setting in self._settings.items():
            try:
                values[field] = getattr(self, field)
            except SettingError as error:
                errors.append(error)
            except (TypeError, LookupError, ArithmeticError, AttributeError):
                errors.append(self._error(field, f"{_label(setting, field)} is malformed"))
        return values, errors

    def _error(self, field: str, cause: str) -> "SettingError":
        given = [key for key in dict.fromkeys(self._asked.get(field, ())) if self._config.get(key) is not None]
        return SettingError(
            cause, [key for key in given if key in cause.split()] or given or self._asked.get(field, [])[:1]
        )


class SettingError(ValueError):
    """A field cannot be read. `keys` are those that may be at fault."""

    def __init__(self, cause: str, keys: list[str]) -> None:
        super().__init__(cause)
        self.keys = keys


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
        if any(value != given[0] for value in given[1:]):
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
        return dict.fromkeys(self.keys, value)

    @property
    def keys(self) -> tuple[str, ...]:
        return self.name, *self.aliases


class Derived(Struct, frozen=True):
    """A field that takes several keys, or none. `name` is the key that messages point to.

    `read(config, fields)` gives the value, or raises ValueError with the cause. `write(value, arch)` gives keys.
    A key counts as mapped once `read` asks for it. `keys` are those that it asks for only at times.
    """

    name: str
    read: Callable[[Config, Fields], object]
    write: Callable[[Any, Any], dict[str, Any]] = lambda value, architecture: {}
    keys: tuple[str, ...] = ()


Setting = Key | Derived | Constant
Settings = Mapping[str, Setting]


class Reading(Struct, frozen=True):
    """What a config says: an architecture, and the keys that the dialect has in no class."""

    architecture: Architecture
    unknown: dict[str, Any]


class Dialect(Struct, frozen=True):
    """How one kind of config spells an Architecture. `settings` gives each field a Key, a Derived or a constant.

    Each key is mapped by a setting, pinned in `only`, `inert`, or unknown. A pinned key would change the arithmetic in
    a way that has no field, and is listed with its harmless value. `own_kinds` are blocks besides those that ship.
    `is_settable` says that the config is Hugging Face's, whose keys --set changes.
    """

    settings: Settings
    only: Mapping[str, object] = {}
    own_kinds: Kinds = ()
    inert: Collection[str] = ()
    inert_prefixes: tuple[str, ...] = ()
    is_settable: bool = False

    @property
    def architecture_class(self) -> type[Architecture]:
        return architecture_class((*shipped_kinds(), *self.own_kinds))

    def read(self, config: Config, where: str) -> Architecture:
        return self.account_for(config, where, IgnoredSettings()).architecture

    def account_for(self, config: Config, where: str, ignored: IgnoredSettings) -> Reading:
        """Reads a config, or refuses it with each key that cannot be carried and that the job does not ignore."""
        if not self.is_settable:
            config = ignored.without_named(config)
        problems = [
            f"{key} is {value!r:.80}, which changes the model in a way that streamconv cannot carry. "
            f"If it does not matter here, give --ignore-setting {key}"
            for key, value in self._unpinned(config).items()
            if not ignored.covers(key, value)
        ]
        fields = Fields(self, config)
        values, errors = fields._read_all()
        problems += [str(e) if "--set" in str(e) else f"{e}. {self._way_on(e.keys)}" for e in errors]
        if not problems:
            architecture = self.architecture_class(**values)
            problems = self._contradictions(architecture)
        if problems:
            raise RefusedError(*(f"In {where}, {problem}." for problem in dict.fromkeys(problems)))
        extras = {key: value for key, value in architecture.extras.items() if not ignored.covers(key, value)}
        unknown = self._unknown(config, {key for keys in fields._asked.values() for key in keys})
        unknown = {key: value for key, value in unknown.items() if not ignored.covers(key, value)}
        return Reading(architecture.having(extras=extras), unknown)

    def unsupported(self, config: Config) -> dict[str, Any]:
        """The keys for which `read` would refuse this config."""
        _, errors = Fields(self, config)._read_all()
        return self._unpinned(config) | {key: flattened(config).get(key) for error in errors for key in error.keys}

    def _unpinned(self, config: Config) -> dict[str, Any]:
        flat = flattened(config)
        return {key: flat[key] for key, harmless in self.only.items() if flat.get(key) not in (None, harmless)}

    def _unknown(self, config: Config, asked: set[str]) -> dict[str, Any]:
        """The keys that are in no class and not null. A section counts as one key, unless some of its own are known."""
        known = {*asked, *self.keys}
        sections = {key.partition(".")[0] for key in known if "." in key}
        given: dict[str, Any] = {}
        for key, value in config.items():
            if key in sections and isinstance(value, dict):
                given |= {f"{key}.{inner}": item for inner, item in value.items()}
            else:
                given[str(key)] = value
        return {
            key: value
            for key, value in given.items()
            if value is not None and not (key in known or key.startswith(self.inert_prefixes))
        }

    def _way_on(self, keys: list[str]) -> str:
        if self.is_settable:
            return f"Correct it there, or give {' or '.join(f'--set {key}=VALUE' for key in keys or ['KEY'])}"
        return (
            f"To go on as if it were absent, give {' or '.join(f'--ignore-setting {key}' for key in keys or ['KEY'])}"
        )

    def write(self, architecture: Architecture) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for key, value in self.write_flat(architecture).items():
            section, _, name = key.rpartition(".")
            (config.setdefault(section, {}) if section else config)[name] = value
        return config

    def write_flat(self, architecture: Architecture) -> dict[str, Any]:
        """The config's keys, with those of a section as `section.key`."""
        config: dict[str, Any] = {}
        if type(architecture) is not self.architecture_class:  # it was read with other kinds of blocks
            known = self.architecture_class.__struct_fields__
            architecture = self.architecture_class(**{k: v for k, v in asdict(architecture).items() if k in known})
        for field, setting in self.settings.items():
            if isinstance(setting, Key | Derived):
                config |= setting.write(getattr(architecture, field), architecture)
        return config

    def read_back(self, arch: Architecture) -> Architecture | str:
        """What the config of `arch` says, or else the name of a field that cannot be read from it."""
        fields, values = Fields(self, self.write(arch)), {}
        for field in self.settings:
            try:
                values[field] = getattr(fields, field)
            except SettingError:
                return field
        return self.architecture_class(**values)

    def cannot_express(self, architecture: Architecture) -> list[str]:
        """The fields that would be lost by writing `architecture` in this dialect."""
        again = self.read_back(architecture)
        return [again] if isinstance(again, str) else architecture.differences(again)

    def keys_of(self, field: str) -> tuple[str, ...]:
        setting = self.settings.get(field)
        names = (setting.name, *setting.keys) if isinstance(setting, Key | Derived) else ()
        return tuple(name for name in names if " " not in name)  # a Derived may be named by a phrase

    @property
    def keys(self) -> list[str]:
        """The keys that are declared in any class."""
        return [*self.mapped_keys, *self.only, *self.inert]

    @property
    def mapped_keys(self) -> list[str]:
        return [key for field in self.settings for key in self.keys_of(field)]

    def label(self, field: str) -> str:
        return _label(self.settings.get(field), field)

    def _contradictions(self, arch: Architecture) -> list[str]:
        problems = []
        if arch.heads % arch.kv_heads:
            problems.append(
                f"{self.label('kv_heads')} ({arch.kv_heads}) does not divide the {arch.heads} heads. "
                + self._way_on([self.label("kv_heads")])
            )
        for field, cause in (found for block in arch.used for found in block.contradictions(arch)):
            problems.append(f"{self.label(field)} {cause}. {self._way_on([self.label(field)])}")
        experts = {type(block): max((p.experts for p in block.parameters(arch)), default=0) for block in arch.used}
        if sum(experts[type(block)] for _, block in arch.blocks) > MOST_EXPERTS_IN_ALL:
            problems.append(
                f"{self.label('experts')} is past the limit of {MOST_EXPERTS_IN_ALL:,} experts in all. Correct it there"
            )
        return problems


def _is_finite(value: object) -> bool:
    numbers = (value.theta, value.share, *value.scaling.values()) if isinstance(value, Rope) else (value,)
    return all(math.isfinite(number) for number in numbers if isinstance(number, float))


def flattened(config: Config) -> Config:
    """The config, with each key of a section also under `section.key`."""
    sections = {name: value for name, value in config.items() if isinstance(value, dict)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()} | {**config}


def unless_usual(key: Key) -> Derived:
    """A key that is not written when it has its default."""
    usual = key.choices[key.default] if key.choices else key.default
    return Derived(key.name, key.read, lambda value, arch: {} if value == usual else key.write(value, arch), key.keys)


def also_read_as(alias: str | tuple[str, ...], key: Key) -> Derived:
    """A key that is also read under `alias`, as transformers accepts its common names for a family's own."""
    aliases = (alias,) if isinstance(alias, str) else alias
    return Derived(key.name, replace(key, aliases=aliases).read, key.write, aliases)


def describe(architecture: Architecture, field: str) -> str:
    """A field's value, for a message."""
    return _shown(getattr(architecture, field, "absent"))


def _shown(value: object) -> str:
    if isinstance(value, Rope):
        numbers = value.scaling | ({} if value.share == 1 else {"partial_rotary_factor": value.share})
        return f"{value.kind} with theta {value.theta:g}" + "".join(f", {k} {v!s:.40}" for k, v in numbers.items())
    if isinstance(value, dict):
        return ", ".join(f"{key}={item!r}" for key, item in value.items()) or "as usual"
    return f"{value!r:.120}"


@functools.lru_cache(64)
def _types(composed: type[Architecture]) -> dict[str, Any]:
    return composed.__annotations__ | Architecture.__annotations__


def _label(setting: object, field: str) -> str:
    return setting.name if isinstance(setting, Key | Derived) else field
