"""`submit` makes every check first, then uploads local inputs, marks the run folder and creates the job."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.actions.jobs.guard import Guard, owner_of
from launcher.actions.jobs.run_state import run_state, with_exit_code
from launcher.actions.jobs.waiting import JobWatcher
from launcher.actions.runs.locating import namespace_of
from launcher.actions.submitting.conflicts import (
    check_is_a_repeat,
    check_name_is_free,
    check_no_other_job,
    naming_the_owner,
    warn_of_a_replaced_run,
)
from launcher.actions.submitting.packing import with_packed_code
from launcher.actions.submitting.uploads import Upload, plan_upload, with_uploads
from launcher.cluster.client import Kubernetes, Rejected
from launcher.cluster.jobs import ClusterJob, job_reference
from launcher.cluster.logs import LogReader
from launcher.cluster.pods import PodState
from launcher.cluster.site import read_site
from launcher.manifests.mounts import Mounts
from launcher.manifests.rendering import build_manifests, document_from, warn_of_likely_mistakes
from launcher.manifests.resources import Manifest
from train_entry.config.document import Document, dotted
from train_entry.config.experiment import Experiment, Unchecked
from train_entry.config.reading import ExperimentSource
from train_entry.config.section import DataPath
from train_entry.console import advising_in_python, log
from train_entry.errors import InputError, PodtrainError
from train_entry.loading import build_experiment
from train_entry.runs.attempts import Owner, Reset
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.admission import admit, check_process_count, stored_micro_batches
from train_entry.runs.starting.identity import input_files
from train_entry.runs.starting.inputs import check_inputs_are_apart
from train_entry.runs.starting.pinning import with_lenient_reading
from train_entry.runs.starting.restarts import cancel_restart, check_restart_flags, request_restart
from train_entry.runs.status import JobReference, Status
from train_entry.storage import Location
from train_entry.tasks.capabilities import check_data
from train_entry.tasks.registry import spec_of


@dataclass(frozen=True)
class Submission:
    """The result of `submit`: the job, its run's output and the manifests that were sent."""

    job: JobReference
    output: Location
    manifests: list[Manifest] = field(repr=False)
    _cluster: Kubernetes = field(repr=False)
    uid: str | None = None
    """The job's uid. It is None after a dry run, and when the run had finished already."""

    def wait(self, *, follow: bool = False, timeout: float | None = None) -> Status:
        """Waits for the job to end. The result has the run's `state`, `reason` and `exit_code`."""
        if self.uid is None:
            status = RunFolder(self.output).status()
            if status is None or status.state != "succeeded":
                raise InputError("A dry run creates no job to wait for.")
            return with_exit_code(status)
        job, reader = ClusterJob(self._cluster, self.job), LogReader(self._cluster)

        def show_log(pod: Manifest) -> None:
            for line in reader.new_lines(PodState.of(pod)):  # any pod may lead, and the others say little
                log.info("%s", line)

        ended = JobWatcher(job, self.uid, show_log if follow else None).until_ended(timeout)
        folder = _shared_folder(self.output, self.job)
        return with_exit_code(run_state(folder.status() if folder else None, ended, awaited=True))


def submit_source(
    source: ExperimentSource | Experiment,
    overrides: Mapping[str, Any] | None = None,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    from_step: int | None = None,
    context: str | None = None,
    namespace: str | None = None,
    force: bool = False,
) -> Submission:
    """Does what `podtrain submit` does. Raises `InputError`, having changed nothing, if a check fails."""
    check_restart_flags(overwrite, from_step)
    document, base = document_from(source, overrides)
    cluster = Kubernetes.connect(context, namespace or namespace_of(document))
    read_site(cluster).apply_defaults(document)
    return submit_experiment(
        _load(document, base), cluster, dry_run, overwrite, from_step, Guard.on_cluster(cluster, force)
    )


_ARGUMENTS = {"--overwrite": "overwrite=True", "--from-step": "from_step", "--force": "force=True"}
_ARGUMENTS |= {"--context": "context", "--namespace": "namespace"}
submit = advising_in_python(_ARGUMENTS)(submit_source)


