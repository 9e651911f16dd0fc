"""The args that the trainers built on Megatron add to its own, and the keys of Megatron-Bridge's run config."""

from typing import Any

# These are known not to change what a model computes.
INERT: frozenset[str] = frozenset()
INERT_PREFIXES: tuple[str, ...] = ()
# These do, unless they have these values.
ONLY: dict[str, Any] = {}
