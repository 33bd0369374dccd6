"""`fork` makes a new run that goes on from a checkpoint of another."""

from typing import Any

from train_entry.commands.models import Step, export_model
from train_entry.config.experiment import Experiment
from train_entry.config.optimization import OPTIMIZERS
from train_entry.console import log
from train_entry.errors import InputError, Refused, Stopped, listed
from train_entry.loading import load_experiment
from train_entry.models.config import TransformerModel
from train_entry.runs.attempts import Owner
from train_entry.runs.base_model import copy_base_along
from train_entry.runs.best_model import NO_MODEL
from train_entry.runs.checkpoints import Manifest, ShardedManifest
from train_entry.runs.claim import Claim
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.history import HistoryWriter
from train_entry.runs.identity import changed_keys, identify
from train_entry.runs.outcome import Outcome
from train_entry.storage import Location
from train_entry.storage.records import StoredFile
from train_entry.storage.scratch import scratch_folder

_UNFINISHED = "unfinished-fork"
"""An empty file that marks a folder as one which `fork` may empty and fill again."""
# The keys under which the weights, the optimizer's state and the best score so far keep their meaning.
_CHANGEABLE = {
    "train": "epochs max_steps batch_size max_tokens micro_batches shuffle clip_norm clip_value exact threads compile "
    "gradient_checkpointing",
    "optimizer": "lr weight_decay betas eps",
    "validation": "every_steps batch_size patience on_train",
    "model": "dropout class_weights",
}


def fork(parent: RunFolder, name: str, step: Step, changes: dict[str, Any], weights_only: bool) -> Experiment:
    """Prepares the new run's folder, by default beside its parent's, and returns its experiment. It trains nothing."""
    values, number = parent.experiment_values(), parent.kept_step(step, "--step")
    own = {"name": name, "output": (parent.root.parent / name).url, "sweep": None}
    if parent.root.endpoint or "cluster" in values:  # a job stored its pods' address of the store
        own["storage.endpoint_url"] = parent.root.endpoint
    experiment = load_experiment(values, own | changes)
    child = RunFolder(experiment.output)
    unfinished = child.root / _UNFINISHED
    if child.exists() and (child.record() or not unfinished.exists()):
        raise Refused(
            f"{child.root} holds a run already. Choose another name, or continue that one with "
            f"`podtrain run {child.root}/experiment.yaml`."
        )
    child.check_is_ours()
    if weights_only:
        weights = _copy_weights(parent, number, child.root / f"inputs/step-{number:08d}")
        return load_experiment(values, own | changes | {"train.init_from": weights.url})

    stored = RunRecord.required(parent.root / "run.json")
    record = identify(experiment, stored.revisions)
    changed = changed_keys(stored, record)
    if fixed := [key for key in changed if not _may_change(key, experiment)]:
        raise InputError(
            f"A fork goes on with the optimizer and the scores of step {number}, so {listed(fixed)} cannot change. "
            "To start from those weights alone, add --weights-only."
        )
    manifest = parent.checkpoints.newest_whole(number)
    assert manifest
    if changed:
        _check_has_steps_left(parent, stored, experiment, changed, number)
        manifest = manifest.replace(
            state=manifest.state | {"progress": manifest.state["progress"] | {"ended_early": None}}
        )
    unfinished.write("")
    _copy_state(parent, manifest, experiment)
    # Last, so that a fork which was cut off is no run, and can be made again.
    record = record.begun_as(stored).replace(processes=stored.processes)
    child.write_record(record, experiment.to_yaml())
    unfinished.remove()
    log.info("%s goes on from step %d of %s.", child.root, number, parent.root)
    return experiment


def _check_has_steps_left(
    parent: RunFolder, stored: RunRecord, experiment: Experiment, changed: list[str], step: int
) -> None:
    """A step is also a place in the data, so with other batches a count of epochs no longer says where the run ends."""
    train, status, epochs = experiment.train, parent.status(), stored.identity.get("train.epochs")
    if train.max_steps:
        total = train.max_steps
    elif epochs and status and status.total_steps and {"train.batch_size", "train.max_tokens"}.isdisjoint(changed):
        total = status.total_steps // epochs * (train.epochs or 1)
    else:
        raise InputError(f"This fork goes on from step {step} with other batches. Give its end in train.max_steps.")
    if total <= step:
        raise InputError(f"This fork would end at step {total}, and begins at {step}. Make it longer, or lower --step.")


def _may_change(key: str, experiment: Experiment) -> bool:
    section, _, name = key.partition(".")
    if section == "schedule":
        return not name.startswith("warmup")  # its steps were fixed at the first start
    if section == "optimizer" and experiment.optimizer.type not in OPTIMIZERS:
        return name == "lr"  # it may keep state among its settings, so those come from the checkpoint
    if key == "seed":
        return not getattr(experiment.model, "control", None)
    if section == "model" and experiment.has_own_task and not isinstance(experiment.model, TransformerModel):
        return False
    return name.partition(".")[0] in _CHANGEABLE.get(section, "").split()


def _copy_weights(parent: RunFolder, step: int, target: Location) -> Location:
    with scratch_folder() as scratch:
        export_model(parent, scratch, {}, step, merge=False)
        for name in (source := Location(str(scratch))).walk():
            (target / name).copy_from(source / name)
    copy_base_along(parent.root, target)
    return target


def _copy_state(parent: RunFolder, manifest: Manifest, experiment: Experiment) -> None:
    """Stores the checkpoint, its best model and the history so far, as the new run's first attempt."""
    child, owner, step = RunFolder(experiment.output), Owner.this_process(), manifest.step
    child.overwrite(owner)
    claim = Claim(experiment, owner, refresh_status=lambda status: status.replace(step=step, best=manifest.best))
    attempt = claim.attempt.id
    try:
        model = manifest.model
        if model.files:
            with scratch_folder() as scratch:
                parent.models.fetch(Location(str(scratch)), model)
                files = {name: scratch / name for name in model.files}
                model = model.replace(files=child.models.store(attempt, files, NO_MODEL))
                child.models.publish(attempt, model, NO_MODEL, files)
        progress = manifest.state["progress"]
        last = step, "train" if progress["validation_due"] else "val"
        rows = [row for row in parent.history() if (row["step"], row["split"]) <= last]
        HistoryWriter(child.metrics, attempt, 0).store(rows)

        def copied(file: StoredFile) -> StoredFile:
            name = attempt + file.name.removeprefix(manifest.attempt)
            (child.checkpoints.at(step) / name).copy_from(parent.checkpoints.at(step) / file.name)
            return file.replace(name=name)

        first, *others = map(copied, manifest.files)
        manifest = manifest.replace(attempt=attempt, tensors=first, model=model)
        child.checkpoints.commit(manifest.replace(pieces=others) if isinstance(manifest, ShardedManifest) else manifest)
    finally:
        claim.release(Outcome.of_error(Stopped(f"forked from step {step} of {parent.root}")))
