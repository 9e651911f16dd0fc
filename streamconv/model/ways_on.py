"""The flags that get a job past a refusal for a setting. Each is tried out before it is offered."""

import json
import shlex
from contextlib import suppress
from typing import Any

from streamconv.errors import RefusedError
from streamconv.model.architecture import Architecture
from streamconv.model.settings import Dialect, describe


def keys_between(dialect: Dialect, arch: Architecture, wanted: Architecture) -> dict[str, Any]:
    """The keys in which the configs of two architectures differ, with the values of the second."""
    before, after = dialect.write_flat(arch), dialect.write_flat(wanted)
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def flags_for(dialect: Dialect, arch: Architecture, field: str, other: Architecture) -> str:
    """The flags that give `field` the value that it has in `other`, for a source in this dialect. "" if none can."""
    if not (hasattr(arch, field) and hasattr(other, field)):
        return ""
    wanted = arch.having(**{field: getattr(other, field)})
    keys = keys_between(dialect, arch, wanted)
    if dialect.is_settable:
        if field in dialect.cannot_express(wanted):
            return ""
        return " ".join(f"--set {shlex.quote(f'{key}={_as_typed(value)}')}" for key, value in keys.items())
    written = dialect.write_flat(arch)
    with suppress(RefusedError):
        without = dialect.read({key: value for key, value in written.items() if key not in keys}, "")
        if field not in without.differences(wanted):
            given = [key for key in keys if written.get(key) is not None]
            switched_on = [key for key in given if written[key] != 0]
            return " ".join(f"--ignore-setting {key}" for key in switched_on or given)
    return ""


def doing_without(source: Dialect | None, arch: Architecture, field: str, target: Dialect) -> str:
    """A sentence on how to convert the model without a setting that the target lacks, or ""."""
    nearest = target.read_back(arch)
    if source is None or isinstance(nearest, str) or not hasattr(nearest, field):
        return ""
    if arch.having(**{field: getattr(nearest, field)}).parameters != arch.parameters:
        return ""
    flags = flags_for(source, arch, field, nearest)
    return f" To do without that setting, which changes the model, give {flags}." if flags else ""


def require_expressible(arch: Architecture, source: Dialect | None, target: Dialect, name: str) -> None:
    """Refuses an architecture that the target cannot express, in the source's words."""
    keeps = "--to hf" if source is None or source.is_settable else "--to with the source's own format"

    def named(field: str) -> str:
        return f"{(source or target).label(field)} ({describe(arch, field)})"

    problems = []
    for field in target.cannot_express(arch):
        sharing = [other for other in target.settings if other != field and target.label(other) == target.label(field)]
        problems.append(
            f"{name} cannot express this model's {' beside its '.join(map(named, [field, *sharing]))}. "
            f"{keeps} keeps it.{doing_without(source, arch, field, target)}"
        )
    if problems:
        raise RefusedError(*problems)


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value, separators=(",", ":"))
