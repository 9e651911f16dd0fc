"""What every parser shares: its limits, and how it reports a file that is not what its name says."""

from collections.abc import Iterator
from contextlib import contextmanager

from streamconv.errors import RefusedError, StreamconvError
from streamconv.storage import File
from streamconv.tensors import Shape, interned

# A model of a trillion parameters has 140,000 tensors.
MOST_TENSORS = 1_000_000
MOST_AXES = 16
DEEPEST_NESTING = 64
LARGEST_HEADER = 100_000_000  # the limit of safetensors itself, used for every kind of JSON
LARGEST_PICKLE = 256 << 20


class LimitError(ValueError):
    pass


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"it has {count:,} {what}, and the limit is {limit:,}")


def counts(values: object) -> Shape:
    """Validates a shape, strides or offsets that a file states, and returns them as a tuple."""
    if not isinstance(values, list | tuple) or not all(type(n) is int and 0 <= n < 1 << 63 for n in values):
        raise ValueError("a size or an offset is not a whole number")
    require_at_most(len(values), MOST_AXES, "axes in one tensor")
    return interned(tuple(values))


@contextmanager
def parsing(file: File, kind: str) -> Iterator[None]:
    """Turns whatever malformed bytes cause in a parser into a refusal that names the file."""
    try:
        yield
    except (StreamconvError, PermissionError, ImportError):
        raise
    except Exception as error:
        start = file.read(0, 256).lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            problem = "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        elif start.startswith((b"<!doctype", b"<html", b"<?xml")):
            problem = "is a web page: the download failed. Download it again."
        elif not file.size:
            problem = "is empty. Download or copy it again."
        elif isinstance(error, LimitError):
            problem = f"is past a limit: {error}. If it is damaged, download or copy it again."
        else:
            cause = str(error)[:200] if type(error) is ValueError else f"{type(error).__name__}: {error!s:.200}"
            problem = f"is not a whole {kind} ({cause}). Download or copy it again."
        raise RefusedError(f"{file.url} {problem}") from None
