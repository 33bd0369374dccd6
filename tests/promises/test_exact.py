"""With `train.exact`, a run has the same bits at any process count."""

import logging
import os
from unittest import mock

import pytest
import torch

from tests.promises.test_every_task import for_tasks
from tests.support.processes import on_ranks, podtrain, write_experiment
from tests.support.tasks.own_tasks import Restless
from tests.support.training import fit, folder_of, history, outcome_of, stop_at
from train_entry import Callback, Trainer, load_experiment
from train_entry.errors import InputError

IN_CI = ("own_task", "text_to_pose", "masked_lm", "probe", "tagging", "causal_lm_with_lora", "seq2seq")


def exact(values):
    """Adds all that a last bit could change: clipping, a plateau schedule, the best model and an early stop."""
    # One and two processes take whole groups of these nine, and three and five take single micro-batches.
    values["train"] = {"epochs": 6, "batch_size": 11, "micro_batches": 9, "clip_norm": 0.1, "exact": True}
    values["schedule"] = {"type": "plateau", "patience": 1, "factor": 0.5}
    values["validation"] = {"every_steps": 1, "batch_size": 2, "patience": 3, "on_train": True}
    values["validation"] |= {"metric": "train_loss", "mode": "max"}  # which soon stops improving
    return values


def assert_same_bits_at(counts, values, tmp_path):
    fit(values)
    assert "no new best" in folder_of(values["output"]).status().reason
    assert len({row["lr"] for row in history(values["output"], "train")}) > 1
    for count in counts:
        on_ranks(count, fit, values, {"output": str(tmp_path / f"on-{count}")})
        assert outcome_of(tmp_path / f"on-{count}") == outcome_of(values["output"]), count


@for_tasks(*IN_CI, "classification_mixture")
def test_three_processes_give_the_bits_of_one(make, tmp_path, task):
    assert_same_bits_at([3], exact(make(task)), tmp_path)


@for_tasks()
def test_two_and_five_processes_do_too(make, tmp_path, task):
    assert_same_bits_at([2, 5], exact(make(task)), tmp_path)


def test_without_it_they_differ(make, tmp_path):
    values = exact(make("tagging"))
    values["train"]["exact"] = False
    with pytest.raises(AssertionError, match=r"^3"):
        assert_same_bits_at([3], values, tmp_path)


@for_tasks()  # in CI, the cluster tests resize an exact job
def test_resizes_leave_no_trace(make, tmp_path, task):
    values = make(task)
    values["train"] |= {"micro_batches": 8, "exact": True, "threads": 2}
    fit(values, {"output": tmp_path / "whole"})
    on_ranks(2, stop_at, values, 2)
    stop_at(values, 3)
    on_ranks(3, fit, values)
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")


def fit_restless(values, output):
    Trainer(values | {"output": output}, Restless()).fit()


@pytest.mark.parametrize("counts", [[3], pytest.param([2, 5], marks=pytest.mark.long)])
def test_running_statistics_sparse_gradients_and_any_generator_are_exact_too(tmp_path, counts):
    values = {"name": "a", "optimizer": {"type": "tests.support.tasks.own_tasks:NoisySgd", "lr": 0.1}}
    values["train"] = {"max_steps": 4, "batch_size": 24, "micro_batches": 8, "exact": True}
    fit_restless(values, tmp_path / "1")
    for count in counts:
        on_ranks(count, fit_restless, values, str(tmp_path / str(count)))
        assert outcome_of(tmp_path / str(count)) == outcome_of(tmp_path / "1")
    tracked = outcome_of(tmp_path / "1")["tensors"]["model/norm.num_batches_tracked"]
    assert int.from_bytes(tracked, "little") == 4


class Observant(Restless):
    """Its model changes a buffer in evaluation too, as the observers of quantisation do."""

    def forward(self, model, batch):
        output = super().forward(model, batch)
        if not model.training:
            model.norm.running_mean.add_(output.mean())
        return output


def fit_observant(output):
    train = {"max_steps": 2, "batch_size": 24, "micro_batches": 2, "exact": True}
    Trainer({"name": "a", "output": output, "train": train, "validation": {"batch_size": 3}}, Observant()).fit()


def test_a_validation_leaves_no_trace_in_the_buffers(tmp_path):
    fit_observant(tmp_path / "1")
    on_ranks(2, fit_observant, str(tmp_path / "2"))
    assert outcome_of(tmp_path / "2") == outcome_of(tmp_path / "1")


class Threads(Callback):
    def on_step(self, trainer, step, losses):
        self.seen = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (3, False)),
        ({"threads": 2}, (2, False)),
        ({"exact": True}, (1, False)),
        ({"exact": True, "threads": 2}, (2, True)),
    ],
)
def test_the_threads_are_the_experiments_and_the_program_gets_its_own_back(make, keys, expected):
    values, callback = make("probe"), Threads()
    values["train"] = {"max_steps": 1, "device": "cpu"} | keys
    values["schedule"] = {}
    torch.set_num_threads(3)
    try:
        Trainer(values, callbacks=[callback]).fit()
        assert callback.seen == expected
        assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (3, False)
    finally:
        torch.set_num_threads(1)


