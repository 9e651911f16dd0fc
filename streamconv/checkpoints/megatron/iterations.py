"""Finding one iteration of a Megatron run, from the folder that has the tracker file or from its own."""

import re
from contextlib import suppress

from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.hf import WHOLE_MODELS
from streamconv.checkpoints.side_files.layout_files import TRACKER
from streamconv.containers.damage import parsing
from streamconv.errors import RefusedError, StreamconvError, some
from streamconv.job import Job
from streamconv.storage import Folder

__all__ = ["TRACKER", "detect", "folder_of", "tracked_in"]


def detect(folder: Folder, named: str, job: Job) -> Checkpoint | None:
    iteration, tracked = job.iteration, None
    if TRACKER in folder.files and named in ("", TRACKER):
        root = folder
        if iteration is None:
            iteration = tracked = tracked_in(root)
        name = folder_of(iteration)
        if name not in root.folders:
            others = some([other for other in reversed(root.folders) if other.startswith("iter_")]) or "none"
            raise RefusedError(
                f"{root.url} has no {name}. Give --iteration N for one that it has ({others}).{_way_to_export(root)}"
            )
        folder = root.child(name)
    elif _is_iteration(folder):
        parent, found = folder.parent(), re.search(r"/iter_(\d+)$", folder.url)
        root = parent if TRACKER in parent.files else folder
        if iteration is not None and not (found and int(found[1]) == iteration):
            raise RefusedError(f"{folder.url} is not iteration {iteration}. Give the folder that has the tracker file.")
        iteration = int(found[1]) if found else None
    else:
        return None
    if not _is_iteration(folder):
        _refuse_other_format(folder)
        raise RefusedError(
            f"{folder.url} has neither mp_rank folders nor metadata.json. Is it still being saved?"
            + _way_to_export(root)
        )
    if tracked is None and TRACKER in root.files:
        with suppress(StreamconvError):  # the job does not depend on it, and the trainer may be writing it
            tracked = tracked_in(root)
    files = folder.walk()
    return Checkpoint(
        format="megatron-dist" if "metadata.json" in files else "megatron",
        url=folder.url,
        files=files,
        folders=(folder,) if root is folder else (folder, root),
        iteration=iteration,
        tracked=tracked,
        notes=(f"The weights of {folder.url} are read.{way}",) if (way := _way_to_export(root)) else (),
    )


def folder_of(iteration: int | None) -> str:
    return "release" if iteration is None else f"iter_{iteration:07d}"


def _way_to_export(root: Folder) -> str:
    """A sentence on the Hugging Face weights beside a tracker, if there are any."""
    name = next((name for name in WHOLE_MODELS if name in root.files), None)
    return f" For the Hugging Face weights beside the tracker, give {root.url}/{name} as SRC." if name else ""


def _refuse_other_format(folder: Folder) -> None:
    if ".metadata" in folder.files:
        from streamconv.checkpoints.fsdp import megatron_fsdp
        from streamconv.containers import dcp

        megatron_fsdp.refuse(dcp.Index(folder.files, folder.url), folder.url)


def tracked_in(root: Folder) -> int | None:
    with parsing(root.files[TRACKER], "tracker file"):
        mark = root.files[TRACKER].read(0, 100).decode("utf-8-sig").strip()
        return None if mark == "release" else int(mark)


def _is_iteration(folder: Folder) -> bool:
    has_chunks = ".metadata" in folder.files or any(name.endswith(".distcp") for name in folder.files)
    return any(name.startswith("mp_rank_") for name in folder.folders) or (
        has_chunks and "metadata.json" in folder.files
    )
