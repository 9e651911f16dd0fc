"""A job from its source to its result: found done, rehearsed, or planned and carried out."""

import time
from contextlib import suppress

from msgspec.structs import asdict, replace

from streamconv.checkpoints.locating import Checkpoint, locate
from streamconv.errors import (
    FailedError,
    RefusedError,
    SourceChangedError,
    StreamconvError,
    UnfinishedError,
    storage_errors,
)
from streamconv.execution.driver import Progress
from streamconv.job import Job
from streamconv.planning import planner
from streamconv.publishing import metrics
from streamconv.publishing import run as running
from streamconv.publishing.destination import Destination
from streamconv.results import Result, Summary


def run_job(job: Job, progress: Progress | None) -> Result:
    began, result = time.monotonic(), None
    if job.metrics_file:
        with storage_errors(RefusedError):
            metrics.require_safe(job)
    try:
        result = _convert_pinned(job, progress)
        result = replace(result, seconds=time.monotonic() - began, last_success=time.time())
        return result
    finally:
        if job.metrics_file and not job.dry_run:
            with storage_errors(FailedError) if result else suppress(OSError):  # the run's own error matters more
                metrics.write(job, time.monotonic() - began, asdict(result) if result else None)


def _convert_pinned(job: Job, progress: Progress | None) -> Result:
    """A live trainer may delete the iteration that its tracker named a moment ago. Then the next is tried, once."""
    with storage_errors(RefusedError):
        planner.target_of(job)
        checkpoint = locate(job)
    try:
        return _convert(job, checkpoint, progress)
    except (SourceChangedError, RefusedError):
        newer = checkpoint
        if checkpoint.iteration is not None:
            with suppress(StreamconvError, OSError):
                newer = locate(job)
        if newer.iteration == checkpoint.iteration:
            raise
    return _convert(job, newer, progress)


def _convert(job: Job, checkpoint: Checkpoint, progress: Progress | None) -> Result:
    with storage_errors(RefusedError):
        destination, wanted = Destination(job), planner.outline(job, checkpoint)
        try:
            output = destination.survey(wanted)
        except RefusedError as error:
            planner.make_plan(job, checkpoint, error.problems)  # refuses, with whatever else is wrong
            raise
        if output.is_whole and output.is_of(wanted):
            if not job.dry_run:
                is_unchecked = job.check_finite and output.manifest and not output.manifest.checked_finite
                if job.verify or is_unchecked:
                    plan = planner.make_plan(job, checkpoint).plan if is_unchecked else None
                    running.check_again(destination, output, plan, progress)
                running.tidy(destination, wanted)
            return Result(status="up-to-date", output=output.url, source_changed=False, iteration=checkpoint.iteration)
        planned = planner.make_plan(job, checkpoint)
        summary = Summary.of(job, checkpoint, planned)
        result = Result(
            status="rehearsed", output=output.url, source_changed=True, iteration=checkpoint.iteration, summary=summary
        )
        if job.dry_run:
            running.rehearse(destination, planned.plan)
            return result
    plan, advice, wanted = planned.plan, planned.written.advice, replace(wanted, dropped=planned.dropped)
    del planned  # with many tensors, the source's Model takes as much memory as the Plan
    with storage_errors(UnfinishedError):
        url, work = running.carry_out(destination, wanted, plan, progress)
    return replace(result, status="converted", output=url, advice=advice.replace("{DST}", url), **asdict(work))
