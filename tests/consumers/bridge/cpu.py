"""Importing this lets Megatron-Bridge run on a CPU, with its real layer specs over plain-torch modules."""

import importlib
import sys
from unittest import mock

from tests.consumers import ranks  # noqa: F401  it sets the environment before torch starts
from tests.consumers.megatron_cpu import shims, te_package

UNUSED_PACKAGES = ("modelopt", "datasets", "torch.utils.tensorboard", "megatron.bridge.diffusion")
SIZES = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor")
# Kernels and communication. None changes which tensors there are, or what they mean.
WITHOUT_KERNELS = {
    "use_cpu_initialization": True,
    **dict.fromkeys(("gradient_accumulation_fusion", "apply_rope_fusion"), False),
    **dict.fromkeys(("moe_permute_fusion", "moe_shared_expert_overlap"), False),
    "moe_token_dispatcher_type": "alltoall",
    "gdn_kernel_backend": "torch",
    "use_mamba_mem_eff_path": False,
    # In bf16, an indexer orders near ties in another way than transformers does.
    "dsa_indexer_weights_proj_output_dtype": "fp32",
    "dsa_indexer_weights_proj_use_quantization": False,
}


def start(config):
    """Makes the process groups of the config's layout."""
    from megatron.core import parallel_state as mpu

    mpu.initialize_model_parallel(**{f"{n}_parallel_size": getattr(config, f"{n}_parallel_size") for n in SIZES})
    for name, value in WITHOUT_KERNELS.items():
        setattr(config, name, value)


def _import_bridge():
    te_package.install()
    shims.import_megatron()
    sys.meta_path.insert(0, te_package.PlaceholderImporter(*UNUSED_PACKAGES))
    plugins = importlib.import_module("modelopt.torch.opt.plugins")  # they do nothing for an unquantised model
    plugins.restore_modelopt_state = plugins.save_sharded_modelopt_state = lambda *a, **k: None
    importlib.import_module("modelopt.torch.quantization.utils").is_quantized = lambda model: False
    for name in "model_load_save", "checkpointing", "optim", "mlm_compat.arguments", "mlm_compat.model":
        importlib.import_module(f"megatron.bridge.training.{name}")
    importlib.import_module("megatron.core.tokenizers.text")


def _replace_cuda():
    import torch
    from megatron.core import tensor_parallel

    shims.install()
    torch.nn.Module.cuda = lambda self, *a, **k: self
    torch.cuda.set_device = lambda *a, **k: None
    torch.cuda.get_device_properties = lambda *a: mock.MagicMock(major=8, minor=0)
    torch.cuda.get_rng_state = lambda *a: torch.zeros(16, dtype=torch.uint8)
    tensor_parallel.layers._grad_accum_fusion_available = True  # an import asks for it, and never runs it
    importlib.import_module("megatron.core.transformer.moe.token_dispatcher").hybrid_ep_dispatch = object()  # likewise


_import_bridge()
_replace_cuda()
