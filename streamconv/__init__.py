"""Convert and reshard huge model checkpoints at the speed of a file copy, in constant memory."""

from typing import TYPE_CHECKING, Any

from streamconv.errors import FailedError, RefusedError, SourceChangedError, StreamconvError, UnfinishedError
from streamconv.version import __version__

if TYPE_CHECKING:
    from streamconv.api import convert, diff, formats, inspect, plan, run, verify

__all__ = [
    "FailedError",
    "RefusedError",
    "SourceChangedError",
    "StreamconvError",
    "UnfinishedError",
    "__version__",
    "convert",
    "diff",
    "formats",
    "inspect",
    "plan",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Imports the verbs on first use, so that `--help` and Ray workers do not load the planner."""
    if name not in __all__:
        raise AttributeError(f"module 'streamconv' has no attribute {name!r}")
    from streamconv import api

    return getattr(api, name)
