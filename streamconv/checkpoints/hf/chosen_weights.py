"""`transformers_weights` in a config: the file that transformers loads in place of the usual ones."""

import posixpath

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, mentioned_in
from streamconv.checkpoints.companions import WEIGHTS_KEY
from streamconv.errors import RefusedError
from streamconv.manifest import stays_inside


def with_chosen(checkpoint: Checkpoint, value: object) -> Checkpoint:
    """The checkpoint of that file. An index may lie in a folder below, and its shards still lie at the top."""
    top = folder = checkpoint.folders[0]
    said = f"{WEIGHTS_KEY} in {CONFIG} is {value!r:.80}"
    way_on = f"Fix it, or give --set {WEIGHTS_KEY}=null for the usual files."
    path = posixpath.normpath(value) if isinstance(value, str) else ""
    if not (path.endswith((".safetensors", ".safetensors.index.json")) and stays_inside(path)):
        raise RefusedError(f"{said}, which is no safetensors file or index within the folder. {way_on}")
    *holders, name = path.split("/")
    while holders and holders[0] in folder.folders:
        folder = folder.child(holders.pop(0))
    if holders or name not in folder.files:
        raise RefusedError(f"{said}, and {top.url} has no such file. {way_on}")
    files = checkpoint.files | {path: folder.files[name]}
    if name.endswith(".index.json"):
        files |= mentioned_in(files[path], {other: file for other, file in top.files.items() if other not in files})
    return replace(checkpoint, files=files, chosen=path)
