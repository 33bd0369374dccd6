"""What every kind of process does at the end of a run, or when it diverges."""

import contextlib
import math
from collections.abc import Iterator

from train_entry.errors import TrainingError
from train_entry.training.loop import TrainingLoop
from train_entry.training.losses import NotFinite
from train_entry.training.starting.session import Session


def store_results(loop: TrainingLoop) -> None:
    """Stores the last checkpoint, and raises unless the run has a best model, whole."""
    loop.checkpoint()
    loop.uploader.flush()
    loop.best_model.check_is_stored()
    if loop.validator and loop.state.selection.best is None:
        raise TrainingError(
            f"validation.metric: {loop.rules.metric} was not finite at any validation, so there is no best model; "
            f"model/ has the weights of step {loop.state.progress.step}. "
            "Check for constant targets or predictions, or choose another metric."
        )


@contextlib.contextmanager
def reporting_divergence(session: Session) -> Iterator[None]:
    """Gives Prometheus a loss of NaN, on which it alerts, if the block raises `NotFinite`."""
    try:
        yield
    except NotFinite:
        session.heartbeat.stats.losses = {"loss": math.nan}
        session.heartbeat.publish()
        raise
