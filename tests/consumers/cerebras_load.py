"""`cerebras.pytorch.load` of whichever release is on the path."""

import importlib
import importlib.util
import sys
from unittest import mock

import torch

if importlib.util.find_spec("cerebras_pytorch"):
    cstorch = importlib.import_module("cerebras_pytorch")
else:  # the newest releases import a native library that loading does not use
    sys.modules["cerebras.pytorch.lib.cerebras_pytorch_lib"] = mock.MagicMock(ApplianceDataInfo=type("Info", (), {}))
    cstorch = importlib.import_module("cerebras.pytorch")


def load(path):
    """Each tensor's dtype, shape and bytes."""
    state = cstorch.load(str(path))
    assert list(state) == ["model"]
    tensors = {name: tensor.to("cpu").clone() for name, tensor in state["model"].items()}
    return {
        n: (str(t.dtype), tuple(t.shape), t.flatten().view(torch.uint8).numpy().tobytes()) for n, t in tensors.items()
    }
