"""Mistakes in a user's own family: each is refused by name, and never gives a wrong model."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from streamconv.errors import RefusedError
from streamconv.families import FAMILIES
from streamconv.job import Job, suggestion
from streamconv.model.architecture import Architecture, defaults
from streamconv.model.block import Block, Position
from streamconv.model.family import Family, modules_in


def checked(families: list[Family], source: str) -> dict[str, Family]:
    """The families by model_type, once their blocks and settings are known to fit together."""
    for family in families:
        for kind in family.blocks:
            if not (isinstance(kind, type) and issubclass(kind, Block)):
                raise RefusedError(f"{source} has {kind!r:.80} in `blocks`. List the classes of the blocks there.")
            if not hasattr(kind, "POSITION") or {*kind.__struct_fields__} - {*defaults(kind), "ffn"}:
                raise RefusedError(
                    f"{source} has the block {kind.__name__}. Give it a POSITION, and each setting a default."
                )
        try:
            fields = family.dialect.architecture_class.__struct_fields__
        except ValueError as error:
            raise RefusedError(f"In {source[0].lower()}{source[1:]}, {error}.") from None
        if unknown := family.settings.keys() - set(fields):
            raise RefusedError(
                f"{source} has settings for {sorted(unknown)}, which are no fields. "
                "If they are those of a block of your own, list it in `blocks`."
            )
    return {family.model_type: family for family in families}


def require_known_roles(family: Family, arch: Architecture) -> None:
    """Refuses a rule for a role that no block has. It would be ignored, and its parent's rule would hold."""
    if family is FAMILIES.get(family.model_type):
        return
    known = {"modules": {"head"}, "layer": set[str]()}
    for shipped in FAMILIES.values():
        known["modules"] |= modules_in(shipped.modules)
        known["layer"] |= modules_in(shipped.layer)
    for kind in family.blocks:
        place = "layer" if Position.BEFORE_LAYERS < kind.POSITION < Position.AFTER_LAYERS else "modules"
        known[place] |= {*kind.OPTIONAL_ROLES, *(parameter.module for parameter in arch.block(kind).parameters(arch))}
    named = {
        "modules": modules_in(family.modules, *family.other_modules),
        "layer": modules_in(family.layer, *family.other_layer),
    }
    problems = []
    for place, other in ("modules", "layer"), ("layer", "modules"):
        for module in sorted(named[place] - known[place]):
            fix = suggestion(module, dict.fromkeys(sorted(known[place])))
            if module in known[other]:
                fix = f"It belongs in `{other}`."
            elif family.blocks:
                fix += " If only some models have it, list it in its block's OPTIONAL_ROLES."
            problems.append(f"The family {family.model_type} has {module} in `{place}`, which has no such role. {fix}")
    if problems:
        raise RefusedError(*problems)


@contextmanager
def naming_mistakes(job: Job) -> Iterator[None]:
    """With a family of the user's own, a programming error while planning is a refusal that says where it arose."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, NotImplementedError) as error:
        if not job.family:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [
            frame for frame in frames if "/streamconv/" not in frame.filename and "contextlib" not in frame.filename
        ]
        frame = (theirs or frames)[-1]
        raise RefusedError(
            f"Planning with your own family failed at {frame.filename}:{frame.lineno} ({type(error).__name__}: "
            f"{error}). Check the family with mypy, and against docs/adding-a-family.md."
        ) from error
