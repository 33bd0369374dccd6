"""The life of a run on the simulated GPU, in bf16, for every task in `CASES`."""

import contextlib

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.promises.test_sharding import without_dropout
from tests.support.cases import CASES, SHARDABLE
from tests.support.gpu import current_gpu, simulated_gpu
from tests.support.inference import exporting_here, printed
from tests.support.jobs.scripted_pods import train_with_a_newcomer
from tests.support.processes import on_ranks
from tests.support.training import folder_of, history, outcome_of, stop_at, train

MODES = {
    "plain": {},
    "exact": {"exact": True},
    "sharded": {"shard": "all"},
    "copy_on_each_node": {"shard": "node", "exact": True, "micro_batches": 4},
}
"""Only with a copy on each node can a sharded newcomer get its state from a peer. That takes four processes."""
IN_CI = [("classification_mixture", "plain"), ("tagging", "exact"), ("causal_lm_with_lora", "sharded")]
WITHOUT_FLASH_ATTENTION = ("own_task", "text_to", "probe", "multi_label_probe", "seq2seq")
"""These have attention of their own or none, a frozen encoder, or T5's bias for positions."""
ON_GPU = {"train.device": "cuda"}
ROUNDING = 2**-6
"""Four of bf16's smallest steps. The last bit of a sum can decide a rounding, and Adam then makes much of little."""


@contextlib.contextmanager
def watching_the_gpu():
    """Yields a dict that gets the devices of the weights that run, and the calls of FlashAttention's backward pass."""
    seen, operators = {"devices": set()}, current_gpu().operators

    def note_devices(module, inputs):
        seen["devices"].update(str(weight.device) for weight in module.parameters(recurse=False))

    operators.clear()
    with register_module_forward_pre_hook(note_devices):
        yield seen
    seen["kernels"] = operators["_flash_attention_backward"]


def watched(function, *arguments, **keywords):
    with watching_the_gpu() as seen:
        return function(*arguments, **keywords), seen


def losses(output):
    return [(row["split"], row["step"]) for row in history(output)], [row["loss"] for row in history(output)]


@pytest.mark.parametrize(
    ("task", "mode"),
    [
        pytest.param(task, mode, marks=() if (task, mode) in IN_CI else pytest.mark.long)
        for task in CASES
        for mode in MODES
        if task in SHARDABLE or "shard" not in MODES[mode]
    ],
)
def test_a_run_moves_between_one_gpu_two_and_a_job_with_a_newcomer_and_then_predicts(make, tmp_path, task, mode):
    values = without_dropout(make(task)) if mode == "sharded" else make(task)
    values["train"] = {"max_steps": 5, "batch_size": 6, "micro_batches": 2, "clip_norm": 1.0} | MODES[mode]
    values["optimizer"]["lr"], values["validation"] = 0.003, {"every_steps": 2}
    output, whole, procs = values["output"], tmp_path / "whole", 2 if mode == "copy_on_each_node" else 1

    texts = tmp_path / "texts.txt" if values["task"] == "masked_lm" else None
    if texts:
        texts.write_text("the [MASK] runs\n")

    with simulated_gpu():
        _, alone = watched(train, values, {"output": whole})
        assert stop_at(values, 1) == 1
        stops, one_node = zip(*on_ranks(2, watched, stop_at, values, 2), strict=True)
        read_checkpoint, newcomer = zip(*train_with_a_newcomer(values, (3, 4), procs, watching_the_gpu), strict=True)
        train(values)

        assert stops == (2, 2) and set(read_checkpoint) == {mode == "sharded"}
        for workers in ([alone], one_node, newcomer):
            assert [seen["devices"] for seen in workers] == [{f"cuda:{index}"} for index in range(len(workers))]
            assert all(seen["kernels"] for seen in workers) or task.startswith(WITHOUT_FLASH_ATTENTION)
        assert folder_of(output).record().build.precision == "bf16"
        assert folder_of(output).checkpoints.newest_whole().state["progress"]["fast_path"]  # it passed its check
        (rows, found), (same_rows, expected) = losses(output), losses(whole)
        assert rows == same_rows and len(rows) == 8
        assert found == pytest.approx(expected, rel=ROUNDING)
        if values["train"].get("exact"):
            assert outcome_of(output) == outcome_of(whole)

        (scores,), scoring = watched(printed, "evaluate", output, overrides=ON_GPU)
        predictions, predicting = watched(printed, "predict", output, texts, overrides=ON_GPU)
        with exporting_here():
            (last_scores,) = printed("evaluate", output, overrides=ON_GPU, step="last")
        assert scoring["devices"] == predicting["devices"] == {"cuda:0"}

    validations = {row["step"]: row["loss"] for row in history(output, "val")}
    assert scores["loss"] == pytest.approx(validations[folder_of(output).status().best.step], rel=2**-8)
    assert last_scores["loss"] == pytest.approx(validations[5], rel=2**-8)
    (on_cpu,) = printed("evaluate", output, overrides={"train.device": "cpu", "train.precision": "fp32"})
    assert scores["loss"] == pytest.approx(on_cpu["loss"], rel=ROUNDING) and scores["loss"] != on_cpu["loss"]
    assert [row.keys() for row in predictions] == [row.keys() for row in printed("predict", output, texts)] != []
