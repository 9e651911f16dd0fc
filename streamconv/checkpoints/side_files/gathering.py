"""Chooses the files that travel, from the source's folders, --hf-config's and --tokenizer's."""

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, Tokenizer
from streamconv.checkpoints.side_files.names import (
    TOKENIZER_CONFIG,
    companions_in,
    is_of_model,
    is_of_tokenizer,
    is_vocabulary,
)
from streamconv.errors import RefusedError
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

    # Of two configs or licences with one name, --hf-config's is taken, and else the one beside the run.
    of_model = [folder for folder in (*own, *described) if folder.url != checkpoint.url or folder is own[-1]]
    beside = {name: file for folder in of_model for name, file in folder.files.items() if is_of_model(name)} | config
    beside |= tokenizers[0].files if tokenizers else {}
    consulted = tuple(file for files in found.values() for file in files.values())
    if any(file.url.endswith(".py") for file in consulted):
        from streamconv.checkpoints.side_files import remote_code

        beside |= remote_code.named_in(beside, of_model[::-1], tokenizers[0].folder if tokenizers else None)
    checkpoint = replace(checkpoint, beside=beside, tokenizers=tuple(tokenizers), consulted=consulted)
    if job.copy:
        from streamconv.checkpoints.side_files import copies

        return replace(
            checkpoint, copies=copies.matching(job.copy, checkpoint, [*checkpoint.described_in, *given, *described])
        )
    return checkpoint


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
