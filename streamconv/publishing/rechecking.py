"""The checks of an output that seems up to date."""

from collections.abc import Callable

from streamconv.errors import FailedError, some
from streamconv.execution.driver import Progress
from streamconv.execution.opening import open_engine
from streamconv.plans import Plan
from streamconv.publishing import verification
from streamconv.publishing.destination import Destination
from streamconv.publishing.outputs import Output
from streamconv.version import __version__


def recheck(destination: Destination, output: Output, plan: Callable[[], Plan], progress: Progress | None) -> None:
    """--verify, a --check-finite that it was written without, and whether a fix since its release has changed it.

    Only deriving every byte shows the last. An output that fails there is entered in `destination.outdated`.
    """
    job, manifest = destination.job, output.manifest
    assert manifest
    is_of_other_release = manifest.streamconv_version != __version__
    is_unchecked = job.check_finite and not manifest.checked_finite and not job.dry_run
    must_verify = job.verify and not job.dry_run
    if not (is_of_other_release or is_unchecked or must_verify):
        return
    problems = []
    with open_engine(job) as engine:
        if is_of_other_release or is_unchecked:
            derived = verification.derive(engine, plan(), progress)
            if not is_of_other_release:
                problems += verification.derived_problems(manifest.files, derived)
            elif changed := verification.differing_files(manifest.files, derived):
                destination.outdated[output.url] = (
                    f"what streamconv {manifest.streamconv_version} wrote for this job, and {__version__} writes "
                    f"{some(changed)} otherwise (CHANGELOG.md says why)"
                )
                return
        if must_verify:
            files = verification.stored_files(output.url, manifest.files)
            problems += verification.stored_problems(engine, manifest.files, files, progress)
    if problems:
        raise FailedError(*problems, f"Delete those files from {output.url}, and run the job again.")
