"""From a `.mdl` file and its YAML to a Model."""

from typing import Any

from msgspec import Struct

from streamconv.checkpoints import companions
from streamconv.checkpoints.cerebras.mapping import CARRIED, CEREBRAS, FIRST_RELEASE, SECTION, implied, stored_tensors
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import configs, shards
from streamconv.checkpoints.hf.overrides import overridden
from streamconv.containers.documents import read_yaml
from streamconv.errors import RefusedError, some
from streamconv.families.mpt import MPT
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, stand_ins
from streamconv.model.settings import flattened
from streamconv.model.ways_on import keys_between, require_expressible
from streamconv.operations.cast import cast
from streamconv.storage import File
from streamconv.tensors import Tensor

OLDER_NAMES = ("relative_pe_helper.slopes", "embedding_layer.position_embeddings.weight")


class Params(Struct, frozen=True):
    """The source's whole YAML, which is kept when converting to another Cerebras release."""

    document: dict[str, Any]


def read(checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    file = _only_file(
        checkpoint, (".yaml", ".yml"), "Give --source-config FILE with the YAML that it was trained with."
    )
    document = read_yaml(file)
    if not isinstance(params := document.get(SECTION), dict):
        raise RefusedError(f"{file.url} has no `{SECTION}:` section. Give the params file of releases 2.0 to 2.2.")
    if not isinstance(document.get("runconfig") or {}, dict):
        raise RefusedError(f"`runconfig:` in {file.url} holds no keys and values. Fix it, or take it out.")
    try:
        reading = CEREBRAS.account_for(params, file.name, ledger.ignored)
        arch, config = _with_config(reading.architecture, params, checkpoint, job, needs, ledger)
    except RefusedError as error:
        if needs.tensors != "shown":
            raise
        ledger.problems += error.problems
        return Model(format=checkpoint.format, carried=_tensors(checkpoint, ledger))
    is_translated = needs.tensors != "shown" and not needs.target.startswith("cerebras")
    unknown = configs.account_for_run(reading.unknown, CONFIG in checkpoint.beside, is_translated, "", ledger)
    release = checkpoint.format
    if job.config_only:
        tensors = stand_ins(arch)
    else:
        inventory = ledger.inventory
        found = _tensors(checkpoint, ledger)
        inventory.enter(found, lambda name: name.removeprefix(f"{SECTION}."))  # a trainer wraps the model once more
        release = FIRST_RELEASE if any(name in inventory.stored_names for name in OLDER_NAMES) else release
        tensors = {stored.role: inventory.take(stored.name(), stored.shape) for stored in stored_tensors(arch, release)}
        for name, (expected, meaning) in implied(arch, tensors, release).items():
            if name in inventory.unclaimed:
                problem = f"{name} is not {meaning}, and MPT has no place for it. To lose it, give --drop '*{name}'."
                inventory.take_copy(name, cast(expected, inventory.unclaimed[name].dtype), problem)
        inventory.close(f"the model in {file.name}")
    return Model(
        format=release,
        architecture=arch,
        tensors=tensors,
        config=config,
        unknown=unknown,
        dialect=CEREBRAS if config is None else MPT.dialect,
        files=companions.travelling(checkpoint),
        native=Params(document | {SECTION: overridden(params, keys_between(CEREBRAS, reading.architecture, arch))}),
    )


def _only_file(checkpoint: Checkpoint, endings: tuple[str, ...], fix: str) -> File:
    names = [name for name in checkpoint.files if name.endswith(endings)]
    names = [checkpoint.named] if checkpoint.named in names else names
    if len(names) != 1:
        raise RefusedError(f"{checkpoint.url} has {some(names) or f'no {endings[0]} file'}. {fix}")
    return checkpoint.files[names[0]]


def _tensors(checkpoint: Checkpoint, ledger: Ledger) -> dict[str, Tensor]:
    file = _only_file(checkpoint, (".mdl",), "Give the path of the one to convert as SRC.")
    if file.read(0, 2) == b"PK":  # the vendor's loader takes a plain torch.save too
        return shards.state_dict(file, ledger)
    from streamconv.containers import hdf5

    tensors, others = hdf5.index(file, SECTION)
    if others:
        ledger.notes.append(f"Left behind beside the weights in {file.name}: {some(others)}.")
    return tensors


def _with_config(
    arch: Architecture, params: dict[str, Any], checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger
) -> tuple[Architecture, dict[str, Any] | None]:
    """The architecture after --set, and its config: the one beside the weights, or else one made from the YAML."""
    config = companions.read_config(checkpoint)
    if config is None:
        if needs.tensors == "by name" or job.set:
            require_expressible(arch, CEREBRAS, MPT.dialect, "MPT")
        elif MPT.dialect.cannot_express(arch):
            return arch, None
        config = MPT.config(arch) | {key: params[key] for key in CARRIED if isinstance(params.get(key), float)}
    config = configs.with_set(config, job, ledger) or {}
    arch = configs.settled(arch, MPT, job)
    is_translated = needs.tensors == "by name"
    alone = configs.accounted(config, MPT, ledger, is_translated).architecture
    # What the config leaves to a default is as the YAML says.
    given = flattened(config)
    omitted = {key: value for key, value in keys_between(MPT.dialect, alone, arch).items() if key not in given}
    config = overridden(config, {key: value for key, value in omitted.items() if value is not None})
    by_config = MPT.dialect.account_for(config, CONFIG, ledger.ignored).architecture
    ledger.problems += configs.disagreements(arch, CEREBRAS, "the YAML", by_config, MPT)
    if job.set:
        require_expressible(arch, MPT.dialect, CEREBRAS, "The Cerebras YAML")
    return arch, config
