"""A loss on the whole batch, which `Task.prepare_step` defines, keeps every promise."""

import json

import pytest
import torch
from torch.nn import functional

from podtrain import InputError, Trainer, load_experiment
from tests.support.jobs.local_job import LocalJob
from tests.support.processes import on_ranks, podtrain
from tests.support.tasks.whole_batch_tasks import Retrieval, Troubled, Varied
from tests.support.training import folder_of, history, last_checkpoint, outcome_of, stop_at, train
from train_entry.errors import PeerLost, Stopped
from train_entry.tasks.step import seed_dropout

long = pytest.mark.long
TASKS = "tests.support.tasks.whole_batch_tasks"
EXACT = {"train.exact": True, "train.micro_batches": 3}
TWO_PAIRS = {"train.batch_size": 2}
"""The third of three processes then has no micro-batch."""


def experiment(output, task="Retrieval"):
    return {
        "name": "pairs",
        "task": f"{TASKS}:{task}",
        "output": str(output),
        "train": {"max_steps": 4, "batch_size": 10, "shuffle": False, "device": "cpu"},
        "optimizer": {"type": "sgd", "lr": 0.05},
        "validation": {"every_steps": 2, "batch_size": 8},
        "checkpoint": {"every_steps": 1},
    }


def plain_loss(model, micro_batches, before_each=lambda number: None):
    """Returns the mean cross entropy over all the pairs, in one graph."""
    queries, documents = [], []
    for number, pairs in enumerate(micro_batches):
        before_each(number)
        queries.append(model["query"](torch.stack([pair["query"] for pair in pairs])))
        documents.append(model["document"](torch.stack([pair["document"] for pair in pairs])))
    cosines = functional.cosine_similarity(torch.cat(queries)[:, None], torch.cat(documents)[None], dim=2)
    return functional.cross_entropy(20 * cosines, torch.arange(len(cosines)))


@pytest.mark.parametrize(("dropout", "micro_batches"), [(0.0, 1), (0.0, 16), (0.5, 3)])
def test_the_loss_and_the_gradient_are_those_of_the_whole_batch(tmp_path, dropout, micro_batches):
    keys = {"model.dropout": dropout, "train.micro_batches": micro_batches, "train.max_steps": 1}
    trainer = Trainer(load_experiment(experiment(tmp_path, "Varied"), keys))
    reference, splits = trainer.task.build_model(), trainer.task.splits()
    reference.load_state_dict(trainer.model.state_dict())
    result = trainer.fit()

    pairs = splits.train[:10]
    parts = [pairs[number::micro_batches] for number in range(micro_batches)] if dropout else [pairs]
    seed, context = trainer.experiment.seed, trainer.task.context
    loss = plain_loss(reference, parts, lambda number: seed_dropout(context, seed, 0, number))
    loss.backward()
    assert result.train_loss == pytest.approx(loss.item(), rel=1e-5)
    for found, expected in zip(trainer.model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-5, rtol=1e-4)

    in_batches = [plain_loss(trainer.model.eval(), [splits.val[start : start + 8]]) for start in range(0, 32, 8)]
    assert result.val_loss == pytest.approx(torch.stack(in_batches).mean().item(), rel=1e-5)


def assert_close_histories(found, expected, tolerance=1e-4):
    for row, expected_row in zip(history(found), history(expected), strict=True):
        for name in row.keys() & {"loss", "gradient_norm"}:
            assert row[name] == pytest.approx(expected_row[name], rel=tolerance)


