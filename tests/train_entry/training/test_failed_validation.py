"""An error in a validation leaves a checkpoint, from which the mended run ends as an unbroken one does."""

import math
import os

import pytest
import torch

from tests.support.jobs.local_job import LocalJob
from tests.support.processes import on_ranks
from tests.support.training import folder_of, outcome_of
from train_entry import Callback, InputError, Splits, Task, Trainer, TrainingError
from train_entry.errors import PeerLost


class Fragile(Task, Callback):
    """Fails in the hook that `fails_in` names, on one rank, from the validation after step `after`."""

    def __init__(self, fails_in=None, rank=0, after=3):
        self.fails_in, self.rank, self.after, self.step = fails_in, rank, after, 0

    def fails(self, hook):
        return hook == self.fails_in and self.step >= self.after and int(os.environ.get("RANK", 0)) == self.rank

    def reach(self, hook):
        if self.fails(hook):
            raise ZeroDivisionError(hook)

    def splits(self):
        points = list(torch.randn(20, 8, generator=torch.Generator().manual_seed(0)))
        return Splits(points[:12], points[12:])

    def build_model(self):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        model[1].register_forward_hook(lambda block, *_: None if block.training else self.reach("forward"))
        return model

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        return model(batch) * (math.nan if not model.training and self.fails("nan") else 1)

    def losses(self, output, batch):
        return {"loss": (output - batch).square().sum()}

    def scores(self, statistics, losses):
        self.reach("scores")
        return {"half": losses["loss"] / 2}

    def predictions(self, model, batch):
        self.reach("predictions")
        return [{}] * len(batch)

    def save(self, model, folder):
        self.reach("save")
        super().save(model, folder)

    def on_step(self, trainer, step, losses):
        self.step = step

    def on_validation(self, trainer, result):
        self.reach("callback")


def fit(folder, task=None, shard="none", **sections):
    task = task or Fragile()
    keys = {"name": "fragile", "output": str(folder), "validation": {"examples": 1}}
    Trainer(keys | {"train": {"epochs": 2, "batch_size": 4, "shard": shard}} | sections, task, [task]).fit()


def steps_kept(folder):
    return list(folder_of(folder).checkpoints.committed())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("unbroken"))
    return outcome_of(folder)


@pytest.mark.parametrize("hook", ["forward", "scores", "predictions", "save", "callback"])
def test_an_error_at_any_stage_leaves_a_checkpoint(tmp_path, unbroken, hook):
    with pytest.raises(ZeroDivisionError, match=hook):
        fit(tmp_path, Fragile(hook))
    assert steps_kept(tmp_path) == [3]
    fit(tmp_path)
    assert outcome_of(tmp_path) == unbroken


def test_the_keys_of_a_validation_that_never_succeeded_can_be_mended(tmp_path, unbroken):
    with pytest.raises(InputError, match="the task gave no 'hafl'"):
        fit(tmp_path, validation={"metric": "hafl", "mode": "min"})
    assert steps_kept(tmp_path) == [3]
    fit(tmp_path, validation={"metric": "half", "mode": "min"})
    assert outcome_of(tmp_path)["tensors"] == unbroken["tensors"]
    with pytest.raises(InputError, match=r"validation\.metric was 'half' and is 'loss'"):
        fit(tmp_path, validation={"mode": "min"})


def test_a_smaller_validation_batch_can_follow_a_failure(tmp_path, unbroken):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, Fragile("forward", after=6))
    fit(tmp_path, validation={"batch_size": 1})
    assert outcome_of(tmp_path)["tensors"] == unbroken["tensors"]


@pytest.mark.parametrize(("checkpoint", "kept"), [({}, [3]), ({"every_steps": 2, "keep": 1}, [2])])
def test_a_loss_that_is_not_finite_leaves_a_checkpoint_and_replaces_none(tmp_path, checkpoint, kept):
    with pytest.raises(TrainingError, match="validation loss is not finite"):
        fit(tmp_path, Fragile("nan"), checkpoint=checkpoint)
    assert steps_kept(tmp_path) == kept


def _fail(folder, hook, rank, shard):
    """Returns whether this rank got the error itself, and the checkpoints that were whole by then."""
    with pytest.raises((ZeroDivisionError, PeerLost)) as error:
        fit(folder, Fragile(hook, rank), shard)
    return error.type is ZeroDivisionError, steps_kept(folder)


@pytest.mark.parametrize(
    "case",
    [
        ("forward", 1, "none"),
        ("forward", 1, "all"),
        *(
            pytest.param((hook, rank, shard), marks=pytest.mark.long)
            for hook, rank in [("forward", 0), ("scores", 1), ("predictions", 0), ("save", 0)]
            for shard in ("none", "all")
        ),
    ],
    ids=str,
)
def test_an_error_on_one_of_two_ranks_leaves_a_checkpoint(tmp_path, unbroken, case):
    assert on_ranks(2, _fail, tmp_path, *case) == [(rank == case[1], [3]) for rank in range(2)]
    fit(tmp_path)
    losses = [[row["loss"] for row in outcome["history"]] for outcome in (outcome_of(tmp_path), unbroken)]
    assert losses[0] == pytest.approx(losses[1])


class ScoresAgain(Callback):
    def on_validation(self, trainer, result):
        trainer.evaluate()


def _fail_before_a_collective(folder):
    keys, task = (
        {"name": "fragile", "output": str(folder), "train": {"epochs": 2, "batch_size": 4}},
        Fragile("callback", 0),
    )
    with pytest.raises((ZeroDivisionError, PeerLost)) as error:
        Trainer(keys, task, [task, ScoresAgain()]).fit()
    torch.distributed.destroy_process_group()  # as the end of the program would
    return error.type is ZeroDivisionError


def test_a_callback_that_fails_on_one_rank_does_not_wait_for_those_in_a_collective(tmp_path):
    assert on_ranks(2, _fail_before_a_collective, tmp_path) == [True, False]
    assert steps_kept(tmp_path) == [3]


@pytest.mark.long
def test_a_job_of_two_pods_whose_validation_always_fails_keeps_its_steps(tmp_path):
    with LocalJob(tmp_path, 2, {"checkpoint": {"every_steps": 1000}}, min_nodes=1, max_failures=2) as job:
        job.order("crash-validation")
        job.start()
        assert [pod.exit_code(300) for pod in job.pods.values()] == [1, 1]
        assert "RuntimeError: no luck" in job.run.status().reason
        assert job.run.checkpoints.newest_step() == 10
