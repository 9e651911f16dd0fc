"""Megatron-Bridge's own import and export, on one CPU rank, as its conversion script runs them."""

from tests.consumers.bridge import conversions  # isort: skip

from megatron.bridge.training.utils.checkpoint_utils import get_hf_model_id_from_checkpoint


def import_ckpt(source, target):
    conversions.import_ckpt(source, target)


def export_ckpt(source, target):
    conversions.export_ckpt(get_hf_model_id_from_checkpoint(source), source, target)
