"""Makes every check of `submit`, and returns what is to be done. Nothing here writes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.actions.jobs.drift import describe_drift
from launcher.actions.jobs.endings import find_ending, get_if_in_progress
from launcher.actions.jobs.guard import Guard, owner_of
from launcher.actions.submitting.job_plan import JobPlan, plan_job, shared_folder
from launcher.actions.submitting.uploads import plan_upload, with_local_base
from launcher.cluster.client import Kubernetes, Rejected
from launcher.cluster.jobs import ClusterJob, find_jobs, job_reference, output_of_job
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.mounts import Mounts
from launcher.manifests.names import DIGEST_ANNOTATION, JOB_LABEL
from launcher.manifests.resources import Manifest
from launcher.rendering import warn_of_likely_mistakes
from train_entry.config.document import dotted
from train_entry.config.experiment import Experiment, Unchecked
from train_entry.config.section import DataPath
from train_entry.console import log
from train_entry.errors import InputError, Refused
from train_entry.runs.attempts import Owner, Reset
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.admission import admit, check_process_count, stored_micro_batches
from train_entry.runs.starting.identity import input_files
from train_entry.runs.starting.inputs import check_inputs_are_apart
from train_entry.runs.starting.pinning import with_lenient_reading
from train_entry.storage import Location
from train_entry.tasks.registry import spec_of

_ANOTHER_NAME = "Give your experiment another name (--set name=NAME)"


@dataclass(frozen=True)
class SubmissionPlan:
    """A submission that has passed its checks."""

    job_plan: JobPlan
    folder: RunFolder | None
    """The run folder, unless it is on a volume that only the pods reach."""
    guard: Guard
    owner: str | None
    stays_guarded: bool
    """Whether the run was submitted under the guard and keeps it, even if the site has since turned it off."""
    overwrite: bool
    from_step: int | None
    active_job: Manifest | None = None
    """The job, if it is active already with this very experiment."""
    is_finished: bool = False
    """Whether the run has finished, and so needs no job."""
    ended_job: ClusterJob | None = None
    """A job of another name or kind that has ended the run, and is still open."""


def plan_submission(
    experiment: Experiment,
    cluster: Kubernetes,
    guard: Guard,
    overwrite: bool = False,
    from_step: int | None = None,
    keeps_owner: bool = False,
) -> SubmissionPlan:
    """Checks an experiment that has the site defaults already. The user becomes its owner, unless `keeps_owner`."""
    experiment = with_local_base(experiment)
    mounts, restarts = Mounts(experiment), overwrite or from_step is not None
    _check_experiment(experiment, mounts, overwrite)
    job = ClusterJob(cluster, job_reference(experiment, cluster))
    job.check_kind_is_served()
    if folder := shared_folder(experiment.output, job.reference):
        guard.check_run(folder)
    else:
        _check_needs_no_folder(experiment, mounts, restarts)
    check_name_is_free(job, experiment.output, guard)

    earlier = folder.attempts.read_reset() if folder and folder.root.kind() == "directory" else Reset()
    last_owner = earlier.owner or owner_of(ClusterJob(cluster, job.reference, experiment.output).get())
    owner = last_owner if keeps_owner else guard.user
    uploads = [plan_upload(named, experiment.output) for named in mounts.local_only_inputs()]
    job_plan = plan_job(job, experiment, uploads, owner)
    plan = SubmissionPlan(job_plan, folder, guard, owner, keeps_owner and earlier.is_guarded, overwrite, from_step)

    if active := get_if_in_progress(job, experiment.output):
        _check_is_a_repeat(job, active, job.kind.job_in(job_plan.manifests), restarts, guard)
        log.info("The job %s is active already, with this very experiment.", job.reference)
        return replace(plan, active_job=active)
    if folder:
        plan = replace(plan, ended_job=_check_no_other_job(folder, job, guard))
        with _naming_the_owner(folder, guard):
            is_finished = _is_finished(experiment, mounts, Owner.this_process(job.reference), overwrite)
        if is_finished and from_step is None:
            advice = "To train it again, use --overwrite."
            if guard.is_somebody_else(last_owner):
                advice = f"It belongs to {last_owner}. To train one of your own, give it another name."
            log.info("The run in %s has finished already. %s", experiment.output, advice)
            return replace(plan, is_finished=True)
        if not overwrite:
            check_process_count(experiment, experiment.cluster_config.world_size, stored_micro_batches(experiment))
        if from_step is not None:
            folder.kept_step(from_step)

    job_plan.check_queue()
    warn_of_likely_mistakes(experiment)
    _warn_of_a_replaced_run(job, experiment.output)
    if last_owner not in (None, owner):
        log.warning("The run in %s passes from %s to you.", experiment.output, last_owner)
    return plan


def check_name_is_free(job: ClusterJob, output: Location, guard: Guard) -> None:
    """Refuses the name of another run's active job, of any kind, and under the guard that of anybody else's job."""
    for other, manifest in find_jobs(job.cluster, {JOB_LABEL: job.reference.name}):
        owner, is_of_another_run = owner_of(manifest), output_of_job(manifest) not in (None, output.url)
        is_rival = is_of_another_run and (guard.is_somebody_else(owner) or other.reference != job.reference)
        if is_rival and get_if_in_progress(other, None):
            holder = f"{owner}'s job" if owner else "the job"
            raise Refused(f"The name is taken by {holder} {other.reference}, which is still active. {_ANOTHER_NAME}.")
        guard.check(f"The job {other.reference}", owner, advice=_ANOTHER_NAME)


def _warn_of_a_replaced_run(job: ClusterJob, output: Location) -> None:
    """Warns if the suspended job that is about to be replaced belongs to another run."""
    manifest = job.get_if_active()
    if manifest and job.is_paused(manifest) and (theirs := output_of_job(manifest)) not in (None, output.url):
        log.warning("The suspended job of this name has another output, %s. That run stays as it is.", theirs)


def _check_is_a_repeat(job: ClusterJob, active: Manifest, wanted: Manifest, restarts: bool, guard: Guard) -> None:
    """Refuses a submission that would change an active job."""
    theirs, ours = (each["metadata"].get("annotations", {}).get(DIGEST_ANNOTATION) for each in (active, wanted))
    if not restarts and theirs == ours:
        if drift := describe_drift(job, active, job.pods()):
            raise Refused(drift)
        return
    if guard.is_somebody_else(owner := owner_of(active)):
        raise Refused(f"The name is taken by {owner}'s job {job.reference}, which is still active. {_ANOTHER_NAME}.")
    raise Refused(
        f"The job {job.reference} is still active{'' if theirs == ours else ', with a different experiment'}. "
        f"Wait for it, or stop it at a checkpoint with `{job.command('suspend')}`."
    )


def _check_no_other_job(folder: RunFolder, job: ClusterJob, guard: Guard) -> ClusterJob | None:
    """Refuses the output of another active job, which holds no claim while it waits for its pods.

    Returns another job that is still open although the run has ended.
    """
    status = folder.status()
    if not status or not status.job or status.job == job.reference or status.job.kind not in KINDS:
        return None
    other = ClusterJob(job.cluster, status.job, folder.root)
    try:
        active = other.get_if_active()
        if active and find_ending(other, active, other.pods(), folder.root):
            return other
    except Rejected:  # in a namespace that is closed to us, only its claim can tell
        return None
    if active and guard.is_somebody_else(owner := owner_of(active)):
        raise Refused(f"{folder.root} belongs to {owner}'s job {status.job}, which is active. Choose another output.")
    if active:
        raise Refused(
            f"{folder.root} belongs to the job {status.job}, which is still active. "
            f"Choose another output, or stop it with `{other.command('delete')}`."
        )
    return None


@contextlib.contextmanager
def _naming_the_owner(folder: RunFolder, guard: Guard) -> Iterator[None]:
    """Rewords the refusal of somebody else's output, whose usual advice is to overwrite it."""
    try:
        yield
    except Refused as error:
        owner = folder.attempts.read_reset().owner if folder.root.kind() == "directory" else None
        if "--overwrite" not in str(error) or not guard.is_somebody_else(owner):
            raise
        raise Refused(f"{folder.root} holds a different run, which belongs to {owner}. {_ANOTHER_NAME}.") from error


