"""NeMo 2 saves the module around Megatron's model, so its keys have `module.` before each name."""

import re

from streamconv.containers import dcp
from streamconv.model.ledger import Ledger

EMBEDDING = "embedding.word_embeddings.weight"
WRAPPED = re.compile(r"^(optimizer\.state\.\w+\.)?module\.")


def unwrap(index: dcp.Index, ledger: Ledger) -> None:
    """Gives the keys Megatron's own names, unless two would then have one name."""
    names = {key: WRAPPED.sub(r"\1", key) for key in index.shapes}
    if len(set(names.values())) == len(names):
        index.rename(names)
        ledger.notes.append(f"Training wrappers are removed from the keys: module.{EMBEDDING} is read as {EMBEDDING}.")
