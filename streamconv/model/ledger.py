"""The notes and problems of a job while it is planned. Problems are collected, and reported together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from streamconv.errors import RefusedError
from streamconv.model.ignoring import IgnoredSettings
from streamconv.model.inventory import Inventory

MOST_PROBLEMS = 40


class Ledger:
    def __init__(self, drop: Iterable[str] = (), ignore_setting: Iterable[str] = ()) -> None:
        self.notes: list[str] = []
        self.problems: list[str] = []
        self.inventory = Inventory(drop, self.refuse)
        self.files_read: dict[str, dict[str, str]] = {}  # the URLs of hf weights, each with its `__metadata__`
        self.ignored = IgnoredSettings(ignore_setting)

    def refuse(self, problem: str) -> None:
        self.problems.append(problem)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Records a RefusedError raised inside it, so that planning goes on and finds the other problems."""
        try:
            yield
        except RefusedError as error:
            self.problems += error.problems
            self.inventory.is_incomplete = True

    def all_notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.notes, *self.ignored.notes())))

    def stop_if_refused(self) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) > MOST_PROBLEMS:
            problems[MOST_PROBLEMS:] = [f"And {len(problems) - MOST_PROBLEMS:,} more."]
        if problems:
            raise RefusedError(*problems)