def _check_experiment(experiment: Experiment, mounts: Mounts, overwrite: bool) -> None:
    """Checks all that needs no cluster. It reads local data, so that a bad row costs no time there."""
    if problem := mounts.output_problem():
        raise InputError(problem)
    check_process_count(experiment, experiment.cluster_config.world_size)
    check_inputs_are_apart(experiment)
    local_only = mounts.local_only_inputs()
    for named in local_only:
        if isinstance(named.path, DataPath) or not RunFolder(named.path).exists():
            input_files(named.path, dotted(named.key))
    is_local = all(named in local_only for named in experiment.inputs() if isinstance(named.path, DataPath))
    if not is_local or isinstance(experiment.model, Unchecked):
        return
    if (mistake := _mistake_in_data(experiment)) is None:
        return
    # A stored run may read its data leniently. The store is asked only if that would help.
    if overwrite or _mistake_in_data(with_lenient_reading(experiment, BuildSettings(always_lenient=True))):
        raise mistake
    if not RunFolder(experiment.output).record_to_continue().build.always_lenient:
        raise mistake


def _mistake_in_data(experiment: Experiment) -> InputError | None:
    try:
        spec = spec_of(experiment)
        spec.check_data(spec.splits())
    except InputError as error:
        return error
    return None


def _check_needs_no_folder(experiment: Experiment, mounts: Mounts, restarts: bool) -> None:
    """Refuses what would need this machine to write to a run folder that only pods can reach."""
    apart = f"the output {experiment.output} is on the pods' volume, which this machine does not share"
    if restarts:
        raise InputError(f"--overwrite and --from-step change the run's files, but {apart}. Choose another output.")
    if code := mounts.local_only_code():
        raise InputError(f"cluster.code: cannot upload {code}, because {apart}. Put it on the volume.")
    if local_only := mounts.local_only_inputs():
        named = local_only[0]
        raise InputError(
            f"{dotted(named.key)}: cannot upload {named.path}, because {apart}. "
            "Put it on the volume or in a store, or make the output a URL."
        )


def _is_finished(experiment: Experiment, mounts: Mounts, owner: Owner, overwrite: bool) -> bool:
    """Returns whether the run has finished, and refuses an output that is not this experiment's to write."""
    inputs = experiment.inputs()
    if not any(mounts.contains(named.path) for named in inputs) and not isinstance(experiment.model, Unchecked):
        return admit(experiment, owner, overwrite).finished
    # Whether this is the same run depends on the content of the mounted inputs or code, which only pods can read.
    folder = RunFolder(experiment.output)
    folder.check_is_ours()
    folder.attempts.check_free_for(owner)
    return False
