"""The verbs, for Python. Options have the names of the flags, with underscores."""

import os
from typing import Any

from msgspec.structs import replace

from streamconv.checkpoints.catalogue import FORMATS, locate
from streamconv.checkpoints.format import SHOWN, Format
from streamconv.conversion import run_job
from streamconv.errors import FailedError, RefusedError, system_errors
from streamconv.execution.driver import Progress, differences
from streamconv.execution.opening import open_engine
from streamconv.job import Job, flag, read_job_file, with_overrides
from streamconv.model.ledger import Ledger
from streamconv.planning import planner
from streamconv.publishing import verification
from streamconv.results import Diff, Difference, Inspection, Result, Summary, Verification

Location = str | os.PathLike[str]
LOGITS_ATOL = 1e-3


def convert(source: Location, destination: Location, *, progress: Progress | None = None, **options: Any) -> Result:
    """Converts or reshards the checkpoint at `source`, and publishes it at `destination`.

    `progress` is called with the bytes done and the bytes in all.
    """
    return run_job(Job.parse({"source": source, "destination": destination, **options}), progress)


def run(job_file: Location, *, progress: Progress | None = None, **options: Any) -> Result:
    """Runs the conversion that a YAML job file describes. `options` override the file's."""
    return run_job(with_overrides(read_job_file(job_file), options), progress)


def plan(source: Location, *, tensors: bool = False, **options: Any) -> Summary:
    """Returns what a conversion would write. It reads headers only."""
    job = Job.parse({"source": source, **options})
    with system_errors(RefusedError):
        checkpoint = locate(job)
        return Summary.of(job, checkpoint, planner.make_plan(job, checkpoint), tensors)


def inspect(source: Location, *, tensors: bool = False, **options: Any) -> Inspection:
    job = Job.parse({"source": source, **options})
    ledger = Ledger(ignore_setting=job.ignore_setting)
    with system_errors(RefusedError):
        checkpoint = locate(job)
        model = planner.read(job, checkpoint, SHOWN, ledger)
    return Inspection.of(checkpoint, model, (*ledger.all_notes(), *dict.fromkeys(ledger.problems)), tensors)


def formats() -> tuple[Format, ...]:
    return tuple(replace(format, families=format.all_families()) for format in FORMATS.values())


def verify(
    destination: Location,
    *,
    source: Location | None = None,
    logits: Location | None = None,
    atol: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Verification:
    """Checks an output against its manifest, and optionally against its source or a reference's logits.

    Damage is a result, not an error: look at `ok`.
    """
    running_options = Job.parse({"source": destination, **options})
    _require_tolerance(atol)
    if atol is not None and not logits:
        raise RefusedError("--atol means nothing without --logits: bytes must match exactly. Leave it out.")
    if running_options.content and not source:
        raise RefusedError(f"{flag(next(iter(running_options.content)))} means nothing without --source. Leave it out.")
    with system_errors(RefusedError):
        url, manifest = verification.published(running_options.source)
        files = verification.stored_files(url, manifest.files)
        derived = None
        if source:
            if "family" in manifest.job and not running_options.family:  # a manifest must not choose code to run
                raise RefusedError(f"{url} was written with a family of the user's own. Give that file with --family.")
            job = Job.parse({"iteration": manifest.iteration} | manifest.job | options | {"source": source})
            derived = planner.make_plan(job, locate(job)).plan
    with system_errors(FailedError), open_engine(running_options) as engine:
        problems = verification.stored_problems(engine, manifest.files, files, progress)
        notes: list[str] = []
        if derived:
            found, notes = verification.source_problems(manifest, verification.derive(engine, derived, progress))
            problems += found
    gap = None
    if logits and not problems:
        from streamconv.logits import compare_logits

        gap, problems = compare_logits(url, os.fspath(logits), LOGITS_ATOL if atol is None else atol)
    return Verification(
        output=url,
        ok=not problems,
        problems=tuple(problems),
        files=len(manifest.files),
        size=sum(file.size for file in manifest.files),
        against_source=derived is not None,
        largest_logit_difference=gap,
        notes=tuple(notes),
    )


def diff(
    a: Location, b: Location, *, atol: float | None = None, progress: Progress | None = None, **options: Any
) -> Diff:
    """Compares the weights, settings and training state of two checkpoints, in any formats.

    Without `atol`, tensors must have the same dtype and the same bits.
    """
    from streamconv.planning import comparison

    _require_tolerance(atol)
    jobs = [Job.parse({"source": source, **options}) for source in (a, b)]
    with system_errors(RefusedError):
        both = comparison.compare(*jobs)
    with system_errors(FailedError), open_engine(jobs[0]) as engine:
        gaps = differences(engine, both.plan, progress)
    found = [Difference(name, None, detail) for name, detail in both.mismatches.items()]
    for index, gap in sorted(gaps.items()):
        left, right, name = (check := both.plan.checks[index]).left.dtype, check.right.dtype, check.problem
        if atol is None or gap > atol or index >= len(both.names):
            found.append(Difference(name, gap, "" if left is right else f"{left} against {right}"))
    return Diff(
        same=not found and not both.settings,
        compared=len(both.names),
        tensors=tuple(found),
        settings=both.settings,
        notes=both.notes,
    )


def _require_tolerance(atol: float | None) -> None:
    if atol is not None and not atol >= 0:
        raise RefusedError(f"--atol cannot be {atol}. Give zero or a positive number.")
