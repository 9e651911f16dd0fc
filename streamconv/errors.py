"""Typed errors. Each problem is one sentence or two: the thing, the cause and the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class StreamconvError(Exception):
    exit_status = 1

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join((f"{len(self.problems)} problems", *self.problems))


class RefusedError(StreamconvError):
    """The job cannot work as given. Nothing was written."""

    exit_status = 2


class FailedError(StreamconvError):
    """The job failed while it ran. Nothing was published."""


class SourceChangedError(FailedError):
    """A source file is no longer the one that the job was planned from."""

    @classmethod
    def of(cls, url: str) -> "SourceChangedError":
        return cls(f"{url} changed or vanished during the run. Run again once it is complete.")


class UnfinishedError(FailedError):
    """Storage or workers failed. What was done is kept, and the same job resumes from there."""


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few names and a count of the rest, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def cause_of(error: Exception) -> str:
    """The error's text, as a part of a sentence."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error).rstrip(".")


@contextmanager
def system_errors(kind: type[StreamconvError]) -> Iterator[None]:
    """Turns a failure of storage, and a lack of memory or threads, into an error of that kind."""
    try:
        yield
    except OSError as error:
        raise kind(f"{cause_of(error)}. Fix that and run the job again.") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "start new thread" not in str(error):
            raise
        raise kind(
            "The system gives this process no more memory or threads. Raise its limits (`ulimit -v`, `ulimit -u`), "
            "or give fewer --workers or less --memory."
        ) from None
