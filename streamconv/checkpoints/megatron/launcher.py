"""Runs a Megatron script, with flags for the settings that Megatron has none for. It is copied into outputs.

torchrun ... megatron_launcher.py pretrain_gpt.py "${MEGATRON_FLAGS[@]}" ...
"""

import dataclasses
import functools
import os
import runpy
import sys
from typing import Any


def add_flags() -> None:
    from megatron.training import arguments

    def add_ours(parser: Any, add_megatrons: Any = arguments.add_megatron_arguments) -> Any:
        parser.add_argument("--streamconv-activation")
        parser.add_argument("--streamconv-plain-queries", action="store_true")
        parser.add_argument("--beta-fast", type=float, default=32)  # latent attention takes these from the args
        parser.add_argument("--beta-slow", type=float, default=1)
        return add_megatrons(parser)

    arguments.add_megatron_arguments = add_ours


def use_activation(name: str) -> None:
    from megatron.core.activations import squared_relu
    from megatron.core.transformer import TransformerConfig
    from torch.nn import functional

    others = {"squared_relu": squared_relu, "gelu_tanh": functools.partial(functional.gelu, approximate="tanh")}

    def finish(config: Any, finish_megatrons: Any = TransformerConfig.__post_init__) -> None:
        config.activation_func, config.bias_activation_fusion = others.get(name) or getattr(functional, name), False
        finish_megatrons(config)

    TransformerConfig.__post_init__ = finish


def keep_queries_plain() -> None:
    """From megatron-core 0.21, latent attention without a query LoRA would get a norm that the model does not have."""
    from megatron.core.transformer import identity_op, multi_latent_attention

    class Resolver(getattr(multi_latent_attention, "QKNormConfigResolver", object)):  # type: ignore[misc]
        def resolve(self) -> Any:
            self.submodules: Any = dataclasses.replace(self.submodules, q_layernorm=identity_op.IdentityOp)
            return super().resolve()

        def _mla_fused_linear_or_default(self, spec: Any, name: str) -> Any:
            return spec if name == "linear_q_proj" else super()._mla_fused_linear_or_default(spec, name)

    multi_latent_attention.QKNormConfigResolver = Resolver


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    add_flags()
    if "--streamconv-activation" in sys.argv:
        use_activation(sys.argv[sys.argv.index("--streamconv-activation") + 1])
    if "--streamconv-plain-queries" in sys.argv:
        keep_queries_plain()
    runpy.run_path(sys.argv[0], run_name="__main__")
