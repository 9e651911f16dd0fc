"""The names that belong to how a source is stored, and so are no side files."""

from streamconv import manifest

TRACKER = "latest_checkpointed_iteration.txt"
LATEST_TRAIN_STATE = "latest_train_state.pt"  # Megatron-Bridge reads it in place of the tracker
VERL_SETTINGS = "transformer_config.json"
OF_AN_ITERATION = (".metadata", "metadata.json", "common.pt", "run_config.yaml", "train_state.pt")
OF_A_RANK = ("model_optim_rng.pt", "distrib_optim.pt")


def is_of_layout(name: str) -> bool:
    """Whether streamconv wrote this file to describe an earlier output."""
    return name in (manifest.NAME, "megatron_flags.sh", "megatron_launcher.py")


def is_of_saves(name: str) -> bool:
    """Whether Megatron saves a checkpoint in this file or folder."""
    return (
        name in (TRACKER, LATEST_TRAIN_STATE, "release", *OF_AN_ITERATION)
        or name.startswith(("iter_", "mp_rank_"))
        or name.endswith(".distcp")
    )
