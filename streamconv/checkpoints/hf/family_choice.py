"""Which family a config, or an architecture without one, belongs to."""

import os
import runpy
from typing import Any

from streamconv.errors import RefusedError
from streamconv.families import FAMILIES
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.family import Family
from streamconv.model.settings import describe


def known(job: Job) -> dict[str, Family]:
    """A family file is the user's own code, and runs on the driver alone."""
    if not job.family:
        return FAMILIES
    try:
        defined = runpy.run_path(os.path.expanduser(job.family)).values()
    except Exception as error:
        raise RefusedError(f"--family {job.family} cannot be loaded ({type(error).__name__}: {error}).") from None
    own = {f.model_type: f for f in defined if isinstance(f, Family) and f is not FAMILIES.get(f.model_type)}
    if not own:
        raise RefusedError(f"--family {job.family} defines no Family. See docs/adding-a-family.md.")
    for family in own.values():
        if unknown := family.settings.keys() - set(Architecture.__struct_fields__):
            raise RefusedError(f"--family {job.family} has settings for {sorted(unknown)}, which are no fields.")
    return FAMILIES | own


def of_config(config: dict[str, Any] | None, job: Job) -> Family | None:
    return known(job).get(str(config.get("model_type"))) if config else None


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


def of_architecture(arch: Architecture, job: Job) -> Family:
    """A variant that fits only by leaving out what sets it apart (Mistral without a window) gives way to its parent."""
    families = {name: f for name, f in known(job).items() if ("experts" in f.settings) == bool(arch.expert_layers)}
    lost = {name: family.dialect.cannot_express(arch) for name, family in families.items()}
    fitting = [name for name, fields in lost.items() if not fields]
    if job.hf_class:
        fitting = [name for name in fitting if families[name].class_named(job.hf_class)] or fitting
    fitting = [name for name in fitting if not set(families[name].ancestors) & set(fitting)]
    if len(fitting) == 1:
        return families[fitting[0]]
    if fitting:
        classes = " or ".join(families[name].architecture for name in fitting)
        raise RefusedError(
            f"The source does not say its model_type, and {' and '.join(fitting)} both fit. "
            f"Give --hf-config with the model's folder, or --hf-class {classes}."
        )
    nearest = min(lost, key=lambda name: len(lost[name]))
    fields = "; ".join(f"{field} ({describe(arch, field)})" for field in lost[nearest])
    raise RefusedError(
        f"No Hugging Face family fits this model. The nearest, {nearest}, cannot express its {fields}. "
        "Give --family FILE: see docs/adding-a-family.md."
    )
