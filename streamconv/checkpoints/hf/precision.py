"""Which tensors --dtype leaves as they are, by their Hugging Face names."""

import re
from fnmatch import fnmatchcase

from msgspec.structs import replace

from streamconv.checkpoints.hf import family_choice
from streamconv.families.fp32_modules import kept_in_fp32
from streamconv.job import Job
from streamconv.model.family import Family
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.roles import Role
from streamconv.tensors import DType

# What is cast or kept as one: the roles of one stored tensor, or a carried tensor. Experts have a name each.
Named = list[tuple[tuple[Role | str, ...], list[str]]]


def with_kept_tensors(model: Model, dtype: DType, job: Job, ledger: Ledger, is_for_transformers: bool) -> Model:
    """Marks as precise the tensors that --keep-dtype names, and those that transformers would load in fp32."""
    if not (job.keep_dtype or is_for_transformers):
        return model
    config, named = model.config, Named([((name,), [name]) for name in model.carried])
    if model.tensors:
        family = family_choice.of_model(model, job, ledger)
        config = {"model_type": family.model_type}
        named += _by_role(model, family)
    kept: set[Role | str] = set()
    if is_for_transformers and (texts := kept_in_fp32(config, dtype)):
        marks = re.compile("|".join(map(re.escape, texts)))
        kept = {key for keys, names in named if marks.search(names[0]) for key in keys}
    for glob in job.keep_dtype:
        kept |= _matching(glob, named, ledger)
    return replace(model, precise=model.precise | kept)


def _by_role(model: Model, family: Family) -> Named:
    stored_tensors = family.stored_tensors(model.arch, family.base)
    named: Named = [(stored.roles, stored.names()) for stored in stored_tensors]
    return named + [((role,), [name]) for name, role in family.repeated(model.arch, family.base).items()]


def _matching(glob: str, named: Named, ledger: Ledger) -> set[Role | str]:
    found: set[Role | str] = set()
    for keys, names in named:
        matches = [name for name in names if fnmatchcase(name, glob)]
        if 0 < len(matches) < len(names):
            ledger.refuse(f"--keep-dtype {glob} names {matches[0]}, and not that of every expert. Name all or none.")
        if matches:
            found.update(keys)
    if not found and not ledger.inventory.is_incomplete:
        example = f", such as {named[0][1][0]}" if named else ""
        ledger.refuse(f"--keep-dtype {glob} matches no tensor. It takes their Hugging Face names{example}.")
    return found
