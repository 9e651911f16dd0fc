"""From a Model to safetensors shards, their index and a config."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.format import Written
from streamconv.checkpoints.hf import family_checks, family_choice
from streamconv.containers import safetensors
from streamconv.containers.documents import json_bytes
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.classifiers import scored_by_config
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, with_dtype
from streamconv.model.rules import state_dict
from streamconv.plans import OutputFile
from streamconv.tensors import Tensor
from streamconv.transforms.positions import with_position_padding
from streamconv.transforms.vocabulary import with_vocab_rows

MAX_SHARD_SIZE = 5 * 10**9
# A file takes one writer at a time. So by default, what is over a gigabyte is cut into even shards, at least four.
LARGEST_SINGLE_FILE, FEWEST_SHARDS = 10**9, 4
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    config: dict[str, Any] | None
    if not model.tensors:
        if job.hf_class and not _is_classifier_named(model.config, job.hf_class):
            raise RefusedError(
                "--hf-class means nothing here: the tensors of this source keep their names. Leave it out."
            )
        tensors, config = model.carried, model.config
    else:
        tensors, config = named(model, job, ledger)
        config = config if job.config_only else with_dtype(config, model.dtype)
    shards = [] if job.config_only else shard_files(tensors, job.max_shard_size, model.metadata, model.files)
    if config is None and job.config_only:
        raise RefusedError(f"--config-only needs a {CONFIG}, and the source has none. Give --hf-config.")
    if config is None:
        ledger.notes.append(f"The source has no {CONFIG}, so the output has none. --hf-config adds one.")
    if not companions.has_tokenizer(model) and not job.config_only:
        ledger.notes.append("The source has no tokenizer, so the output has none. --tokenizer adds one.")
    files = [*shards, *companions.output_files(model, config)]
    entry = CONFIG if config is not None else shards[-1].path
    return Written(files, entry, {"shards": sum(file.path != INDEX for file in shards)})


def _is_classifier_named(config: dict[str, Any] | None, name: str) -> bool:
    """Whether the config is that of this classifier, as the reader makes it where the tensors allow."""
    return config is not None and bool(scored_by_config(config)) and config["architectures"][0].lower() == name.lower()


def shard_files(
    tensors: dict[str, Tensor], limit: int | None, metadata: Mapping[str, str] | None = None, beside: Iterable[str] = ()
) -> list[OutputFile]:
    """The shards, and then their index if one is needed. A tensor above the limit has a shard to itself.

    `beside` are the paths of the files that are copied with them.
    """
    total = sum(tensor.nbytes for tensor in tensors.values())
    enough = total / FEWEST_SHARDS if limit is None and total > LARGEST_SINGLE_FILE else math.inf
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and (size >= enough or size + tensor.nbytes > (limit or MAX_SHARD_SIZE)):
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    paths = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    if len(shards) == 1:
        paths = [SINGLE]
    files = [OutputFile(path, safetensors.lay_out(shard, metadata)) for path, shard in zip(paths, shards, strict=True)]
    # Without an index, vLLM loads every safetensors file of the folder, and so a copied one too.
    if len(shards) == 1 and not any(path.endswith(".safetensors") and "/" not in path for path in beside):
        return files
    index = {
        "metadata": {"total_size": total},
        "weight_map": {name: path for path, shard in zip(paths, shards, strict=True) for name in shard},
    }
    return [*files, OutputFile.of(INDEX, json_bytes(index))]


def named(model: Model, job: Job, ledger: Ledger) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a model that goes by role, under their Hugging Face names, and its config."""
    if model.config is None:
        family = family_choice.of_model(model, job, ledger)
        config = family.config(model.arch) | model.token_ids
    else:
        family, config = family_choice.required(model.config, job), model.config
    family_checks.require_known_roles(family, model.arch)
    usual = family.class_for(model.arch)
    fitting = [usual, family.headless] if family.headless and usual == family.architecture else [usual]
    chosen = family.class_named(job.hf_class or usual)
    if chosen not in fitting:
        raise RefusedError(f"--hf-class {job.hf_class} does not fit this model. Choose {' or '.join(fitting)}.")
    if caveat := family.caveat(model.arch):
        ledger.notes.append(caveat)
    is_headless = chosen == family.headless
    if is_headless and not model.arch.tied:
        raise RefusedError(f"{job.hf_class} has no place for this model's own head. Choose {family.architecture}.")
    base = "" if is_headless else family.base
    model = with_vocab_rows(model, model.arch.vocab, ledger)
    padding = family.settings.get("position_padding", 0)
    model = with_position_padding(model, padding if isinstance(padding, int) else 0, ledger)
    unstored = family.unstored(model.arch)
    kept = [stored for stored in family.stored_tensors(model.arch, base) if stored.role not in unstored]
    tensors = state_dict(kept, model.tensors)
    for role in unstored:
        if model.format != "hf":  # where a role that fills one is itself kept
            ledger.inventory.leave_part(model.tensors[role], "only what the model does not compute with")
    tensors |= {name: model.tensors[role] for name, role in family.prediction_copies(model.arch, base).items()}
    listed = config.get("architectures")
    is_named = isinstance(listed, list) and [family.class_named(name) for name in listed] == [chosen]
    return tensors | model.carried, config if is_named else config | {"architectures": [chosen]}
