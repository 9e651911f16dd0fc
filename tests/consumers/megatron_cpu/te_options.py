"""`options`, for flags that ask for Transformer Engine."""

from tests.consumers.megatron_cpu import te_trainer  # noqa: F401  it installs the stand-in before Megatron is imported
from tests.consumers.megatron_cpu.options import save

__all__ = ["save"]
