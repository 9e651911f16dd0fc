"""The ids that a run's tokenizer can produce, by its args and by its files."""

from msgspec import Struct
from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, Tokenizer
from streamconv.checkpoints.side_files.names import is_vocabulary
from streamconv.job import Job
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger

TYPE, END_TOKEN, PAD_TOKEN = "tokenizer_type", "null_tokenizer_eod_id", "null_tokenizer_pad_id"
# Only a run config has this key. If it is set, vocab_size is the model's own count of its tokens.
PADS_OWN_SIZE = "should_pad_vocab"
# Only these take their size from vocab_size. Beside any other tokenizer it may be a dummy.
SIZED_BY_ARGS = ("NullTokenizer", "NullMultimodalTokenizer", "TikTokenizer")
# These add tokens to those of their files, and which depends on Megatron's release.
ADDING_TOKENS = ("SentencePieceTokenizer", "BertWordPieceLowerCase", "BertWordPieceCase")


class Tokens(Struct, frozen=True):
    """What the tokenizers are known to produce: the ids below `count`, as `source` shows.

    `doubt` says why there may be more. `is_counted` says that the files of the run's own tokenizer were counted.
    """

    count: int = 0
    source: str = ""
    doubt: str = ""
    is_counted: bool = False


def producible(args: Args, rows: int, checkpoint: Checkpoint, job: Job, ledger: Ledger) -> Tokens:
    """The most that the args, the run's own tokenizer and the one that travels can produce.

    Where the run shows how many tokens it had, the rows after them are padding, whatever --tokenizer has.
    """
    found = [_by_args(args, ledger)]
    usable = [tokenizer for tokenizer in checkpoint.tokenizers if any(map(is_vocabulary, tokenizer.files))]
    own = next((tokenizer for tokenizer in usable if not tokenizer.option), None)
    if own:
        found.append(_by_files(own, True, args, checkpoint, job))
    if usable and usable[0] is not own:
        is_given = usable[0].option == "--tokenizer"
        travelling = _by_files(usable[0], is_given and own is None, args, checkpoint, job)
        if is_given and (found[-1].is_counted or stated_count(args)):
            had = max(stated_count(args), *(tokens.count for tokens in found))
            travelling = replace(travelling, count=min(travelling.count, had), doubt="")
        found.append(travelling)
    most = max(found, key=lambda tokens: tokens.count)
    doubt = next((tokens.doubt for tokens in found if tokens.doubt), "")
    # Pai-Megatron-Patch's tokenizers count extra_vocab_size more than their files have.
    if "vocab_size" not in job.set and (extra := number(args, "extra_vocab_size")):
        if len(found) > 1:
            return Tokens(min(most.count + extra, rows), f"{most.source} and extra_vocab_size", doubt, True)
        doubt = "The run's tokenizer has extra_vocab_size more tokens than its files, which are not here"
    return Tokens(most.count, most.source, doubt, any(tokens.is_counted for tokens in found))


def _by_args(args: Args, ledger: Ledger) -> Tokens:
    kind, size = args.get(TYPE), number(args, "vocab_size")
    if kind in SIZED_BY_ARGS:
        ids = [size if ends_past_its_size(args) else 0, number(args, END_TOKEN), number(args, PAD_TOKEN)]
        if size and max(ids) >= size and not ledger.ignored.covers(TYPE, kind):
            return Tokens(max(ids) + 1, f"the run's {kind}, with its end token")
        return Tokens(size, f"the run's {kind}")
    if (kind in ADDING_TOKENS or number(args, "vocab_extra_ids")) and not ledger.ignored.covers(TYPE, kind):
        return Tokens(doubt=f"The run's {kind!s:.40} adds tokens of its own")
    return Tokens()


def _by_files(tokenizer: Tokenizer, stands_for_run: bool, args: Args, checkpoint: Checkpoint, job: Job) -> Tokens:
    from streamconv.checkpoints.tokens.counting import count

    listed = args.get("special_tokens")  # Megatron adds these as it loads the tokenizer
    found = count(tokenizer, [token for token in listed if isinstance(token, str)] if isinstance(listed, list) else [])
    source, tokens = f"the tokenizer in {tokenizer.folder.url}", found.tokens
    if tokenizer.option == "--tokenizer":
        tokens -= job.extra_vocab or 0  # its last tokens get the new rows
    config = checkpoint.beside.get(CONFIG)
    came_with_config = config is not None and config.url.rpartition("/")[0] == tokenizer.folder.url
    if found.is_exact or came_with_config or args.get(TYPE) in SIZED_BY_ARGS:
        return Tokens(tokens, source, is_counted=found.is_exact and stands_for_run)
    return Tokens(tokens, source, f"The tokens of {source} cannot be counted from its files")


def stated_count(args: Args) -> int:
    """The number of tokens that the run had by its args. It is 0 if their vocab_size may be a dummy, or a part."""
    size = number(args, "vocab_size")
    if not size or names_files(args) or number(args, "extra_vocab_size"):
        return 0
    return size + 1 if ends_past_its_size(args) else size


def ends_past_its_size(args: Args) -> bool:
    """Whether the run has the NullTokenizer of Megatron before 0.18, whose end token is one more than vocab_size."""
    return args.get(TYPE) == "NullTokenizer" and not args.keys() & {END_TOKEN, PAD_TOKEN, PADS_OWN_SIZE}


def names_files(args: Args) -> bool:
    """Whether the run's tokenizer came from files, which then gave the model its size."""
    if args.get(PADS_OWN_SIZE):
        return False
    return args.get(TYPE) not in SIZED_BY_ARGS and bool(args.get("tokenizer_model") or args.get("vocab_file"))


def number(args: Args, key: str) -> int:
    value = args.get(key)
    return int(value) if isinstance(value, int | float) and 0 < value < 1 << 62 else 0
