"""Megatron's fsdp_dtensor and torch_dcp: distributed checkpoints that have Megatron's names, and are not read."""

from streamconv.containers import dcp
from streamconv.errors import RefusedError


def refuse(index: dcp.Index, url: str) -> None:
    """Their keys begin with that of the model, which torch_dist leaves out."""
    keys = [key for key in index.shapes if key.startswith("model")]
    has_embedding = any(key.endswith(".embedding.word_embeddings.weight") for key in keys)
    if has_embedding and any(".decoder.layers." in key for key in keys):
        raise RefusedError(
            f"{url} is in Megatron's fsdp_dtensor or torch_dcp format, which streamconv does not read. "
            "Load it in its trainer, export it to Hugging Face there, and convert the result."
        )
