"""Which of several tokenizers travels. It travels whole: the files of two are never merged."""

import shlex
from collections.abc import Mapping
from contextlib import suppress

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, Tokenizer
from streamconv.checkpoints.hf import family_choice
from streamconv.checkpoints.side_files.names import FAST_TOKENIZER, TOKENIZER_CONFIG, is_vocabulary
from streamconv.checkpoints.tokens.counting import count, vocabulary_of
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.storage import File
from streamconv.strays import TEMPLATES

BYTE_TOKENIZERS = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer", "DiaTokenizer")


def ranked(tokenizers: list[Tokenizer]) -> list[Tokenizer]:
    """The tokenizers, with the one that travels moved to the front.

    That is the first one that is whole, unless a later one is a fuller form of it. A bare file that is no vocabulary
    at all does not count beside a tokenizer.
    """
    if any(not _is_bare(tokenizer) and _is_whole(tokenizer) for tokenizer in tokenizers):
        tokenizers = [one for one in tokenizers if not _is_bare(one) or vocabulary_of(one.files, ()).size]
    whole = [tokenizer for tokenizer in tokenizers if _is_whole(tokenizer)]
    taken, *later = whole or [tokenizer for tokenizer in tokenizers if _has_vocabulary(tokenizer)] or tokenizers
    for other in later:
        if _is_fuller_form(other, taken):
            taken = other
    return [taken, *(other for other in tokenizers if other is not taken)]


def _is_bare(tokenizer: Tokenizer) -> bool:
    """Whether it is only a vocabulary, as Megatron saves one for its own tokenizers."""
    return _has_vocabulary(tokenizer) and not tokenizer.files.keys() & {FAST_TOKENIZER, TOKENIZER_CONFIG}


def _is_fuller_form(other: Tokenizer, own: Tokenizer) -> bool:
    if own.files.keys() < other.files.keys() and _are_equal(own.files, other.files):
        return True
    if not _is_bare(own) or _is_bare(other):
        return False
    bare = vocabulary_of(own.files, ())
    full = vocabulary_of(other.files, bare.samples)
    return bare.size <= full.size and bare.samples == full.ids


def needs_no_vocabulary(config: File) -> bool:
    """Whether this tokenizer config is that of a tokenizer of bytes, or of one whose own code finds its files."""
    with suppress(RefusedError):
        settings = read_json(config)
        return settings.get("tokenizer_class") in BYTE_TOKENIZERS or bool(settings.get("auto_map"))
    return False


def account_for(model: Model, checkpoint: Checkpoint, job: Job, ledger: Ledger) -> None:
    """Says which tokenizer was taken, and refuses one that does not fit or that may not be the one meant."""
    taken, *others = checkpoint.tokenizers
    others = [other for other in others if other.folder.url != taken.folder.url]
    if taken.option == "--tokenizer":
        if not any(other.folder.url == taken.folder.url and not other.option for other in checkpoint.tokenizers):
            _require_room(model, taken, job, ledger)
            _require_own_class(model, taken, job, ledger)
    elif not taken.option:
        for other in [other for other in others if other.option]:
            _require_clear_template(taken, other, checkpoint, job, ledger)
    if others:
        whose = f"that of {taken.option}" if taken.option else "the source's own"
        way = "" if job.tokenizer else " --tokenizer DIR chooses another."
        ledger.notes.append(
            f"The tokenizer is {whose}, with any chat template, from {taken.folder.url}. No file of the one in "
            f"{' or '.join(dict.fromkeys(other.folder.url for other in others))} is mixed in.{way}"
        )


def _require_room(model: Model, tokenizer: Tokenizer, job: Job, ledger: Ledger) -> None:
    config = model.config or {}
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    rows = model.arch.vocab if model.architecture else text.get("vocab_size")
    found = count(tokenizer)
    if type(rows) is int and found.tokens > rows:
        more = found.tokens - rows + ((job.extra_vocab or 0) if model.tensors else 0)
        has_padding = model.native is not None and model.vocab_rows >= found.tokens
        as_they_are = (
            f" The rows after those are padding. If the run trained them with this tokenizer, or they may stay "
            f"untrained, give --set vocab_size={found.tokens}."
        )
        ledger.refuse(
            f"--tokenizer {job.tokenizer} has {found.tokens:,} tokens, and the embedding has rows for {rows:,}. "
            f"Give the model's own tokenizer, or make room: --extra-vocab {more} does so on the way to Megatron, "
            f"and `resize_token_embeddings()` in transformers.{as_they_are if has_padding else ''}"
        )
    elif type(rows) is not int or not found.is_exact:
        ledger.notes.append("Whether the embedding has a row for each token of --tokenizer could not be checked.")


