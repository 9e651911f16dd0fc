"""Importing this lets the trainers that are built on Megatron run on a CPU, and keeps them off the network."""

# ruff: noqa: E402

import os
import sys
from unittest import mock

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    USE_HF="1",
    WANDB_MODE="disabled",
    RAY_USAGE_STATS_ENABLED="0",
    CUDA_DEVICE_MAX_CONNECTIONS="1",
    LOCAL_RANK="0",
    PYTORCH_JIT="0",
)

from tests.consumers import ranks  # noqa: F401  isort: skip  it sets the environment before torch starts

import torch

from tests.consumers.megatron_cpu import shims, te_package

te_package.install()
shims.import_megatron()

from megatron.core import tensor_parallel


def without(*packages):
    """Lets these be imported. Any use of them fails."""
    sys.meta_path.insert(0, te_package.PlaceholderImporter(*packages))


def replace_cuda():
    """Call it after the trainer is imported."""

    def seed(*args, **options):
        tensor_parallel.get_cuda_rng_tracker().set_states({"model-parallel-rng": torch.cuda.get_rng_state()})

    shims.install()
    tensor_parallel.model_parallel_cuda_manual_seed = seed
    torch.nn.Module.cuda = lambda self, *a, **k: self
    torch.cuda.set_device = lambda *a, **k: None
    torch.cuda.get_device_properties = lambda *a: mock.MagicMock(major=8, minor=0)
    torch.cuda.get_rng_state = lambda *a: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.mem_get_info = lambda *a: (0, 0)
    to = torch.Tensor.to
    torch.Tensor.to = lambda self, *a, **k: to(
        self, *map(_on_cpu, a), **{name: _on_cpu(value) for name, value in k.items()}
    )


def _on_cpu(value):
    return "cpu" if isinstance(value, str) and value.startswith("cuda") else value