def submit_experiment(
    experiment: Experiment,
    cluster: Kubernetes,
    dry_run: bool = False,
    overwrite: bool = False,
    from_step: int | None = None,
    guard: Guard | None = None,
    keeps_owner: bool = False,
) -> Submission:
    """Submits an experiment that has the site defaults already. The user becomes its owner, unless `keeps_owner`."""
    guard = guard or Guard.on_cluster(cluster)
    cluster_config, mounts = experiment.cluster_config, Mounts(experiment)
    if problem := mounts.output_problem():
        raise InputError(problem)
    check_process_count(experiment, cluster_config.world_size)
    check_inputs_are_apart(experiment)
    _check_inputs(experiment, mounts, overwrite)

    reference = job_reference(experiment, cluster)
    job, writer = ClusterJob(cluster, reference), Owner.this_process(reference)
    job.check_kind_is_served()
    folder = _shared_folder(experiment.output, reference)
    restarts = overwrite or from_step is not None
    if folder is None:
        _check_needs_no_folder(experiment, mounts, restarts)
    else:
        guard.check_run(folder)
    check_name_is_free(job, experiment.output, guard)
    earlier = folder.attempts.read_reset() if folder and folder.root.kind() == "directory" else Reset()
    last_owner = earlier.owner or _owner_of_job(ClusterJob(cluster, reference, experiment.output))
    owner = last_owner if keeps_owner else guard.user
    uploads = [plan_upload(named, experiment.output) for named in mounts.local_only_inputs()]
    for_pods, archive = with_uploads(experiment, uploads), None
    if mounts.local_only_code():
        for_pods, archive = with_packed_code(for_pods)
    submission = Submission(reference, experiment.output, build_manifests(for_pods, cluster.namespace, owner), cluster)
    _drop_unknown_success_policy(job, submission.manifests)
    job.check_can_create(submission.manifests)

    if active := job.get_if_unpaused():
        check_is_a_repeat(job, active, job.kind.job_in(submission.manifests), restarts, guard)
        log.info("The job %s is active already, with this very experiment.", reference)
        if dry_run:
            return submission
        job.add_network_policy(active, submission.manifests)
        return replace(submission, uid=active["metadata"]["uid"])
    if folder:
        check_no_other_job(folder, job, guard)
        with naming_the_owner(folder, guard):
            is_finished = _is_finished(experiment, mounts, writer, overwrite)
        if is_finished and from_step is None:
            if not dry_run:
                cancel_restart(folder)
            advice = "To train it again, use --overwrite."
            if guard.is_somebody_else(last_owner):
                advice = f"It belongs to {last_owner}. To train one of your own, give it another name."
            log.info("The run in %s has finished already. %s", experiment.output, advice)
            return submission
        if not overwrite:
            check_process_count(experiment, cluster_config.world_size, stored_micro_batches(experiment))
        if from_step is not None:
            folder.kept_step(from_step)
    warn_of_likely_mistakes(experiment)
    warn_of_a_replaced_run(job, experiment.output)
    if last_owner not in (None, owner):
        log.warning("The run in %s passes from %s to you.", experiment.output, last_owner)
    if dry_run:
        _report_dry_run(reference, uploads)
        return submission

    for upload in uploads:
        upload.execute()
    if archive and (code := for_pods.cluster_config.code) and not code.exists():
        log.info("Uploading cluster.code (%.1f MB) to %s", len(archive) / 1e6, code)
        code.write(archive)
    if folder:  # the uploads may have taken minutes
        guard.check_run(folder)
    check_name_is_free(job, experiment.output, guard)
    job.remove_predecessor()
    if folder:
        request_restart(folder, writer, overwrite, from_step)
        _mark_submitted(folder, for_pods, reference, owner, guard.is_on or (keeps_owner and earlier.is_guarded))
    try:
        uid = job.create(submission.manifests)
    except PodtrainError as error:
        lost_race = isinstance(error, Rejected) and error.status == 409
        if folder and not lost_race and folder.attempts.pending_restart():
            cancel_restart(folder)
        elif folder and not lost_race and (status := folder.status()):
            folder.mark(status.replace(state="stopped", reason=f"its job was not created. {error}"))
        raise
    log.info("Created the job. `%s` shows its progress.", job.command("status"))
    return replace(submission, uid=uid)


def _owner_of_job(job: ClusterJob) -> str | None:
    return owner_of(manifest) if (manifest := job.get()) else None


def _drop_unknown_success_policy(job: ClusterJob, manifests: list[Manifest]) -> None:
    """Kubernetes 1.29 refuses a Job's `successPolicy`, and 1.30 drops it in silence."""
    spec = job.kind.job_in(manifests)["spec"]
    if "successPolicy" in spec and job.cluster.version() < (1, 31):
        del spec["successPolicy"]
        log.warning(
            "Before Kubernetes 1.31, a Job stays open until every pod has run. A pod that is missing at the end of "
            "the run exits at once when it is placed, and `podtrain delete` removes it sooner."
        )


def _load(document: Document, base: Location | None) -> Experiment:
    """Imports the user's code to check the experiment, unless that code or its packages are only in the pods."""
    cluster = document.values.get("cluster")
    code = cluster.get("code") if isinstance(cluster, dict) else None
    if isinstance(code, str) and code.startswith("/") and not Path(code).exists():
        experiment = build_experiment(document, base, imports=False)
        if not Mounts(experiment).local_only_code():
            return experiment
    try:
        return build_experiment(document.copy(), base)
    except InputError as error:
        if not (isinstance(cluster, dict) and cluster.get("pip") and "No module named" in str(error)):
            raise
        log.warning("Only the pods will check your own code, with cluster.pip. Here, %s", error)
        return build_experiment(document, base, imports=False)


def _shared_folder(output: Location, job: JobReference) -> RunFolder | None:
    """Returns the run folder, or None if it is on the pods' volume and no record shows it mounted here too."""
    folder = RunFolder(output)
    if not output.is_local:
        return folder
    try:
        status = folder.status()
    except InputError:
        return None
    return folder if status and status.job == job else None


def _check_inputs(experiment: Experiment, mounts: Mounts, overwrite: bool) -> None:
    """Reads local data, so that a bad row costs no time on the cluster. Mounted paths are the pods' to check."""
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
        check_data(spec, spec.splits())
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


def _report_dry_run(job: JobReference, uploads: list[Upload]) -> None:
    for upload in uploads:
        log.info("Would upload %s to %s", upload.source, upload.target)
    log.info("The cluster accepts the job %s. Nothing was changed.", job)


def _mark_submitted(
    folder: RunFolder, experiment: Experiment, job: JobReference, owner: str | None, is_guarded: bool
) -> None:
    folder.mark_submitted(experiment.to_dict(), job, owner, is_guarded)
    # Where the run has one, it describes the stored results until a pod has admitted the new experiment.
    if not (file := folder.root / "experiment.yaml").exists():
        file.write(experiment.to_yaml())
