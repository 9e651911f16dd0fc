"""A tower that Megatron-Bridge holds as transformers' own module: whole on each rank, and under the module's names.

Bridge keeps the module's config too, so each key of it means the same on both sides. A kind of tower is then a Struct
of those keys, and its tensors in the order of their creation.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from streamconv.model import config_keys
from streamconv.model.architecture import Architecture, defaults
from streamconv.model.block import Block, MegatronLayout, MegatronRule, Position
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields


def section(name: str, kind: type[Struct], is_optional: bool = False) -> Derived:
    """A setting that is a whole section of a config. The fields of `kind` are its keys, with their defaults."""

    def read(config: Config, fields: Fields) -> Struct | None:
        if config.get(name) is None and is_optional:
            return None
        given = {key: config.get(f"{name}.{key}") for key in kind.__struct_fields__}
        for key, value in given.items():
            try:
                msgspec.convert({} if value is None else {key: value}, kind)
            except msgspec.ValidationError as error:
                raise ValueError(f"{name}.{key} cannot be {value!r:.80} ({error})") from None
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, kind)

    def write(value: Struct | None, arch: Architecture) -> dict[str, Any]:
        if value is None:
            return {name: None if is_optional else {}}
        plain = msgspec.json.decode(msgspec.json.encode(value))
        return {f"{name}.{key}": item for key, item in plain.items()}

    return Derived(name, read, write, tuple(f"{name}.{key}" for key in defaults(kind)))


def inert_in(name: str, *more: str) -> tuple[str, ...]:
    """The keys of a section that change nothing."""
    return tuple(f"{name}.{key}" for key in (*config_keys.INERT, "_target_", *more))


class NativeTower(Block, frozen=True):
    """The module of each of its roles is the name that both Bridge and transformers have for it."""

    POSITION = Position.TOWER
    ONLY_IN_BRIDGE = "vision tower"

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return False

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return False

    def modules(self, arch: Architecture) -> list[str]:
        return list(dict.fromkeys(parameter.module for parameter in self.parameters(arch)))

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        for module in self.modules(arch):
            yield MegatronRule(module, (module,), has_extra_state=False)
