"""A folder that --keep-versions wrote: the version that `latest` names, or that of --iteration."""

from streamconv.checkpoints.saves.save import Save, name_of
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.manifest import LATEST, VERSIONS, iteration_of_version
from streamconv.storage import Folder


def find(folder: Folder, job: Job) -> Save | None:
    if VERSIONS not in folder.files:
        return None
    if LATEST not in (*folder.files, *folder.folders):
        raise RefusedError(f"{folder.url} has no `{LATEST}` yet. Run the job that writes it to its end.")
    version = Folder.at(f"{folder.url}/{LATEST}")[0]
    iteration = tracked = iteration_of_version(name_of(version))
    if job.iteration not in (None, tracked) and tracked is not None:
        iteration, version = job.iteration, _of_iteration(folder, job)
    return Save(version, iteration=iteration, tracked=tracked)


def _of_iteration(folder: Folder, job: Job) -> Folder:
    names = [name for name in folder.folders if iteration_of_version(name) == job.iteration]
    if len(names) > 1:
        raise RefusedError(f"{folder.url} has {some(names)}, which may differ. Give the one that you mean as SRC.")
    if not names:
        others = some([name for name in reversed(folder.folders) if iteration_of_version(name) is not None])
        raise RefusedError(
            f"{folder.url} has no version of iteration {job.iteration}. Give --iteration N for one of {others}."
        )
    return folder.child(names[0])
