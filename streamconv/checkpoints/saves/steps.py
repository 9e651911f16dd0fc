"""Runs that have a folder for each step, and in it one for each model, such as the actor and the critic."""

import re
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from streamconv.checkpoints.saves.save import Save, name_of
from streamconv.errors import RefusedError, StreamconvError, some
from streamconv.job import Job
from streamconv.storage import Folder


class Steps(Struct, frozen=True):
    """A step's folder is `prefix` and its number. `newest` gives a run's last whole step, if `mark` is there."""

    prefix: str
    newest: Callable[[Folder], int | None]
    mark: str = "tracker file"

    def of_run(self, run: Folder, job: Job, in_step: Callable[[Folder], Save | None]) -> Save:
        """The save of the step that the job names, or else of the newest."""
        number = self.newest(run) if job.iteration is None else job.iteration
        name, numbers = f"{self.prefix}{number}", step_numbers(self.prefix, run)
        if number is None or name not in run.folders:
            lack = f"no {self.mark} to tell which save is whole" if number is None else f"no {name}"
            others = some([f"{self.prefix}{other}" for other in reversed(numbers)])
            raise RefusedError(f"{run.url} has {lack}. Give --iteration N for one that it has ({others}).")
        save = in_step(step := run.child(name))
        if save is None:
            held = f", or one of its folders ({some(step.folders)})," if step.folders else ""
            raise RefusedError(
                f"{step.url} has no weights where verl and NeMo-RL keep the policy's. Give --iteration N for another "
                f"step, or give that folder{held} as SRC."
            )
        return replace(save, iteration=number, tracked=number if job.iteration is None else self._tracked(run))

    def numbered(self, save: Save, folder: Folder, job: Job) -> Save:
        """The save with the number of the step that `folder` is, or lies in."""
        found = re.search(rf"/{self.prefix}(\d+)((/[^/]+){{0,4}})$", folder.url)
        if not found:
            return save
        if job.iteration not in (None, int(found[1])):
            raise RefusedError(f"{folder.url} is not iteration {job.iteration}. Give the folder of the whole run.")
        tracked = None
        with suppress(StreamconvError, OSError):
            tracked = self._tracked(Folder.at(folder.url[: found.start()] or "/")[0])
        return replace(save, iteration=int(found[1]), tracked=tracked)

    def _tracked(self, run: Folder) -> int | None:
        with suppress(StreamconvError):  # the job does not depend on it, and the trainer may be writing it
            return self.newest(run)
        return None


def step_numbers(prefix: str, run: Folder) -> list[int]:
    return sorted(int(found[1]) for name in run.folders if (found := re.fullmatch(rf"{prefix}(\d+)", name)))


def naming_critic(save: Save | None, step: Folder, policy: str, critic: str) -> Save | None:
    if save is None or critic not in step.folders:
        return save
    note = f"This is the {policy} of {name_of(step)}. For the critic beside it, give {step.url}/{critic} as SRC."
    return replace(save, notes=(note, *save.notes))
