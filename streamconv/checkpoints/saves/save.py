"""One save of a trainer, by its folders."""

from msgspec import Struct

from streamconv.checkpoints.hf import ENDINGS
from streamconv.checkpoints.side_files.kinds import is_usual_weights
from streamconv.checkpoints.side_files.layout_files import is_of_saves
from streamconv.storage import Folder


class Save(Struct, frozen=True):
    """`weights` is a folder in one of the formats. The other fields replace those of its Checkpoint.

    With `is_hf`, the folder's Hugging Face weights are meant, whatever else it has.
    """

    weights: Folder
    described_in: tuple[Folder, ...] = ()
    iteration: int | None = None
    tracked: int | None = None
    notes: tuple[str, ...] = ()
    is_hf: bool = False


def name_of(folder: Folder) -> str:
    return folder.url.rpartition("/")[2]


def below(folder: Folder, *path: str) -> Folder | None:
    """The folder at this path, unless it is absent or empty: trainers make some that they never fill."""
    for name in path:
        if name not in folder.folders:
            return None
        folder = folder.child(name)
    return folder if folder.files or folder.folders else None


def holds_weights(folder: Folder) -> bool:
    """Whether the folder is itself a checkpoint, whatever lies below it."""
    return any(is_of_saves(name) or name.endswith((*ENDINGS, ".mdl")) for name in (*folder.files, *folder.folders))


def has_hf_weights(folder: Folder) -> bool:
    return any(map(is_usual_weights, folder.files))
