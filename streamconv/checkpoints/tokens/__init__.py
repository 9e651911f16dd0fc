"""The tokenizer: which one travels, how many tokens it has, and which of them are special."""

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.side_files.names import GENERATION_CONFIG
from streamconv.containers.documents import read_json
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model


def with_tokenizer(model: Model, checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    """Checks the tokenizer that travels against the model, and gives the model's configs its special tokens.

    A tokenizer that came with configs that have an end token is not opened.
    """
    if len(checkpoint.tokenizers) > 1 or job.tokenizer:
        from streamconv.checkpoints.tokens import choice

        choice.account_for(model, checkpoint, job, ledger)
    home = checkpoint.tokenizers[0].folder.url if checkpoint.tokenizers else None
    foreign = [
        name
        for name in (CONFIG, GENERATION_CONFIG)
        if name in checkpoint.beside and checkpoint.beside[name].url.rpartition("/")[0] != home
    ]
    is_export = checkpoint.format != "hf" and not needs.keeps_args
    are_ids_set = any(key.endswith("_token_id") for key in job.set)
    if are_ids_set or (home and (foreign or (is_export and _lacks_an_end(model, checkpoint)))):
        from streamconv.checkpoints.tokens import configs

        return configs.with_token_ids(model, checkpoint, foreign, is_export, job, ledger)
    return model


def _lacks_an_end(model: Model, checkpoint: Checkpoint) -> bool:
    generation = [read_json(checkpoint.beside[GENERATION_CONFIG])] if GENERATION_CONFIG in checkpoint.beside else []
    return any(config.get("eos_token_id") is None for config in (model.config or {}, *generation))
