"""What a job has to say while it is planned. Problems add up, so that they are reported together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from streamconv.errors import RefusedError
from streamconv.model.inventory import Inventory

MOST_PROBLEMS = 40


class Ledger:
    def __init__(self, drop: Iterable[str] = ()) -> None:
        self.notes: list[str] = []
        self.problems: list[str] = []
        self.inventory = Inventory(drop, self.refuse)

    def refuse(self, problem: str) -> None:
        self.problems.append(problem)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Planning goes on after a refusal within, to find what else is wrong."""
        try:
            yield
        except RefusedError as error:
            self.problems += error.problems
            self.inventory.is_incomplete = True

    def stop_if_refused(self) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) > MOST_PROBLEMS:
            problems[MOST_PROBLEMS:] = [f"And {len(problems) - MOST_PROBLEMS:,} more."]
        if problems:
            raise RefusedError(*problems)
