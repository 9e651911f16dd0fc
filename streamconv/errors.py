"""Typed errors. Each problem is one sentence or two: the thing, the cause and the cure."""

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
    """Storage or workers gave out. What was done is kept, and the same job carries on from there."""


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


@contextmanager
def storage_errors(kind: type[StreamconvError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error).rstrip(".")
        raise kind(f"{cause}. Mend that and run the job again.") from None
