"""The task of a self-test's job. Its pods are ordinary ones, and make the checks before their first step."""

import threading
from typing import Any

from train_entry.data.streams import Examples
from train_entry.selftest.checks import Checker
from train_entry.selftest.results import Result
from train_entry.selftest.store import measure_store, store_result
from train_entry.selftest.workspace import STEPS, STOP_STEP, Workspace
from train_entry.tasks.causal_lm.spec import CausalModel
from train_entry.tasks.causal_lm.task import CausalLM


class Selftest(CausalLM):
    """Trains the self-test's decoder. Half way, one process waits for its pod to be deleted."""

    class Model(CausalModel):
        check_seconds: float
        """The time after which a check counts as hung."""

    model_keys: Model

    @property
    def _workspace(self) -> Workspace:
        return Workspace(self.experiment.output.parent, self.model_keys.check_seconds, self.context.precision)

    def precompute(self, data: Any, examples: Examples, training: bool) -> Any:
        if training and not self._workspace.hold_mark.exists():
            checker = Checker(self._workspace, self.context.ranks, self.context.device)
            checker.run_group_checks()
            checker.run("store from the pods", self._check_store)
        return super().precompute(data, examples, training)

    def loss_weights(self, done: float | None) -> dict[str, float]:
        ranks, mark = self.context.ranks, self._workspace.hold_mark
        # The others are then stuck in a collective, as when a node dies, and the run cannot end before the deletion.
        if done == STOP_STEP / STEPS and ranks.rank == ranks.world_size - 1 and not mark.exists():
            mark.write(str(self.context.planned_place[0] // self.experiment.cluster_config.procs))
            threading.Event().wait()
        return super().loss_weights(done)

    def _check_store(self) -> Result:
        ranks = self.context.ranks
        speeds = measure_store(self._workspace.root / f"probe-{ranks.rank}") if ranks.local_rank == 0 else None
        return store_result([each for each in ranks.all_gather_values(speeds) if each])
