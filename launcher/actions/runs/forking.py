"""`fork` makes a new run that goes on from a checkpoint of another."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from launcher.actions.jobs.run_state import FATAL_EXIT_CODES
from train_entry.commands.models import Step, export_model
from train_entry.config.cluster import without_secret_variables
from train_entry.config.document import flattened
from train_entry.config.experiment import Experiment
from train_entry.config.optimization import OPTIMIZERS
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Refused, Stopped, StorageError, listed
from train_entry.loading import load_experiment
from train_entry.models.config import TransformerModel
from train_entry.runs.attempts import Owner
from train_entry.runs.claim import Claim
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.history import HistoryWriter
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.identity import changed_keys, identify
from train_entry.runs.starting.inputs import canonical_url
from train_entry.runs.starting.pinning import with_precision_of
from train_entry.runs.weights.base_model import copy_base_along
from train_entry.runs.weights.best_model import NO_MODEL
from train_entry.runs.weights.checkpoints import Manifest
from train_entry.storage import Location
from train_entry.storage.records import StoredFile
from train_entry.storage.scratch import scratch_folder

# The keys that name the first weights and their tokenizer, for which `--weights-only` takes the checkpoint's.
_SOURCE_KEYS = ("model.pretrained", "model.revision", "model.tokenizer", "train.init_from")
# The keys under which the weights, the optimizer's state and the best score so far keep their meaning.
_CHANGEABLE = {
    "train": "epochs max_steps batch_size max_tokens micro_batches shuffle clip_norm clip_value exact threads compile "
    "gradient_checkpointing",
    "optimizer": "lr muon_lr weight_decay betas eps",
    "validation": "every_steps batch_size patience on_train scorers",
    "model": "dropout class_weights",
}


@contextlib.contextmanager
def starting_fork(
    parent: RunFolder, name: str, step: Step, changes: dict[str, Any], weights_only: bool
) -> Iterator[Experiment]:
    """Yields the experiment of `fork`. If the block fails to start it, the folder that this has made is removed."""
    child = RunFolder(_experiment_of(parent, name, changes).output)
    is_new = not child.root.exists()
    try:
        yield fork(parent, name, step, changes, weights_only)
    except (PodtrainError, SystemExit) as error:
        code = error.code if isinstance(error, SystemExit) else error.exit_code
        if is_new and code in FATAL_EXIT_CODES and not isinstance(error, StorageError) and _is_untrained_fork(child):
            child.root.remove_tree()
            log.info("The fork made no step, so %s was removed.", child.root)
        raise


def fork(parent: RunFolder, name: str, step: Step, changes: dict[str, Any], weights_only: bool) -> Experiment:
    """Prepares the new run's folder, by default beside its parent's, and returns its experiment. It trains nothing."""
    experiment, number = _experiment_of(parent, name, changes), parent.kept_step(step, "--step")
    child = RunFolder(experiment.output)
    is_parent = canonical_url(child.root) == canonical_url(parent.root)
    if child.exists() and (is_parent or not _is_untrained_fork(child)):
        raise Refused(
            f"{child.root} holds a run already. Choose another name, or continue that one with "
            f"`podtrain run {child.root}/experiment.yaml`."
        )
    child.check_is_ours()
    stored = RunRecord.required(parent.root / "run.json")
    if weights_only:
        weights = _copy_weights(parent, number, child, _moved_sources(parent, experiment, changes))
        return with_precision_of(_experiment_of(parent, name, changes | {"train.init_from": weights.url}), stored.build)

    record = identify(experiment, stored.revisions)
    changed = changed_keys(stored, record)
    if fixed := [key for key in changed if not _may_change(key, experiment)]:
        _check_keeps_sources(fixed)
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
    _reset_as_fork(child, number)
    _copy_state(parent, manifest, experiment)
    # Last, so that a fork which was cut off cannot be trained.
    record = record.continuing(stored).replace(processes=stored.processes)
    child.write_record(record, experiment.to_yaml())
    log.info("%s goes on from step %d of %s.", child.root, number, parent.root)
    return experiment


def _experiment_of(parent: RunFolder, name: str, changes: dict[str, Any]) -> Experiment:
    values = without_secret_variables(parent.experiment_values())
    own = {"name": name, "output": (parent.root.parent / name).url, "sweep": None}
    if parent.root.endpoint or "cluster" in values:  # a job stored its pods' address of the store
        own["storage.endpoint_url"] = parent.root.endpoint
    return load_experiment(values, own | changes)


def _is_untrained_fork(run: RunFolder) -> bool:
    """Returns whether the folder holds only what `fork` copied there, and nothing is about to train it."""
    if (mark := run.fork_mark.read_if_present()) is None:
        return False
    status = run.status()
    if status and (status.state in ("running", "succeeded") or (status.state == "pending" and status.job)):
        return False
    return run.record() is None or (mark.isdigit() and run.checkpoints.newest_step() <= int(mark))


def _reset_as_fork(child: RunFolder, step: int) -> None:
    """Marks the folder as a fork that begins at `step`, and removes an earlier fork that trained nothing there."""
    child.overwrite(Owner.this_process())
    if child.fork_mark.exists():
        for weights in (child.root / "inputs").folders():
            if weights.name.startswith("step-"):
                weights.remove_tree()
    child.fork_mark.write(str(step))


def _moved_sources(parent: RunFolder, experiment: Experiment, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of --set that name the parent's own model in another place. Any other model is refused."""
    given = {key: value for key, value in flattened(changes) if key in _SOURCE_KEYS}
    if given:
        stored = RunRecord.required(parent.root / "run.json")
        _check_keeps_sources(changed_keys(stored, identify(experiment, stored.revisions)))
    return given


