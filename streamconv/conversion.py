"""Runs a job from its source to its result: up to date already, a dry run, or planned and carried out."""

import time
from contextlib import suppress

from msgspec.structs import asdict, replace

from streamconv.checkpoints.catalogue import locate
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.errors import (
    RefusedError,
    SourceChangedError,
    StreamconvError,
    UnfinishedError,
    system_errors,
)
from streamconv.execution.driver import Progress
from streamconv.job import Job
from streamconv.planning import planner
from streamconv.publishing import metrics, rechecking
from streamconv.publishing import run as running
from streamconv.publishing.destination import Destination
from streamconv.publishing.outputs import Output
from streamconv.results import Result, Summary


def run_job(job: Job, progress: Progress | None) -> Result:
    began, result = time.monotonic(), None
    if job.metrics_file:
        with system_errors(RefusedError):
            metrics.require_safe(job)
    try:
        result = _convert_pinned(job, progress)
        result = replace(result, seconds=time.monotonic() - began, last_success=time.time())
        return result
    finally:
        if job.metrics_file and not job.dry_run:
            with running.only_warning("The metrics were not written"):
                metrics.write(job, time.monotonic() - began, asdict(result) if result else None)


def _convert_pinned(job: Job, progress: Progress | None) -> Result:
    """Converts the iteration that the source's tracker names now.

    A live trainer may delete the iteration that its tracker named a moment ago. Then the next is tried, once.
    """
    with system_errors(RefusedError):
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
    with system_errors(RefusedError):
        destination = Destination(job, planner.outline(job, checkpoint), checkpoint.tracked)
        output = _survey(destination, checkpoint)
        if destination.is_done(output):
            rechecking.recheck(destination, output, lambda: planner.make_plan(job, checkpoint).plan, progress)
            if output.url in destination.outdated:
                output = _survey(destination, checkpoint)
        result = Result(status="up-to-date", output=output.url, source_changed=False, iteration=checkpoint.iteration)
        if destination.is_done(output):
            pruned, is_backfill = ((), False) if job.dry_run else running.tidy(destination, output)
            return replace(result, pruned=pruned, is_backfill=is_backfill)
        planned = planner.make_plan(job, checkpoint)
        summary = Summary.of(job, checkpoint, planned)
        result = replace(result, status="rehearsed", output=output.url, source_changed=True, summary=summary)
        if job.dry_run:
            running.rehearse(destination, planned.plan)
            return result
    plan, advice = planned.plan, planned.written.advice
    record = replace(destination.wanted, dropped=planned.dropped, left_files=planned.left.lasting)
    del planned  # with many tensors, the source's Model takes as much memory as the Plan
    with system_errors(UnfinishedError):
        work = running.carry_out(destination, plan, record, progress)
    return replace(result, status="converted", advice=advice.replace("{DST}", work.output), **asdict(work))


def _survey(destination: Destination, checkpoint: Checkpoint) -> Output:
    try:
        return destination.survey()
    except RefusedError as error:
        planner.make_plan(destination.job, checkpoint, error.problems)  # refuses, with whatever else is wrong
        raise
