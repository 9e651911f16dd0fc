"""From tensors under Hugging Face names to a Model: by role, or as they are named."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import configs, copying, family_choice, naming, quantised, shards
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.classifiers import scored_by, scored_by_config
from streamconv.model.family import Family
from streamconv.model.inventory import Inventory
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, stand_ins
from streamconv.model.settings import Config, Reading
from streamconv.tensors import Tensor

WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
PEFT, LORA = "base_model.model.", ".lora_"


def read(checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    tensors: dict[str, Tensor] = {}
    if not job.config_only:
        with ledger.gathering():
            tensors = shards.index(checkpoint, ledger)
    return interpret(tensors, checkpoint, job, needs, ledger)


def interpret(tensors: dict[str, Tensor], checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    inventory, needs_roles = ledger.inventory, needs.tensors == "by role"
    given = companions.read_config(checkpoint)
    if job.set and given is None:
        raise RefusedError(f"--set changes a key of {CONFIG}, and the source has none. Give --hf-config.")
    config = configs.with_set(given, job, ledger)
    family = family_choice.required(config, job) if needs_roles else family_choice.of_config(config, job)
    inventory.enter(tensors, _unwrapper(tensors, family, ledger))
    _refuse_peft(family, needs, ledger)
    config = quantised.resolve(config, job, needs, ledger)
    if family and config and needs_roles:
        _refuse_unknown_classifier(config, family)
        _rename(inventory, family.renames)
    if family and config and needs_roles and _lacks_tower(family, job, ledger):
        whole = family
        config, family = configs.without_tower(config, whole, ledger)
        if family is not whole:
            _rename(inventory, {whole.base: family.base, f"{whole.head}.": f"{family.head}."})
    if config:
        scored = _for_stored_head(config, family, checkpoint, job, ledger) if family else config
        config = companions.with_label_names(scored, config, checkpoint, job, ledger)
    model = Model(format=checkpoint.format, config=config, files=companions.travelling(checkpoint))
    if family and config:
        inventory.leave_matching(family.stale, "a buffer that the model computes for itself")
    if not (family and config) or (needs.tensors == "by name" and _is_copied_unchecked(family, job, ledger)):
        return copying.unchecked(model, ledger)
    completed = family.complete_config(config, inventory.stored_names)
    reading = None if needs_roles else _matching_reading(completed, given or {}, family, job, needs, ledger)
    if not (needs_roles or reading):
        return copying.unchecked(model, ledger)
    if reading is None or needs.tensors == "shown":  # by name, the config stays with the tensors and loses no key
        reading = configs.accounted(completed, family, ledger, is_translated=needs_roles)
    arch, model = reading.architecture, replace(model, dialect=family.dialect, unknown=reading.unknown)
    if job.config_only:
        model = replace(model, architecture=arch, tensors=stand_ins(arch))
        return replace(model, tensors={}, carried=dict(model.named_tensors())) if needs.tensors == "by name" else model
    if needs.tensors == "shown":  # only now, as a model that is not understood shows its names as they are
        _rename(inventory, family.renames)
    named = naming.Naming(replace(model, architecture=arch), family, ledger)
    if needs.tensors == "by name":
        return copying.checked(named, ledger, carries_rest=not _set_takes_roles_away(given or {}, arch, family, job))
    model = named.by_role()
    if needs.tensors == "shown":  # inspect reports problems; only convert refuses
        model = replace(model, carried=inventory.take_rest())
    inventory.close(f"the {family.model_type} model in {CONFIG}")
    return model


def _refuse_peft(family: Family | None, needs: Needs, ledger: Ledger) -> None:
    """Refuses the state dict of a PEFT model. A model of no known family may have LoRA modules of its own."""
    stored = ledger.inventory.stored_names
    adapters = [name for name in ledger.inventory.unclaimed if LORA in name]
    if adapters := [stored[name] for name in adapters if family or stored[name].startswith(PEFT)]:
        alone = " For the weights without it, give --drop '*.lora_*'." if family else ""
        problem = (
            f"The source has a LoRA adapter that is not merged: {some(adapters)}. "
            f"Merge it with PEFT's `merge_and_unload()` and convert the result.{alone}"
        )
        if needs.tensors != "shown":
            raise RefusedError(problem)
        ledger.refuse(problem)


def _is_copied_unchecked(family: Family, job: Job, ledger: Ledger) -> bool:
    """Whether `hf` to `hf` leaves the tensors uncompared with the config."""
    if _lacks_tower(family, job, ledger):
        ledger.notes.append(
            f"There is no vision tower, and {CONFIG} still describes one. Load only its language model: "
            "transformers would make a tower of random weights."
        )
        return True
    inventory = ledger.inventory
    for glob in family.tower_globs:
        names = [name for name in inventory.stored_names if fnmatchcase(name, glob)]
        if names and all(map(inventory.was_dropped, names)):
            ledger.notes.append(f"{CONFIG} still describes {glob}, for which transformers would make random weights.")
    may_drop_predictions = job.drop and family.prediction_prefix  # which the config counts
    needs_check = job.set or job.config_only or may_drop_predictions
    return bool(family.renames) or (family.is_copied_unchecked and not needs_check)


def _refuse_unknown_classifier(config: dict[str, Any], family: Family) -> None:
    if scored_by_config(config) and not family.class_named(name := config["architectures"][0]):
        raise RefusedError(
            f"The source is a {name!s:.80}, and streamconv knows no such classifier of {family.model_type}. "
            "Only `--to hf` takes it."
        )


def _rename(inventory: Inventory, beginnings: Mapping[str, str]) -> None:
    """Gives each name another beginning. One that would then hide another tensor stays, and so finds no place."""
    olds = tuple(sorted(beginnings, key=len, reverse=True))
    for name in [name for name in inventory.unclaimed if name.startswith(olds)] if olds else ():
        old = next(old for old in olds if name.startswith(old))
        if (new := beginnings[old] + name.removeprefix(old)) not in inventory.unclaimed:
            inventory.rename(name, new)


def _lacks_tower(family: Family, job: Job, ledger: Ledger) -> bool:
    """Whether the source has none of its family's towers, as after --drop."""
    if not (family.tower_globs and family.text_form) or job.config_only or ledger.inventory.is_incomplete:
        return False
    return not any(fnmatchcase(name, glob) for name in ledger.inventory.unclaimed for glob in family.tower_globs)


