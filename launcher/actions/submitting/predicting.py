"""`predict --cluster` copies the model and the local data beside the output, and creates a job that predicts."""

from pathlib import Path

from launcher.actions.jobs.endings import get_if_in_progress, remove_predecessor
from launcher.actions.jobs.guard import Guard
from launcher.actions.runs.locating import Locator, namespace_of
from launcher.actions.submitting.job_plan import Submission, plan_job
from launcher.actions.submitting.planning import check_name_is_free
from launcher.actions.submitting.uploads import Upload, plan_upload
from launcher.cluster.jobs import ClusterJob, job_reference
from launcher.manifests.mounts import Mounts
from launcher.manifests.pod import as_prediction_job
from launcher.rendering import document_from, warn_of_likely_mistakes
from train_entry.commands.models import FoundModel
from train_entry.commands.prediction.inputs import paths_to_predict
from train_entry.commands.prediction.work import Work
from train_entry.config.experiment import Experiment
from train_entry.config.mixture import split_of_key
from train_entry.config.reading import with_overrides
from train_entry.config.section import ModelPath, NamedPath
from train_entry.console import log
from train_entry.errors import InputError, Refused
from train_entry.loading import build_experiment
from train_entry.runs.weights.base_model import copy_base_along
from train_entry.storage import Location
from train_entry.storage.records import digest

_NAME_ROOM = 150


def submit_prediction(found: FoundModel, work: Work, locator: Locator, force: bool) -> Submission:
    """Checks and creates the job that predicts. It keeps the parts that an earlier job has finished."""
    parts, plan, output = work.parts, work.plan, work.parts.output
    document, _ = document_from(found.experiment, None)
    name = f"{found.experiment.name[:_NAME_ROOM]}-predict-{digest(output.url.encode())[:6]}"
    changes = {
        "name": name,
        "output": parts.folder.url,
        "cluster.min_nodes": None,
        "distill": None,
        "storage.endpoint_url": output.endpoint,
        "sweep": None,
    }
    cluster = locator.cluster(namespace_of(document))
    cluster.site().apply_defaults(document)
    experiment = build_experiment(with_overrides(document, changes), None)
    mounts, guard = Mounts(experiment), Guard.on_cluster(cluster, force)
    if output.is_local or mounts.output_problem():
        raise InputError(
            f"--output: both this machine and the pods must reach {output}. Use a URL, as s3://bucket/a.csv."
        )

    uploads = [plan_upload(named, parts.folder) for named in _local_inputs(found, experiment, mounts)]
    model_copy = parts.folder / "model" / plan.work if isinstance(found.source, Path) else None
    experiment = as_prediction_job(experiment, _work_for_pods(work, uploads, model_copy).model_dump_json())
    job = ClusterJob(cluster, job_reference(experiment, cluster))
    job.check_kind_is_served()
    check_name_is_free(job, parts.folder, guard)
    job_plan = plan_job(job, experiment, uploads, guard.user)
    if active := get_if_in_progress(job, None):
        if parts.plan() != plan:
            raise Refused(f"The job {job.reference} is writing {output}. Stop it with `{job.command('delete')}`.")
        log.info("The job %s is active already.", job.reference)
        return job_plan.submission(active["metadata"]["uid"])

    job_plan.check_queue()
    warn_of_likely_mistakes(experiment)
    job_plan.upload()
    if model_copy:
        _upload_model(found, model_copy)
    remove_predecessor(job, parts.folder)
    parts.begin(plan)
    uid = job.create(job_plan.manifests)
    log.info("Created the job. `%s` shows its progress.", job.command("logs"))
    return job_plan.submission(uid)


def _local_inputs(found: FoundModel, experiment: Experiment, mounts: Mounts) -> list[NamedPath]:
    """Returns the inputs that pods need and cannot reach. A task of the user's own may read any when it loads."""
    wanted = [] if found.data else paths_to_predict(found)
    # Without sources, the splits of a training file are read together with the validation file.
    data = found.experiment.data
    splits_from_train = not (found.data or data.named_sources) and (
        found.split == "train" or not getattr(data, found.split)
    )

    def is_needed(named: NamedPath) -> bool:
        if isinstance(named.path, ModelPath) and not experiment.has_own_task:
            return isinstance(found.source, ModelPath) and named.key == ("model", "pretrained")
        is_split = split_of_key(named.key)
        return experiment.has_own_task or not is_split or splits_from_train or named.path in wanted

    inputs = list(filter(is_needed, mounts.local_only_inputs()))
    if found.data and found.data.is_local and not mounts.contains(found.data):
        inputs.append(NamedPath(("--data",), found.data))
    return inputs


def _work_for_pods(work: Work, uploads: list[Upload], model_copy: Location | None) -> Work:
    targets = {upload.key: upload.target for upload in uploads}
    if data := targets.get(("--data",)):
        work = work.replace(data=data.escaped())
    model = model_copy or targets.get(("model", "pretrained"))
    return work.replace(model=model.url) if model else work


def _upload_model(found: FoundModel, target: Location) -> None:
    """Gives the pods a copy of the model, since a run may replace its own while they still need it."""
    source = Location(str(found.source))
    for name in source.walk():
        if not (target / name).exists():
            (target / name).copy_from(source / name)
    copy_base_along(found.experiment.output, target)
