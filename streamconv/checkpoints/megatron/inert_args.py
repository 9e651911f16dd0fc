"""The args, and the keys of a run config, that are known not to change what a model computes."""

INERT: frozenset[str] = frozenset()
INERT_PREFIXES: tuple[str, ...] = ()