def _for_stored_head(
    config: dict[str, Any], family: Family, checkpoint: Checkpoint, job: Job, ledger: Ledger
) -> dict[str, Any]:
    """The config, which becomes a classifier's if the tensors have scores that it does not describe."""
    inventory = _headers(checkpoint, family, job) if job.config_only and checkpoint.format == "hf" else ledger.inventory
    head = inventory.unclaimed.get(f"{family.head}.weight")
    is_value_head = head is not None and head.shape[:-1] == (1,) and config.get("vocab_size") != 1
    has_scores = any(f"{module}.weight" in inventory.unclaimed for module in family.classifiers.values())
    if not (is_value_head or (head is None and has_scores)):
        return config
    from streamconv.checkpoints.hf import value_heads

    return value_heads.as_scores(config, family, inventory, checkpoint, job, ledger)


def _headers(checkpoint: Checkpoint, family: Family, job: Job) -> Inventory:
    """The tensors that can be found, for --config-only. It needs none, so a missing or damaged file is no problem."""
    aside = Ledger(job.drop)
    with suppress(RefusedError, PermissionError):
        tensors = shards.index(checkpoint, aside)
        aside.inventory.enter(tensors, _unwrapper(tensors, family, aside))
    return aside.inventory


def _unwrapper(names: Collection[str], family: Family | None, ledger: Ledger) -> Callable[[str], str] | None:
    """The function that takes training wrappers out of a name, if any name has one.

    A model of no known family may really have a part named `module`, unless every name begins with it.
    """
    wrappers = WRAPPERS | {"module"} if family else WRAPPERS
    is_peft = family is not None and any(LORA in name for name in names)
    if is_peft:  # for a job that drops the adapter
        wrappers = wrappers | {"base_layer"}
    suspects = [name for name in names if is_peft or "module" in name or "_mod" in name]

    def without(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in wrappers)

    lead = PEFT if is_peft else "module."
    if not all(without(name).startswith(lead) for name in names):
        lead = ""

    def unwrap(name: str) -> str:
        return without(name).removeprefix(lead)

    example = next((name for name in suspects if unwrap(name) != name), None)
    if example is None:
        return None
    ledger.notes.append(f"Training wrappers are removed from the names: {example} is read as {unwrap(example)}.")
    return unwrap


def _matching_reading(
    config: Config, given: dict[str, Any], family: Family, job: Job, needs: Needs, ledger: Ledger
) -> Reading | None:
    """What the config says, if the family describes this checkpoint.

    None for another head, a quantised form or an exotic setting. Such a model is copied like one of no family, unless
    --set has brought that setting into the `given` config. A classifier is copied too, unless it is shown or the job
    changes its config.
    """
    try:
        reading = family.dialect.account_for(config, CONFIG, ledger.ignored)
    except RefusedError as error:
        if needs.tensors == "shown":
            ledger.notes += error.problems
        else:
            without_set = _problems_of(given, family)
            ledger.problems += [problem for problem in error.problems if problem not in without_set]
        return None
    classes = config.get("architectures") or [family.architecture]
    own = family.class_named(classes[0]) if isinstance(classes, list) else None
    checks_classifier = needs.tensors == "shown" or job.hf_config or job.set
    if not own or (scored_by(own) and not checks_classifier) or quantised.scheme(dict(config), ledger):
        return None
    return reading


def _problems_of(config: dict[str, Any], family: Family) -> tuple[str, ...]:
    try:
        family.dialect.read(config, CONFIG)
    except RefusedError as error:
        return error.problems
    return ()


def _set_takes_roles_away(given: dict[str, Any], arch: Architecture, family: Family, job: Job) -> bool:
    """Whether --set leaves tensors that transformers would not load, as fewer layers or a tied head do."""
    if not job.set or _problems_of(given, family):
        return False
    return bool(family.dialect.read(given, CONFIG).parameters.keys() - arch.parameters.keys())
