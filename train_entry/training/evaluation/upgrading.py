"""Lets a run go on from a checkpoint that another version of podtrain stored."""

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.distributed.ranks import Ranks
from train_entry.pod_contract import VERSION
from train_entry.runs.folder import RunFolder
from train_entry.runs.old_records import has_outdated_scores
from train_entry.runs.weights.best_model import StoredModel
from train_entry.training.progress import LoopState


def upgrade_state(state: LoopState, best_model: StoredModel, experiment: Experiment, ranks: Ranks) -> None:
    """Marks the state as this version's, with a notice if it was not. This is a collective.

    If the best score cannot be compared with later ones, the best model is copied aside and chosen anew.
    """
    if state.progress.version == VERSION:
        return
    log.info(
        "Notice: another version of podtrain stored this checkpoint, and this is %s. If CHANGELOG.md names a change to "
        "this task's data, training or metrics, the rest of the run follows it.",
        VERSION,
    )
    if (best := state.selection.best) and has_outdated_scores(state.to_stored(), experiment.task):
        folder = RunFolder(experiment.output)
        copy = folder.root / f"model-of-step-{best['step']}"
        ranks.run_on_main(lambda: folder.models.fetch(copy, best_model))
        log.warning(
            "The best %s so far, %.4g, cannot be compared with later ones, so the next validation chooses the best "
            "model anew. The best model so far is kept in %s.",
            best["metric"],
            best["value"],
            copy,
        )
        state.selection.forget_best()
    state.progress.version = VERSION
