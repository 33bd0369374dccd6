"""Training inside a test's own process, or on each of its ranks."""

import contextlib

from safetensors.numpy import load

from train_entry import Trainer, load_experiment
from train_entry.errors import Stopped
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location
from train_entry.training.loader import Loader


def folder_of(output):
    return RunFolder(Location.parse(str(output)))


def weights_of(model):
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in model.named_parameters()}


def fit(values, overrides=None):
    """Returns the final weights."""
    trainer = Trainer(load_experiment(values, overrides))
    trainer.fit()
    return weights_of(trainer.model)


def train_until(values, step, overrides=None):
    """Trains as `fit` does, but the last rank asks to stop once `step` steps are done. Returns the trainer."""
    trainer = Trainer(load_experiment(values, overrides))
    session = trainer._session
    is_last = session.ranks.rank == session.ranks.size - 1
    session.stop_requested = is_last and session.vitals.step >= step
    publish = session.publish

    def publish_and_watch():
        publish()
        session.stop_requested |= is_last and session.vitals.step >= step

    session.publish = publish_and_watch
    with contextlib.suppress(Stopped):
        trainer.fit()
    return trainer


def stop_at(values, step, overrides=None):
    return train_until(values, step, overrides)._progress.step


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
    batches, share = {}, Loader.share

    def recording(loader, step):
        batches[step] = loader.plan.batch(step).tolist()
        return share(loader, step)

    Loader.share = recording
    try:
        yield batches
    finally:
        Loader.share = share


def history(output, split=None):
    """Without the timings, which never repeat."""
    rows = [row for row in folder_of(output).history() if split in (None, row["split"])]
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def last_checkpoint(output):
    """Weights and optimizer state, as bytes by name."""
    return {name: array.tobytes() for name, array in load(folder_of(output).checkpoints.load().tensors).items()}


def outcome_of(output):
    """All that interruptions must leave untouched."""
    folder = folder_of(output)
    status = folder.status()
    return {
        "state": (status.state, status.step, status.best),
        "history": history(output),
        "tensors": last_checkpoint(output),
        "best model": (folder.root / "model/model.safetensors").read(),
        "best metrics": (folder.root / "best_metrics.csv").read_if_present(),
    }
