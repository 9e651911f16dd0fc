"""What a file or folder that does not travel is, by its name. A folder's name ends with a slash."""

import re

from streamconv.checkpoints.side_files.layout_files import is_of_layout
from streamconv.checkpoints.side_files.names import WEIGHTS

DUPLICATE, TRAINING_STATE, RECORD = "another form of the weights", "training state", "a log, or another save"
LAYOUT, OTHER = "written for the source's own layout", "not copied without --copy"

# transformers' own names, with a variant such as .fp16 and a shard's number.
USUAL_WEIGHTS = (
    r"(model(?=.*\.safetensors)|pytorch_model(_fsdp)?)(\.(b?f|fp)\d+)?(\.safetensors)?(-\d+-of-\d+)?"
    r"\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
)
DUPLICATE_STARTS = (
    "consolidated.",
    "consolidated-",
    "tf_model",
    "flax_model",
    "rust_model",
    "openvino",
    "ggml",
    "pytorch_model_fsdp_",
)
DUPLICATE_ENDS = (".gguf", ".onnx", ".onnx_data", ".tflite", ".mlmodel", ".mlpackage/", ".nemo", ".mdl")
DUPLICATE_FOLDERS = ("original/", "onnx/", "coreml/", "metal/", "gguf/", "tflite/", "mlx/")
STATE_STARTS = (
    *("optimizer", "scheduler", "scaler", "rng_state", "random_states", "sampler", "dl_state_dict", "global_step"),
    *("training_args.", "trainer_state.", "recipe_state", "train_state.", "latest_train_state.", "zero_to_fp32."),
    *("optim_world_size_", "extra_state_world_size_"),
)
RECORD_STARTS = (
    *("iter_", "release/", "checkpoint-", "checkpoint_", "checkpoints/", "tmp-checkpoint-", "last-checkpoint/"),
    *("runs/", "logs/", "log/", "wandb/", "tensorboard", "tb_logs/", "mlruns/", "events.out.", "progress.txt"),
    *("latest_wandb_", "log.", "stdout", "stderr"),
)
RECORD_ENDS = (".log", ".out", ".err", ".tmp")


def kind_of(name: str) -> str:
    """The reason that the summary gives for leaving it."""
    if is_of_layout(name):
        return LAYOUT
    if name.startswith(STATE_STARTS) or name.endswith("_optim_states.pt"):
        return TRAINING_STATE
    if name.startswith(RECORD_STARTS) or name.endswith(RECORD_ENDS):
        return RECORD
    if name.startswith(DUPLICATE_STARTS) or name.endswith(DUPLICATE_ENDS) or name in DUPLICATE_FOLDERS:
        return DUPLICATE
    return DUPLICATE if is_usual_weights(name) else OTHER


def is_usual_weights(name: str) -> bool:
    return name.startswith(("model", "pytorch_model")) and bool(re.fullmatch(USUAL_WEIGHTS, name))


def may_be_weights(name: str) -> bool:
    return name.endswith(WEIGHTS) and not name.startswith(".")
