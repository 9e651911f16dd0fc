"""PyTorch's distributed checkpoint with Hugging Face names."""

from streamconv.checkpoints.checkpoint import Checkpoint, in_one_folder
from streamconv.checkpoints.format import Format
from streamconv.job import Job
from streamconv.storage import Folder

FORMATS = (
    Format(
        name="dcp",
        description="PyTorch's distributed checkpoint with Hugging Face names, as FSDP saves it",
        proof="saved by real FSDP and DTensor ranks, logits compared with transformers",
        families=("any",),
        reader="fsdp.reading",
    ),
)


def detect(folder: Folder, named: str, job: Job) -> Checkpoint | None:
    return in_one_folder("dcp", (".metadata", ".distcp"), folder, named, job)
