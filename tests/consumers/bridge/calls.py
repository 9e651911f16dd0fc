"""All that tests ask of Megatron-Bridge, in one process, as its import takes long."""

from tests.consumers.bridge.conversions import export_ckpt, import_ckpt, logits, settings, tokens_of
from tests.consumers.bridge.training import train

__all__ = ["export_ckpt", "import_ckpt", "logits", "settings", "tokens_of", "train"]
