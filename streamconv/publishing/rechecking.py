"""The checks of an output that seems up to date."""

from collections.abc import Callable

from streamconv.errors import FailedError, some
from streamconv.execution.driver import Progress
from streamconv.execution.opening import open_engine
from streamconv.job import FamilyObject
from streamconv.plans import Plan
from streamconv.publishing import verification
from streamconv.publishing.destination import Destination
from streamconv.publishing.outputs import Output
from streamconv.version import __version__


def recheck(destination: Destination, output: Output, plan: Callable[[], Plan], progress: Progress | None) -> None:
    """Checks an output that seems up to date.

    It runs --verify, and a --check-finite that the output was written without. It also finds whether the job would now
    write other bytes. It may, after a fix in streamconv or in a Family object, and only deriving every byte shows that.
    Such an output is entered in `destination.outdated`.
    """
    job, manifest = destination.job, output.manifest
    assert manifest
    may_be_outdated = manifest.streamconv_version != __version__ or isinstance(job.family, FamilyObject)
    is_unchecked = job.check_finite and not manifest.checked_finite and not job.dry_run
    must_verify = job.verify and not job.dry_run
    if not (may_be_outdated or is_unchecked or must_verify):
        return
    problems = []
    with open_engine(job) as engine:
        if may_be_outdated or is_unchecked:
            derived = verification.derive(engine, plan(), progress)
            if not may_be_outdated:
                problems += verification.derived_problems(manifest.files, derived)
            elif changed := verification.differing_files(manifest.files, derived):
                destination.outdated[output.url] = _difference(manifest.streamconv_version, some(changed))
                return
        files = verification.stored_files(output.url, manifest.files)
        if manifest.streamconv_version != __version__ and not must_verify:  # before its manifest gets this version
            if damaged := verification.damaged_parts(engine, manifest.files, files, progress):
                destination.outdated[output.url] = f"files that are damaged or edited ({some(list(damaged))})"
        elif must_verify:
            problems += verification.stored_problems(engine, manifest.files, files, progress)
    if problems:
        raise FailedError(*problems, f"Delete those files from {output.url}, and run the job again.")


def _difference(release: str, files: str) -> str:
    if release == __version__:
        return f"an output of this job, whose family now gives other bytes for {files}"
    return (
        f"what streamconv {release} wrote for this job, and {__version__} writes {files} otherwise (see CHANGELOG.md)"
    )
