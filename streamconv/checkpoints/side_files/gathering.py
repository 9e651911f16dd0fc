"""Chooses the files that travel, from the source's folders, --hf-config's and --tokenizer's."""

from contextlib import suppress

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, Tokenizer
from streamconv.checkpoints.side_files.layout_files import VERL_SETTINGS, is_of_saves
from streamconv.checkpoints.side_files.names import (
    MODULES,
    SWIFT_ARGS,
    TOKENIZER_CONFIG,
    WEIGHTS,
    companions_in,
    is_of_model,
    is_of_tokenizer,
    is_vocabulary,
)
from streamconv.errors import RefusedError, StreamconvError
from streamconv.job import Job
from streamconv.storage import File, Folder

SAVED_TOKENIZER = "tokenizer"  # the folder in an iteration


def with_side_files(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    own = [*checkpoint.described_in, *checkpoint.folders]
    if checkpoint.is_run and SAVED_TOKENIZER in checkpoint.folders[0].folders:
        own.insert(0, checkpoint.folders[0].child(SAVED_TOKENIZER))
    described, config = _described(job)
    given = _given(job)
    found = {folder.url: companions_in(folder) for folder in (*own, *described, *given)}

    def tokenizer_files(folder: Folder) -> dict[str, File]:
        return {name: file for name, file in found[folder.url].items() if is_of_tokenizer(name)}

    tokenizers = [Tokenizer(folder, tokenizer_files(folder), "--tokenizer") for folder in given]
    tokenizers += [Tokenizer(folder, tokenizer_files(folder)) for folder in own]
    tokenizers += [Tokenizer(folder, tokenizer_files(folder), "--hf-config") for folder in described]
    tokenizers = [tokenizer for tokenizer in tokenizers if tokenizer.files]
    if len(tokenizers) > 1 and not given:
        from streamconv.checkpoints.tokens import choice

        tokenizers = choice.ranked(tokenizers)

    # Of two configs or licences with one name, --hf-config's is taken, and else the one nearest to the weights.
    of_model = [*own[: -len(checkpoint.folders)], *reversed(checkpoint.folders), *described]
    beside = {name: file for folder in of_model for name, file in folder.files.items() if is_of_model(name)} | config
    beside |= tokenizers[0].files if tokenizers else {}
    consulted = tuple(file for files in found.values() for file in files.values())
    if any(name.endswith(".py") for folder in (*own, *described, *given) for name in folder.files):
        from streamconv.checkpoints.side_files import remote_code

        beside |= remote_code.named_in(beside, of_model[::-1], tokenizers[0].folder if tokenizers else None)
    consulted += _other_weights(checkpoint) + _telling(checkpoint)
    checkpoint = replace(checkpoint, beside=beside, tokenizers=tuple(tokenizers), consulted=consulted)
    checkpoint = replace(checkpoint, verl_settings=_verl_settings(checkpoint, job))
    if job.copy:
        from streamconv.checkpoints.side_files import copies

        return replace(checkpoint, copies=copies.matching(job.copy, checkpoint))
    return checkpoint


def _telling(checkpoint: Checkpoint) -> tuple[File, ...]:
    """The files that do not travel, and still say what the model is. A run has its own args, and reads no others."""
    names = (MODULES,) if checkpoint.is_run else (MODULES, SWIFT_ARGS)
    return tuple(folder.files[name] for folder in checkpoint.folders for name in names if name in folder.files)


def _verl_settings(checkpoint: Checkpoint, job: Job) -> File | None:
    """The settings in the folder of verl's actor or critic. Its own export needs them only under another config."""
    weights = checkpoint.folders[0]
    name = weights.url.rpartition("/")[2]
    if not (name == "dist_ckpt" if checkpoint.is_run else name == "huggingface" and job.hf_config):
        return None
    with suppress(StreamconvError, PermissionError):  # a user may be let into the folder of the weights alone
        holder = weights.parent()
        return (holder.parent() if holder.url.endswith("/model") else holder).files.get(VERL_SETTINGS)
    return None


def _other_weights(checkpoint: Checkpoint) -> tuple[File, ...]:
    """The files of weights beside the source. One that appears later makes it another job, which then stops."""
    files = [file for folder in checkpoint.folders for file in folder.files.values() if file.name.endswith(WEIGHTS)]
    read = set(checkpoint.files.values())
    if checkpoint.named or not (unread := [file for file in files if file not in read and not is_of_saves(file.name)]):
        return ()
    from streamconv.checkpoints.side_files.other_weights import holds_other_weights

    return tuple(file for file in unread if holds_other_weights(file.name, checkpoint))


def _described(job: Job) -> tuple[list[Folder], dict[str, File]]:
    """The folder of --hf-config, if it is given, and its config under the name that it has in the output."""
    if not job.hf_config:
        return [], {}
    folder, name = Folder.at(job.hf_config)
    if (name or CONFIG) not in folder.files:
        raise RefusedError(f"--hf-config {job.hf_config} has no {CONFIG}. Give the folder of a Hugging Face model.")
    return [folder], {CONFIG: folder.files[name or CONFIG]}


def _given(job: Job) -> list[Folder]:
    """The folder of --tokenizer, if it is given."""
    if not job.tokenizer:
        return []
    folder, name = Folder.at(job.tokenizer)
    if name:
        raise RefusedError(f"--tokenizer {job.tokenizer} is one file, and a tokenizer travels whole. Give its folder.")
    if not any(map(is_vocabulary, folder.files)):
        from streamconv.checkpoints.tokens import choice

        if TOKENIZER_CONFIG not in folder.files or not choice.needs_no_vocabulary(folder.files[TOKENIZER_CONFIG]):
            raise RefusedError(
                f"--tokenizer {job.tokenizer} has no vocabulary, such as tokenizer.json. "
                "Give a folder that a tokenizer's `save_pretrained()` wrote."
            )
    return [folder]
