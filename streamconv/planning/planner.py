"""Reads the source's headers as a Model, changes it as the job asks, and lays it out in the target format."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamconv.checkpoints.catalogue import FORMATS
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.format import Format, Needs, Written
from streamconv.checkpoints.hf.family_checks import naming_mistakes
from streamconv.checkpoints.side_files.account import FileAccount, Left
from streamconv.checkpoints.tokens import with_tokenizer
from streamconv.errors import RefusedError, some
from streamconv.families import FAMILIES
from streamconv.job import LAYOUT, OPTIONS, Job, flag, suggestion
from streamconv.manifest import Manifest
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.plans import Plan
from streamconv.storage import File
from streamconv.tensors import DType
from streamconv.transforms.check_finite import checked_finite
from streamconv.transforms.dtype import in_dtype
from streamconv.transforms.vocabulary import with_extra_tokens
from streamconv.version import __version__

TARGETS = {name: format for name, format in FORMATS.items() if format.writer}
FOR_SOME_TARGETS = [name for name, option in OPTIONS.items() if option.group == LAYOUT] + ["hf_class", "config_only"]


class Planned(Struct, frozen=True):
    plan: Plan
    source: Model
    written: Written
    dropped: dict[str, str]
    notes: tuple[str, ...]
    left: Left


def target_of(job: Job) -> Format:
    if not job.to:
        raise RefusedError(f"The job has no target format. Give --to with one of {', '.join(TARGETS)}.")
    if job.to not in TARGETS:
        raise RefusedError(f"--to {job.to} is not a format that streamconv writes. {suggestion(job.to, TARGETS)}")
    return TARGETS[job.to]


def outline(job: Job, checkpoint: Checkpoint) -> Manifest:
    """The manifest as far as it is known without planning, which is enough to tell that a job is done already."""
    sources = checkpoint.identity
    if isinstance(job.family, str) and (path := Path(job.family).expanduser()).is_file():
        from streamconv.checkpoints.hf.family_files import code_of

        # Ray unpacks a job's files anew each time, so their paths and times are useless.
        sources += tuple(File(name, len(code), f"{crc32(code):08x}") for name, code in code_of(path).items())
    return Manifest(
        streamconv_version=__version__,
        job=job.content,
        source=(job.source if "://" in job.source else f"{checkpoint.url}/{checkpoint.named}").rstrip("/"),
        source_files=sources,
        iteration=checkpoint.iteration,
        dropped={},
        checked_finite=job.check_finite,
        entry="",
        files=(),
    )


def read(job: Job, checkpoint: Checkpoint, needs: Needs, ledger: Ledger) -> Model:
    """Reads the checkpoint as a Model. A reader learns of the target only what it `needs`."""
    ledger.notes += checkpoint.notes
    if job.dtype or needs.tensors == "shown":
        ledger.inventory.common_dtype = DType.named(job.dtype or "fp32")
    with ledger.gathering(), naming_mistakes(job):
        model = FORMATS[checkpoint.format].read(checkpoint, replace(job, to=""), needs, ledger)
        if checkpoint.verl_settings and not ledger.problems:
            from streamconv.checkpoints.megatron import verl_settings

            with ledger.gathering():
                verl_settings.require_agreement(checkpoint.verl_settings, model, job, ledger)
        return model
    ledger.stop_if_refused()
    raise AssertionError("a refusal has a problem")


def make_plan(job: Job, checkpoint: Checkpoint, problems: tuple[str, ...] = ()) -> Planned:
    """Plans the job from headers alone, or refuses it with every problem found.

    `problems` are those found elsewhere, to be reported with the rest.
    """
    target, ledger = target_of(job), Ledger(job.drop, job.ignore_setting)
    ledger.problems += [*problems, *_inapplicable_options(job, target)]
    files = FileAccount(checkpoint, job, ledger)
    source = read(job, checkpoint, target.needs, ledger)
    if not checkpoint.is_run:
        source = replace(source, iteration=checkpoint.iteration)
    with ledger.gathering(), naming_mistakes(job):
        _require_offered(source, target)
        model = files.with_files(_transformed(source, job, ledger), target.name == checkpoint.format == "hf")
        written = target.write(with_tokenizer(model, checkpoint, job, target.needs, ledger), job, ledger)
        left = files.close([file.path for file in written.files])
    ledger.stop_if_refused()
    inventory = ledger.inventory
    plan = Plan(tuple(written.files), () if job.config_only else tuple(inventory.checks), written.entry)
    unplaced = inventory.entered - inventory.dropped.keys() - {view.origin for view in plan.stored_views()}
    if unplaced and not job.config_only:
        raise RefusedError(f"{job.to} has no place for {some(sorted(unplaced))}. Name them with --drop to go on.")
    return Planned(plan, source, written, inventory.dropped, ledger.all_notes(), left)


def _inapplicable_options(job: Job, target: Format) -> list[str]:
    problems = []
    for name in (name for name in job.content if name in FOR_SOME_TARGETS and name not in target.options):
        fix = f"It is for {', '.join(other for other, format in TARGETS.items() if name in format.options)}."
        if target.name == "hf" and name in ("tp", "pp", "ep"):
            fix = "Leave it out: serving engines such as vLLM split an hf checkpoint as they load it."
        problems.append(f"{flag(name)} means nothing for --to {target.name}. {fix}")
    if job.keep_dtype and not job.dtype:
        problems.append("--keep-dtype means nothing without --dtype: each tensor keeps its own. Leave it out.")
    return problems


def _require_offered(model: Model, target: Format) -> None:
    """Refuses a pair of family and format that has not been proved."""
    kind = str((model.config or {}).get("model_type"))
    is_same_kind = FORMATS[model.format].reader == target.reader
    is_open = target.takes_others and bool(model.tensors) and kind not in FAMILIES
    if not (is_open or is_same_kind or target.takes(kind)):
        what = f"the family {kind:.80}" if model.config else "a model without a config (--hf-config gives one)"
        kin = [name for name, other in TARGETS.items() if other.reader == target.reader and other.takes(kind)]
        way_on = f" Give --to {' or '.join(kin)}." if kin else ""
        text_form = FAMILIES[kind].text_form if kind in FAMILIES else None
        if text_form and target.takes(text_form.model_type) and FORMATS[model.format].reader == "hf.reading":
            drops = " ".join(f"--drop '{glob}'" for glob in FAMILIES[kind].tower_globs)
            way_on += f" For its language model alone, leave the vision tower out with {drops}."
        raise RefusedError(
            f"{target.name} is written for {', '.join(target.all_families())}, and not for {what}.{way_on}"
        )


def _transformed(model: Model, job: Job, ledger: Ledger) -> Model:
    if job.dtype:
        from streamconv.checkpoints.hf.precision import with_kept_tensors

        is_for_transformers = target_of(job).needs.tensors == "by name"
        model = with_kept_tensors(model, DType.named(job.dtype), job, ledger, is_for_transformers)
    if job.dtype or ledger.problems:  # after a problem, stand-ins of any dtype are among the tensors
        model = in_dtype(model, DType.named(job.dtype or "fp32"))
    if job.extra_vocab and model.tensors:
        model = with_extra_tokens(model, job.extra_vocab, ledger)
    return checked_finite(model) if job.check_finite else model
