"""The promises, for every task in `CASES`."""

import numpy as np
import pytest

from tests.support.cases import CASES, TRAIN_EXAMPLES
from tests.support.processes import on_ranks
from tests.support.training import drawn_batches, fit, folder_of, history, outcome_of, stop_at
from train_entry import Callback, Trainer, load_experiment


def for_tasks(*in_ci, among=CASES):
    """Runs a test on every task in `make test-long`, and on these in CI."""
    cases = [pytest.param(name, marks=() if name in in_ci else pytest.mark.long) for name in among]
    return pytest.mark.parametrize("task", cases)


for_every_task = for_tasks(
    "own_task", "text_to_pose", "masked_lm", "probe", "classification", "tagging", "distillation", "causal_lm_with_lora"
)
# These test the loop more than the task.
for_two_tasks = for_tasks("own_task", "tagging")

STEPS = 9


def numbers(row):
    return {key: value for key, value in row.items() if isinstance(value, int | float)}


@for_every_task
def test_stopped_at_any_step_a_run_ends_the_same(make, tmp_path, task):
    values = make(task)
    values["train"]["micro_batches"] = 2
    with drawn_batches() as batches:
        fit(values, {"output": tmp_path / "whole"})
    epochs = [[index for step in range(first, first + 3) for index in batches[step]] for first in (0, 3, 6)]
    assert all(sorted(epoch) == list(range(TRAIN_EXAMPLES)) for epoch in epochs) or "mixture" in task
    assert {len(epoch) for epoch in epochs} == {TRAIN_EXAMPLES} and epochs[0] != epochs[1] != epochs[2]

    for step in range(STEPS + 1):  # at 3, 6 and 9 the stop comes during a validation
        assert stop_at(values, step) == step
        assert folder_of(values["output"]).status().state == "stopped"
    fit(values)
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")
    assert [row["step"] for row in history(values["output"], "train")] == list(range(1, STEPS + 1))


@for_two_tasks
def test_a_crash_at_any_step_leaves_no_trace(make, tmp_path, task):
    values = make(task) | {"checkpoint": {"every_steps": 4}}
    fit(values, {"output": tmp_path / "whole"})
    crashes = list(range(1, STEPS + 1))

    class CrashOnceAtEachStep(Callback):
        def on_step(self, trainer, step, losses):
            if step == crashes[0]:
                raise ZeroDivisionError(crashes.pop(0))

    while crashes:
        with pytest.raises(ZeroDivisionError):
            Trainer(values, callbacks=[CrashOnceAtEachStep()]).fit()
    fit(values)
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")


@for_two_tasks
def test_patience_and_the_plateau_survive_a_restart_after_every_validation(make, tmp_path, task):
    values = make(task) | {"schedule": {"type": "plateau", "patience": 1, "factor": 0.5}}
    values["train"]["epochs"] = 20
    values["validation"] = {"every_steps": 1, "metric": "train_loss", "on_train": True, "mode": "max", "patience": 3}
    fit(values, {"output": tmp_path / "whole"})
    finished = False
    while not finished:
        trainer = Trainer(load_experiment(values))
        trainer.step()
        trainer.close()
        finished = trainer.finished
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")
    assert "no new best" in folder_of(values["output"]).status().reason
    assert len({row["lr"] for row in history(values["output"], "train")}) > 1


def resume_on_ranks(values, whole):
    weights = fit(values, {"output": whole})
    return [stop_at(values, step) for step in (1, 3, 5)], fit(values), weights


@for_tasks("tagging")
def test_three_ranks_resume_bit_for_bit_when_only_the_last_is_told_to_stop(make, tmp_path, task):
    values = make(task)
    results = on_ranks(3, resume_on_ranks, values, str(tmp_path / "whole"))
    for stops, resumed, whole in results:
        assert stops == [1, 3, 5]
        np.testing.assert_equal(resumed, whole)
        np.testing.assert_equal(resumed, results[0][1])
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")


@for_tasks("probe")  # in CI, test_exact.py holds most tasks to a stricter form of this
def test_any_number_of_processes_gives_the_same_run(make, tmp_path, task):
    values = make(task, val=2)  # fewer examples than processes
    values["train"] = {"max_steps": 50, "batch_size": 5, "micro_batches": 3, "clip_norm": 1.0}  # 22 = 4 * 5 + 2
    values["optimizer"]["lr"] = 0.002
    values["validation"] = {"every_steps": 25, "batch_size": 1}
    fit(values)
    on_ranks(3, fit, values, {"output": str(tmp_path / "3")})
    moved = {"output": str(tmp_path / "moved")}
    on_ranks(2, stop_at, values, 17, moved)
    stop_at(values, 33, moved)
    on_ranks(3, fit, values, moved)

    expected = history(values["output"])
    assert len(expected) == 52
    for name in ("3", "moved"):
        for row, same in zip(history(tmp_path / name), expected, strict=True):
            if task.endswith("bf16"):  # a sum's last bit can decide a rounding, so only bf16's own 8 bits agree
                assert row["loss"] == pytest.approx(same["loss"], rel=2**-8), name
                continue
            if task.endswith("muon"):  # which rounds each gradient to bf16 too, but no activation
                assert row["loss"] == pytest.approx(same["loss"], rel=2**-12), name
                continue
            assert row["loss"] == pytest.approx(same["loss"], abs=1e-4), name
            assert numbers(row) == pytest.approx(numbers(same), rel=1e-3, abs=1e-4), name


@for_tasks("own_task", "masked_lm", "classification", "tagging", "causal_lm_with_lora")
def test_evaluation_is_exact_and_without_dropout(make, tmp_path, task):
    values = make(task)
    values["train"], values["schedule"] = {"max_steps": 1, "micro_batches": 3}, {}
    fit(values, {"validation.batch_size": 100})
    on_ranks(3, fit, values, {"validation.batch_size": 2, "output": str(tmp_path / "shared")})
    shared, alone = (numbers(history(output, "val")[0]) for output in (tmp_path / "shared", values["output"]))
    # A batch's shape decides the order of its sums, and so which way a value is rounded to 16 bits.
    assert shared == pytest.approx(alone, rel=1e-3 if "bf16" in task else 1e-4, abs=1e-5)
