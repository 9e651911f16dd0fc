"""The dialect that a run's args are read in: its settings, and the class of every other key."""

from msgspec.structs import replace

from streamconv.checkpoints.megatron import trainer_args
from streamconv.checkpoints.megatron.inert_args import COPIED, INERT, INERT_PREFIXES
from streamconv.checkpoints.megatron.pinned_args import ONLY
from streamconv.checkpoints.megatron.settings import OURS, SHARED, dialect_with
from streamconv.checkpoints.megatron.trainer_spellings import with_swift_scaling
from streamconv.model.block import Kinds, shipped_kinds
from streamconv.model.settings import Config, Derived, Dialect


def dialect_of(args: Config, own_kinds: Kinds) -> Dialect:
    kinds = (*shipped_kinds(), *own_kinds)
    used = [kind for kind in kinds if kind.is_in_args(args)]
    dialect = dialect_with(kinds, used)
    settings = dict(dialect.settings)
    if isinstance(rope := settings["rope"], Derived):
        settings["rope"] = with_swift_scaling(rope)
    pinned = ONLY | trainer_args.ONLY | {key: value for kind in used for key, value in kind.ONLY_ARGS.items()}
    pinned |= {key: value for kind in kinds for key, value in kind.SWITCHES.items()}
    claimed = set(Dialect(settings).mapped_keys)
    only = {key: harmless for key, harmless in pinned.items() if key not in claimed}
    # Megatron saves the args of every block, and reads those of the blocks that the model has.
    idle = {key for spelt in (SHARED, *(kind.ARGS for kind in kinds)) for key in Dialect(spelt).mapped_keys}
    idle.update(*(kind.ONLY_ARGS for kind in kinds))
    inert = INERT.union(COPIED, trainer_args.INERT, idle, OURS, *(kind.INERT_ARGS for kind in kinds))
    prefixes = (*INERT_PREFIXES, *trainer_args.INERT_PREFIXES)
    return replace(dialect, settings=settings, only=only, inert=inert, inert_prefixes=prefixes)
