"""Refuses a submission whose name or output is taken, and says who holds it."""

import contextlib
from collections.abc import Iterator

from launcher.actions.jobs.guard import Guard, owner_of
from launcher.cluster.client import Rejected
from launcher.cluster.jobs import ClusterJob, find_jobs, output_of_job
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.names import DIGEST_ANNOTATION, JOB_LABEL
from launcher.manifests.resources import Manifest
from train_entry.console import log
from train_entry.errors import Refused
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location

_ANOTHER_NAME = "Give your experiment another name (--set name=NAME)"


def check_name_is_free(job: ClusterJob, output: Location, guard: Guard) -> None:
    """Refuses the name of another run's active job, of any kind, and under the guard that of anybody else's job."""
    for other, manifest in find_jobs(job.cluster, {JOB_LABEL: job.reference.name}):
        owner, is_of_another_run = owner_of(manifest), output_of_job(manifest) not in (None, output.url)
        is_active = other.is_active(manifest) and not other.is_paused(manifest)
        if is_active and is_of_another_run and (guard.is_somebody_else(owner) or other.reference != job.reference):
            holder = f"{owner}'s job" if owner else "the job"
            raise Refused(f"The name is taken by {holder} {other.reference}, which is still active. {_ANOTHER_NAME}.")
        guard.check(f"The job {other.reference}", owner, advice=_ANOTHER_NAME)


def warn_of_a_replaced_run(job: ClusterJob, output: Location) -> None:
    """Warns if the suspended job that is about to be replaced belongs to another run."""
    manifest = job.get_if_active()
    if manifest and (theirs := output_of_job(manifest)) not in (None, output.url):
        log.warning("The suspended job of this name has another output, %s. That run stays as it is.", theirs)


def check_is_a_repeat(job: ClusterJob, active: Manifest, wanted: Manifest, restarts: bool, guard: Guard) -> None:
    """Refuses a submission that would change an active job."""
    theirs, ours = (each["metadata"].get("annotations", {}).get(DIGEST_ANNOTATION) for each in (active, wanted))
    if not restarts and theirs == ours:
        return
    if guard.is_somebody_else(owner := owner_of(active)):
        raise Refused(f"The name is taken by {owner}'s job {job.reference}, which is still active. {_ANOTHER_NAME}.")
    raise Refused(
        f"The job {job.reference} is still active{'' if theirs == ours else ', with a different experiment'}. "
        f"Wait for it, or stop it at a checkpoint with `{job.command('suspend')}`."
    )


def check_no_other_job(folder: RunFolder, job: ClusterJob, guard: Guard) -> None:
    """Refuses the output of another active job, which holds no claim while it waits for its pods."""
    status = folder.status()
    if not status or not status.job or status.job == job.reference or status.job.kind not in KINDS:
        return
    other = ClusterJob(job.cluster, status.job, folder.root)
    try:
        active = other.get_if_active()
    except Rejected:  # in a namespace that is closed to us, only its claim can tell
        return
    if active and guard.is_somebody_else(owner := owner_of(active)):
        raise Refused(f"{folder.root} belongs to {owner}'s job {status.job}, which is active. Choose another output.")
    if active:
        raise Refused(
            f"{folder.root} belongs to the job {status.job}, which is still active. "
            f"Choose another output, or stop it with `{other.command('delete')}`."
        )


@contextlib.contextmanager
def naming_the_owner(folder: RunFolder, guard: Guard) -> Iterator[None]:
    """Rewords the refusal of somebody else's output, whose usual advice is to overwrite it."""
    try:
        yield
    except Refused as error:
        owner = folder.attempts.read_reset().owner if folder.root.kind() == "directory" else None
        if "--overwrite" not in str(error) or not guard.is_somebody_else(owner):
            raise
        raise Refused(f"{folder.root} holds a different run, which belongs to {owner}. {_ANOTHER_NAME}.") from error
