"""A `transformer_engine` package for Megatron to import: a few modules compute, and any other name fails when used."""

import contextlib
import importlib
import importlib.machinery
import os
import sys
import types

from tests.consumers.megatron_cpu import te_modules

VERSION = "2.20.0"  # Megatron chooses the arguments of its calls by it


class PlaceholderClass(type):
    """A class that can be imported and inherited from, whose attributes are placeholders too."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _placeholder_class(f"{cls.__name__}.{name}")


def _placeholder_class(name):
    def refuse(self, *args, **kwargs):
        raise NotImplementedError(f"{name} has no stand-in on a CPU")

    return PlaceholderClass(name, (), {"__init__": refuse})


class PlaceholderModule(types.ModuleType):
    """Has every name: a class if it is capitalised, and otherwise a submodule, which may be meant as a function."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name.lstrip("_")[:1].isupper()
        value = _placeholder_class(name) if is_class else importlib.import_module(f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} has no stand-in on a CPU")


class PlaceholderImporter:
    def __init__(self, *packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        if name == "transformer_engine.pytorch.optimizers":  # Megatron then takes torch's
            return None
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return PlaceholderModule(spec.name)

    def exec_module(self, module):
        pass


def install():
    """Call it before Megatron is imported, which looks for the package only once."""
    sys.meta_path.insert(0, PlaceholderImporter("transformer_engine", "transformer_engine_torch"))
    te = importlib.import_module("transformer_engine")
    te.__version__ = VERSION
    for name in "Linear", "LayerNormLinear", "GroupedLinear", "RMSNorm", "LayerNorm", "DotProductAttention":
        setattr(te.pytorch, name, getattr(te_modules, name))
    te.pytorch.fp8.FP8GlobalStateManager.is_fp8_enabled = lambda: False
    # Older releases lack it, and Megatron then has a plain parameter in its place.
    te.pytorch.ops.BatchedLinear = te_modules.BatchedLinear if os.environ.get("TE_HAS_BATCHED_LINEAR") else None
    te.pytorch.quantization.FP8GlobalStateManager.with_high_precision_init_val = lambda: False
    te.pytorch.attention._SplitAlongDim.apply = lambda x, dim, sizes: x.split(sizes, dim)
    te.pytorch.cpu_offload.get_cpu_offload_context = lambda *a, **k: (contextlib.nullcontext(), None)
