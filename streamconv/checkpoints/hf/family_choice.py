"""Which family a config, or an architecture without one, belongs to."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from streamconv.checkpoints.hf.family_checks import checked
from streamconv.errors import RefusedError
from streamconv.families import FAMILIES
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Kinds
from streamconv.model.family import Family
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.settings import Dialect, describe
from streamconv.model.ways_on import doing_without

# A user's own family ranks after the families of the first release, and before any that came later.
USERS_RANK = (0, 1, math.inf)


def known(job: Job) -> dict[str, Family]:
    return {**FAMILIES, **_own(job)}


def own_kinds(job: Job) -> Kinds:
    """The blocks that the user's families bring."""
    return tuple(dict.fromkeys(kind for family in _own(job).values() for kind in family.blocks))


def of_config(config: dict[str, Any] | None, job: Job) -> Family | None:
    if not config:
        return None
    model_type = str(config.get("model_type"))
    return _own(job).get(model_type) or FAMILIES.get(model_type)


def required(config: dict[str, Any] | None, job: Job) -> Family:
    if config is None:
        raise RefusedError(
            "The source has no config.json. Give --hf-config with the folder or hf:// name of its model."
        )
    if family := of_config(config, job):
        return family
    raise RefusedError(
        f"streamconv has no family for the model_type {config.get('model_type')!r:.80}. From hf or DCP, "
        "`--to hf` works without one (resharding, --dtype, --drop). Other formats need a family "
        f"({', '.join(known(job))}), or a short file of your own: see docs/adding-a-family.md."
    )


def of_model(model: Model, job: Job, ledger: Ledger) -> Family:
    """The family of a model's config, or else the one that fits it."""
    return of_config(model.config, job) or of_architecture(model.arch, model.dialect, job, ledger, model.bridge_class)


def of_architecture(
    arch: Architecture, source: Dialect | None, job: Job, ledger: Ledger, bridge_class: str = ""
) -> Family:
    """Chooses the Hugging Face family for an architecture that has no config.

    Of the families that fit, the one that shipped first wins, so adding a family never changes what a job does.

    A variant that fits only by leaving out what sets it apart (Mistral without a window) gives way to its parent.
    """
    families = {name: family for name, family in known(job).items() if _is_of_its_kind(family, arch)}
    lost = {name: family.dialect.cannot_express(arch) for name, family in families.items()}
    fitting = [families[name] for name, fields in lost.items() if not fields]
    if job.hf_class:
        fitting = [family for family in fitting if family.class_named(job.hf_class)] or fitting
    if not fitting:
        name = nearest(arch, families.values()).model_type
        fields = "; ".join(
            f"{source.label(field) if source else field} ({describe(arch, field)})" for field in lost[name]
        )
        raise RefusedError(
            f"No Hugging Face family fits this model. The nearest, {name}, cannot express its {fields}. "
            "Give --hf-config with the model's folder, or --family FILE: see docs/adding-a-family.md."
            + "".join(doing_without(source, arch, field, families[name].dialect) for field in lost[name])
        )
    oldest = [family for family in fitting if _rank(family) == min(map(_rank, fitting))]
    if _rank(oldest[0]) > USERS_RANK:
        oldest = [
            family for family in oldest if family.bridge and family.bridge.of(arch).config_class == bridge_class
        ] or oldest
    first, *others = [
        f for f in oldest if not any(other.model_type in f.ancestors for other in oldest if other is not f)
    ]
    if others:
        raise RefusedError(
            f"The source does not say its model_type, and {' and '.join(f.model_type for f in (first, *others))} fit. "
            "Give --hf-config with the model's folder, "
            f"or --hf-class {' or '.join(f.class_for(arch) for f in (first, *others))}."
        )
    newer_kin = [family for family in oldest if _rank(family) > USERS_RANK]
    for family in [f for f in fitting if f is not first and (f.model_type in _own(job) or f in newer_kin)]:
        ledger.notes.append(
            f"The source does not say its model_type, and is written as {first.model_type}. "
            f"For {family.model_type}, which fits too, give --hf-class {family.class_for(arch)}."
        )
    return first


def _is_of_its_kind(family: Family, arch: Architecture) -> bool:
    """Whether the family has models that are like this one in having experts or none, and needs no tower more."""
    if (family.tower or family.text_form) and not arch.has_tower:
        return False
    if "experts" not in family.settings:
        return not arch.has_experts
    return arch.has_experts or bool(arch.layer_letters) or bool(family.bridge and family.bridge.with_experts)


def nearest(arch: Architecture, families: Iterable[Family]) -> Family:
    """The family that lacks the fewest of the architecture's settings. One that cannot even read them comes last."""

    def distance(family: Family) -> float:
        again = family.dialect.read_back(arch)
        return math.inf if isinstance(again, str) else len(arch.differences(again))

    return min(families, key=lambda family: (distance(family), _rank(family)))


def _rank(family: Family) -> tuple[float, ...]:
    """The family's precedence, lowest first. A user's family that replaces one of the first release has that one's."""
    shipped = FAMILIES.get(family.model_type)
    since = shipped.since if shipped and shipped.since else USERS_RANK
    return since if family is shipped else min(since, USERS_RANK)


def _own(job: Job) -> dict[str, Family]:
    if not job.family:
        return {}
    if isinstance(job.family, Family):
        return checked([job.family], "The family")
    if not isinstance(job.family, str):
        raise RefusedError(f"family cannot be {job.family!r:.80}. Give a Family, or the path of a file that has one.")
    from streamconv.checkpoints.hf.family_files import families_in

    try:
        defined = families_in(Path(job.family).expanduser().absolute())
    except Exception as error:
        raise RefusedError(f"--family {job.family} cannot be loaded ({type(error).__name__}: {error}).") from None
    if not defined:
        raise RefusedError(f"--family {job.family} defines no Family. See docs/adding-a-family.md.")
    return checked(defined, f"--family {job.family}")
