"""Keeps a resumed run from comparing scores that were computed by different rules.

A task's rules say how its data is written for training and how a generation is scored. A checkpoint stores the lowest
version of them that gives the run's numbers, so a run that a change does not concern keeps its best score.
"""

from typing import Any, Protocol, runtime_checkable

from train_entry.console import log
from train_entry.runs.folder import RunFolder
from train_entry.training.loop import TrainingLoop
from train_entry.training.starting.replica import Replica


@runtime_checkable
class HasVersionedRules(Protocol):
    def rules_version(self, train_data: Any, val_data: Any) -> int:
        """Returns the lowest version of the task's rules that treats these encoded splits as today's do."""


def follow_current_rules(loop: TrainingLoop, replica: Replica) -> None:
    """Sets the best model aside and starts its choice anew, if the checkpoint was made under other rules."""
    task, selection = replica.loaded.task, loop.state.selection
    if loop.finished or not isinstance(task, HasVersionedRules):
        return
    version = task.rules_version(replica.train_data, loop.validator and loop.validator.val_data)
    if version == selection.rules_version:
        return
    if loop.state.progress.step:
        log.warning(
            "This release writes or scores some of this run's examples differently from the one that stored its "
            "checkpoint (see CHANGELOG.md). Train it anew for a run that follows one set of rules."
        )
    if best := selection.best:
        folder = RunFolder(replica.loaded.experiment.output)
        copy = folder.root / f"model-of-step-{best['step']}"
        replica.loaded.context.ranks.run_on_main(lambda: folder.models.fetch(copy, loop.checkpointer.loaded_best_model))
        log.warning(
            "The best %s so far, %.4g, cannot be compared with later ones, so the next validation chooses the best "
            "model anew. The best model so far is kept in %s.",
            *(best["metric"], best["value"], copy),
        )
    selection.start_anew(version)