def _check_keeps_sources(changed: list[str]) -> None:
    if sources := [key for key in changed if key in _SOURCE_KEYS]:
        raise InputError(
            f"A fork takes its model and tokenizer from the checkpoint, so {listed(sources)} cannot change. "
            "To train from another model, use `podtrain run` with another name."
        )


def _check_has_steps_left(
    parent: RunFolder, stored: RunRecord, experiment: Experiment, changed: list[str], step: int
) -> None:
    """Refuses a fork that would end by `step`. With other batches, a count of epochs does not say where it ends."""
    train, status, epochs = experiment.train, parent.status(), stored.identity.get("train.epochs")
    if train.max_steps:
        total = train.max_steps
    elif not {"train.batch_size", "train.max_tokens"}.isdisjoint(changed):
        raise InputError(f"This fork goes on from step {step} with other batches. Give its end in train.max_steps.")
    elif epochs and status and status.total_steps:
        total = status.total_steps // epochs * (train.epochs or 1)
    else:  # only the start can tell how long an epoch is
        return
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


def _copy_weights(parent: RunFolder, step: int, child: RunFolder, overrides: dict[str, Any]) -> Location:
    target = child.root / f"inputs/step-{step:08d}"
    with scratch_folder() as scratch:
        export_model(parent, scratch, overrides, step)
        _reset_as_fork(child, 0)
        for name in (source := Location(str(scratch))).walk():
            (target / name).copy_from(source / name)
    copy_base_along(parent.root, target)
    return target


def _copy_state(parent: RunFolder, manifest: Manifest, experiment: Experiment) -> None:
    """Stores the checkpoint, its best model and the history so far, as the new run's first attempt."""
    child, owner, step = RunFolder(experiment.output), Owner.this_process(), manifest.step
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
        rows = itertools.takewhile(lambda row: (row["step"], row["split"]) <= last, parent.iter_history())
        HistoryWriter(child.metrics, attempt, 0).store(rows)

        def copied(file: StoredFile) -> StoredFile:
            name = attempt + file.name.removeprefix(manifest.attempt)
            (child.checkpoints.at(step) / name).copy_from(parent.checkpoints.at(step) / file.name)
            return file.replace(name=name)

        first, *others = map(copied, manifest.files)
        child.checkpoints.commit(manifest.replace(attempt=attempt, tensors=first, pieces=others, model=model))
    finally:
        claim.release(Outcome.of_error(Stopped(f"forked from step {step} of {parent.root}")))