def test_embeddings_that_other_threads_computed_are_not_taken_from_the_cache(make, tmp_path, messages):
    values = make("probe")
    values["data"]["cache"] = str(tmp_path / "cache")
    for name, keys, is_computed in [
        ("a", {}, True),
        ("b", {"train.exact": True}, True),
        ("c", {"train.exact": True}, False),
        ("d", {"train.exact": True, "train.threads": 2}, True),
    ]:
        messages.clear()
        fit(values, keys | {"output": tmp_path / name})
        assert ("Embedding" in messages.text) == is_computed, name


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (["train.compile=true"], "train.compile: cannot go with train.exact"),
        (["train.micro_batches=2", "cluster.nodes=3"], "2 micro-batches cannot occupy 3 processes"),
    ],
)
def test_validate_refuses_what_cannot_be_exact(make, tmp_path, keys, reason):
    flags = [f"--set={key}" for key in ["train.exact=true", *keys]]
    assert reason in podtrain("validate", write_experiment(tmp_path, make()), *flags, code=2).stderr


def test_the_default_micro_batches_of_an_exact_run_never_grow(make, tmp_path, messages):
    values = make("probe")
    values["train"]["exact"] = True
    stop_at(values, 2)
    assert "set train.micro_batches: 1" in messages.text
    refusal = "this run has 1 micro-batches in a step, which cannot occupy 2 processes"
    assert refusal in podtrain("run", write_experiment(tmp_path, values), "--procs=2", code=2).stderr
    assert folder_of(values["output"]).status().attempts == 1
    with pytest.raises(AssertionError, match=refusal):
        on_ranks(2, fit, values)


def test_a_stored_run_goes_on_as_it_began_and_may_change_with_a_notice(make, messages):
    values = make("probe")
    stop_at(values, 2)
    assert folder_of(values["output"]).checkpoints.newest().state["progress"]["platform"] is None
    stop_at(values, 4, {"train.exact": True, "train.threads": 2})
    assert "Notice: train.exact was False and is True" in messages.text
    assert "Notice: train.threads was unset and is 2" in messages.text


def warnings_when_the_last_rank_has_another_torch(values, rank_count):
    is_last = int(os.environ.get("RANK", 0)) == rank_count - 1
    with (
        mock.patch.object(torch, "__version__", "2.99.0" if is_last else torch.__version__),
        mock.patch.object(logging.getLogger("podtrain"), "warning") as warning,
    ):
        stop_at(values, 2)
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_a_process_on_another_platform_is_named(make):
    values = make("probe")
    values["train"] |= {"exact": True, "micro_batches": 2}
    (warning,) = on_ranks(2, warnings_when_the_last_rank_has_another_torch, values, 2)[0]
    assert f"with torch {torch.__version__}, and rank 1 runs on" in warning and "with torch 2.99.0." in warning
    (at_the_resume,) = warnings_when_the_last_rank_has_another_torch(values, 1)
    assert at_the_resume == warning.replace("rank 1", "rank 0")


class Unsuitable(Restless):
    def __init__(self, flaw):
        self.flaw = flaw

    def build_model(self):
        model = super().build_model()
        model.table.max_norm = 1.0 if self.flaw == "max_norm" else None
        return model

    def forward(self, model, batch):
        output = super().forward(model, batch)
        if self.flaw == "put":
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
        if self.flaw == "re-entrant":
            output = output + torch.utils.checkpoint.checkpoint(model.head, output.expand(-1, 4), use_reentrant=True)
        return output


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [("max_norm", "table has max_norm"), ("put", "uses put_, for which"), ("re-entrant", "use_reentrant=False")],
)
def test_a_model_that_cannot_be_exact_is_refused_with_the_reason(tmp_path, flaw, reason):
    values = {"name": "a", "output": tmp_path, "train": {"max_steps": 1, "exact": True, "threads": 2, "device": "cpu"}}
    with pytest.raises(InputError, match=reason):
        Trainer(values, Unsuitable(flaw)).fit()


@pytest.mark.long
def test_the_command_gives_one_hash_whatever_the_cores(make, tmp_path):
    file, hashes = write_experiment(tmp_path, exact(make("tagging"))), set()
    for procs, cores in ((1, "2"), (2, "1")):
        with mock.patch.dict("os.environ", OMP_NUM_THREADS=cores):
            podtrain("run", file, f"--procs={procs}", f"--set=output={tmp_path / cores}")
        hashes.add(folder_of(tmp_path / cores).models.current().files["model.safetensors"].sha256)
    assert len(hashes) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("task", [*IN_CI[1:], "causal_lm"])
def test_on_a_gpu_a_resumed_run_has_the_bits_of_an_unbroken_one(make, tmp_path, task, precision):
    values = make(task)
    values["train"] |= {"exact": True, "micro_batches": 6, "device": "cuda", "precision": precision}
    fit(values, {"output": tmp_path / "whole"})
    stop_at(values, 4)
    Trainer(load_experiment(values)).fit()
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")