@long
@pytest.mark.parametrize("shard", ["none", "all"])
@pytest.mark.parametrize(("processes", "micro_batches", "pairs"), [(2, 5, 10), (3, 3, 2), (3, 16, 10)])
def test_without_dropout_nothing_depends_on_how_the_batch_is_cut(tmp_path, processes, micro_batches, pairs, shard):
    keys = {"model.dropout": 0.0, "train.batch_size": pairs}
    train(experiment(tmp_path / "one", "Varied"), keys)
    keys |= {"train.micro_batches": micro_batches, "train.shard": shard}
    on_ranks(processes, train, experiment(tmp_path / "many", "Varied"), keys)
    assert_close_histories(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize(
    ("processes", "keys"),
    [
        (3, TWO_PAIRS | {"train.shard": "all"}),
        pytest.param(3, TWO_PAIRS, marks=long),
        pytest.param(3, {}, marks=long),
        pytest.param(2, {"train.micro_batches": 5}, marks=long),
        pytest.param(2, {"train.micro_batches": 5, "train.shard": "all"}, marks=long),
        pytest.param(2, {"model.batch_norm": True}, marks=long),
        pytest.param(3, {"train.precision": "bf16"}, marks=long),
        pytest.param(3, {"train.precision": "bf16", "train.shard": "all"}, marks=long),
    ],
)
def test_an_exact_run_has_the_same_bits_after_a_resume_on_more_processes(tmp_path, processes, keys):
    alone = EXACT | keys | {"train.shard": "none"}
    train(experiment(tmp_path / "one", "Varied"), alone)
    assert stop_at(experiment(tmp_path / "many", "Varied"), 1, alone) == 1
    on_ranks(processes, train, experiment(tmp_path / "many", "Varied"), EXACT | keys)
    assert last_checkpoint(tmp_path / "many") == last_checkpoint(tmp_path / "one")
    assert history(tmp_path / "many") == history(tmp_path / "one")


def train_until_a_rank_leaves(values, keys):
    Troubled.leaves_at = 2
    with pytest.raises(PeerLost):
        train(values, keys)


@pytest.mark.parametrize("shard", ["none", pytest.param("all", marks=long)])
def test_a_process_that_is_lost_in_it_fails_the_others_and_leaves_no_trace(tmp_path, shard):
    train(experiment(tmp_path / "whole", "Troubled"), EXACT)
    on_ranks(2, train_until_a_rank_leaves, experiment(tmp_path / "broken", "Troubled"), EXACT | {"train.shard": shard})
    assert folder_of(tmp_path / "broken").checkpoints.newest_step() in (1, 2)
    train(experiment(tmp_path / "broken", "Troubled"), EXACT)
    assert outcome_of(tmp_path / "broken") == outcome_of(tmp_path / "whole")


@long
def test_a_job_trains_on_without_a_pod_that_is_killed_in_it(tmp_path):
    values = {"task": f"{TASKS}:Troubled", "train": {"max_steps": 400, "micro_batches": 3}}
    with LocalJob(tmp_path, 3, values, min_nodes=2) as job:
        job.start()
        job.training()
        job.pods[lost := job.spring("prepare")].kill()
        assert job.training(*({0, 1, 2} - {lost})).failures == 0
        assert set(job.finish()) == {0}
        assert outcome_of(job.run.root) == job.undisturbed()


@long
@pytest.mark.parametrize("shard", ["none", "all"])
def test_a_stop_that_one_process_is_asked_for_ends_it_on_all(tmp_path, shard):
    assert on_ranks(2, stop_at, experiment(tmp_path), 1, {"train.shard": shard}) == [1, 1]
    assert folder_of(tmp_path).checkpoints.newest_step() == 1


def test_a_stop_does_not_wait_for_the_remaining_micro_batches(tmp_path, monkeypatch):
    def forward(self, model, batch):
        passes.append(torch.is_grad_enabled())
        trainer.request_stop()
        return Retrieval.forward(self, model, batch)

    monkeypatch.setattr(Varied, "forward", forward)
    passes, trainer = [], Trainer(load_experiment(experiment(tmp_path, "Varied"), {"train.micro_batches": 4}))
    with pytest.raises(Stopped):
        trainer.fit()
    assert passes == [False]


def test_its_passes_leave_the_buffers_as_they_were(tmp_path):
    trainer = Trainer(load_experiment(experiment(tmp_path, "Varied"), {"model.batch_norm": True}))
    trainer.fit()
    assert trainer.model["query"][-1].num_batches_tracked == 4


@long
def test_in_fp16_the_cached_gradient_is_scaled_with_the_loss(tmp_path):
    """The first steps overflow and are skipped. Every step has all the pairs, so the next is like fp32's first."""
    keys = {"train.batch_size": 256, "train.max_steps": 10, "model.dropout": 0.0}
    train(experiment(tmp_path / "fp32", "Varied"), keys)
    train(experiment(tmp_path / "fp16", "Varied"), keys | {"train.precision": "fp16"})
    expected = history(tmp_path / "fp32")[0]
    found = next(row for row in history(tmp_path / "fp16", "train") if row["gradient_norm"])
    for name in ("loss", "gradient_norm"):
        assert found[name] == pytest.approx(expected[name], rel=0.01)


@long
def test_evaluate_gives_the_loss_of_the_best_validation(tmp_path):
    train(experiment(tmp_path))
    scores = json.loads(podtrain("evaluate", tmp_path, "--json").stdout)
    assert scores["loss"] == pytest.approx(min(row["loss"] for row in history(tmp_path, "val")))


@pytest.mark.parametrize("result", [None, {}, {0: None, 1: None}])
def test_a_result_without_the_steps_keys_is_refused(tmp_path, monkeypatch, result):
    monkeypatch.setattr(Varied, "prepare_step", lambda self, model, step: result)
    with pytest.raises(InputError, match=r"prepare_step\(\) must return a dict with the keys of step.micro_batches"):
        train(experiment(tmp_path, "Varied"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, step: step.gather({"all": 1}), r"step.gather\(\) takes a dict with the keys"),
        (lambda model, step: step.gather([1]), r"step.gather\(\) takes a dict with the keys"),
        (lambda model, step: model["query"](torch.zeros(8)), r"the weight query.0.weight outside step.map"),
        (lambda model, step: [step.map(len), model["query"][0].bias.exp()], r"the weight query.0.bias outside"),
    ],
)
def test_a_mistake_that_would_change_the_result_in_silence_is_refused(tmp_path, monkeypatch, mistake, message):
    def prepare_step(self, model, step):
        assert next(model.parameters()).device.type == "cpu"
        mistake(model, step)

    monkeypatch.setattr(Varied, "prepare_step", prepare_step)
    with pytest.raises(InputError, match=message):
        train(experiment(tmp_path, "Varied"))


def train_with_an_early_return(values, keys):
    def prepare_step(self, model, step):
        return Retrieval.prepare_step(self, model, step) if step.micro_batches else {}

    Varied.prepare_step = prepare_step
    with pytest.raises(InputError, match="Every process must make the same calls"):
        train(values, keys)


def test_an_idle_process_that_skips_the_calls_stops_all_with_a_message(tmp_path):
    on_ranks(2, train_with_an_early_return, experiment(tmp_path, "Varied"), {"train.batch_size": 1})


@long
@pytest.mark.parametrize("task", ["causal_lm", "causal_lm_with_lora"])
def test_a_loss_on_sequences_logprobs_is_the_same_for_a_sharded_model(make, tmp_path, task):
    values = make(task) | {"task": f"{TASKS}:Centred", "validation": {"every_steps": 2}}
    values["train"] = {"max_steps": 3, "batch_size": 4, "micro_batches": 5, "exact": True}
    train(values, {"output": tmp_path / "one"})
    on_ranks(3, train, values, {"output": tmp_path / "three", "train.shard": "all"})
    assert_close_histories(tmp_path / "three", tmp_path / "one", 1e-5)
    assert all(row["gradient_norm"] > 0 for row in history(tmp_path / "one", "train"))