def _require_own_class(model: Model, tokenizer: Tokenizer, job: Job, ledger: Ledger) -> None:
    """Refuses a tokenizer that takes its class, and with it its special tokens, from the config of another model."""
    files, beside = tokenizer.files, tokenizer.folder.files
    settings = read_json(files[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in files else {}
    if settings.get("tokenizer_class") or settings.get("auto_map") or CONFIG not in beside:
        return
    theirs = read_json(beside[CONFIG])
    if model.config:
        fits = model.config.get("model_type") == theirs.get("model_type")
    else:
        family = family_choice.of_config(theirs, job)
        fits = bool(family and model.architecture and not family.dialect.cannot_express(model.arch))
    if not fits:
        ledger.refuse(
            f"--tokenizer {job.tokenizer} names no tokenizer_class, so beside this model it would load as another "
            "tokenizer. Load it with AutoTokenizer, call `save_pretrained()`, and give that folder."
        )


def _require_clear_template(own: Tokenizer, other: Tokenizer, checkpoint: Checkpoint, job: Job, ledger: Ledger) -> None:
    """Refuses a chat template of --hf-config that may have been given in order to replace the source's.

    That is so if the source needs no --hf-config, or if the template is all that it has of a tokenizer.
    """
    is_described = checkpoint.format == "hf" and CONFIG in checkpoint.folders[0].files
    is_whole = _is_whole(other)
    if (is_whole and not is_described) or not (given := _templates(other)) or given == _templates(own):
        return
    source = job.source if job.source.startswith("hf://") else own.folder.url
    folder = str(job.hf_config) if other.folder.url.startswith("hf://") else other.folder.url
    ledger.refuse(
        "--hf-config has another chat template than the source, and the files of two tokenizers are never mixed. "
        f"For the source's, give --tokenizer {shlex.quote(source)}. For the other, "
        f"{'' if is_whole else 'save a whole tokenizer with it, and '}give --tokenizer {shlex.quote(folder)}."
    )


def _templates(tokenizer: Tokenizer) -> dict[str, object]:
    """The chat templates by name. As in transformers, files come before the tokenizer's config."""
    files = tokenizer.files
    found: dict[str, object] = {}
    for path, file in files.items():
        if path == "chat_template.jinja" or path.startswith(f"{TEMPLATES}/"):
            found[path.partition("/")[2] or "default"] = file.read().decode(errors="replace").strip()
    for name in TOKENIZER_CONFIG, "chat_template.json":
        if not found and name in files and (stated := read_json(files[name]).get("chat_template")):
            found = {"default": stated.strip() if isinstance(stated, str) else stated}
    return found


def _has_vocabulary(tokenizer: Tokenizer) -> bool:
    return any(map(is_vocabulary, tokenizer.files))


def _is_whole(tokenizer: Tokenizer) -> bool:
    files = tokenizer.files
    if files.keys() == {FAST_TOKENIZER}:  # Megatron saves its TikTokenizer's list under this name too
        return not files[FAST_TOKENIZER].read(0, 64).lstrip().startswith(b"[")
    return _has_vocabulary(tokenizer) or (TOKENIZER_CONFIG in files and needs_no_vocabulary(files[TOKENIZER_CONFIG]))


def _are_equal(files: Mapping[str, File], others: Mapping[str, File]) -> bool:
    pairs = [(file, others[name]) for name, file in files.items()]
    step = 4 << 20
    return all(a.size == b.size for a, b in pairs) and all(
        a.read(at, at + step) == b.read(at, at + step) for a, b in pairs for at in range(0, a.size, step)
    )
