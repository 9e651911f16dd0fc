"""Files that hold a part of a model: a shard, or one rank's slice of each tensor. None is taken for a model."""

import re
from collections.abc import Collection

from streamconv.checkpoints.side_files.names import WEIGHTS
from streamconv.errors import RefusedError, some
from streamconv.storage import Folder

SHARD = r"\d[-_]of[-_]0*([2-9]|[1-9]\d)"
RANK_FOLDER = r"(^|_)(mp|tp|pp)_rank_\d+"
RANK_NUMBER = r"(?i)(?<![a-z])(rank|shard|part|tp|pp|consolidated\.)[-_]?(\d+)(?![a-z\d])"
MERGE = "Merge the ranks with the trainer that saved them, and convert the result."
MERGE_VERLS = "Merge the ranks with `python -m verl.model_merger merge`, and convert the result."
# The names that only a part of a model has, and the way on from each.
ALWAYS = {
    r"rank_\d\d+\.safetensors": "streamconv does not read flash-attn's ranks. Convert what they were made from.",
    r"model_world_size_0*([2-9]|[1-9]\d+)_rank_\d+\.pt": MERGE_VERLS,
    r".*zero_pp_rank_\d+.*|.*_optim_states\.pt": "Merge them with DeepSpeed's zero_to_fp32.py, and convert the result.",
    r"layer_\d+[-_].*model_states\.pt|model\d+-mp([2-9]|[1-9]\d+)\.safetensors|shard-\d+-model-.*": MERGE,
}


def refuse_file(folder: Folder, name: str) -> None:
    """Refuses a file whose name, or its place among the others, shows that it is one rank's."""
    if way_on := _way_on(folder, name, folder.files):
        raise RefusedError(f"{folder.url}/{name} holds one rank's part of a model. {way_on}")


def refuse_folder(folder: Folder, names: list[str]) -> None:
    """Refuses a folder in which these files are those of ranks."""
    weights = sorted((name for name in names if name.endswith(WEIGHTS)), key=lambda name: "model" not in name)
    for name in weights[:64]:
        if way_on := _way_on(folder, name, folder.files):
            raise RefusedError(f"{folder.url} has {some(weights)}: each holds one rank's part of a model. {way_on}")


def is_shard(name: str) -> bool:
    return bool(re.search(SHARD, name))


def _way_on(folder: Folder, name: str, siblings: Collection[str]) -> str:
    """What to do about a rank's file. It is empty for any other."""
    holder, _, own_name = folder.url.rpartition("/")
    if re.search(RANK_FOLDER, own_name):
        return f"Give {holder} as SRC, which has every rank." if own_name.startswith("mp_rank_") else MERGE
    if name in ("model_optim_rng.pt", "distrib_optim.pt"):
        return "Give the folder of Megatron's whole iteration as SRC, with its mp_rank folders."
    for pattern, way_on in ALWAYS.items():
        if re.fullmatch(pattern, name):
            return way_on
    if name.endswith("_model_states.pt") and any(re.match(r"layer_\d+[-_]", other) for other in siblings):
        return MERGE  # DeepSpeed keeps a pipeline's layers, and experts, in files of their own
    numbers = [int(number) for _, number in re.findall(RANK_NUMBER, name)]
    if not numbers:
        return ""
    series = re.sub(RANK_NUMBER, r"\1#", name)
    has_peers = any(other != name and re.sub(RANK_NUMBER, r"\1#", other) == series for other in siblings)
    if has_peers or (any(numbers) and "lora" not in name.lower()):  # a merged model may be named for its LoRA's rank
        may_be_whole = not has_peers and not name.startswith("consolidated.")
        return MERGE + (" If the number in its name is no rank's, rename it." if may_be_whole else "")
    return ""
