"""Cerebras Model Zoo: an HDF5 file of weights, and a YAML file of settings."""

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import Checkpoint, in_one_folder
from streamconv.checkpoints.format import Format, Needs
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.storage import Folder

YAML = (".yaml", ".yml")
NEWEST = "cerebras-2.2"  # one reader serves every release, and tells them apart
FORMATS = tuple(
    Format(
        name=name,
        description=f"HDF5 and params.yaml for Cerebras Model Zoo {name.removeprefix('cerebras-')}",
        proof="read by cerebras.pytorch, and compared with the output of the vendor's converter",
        reader="cerebras.reading",
        writer="cerebras.writing",
        options=("config_only",),
        takes_others=False,
        needs=Needs(target=name),
    )
    for name in ("cerebras-2.0", "cerebras-2.1", NEWEST)
)


def detect(folder: Folder, named: str, job: Job) -> Checkpoint | None:
    checkpoint = None
    if job.config_only and named.endswith(YAML):
        checkpoint = in_one_folder(NEWEST, (named,), folder, named, job)
    elif job.source_config or any(name.endswith(".mdl") for name in ([named] if named else folder.files)):
        checkpoint = in_one_folder(NEWEST, (".mdl", *YAML), folder, named, job)
    if checkpoint is None or not job.source_config:
        return checkpoint
    holder, name = Folder.at(job.source_config)
    if not name:
        raise RefusedError(f"--source-config {job.source_config} is a folder. Give the YAML file.")
    weights = {name: file for name, file in checkpoint.files.items() if not name.endswith(YAML)}
    return replace(checkpoint, files=weights | {"params.yaml": holder.files[name]})
