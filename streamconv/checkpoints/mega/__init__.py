"""The original MEGA masked language model."""

from streamconv.checkpoints.checkpoint import Checkpoint, in_one_folder
from streamconv.checkpoints.format import Format
from streamconv.job import Job
from streamconv.storage import Folder

FILES = ARGS, ENCODER, HEAD = "model_args.pkl", "encoder_weights.pt", "mlm_head_weights.pt"
FORMATS = (
    Format(
        name="mega",
        description="the original MEGA masked language model; converts to hf only",
        proof="loaded by transformers 4.57, logits compared with the original's",
        families=("mega",),
        reader="mega.reading",
    ),
)


def detect(folder: Folder, named: str, job: Job) -> Checkpoint | None:
    return in_one_folder("mega", FILES, folder, named, job)
