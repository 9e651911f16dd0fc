"""How many rows of a run's embedding are tokens. The rest are padding."""

import math

from msgspec import Struct

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.job import Job
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger


class Vocabulary(Struct, frozen=True):
    size: int
    is_known: bool  # if not, the padding counts as tokens


def of_run(
    args: Args, in_config: int | None, rows: int, checkpoint: Checkpoint, job: Job, ledger: Ledger
) -> Vocabulary:
    """Counts the tokens. `in_config` is the Hugging Face config's count, and `rows` that of the embedding."""
    in_args = args.get("vocab_size")
    if not (in_args or in_config):
        ledger.notes.append(
            f"The args have no vocab_size, so all {rows:,} rows count as tokens. --hf-config trims them."
        )
        return Vocabulary(rows, is_known=False)
    size = in_config or in_args or rows  # the args count the tokenizer's tokens, and a config may have more
    if in_args and in_config and not in_args <= in_config <= rows:
        ledger.refuse(f"vocab_size is {in_args} in the args, and {in_config} in {CONFIG}. Are they of one model?")
    elif size > rows:
        ledger.refuse(f"vocab_size is {size:,}, and the embedding has {rows:,} rows. Are they of one model?")
    elif not in_args and rows - size >= _padding_step(args):
        ledger.refuse(
            f"The embedding has {rows:,} rows, too many to be padding for the {size:,} tokens of {CONFIG}. "
            "Set its vocab_size to the number of tokens that the run had."
        )
    return Vocabulary(min(size, rows), is_known=True)


def _padding_step(args: Args) -> float:
    sizes = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    return math.prod(size if type(size) is int else math.inf for size in sizes)
