"""Which device a worker computes on. Only a GPU that was asked for and assigned is ever touched."""

import os

from streamconv.errors import RefusedError

# Double buffering: two workers share each GPU.
WORKERS_PER_GPU = 2
# Names the torch device that stands in for each GPU, so that the GPU path can be tested on a machine without one.
STAND_IN = "STREAMCONV_GPU_STAND_IN"


def visible_gpus() -> list[str]:
    """torch's names for the visible GPUs. In a Ray actor that is the one GPU that Ray assigned."""
    if STAND_IN in os.environ:
        return [os.environ[STAND_IN]]
    try:
        import torch
    except ModuleNotFoundError:
        raise RefusedError("--device cuda needs torch. Install streamconv with its `gpu` extra.") from None
    if not torch.cuda.device_count():
        raise RefusedError("--device cuda finds no GPU here. Leave it out: the CPU writes the same bytes.")
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
