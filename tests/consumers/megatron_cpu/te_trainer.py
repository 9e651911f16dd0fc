"""The trainer, for flags that ask for Transformer Engine: Megatron's real layer specs over plain-torch modules."""

from tests.consumers import ranks  # noqa: F401  it sets the environment before torch starts
from tests.consumers.megatron_cpu import te_package

te_package.install()

from tests.consumers.megatron_cpu.trainer import accepts, launch, loaded_tensors, logits, predicted, save_random, train  # noqa: E402

__all__ = ["accepts", "launch", "loaded_tensors", "logits", "predicted", "save_random", "train"]
