"""Training inside a test's own process, or on each of its ranks."""

import contextlib
import os
from unittest import mock

import numpy as np
from safetensors import deserialize
from safetensors.numpy import load

from train_entry import Callback, Draw, Trainer, load_experiment
from train_entry.data.plan import BatchPlan
from train_entry.distributed.deferred import values_of
from train_entry.errors import Stopped
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location
from train_entry.tasks.base import encode_split


def folder_of(output):
    return RunFolder(Location.parse(str(output)))


def weights_of(model):
    weights = ((name, each.float() if each.element_size() == 2 else each) for name, each in model.named_parameters())
    return {name: values_of(tensor).detach().cpu().numpy().copy() for name, tensor in weights}


def train(values, overrides=None):
    """Trains to the end. Unlike `fit`, it serves a sharded run too."""
    Trainer(load_experiment(values, overrides)).fit()


def fit(values, overrides=None):
    """Returns the final weights."""
    trainer = Trainer(load_experiment(values, overrides))
    trainer.fit()
    return weights_of(trainer.model)


class StopAt(Callback):
    """Has the last rank alone ask to stop, once `step` steps are done."""

    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, step, losses):
        if step >= self.step and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            trainer.request_stop()


def train_until(values, step, overrides=None):
    """Trains as `fit` does, but stops once `step` steps are done. Returns the trainer."""
    return _train_until(values, step, overrides)[0]


def stop_at(values, step, overrides=None):
    """Does the same, and returns the step at which the run stopped."""
    return _train_until(values, step, overrides)[1]


def _train_until(values, step, overrides):
    stop, seen = StopAt(step), Steps()
    trainer = Trainer(load_experiment(values, overrides), callbacks=[stop, seen])
    seen.last = folder_of(trainer.experiment.output).checkpoints.newest_step()
    stop.on_step(trainer, seen.last, {})
    with contextlib.suppress(Stopped):
        trainer.fit()
    return trainer, seen.last


def teacher_logits(trainer):
    """Returns a student's targets for all units of its training data, (units, labels)."""
    data = encoded(trainer, "train")
    return trainer.task.batch(data, Draw(np.arange(len(data)))).teacher


class Steps(Callback):
    last = 0

    def on_step(self, trainer, step, losses):
        self.last = step


def encoded(trainer, split):
    """Returns the "train" or "val" data as the task's `batch` draws from it."""
    return encode_split(trainer.task, getattr(trainer.task.splits(), split), training=split == "train")


def first_gradients(values, variants):
    """For each variant, the first step's gradients."""
    found = []
    for overrides in variants:
        trainer = Trainer(load_experiment(values, overrides | {"train.max_steps": 1, "schedule": None}))
        trainer.fit()
        trained = [(name, p) for name, p in trainer.model.named_parameters() if p.requires_grad]
        found.append({name: p.grad.to_dense().numpy().copy() for name, p in trained})
    return found


@contextlib.contextmanager
def drawn_batches():
    """Records the examples of each step."""
    batches, batch = {}, BatchPlan.batch

    def recording(plan, step):
        batches[step] = batch(plan, step).tolist()
        return batch(plan, step)

    with mock.patch.object(BatchPlan, "batch", recording):
        yield batches


def history(output, split=None):
    """Without the timings, which never repeat, and the process counts."""
    rows = [row for row in folder_of(output).history() if split in (None, row["split"])]
    return [{key: value for key, value in row.items() if key not in ("seconds", "processes")} for row in rows]


def checkpoint_tensors(output):
    """Returns the newest checkpoint's tensors by name, as the safetensors library reads them."""
    checkpoints = folder_of(output).checkpoints
    return load(checkpoints.tensor_files(checkpoints.newest_whole())[0].read())


def last_checkpoint(output):
    """Weights and optimizer state, as bytes by name. The pieces of a sharded checkpoint are put together."""
    checkpoints, pieces, whole = folder_of(output).checkpoints, [], {}
    for file in checkpoints.tensor_files(checkpoints.newest_whole()):
        for stored_name, tensor in deserialize(file.read()):
            name, _, start = stored_name.partition("@")
            pieces.append((name, int(start or 0), bytes(tensor["data"])))
    for name, _, content in sorted(pieces):
        whole[name] = whole.get(name, b"") + content
    return whole


def weights_file(output):
    """The best model's weights or, with LoRA, its adapter's."""
    (file,) = (folder_of(output).root / "model/*model.safetensors").glob()
    return file


def tensors_in(content):
    """The bytes of each tensor in a safetensors file, whose header depends on who wrote it."""
    return {name: bytes(tensor["data"]) for name, tensor in deserialize(content)}


def outcome_of(output):
    """All that interruptions must leave untouched."""
    folder = folder_of(output)
    status = folder.status()
    return {
        "state": (status.state, status.step, status.best),
        "history": history(output),
        "tensors": last_checkpoint(output),
        "best model": tensors_in(weights_file(output).read()),
        "best metrics": (folder.root / "best_metrics.csv").read_if_present(),
    }
