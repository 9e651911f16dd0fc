"""How many rows of a run's embedding are tokens. The rest are padding, and no row that may be a token is."""

import math

from msgspec import Struct

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.megatron.run_tokens import (
    END_TOKEN,
    TYPE,
    Tokens,
    ends_past_its_size,
    names_files,
    number,
    producible,
    stated_count,
)
from streamconv.checkpoints.side_files.names import FAST_TOKENIZER
from streamconv.job import Job
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger

UNTRAINED = "The rows in between are untrained, unless the run or its base model had those tokens."


class Vocabulary(Struct, frozen=True):
    size: int
    is_known: bool  # if not, the padding counts as tokens


def of_run(
    args: Args, in_config: int | None, rows: int, checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger
) -> Vocabulary:
    """Counts the tokens. `in_config` is the Hugging Face config's count, and `rows` that of the embedding."""
    in_args = number(args, "vocab_size")
    if in_args > rows and names_files(args):
        in_args = 0  # it is a dummy
    size = in_config or in_args  # the args count the tokenizer's tokens, and a config may have more
    if not size:
        return _all_rows(rows, "The args have no vocab_size", "--hf-config", ledger)
    where = "--set" if "vocab_size" in job.set else CONFIG if in_config else "the args"
    if 0 < stated_count(args) < size <= rows:
        ledger.notes.append(
            f"vocab_size is {size:,} in {where}, and the run's args have {stated_count(args):,} tokens. {UNTRAINED}"
        )
    is_plausible = in_args <= size <= rows and (bool(in_args) or rows - size < _padding_step(args))
    if is_plausible and (size == rows or (needs.keeps_args and _can_wait(args, checkpoint, job))):
        return Vocabulary(size, is_known=True)
    tokens = producible(args, rows, checkpoint, job, ledger)
    if size > rows:
        fitting = min(max(tokens.count, in_args), rows) if in_args and not tokens.doubt else rows
        ledger.refuse(
            f"vocab_size is {size:,} in {where}, and the embedding has {rows:,} rows. Are they of one model? "
            f"If so, give --set vocab_size={fitting}."
        )
        return Vocabulary(rows, is_known=True)
    if "vocab_size" in job.set:
        if not tokens.is_counted and in_args > tokens.count:
            tokens = Tokens(in_args, "vocab_size in the args")
        return _as_set(size, rows, tokens, args, ledger)
    if in_args > max(size, tokens.count):
        ledger.refuse(
            f"vocab_size is {in_args} in the args, and {in_config} in {CONFIG}. Are they of one model? "
            f"If the run added tokens, give --set vocab_size={min(in_args, rows)}."
        )
        return Vocabulary(min(in_args, rows), is_known=True)
    if not (in_config or tokens.is_counted or tokens.doubt) and names_files(args):
        why = "The run's tokenizer is not here, and the vocab_size in its args may be a dummy"
        return _all_rows(rows, why, "--hf-config or --tokenizer", ledger)
    if tokens.doubt and tokens.count < rows:
        return _all_rows(rows, tokens.doubt, "--set vocab_size=N", ledger)
    size = _with_room_for(tokens, size, rows, ledger)
    is_shown = tokens.is_counted or (in_args and not names_files(args)) or in_args == in_config
    if not is_shown and rows - size >= _padding_step(args):
        ledger.refuse(
            f"The embedding has {rows:,} rows, too many to be padding for the {size:,} tokens of {CONFIG}. Give "
            f"--set vocab_size=N with the number of tokens that the run had, or --set vocab_size={rows} for every row."
        )
    return Vocabulary(size, is_known=True)


def restated(args: Args, size: int) -> Args:
    """The args for an output whose vocab_size is `size`, which counts the end token of an older NullTokenizer."""
    end = number(args, "vocab_size")
    return args | {END_TOKEN: end} if ends_past_its_size(args) and 0 < end < size else args


def _can_wait(args: Args, checkpoint: Checkpoint, job: Job) -> bool:
    """Whether a reshard may leave the counting to a later export, which finds the same rows, args and tokenizer."""
    is_countable = all(FAST_TOKENIZER in tokenizer.files for tokenizer in checkpoint.tokenizers[:1])
    return is_countable and not (
        job.extra_vocab or job.tokenizer or "vocab_size" in job.set or ends_past_its_size(args)
    )


def _as_set(size: int, rows: int, tokens: Tokens, args: Args, ledger: Ledger) -> Vocabulary:
    least = min(tokens.count, rows)
    if size < least:
        unless = f" If the data never had that token, give --ignore-setting {TYPE}." if ends_past_its_size(args) else ""
        ledger.refuse(
            f"--set vocab_size={size} would cut tokens: there are {tokens.count:,}, by {tokens.source}. "
            f"Give --set vocab_size={least}.{unless if least == number(args, 'vocab_size') + 1 else ''}"
        )
    elif tokens.is_counted and tokens.count < size and not stated_count(args):
        ledger.notes.append(
            f"vocab_size is {size:,} in --set, and {tokens.source} has {tokens.count:,} tokens. {UNTRAINED}"
        )
    return Vocabulary(max(size, least), is_known=True)


def _with_room_for(tokens: Tokens, size: int, rows: int, ledger: Ledger) -> int:
    least = min(tokens.count, rows)
    if least <= size:
        return size
    more = f" {tokens.count - rows:,} of them have no row." if tokens.count > rows else ""
    ledger.notes.append(
        f"vocab_size becomes {least:,}, from {size:,}: there are {tokens.count:,} tokens, by {tokens.source}.{more} "
        + UNTRAINED
    )
    return least


def _all_rows(rows: int, why: str, way_on: str, ledger: Ledger) -> Vocabulary:
    ledger.notes.append(f"{why}, so all {rows:,} rows count as tokens. {way_on} trims them.")
    return Vocabulary(rows, is_known=False)


def _padding_step(args: Args) -> float:
    sizes = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    return math.prod(size if type(size) is int else math.inf for size in sizes)
