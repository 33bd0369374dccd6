"""The promises, with `train.shard`."""

import pytest

from tests.promises.test_every_task import for_tasks, numbers
from tests.promises.test_exact import exact
from tests.support.processes import on_ranks
from tests.support.training import history, outcome_of, stop_at, train

ALL, NODE = {"train.shard": "all"}, {"train.shard": "node"}
long = pytest.mark.long


def without_dropout(values):
    model = values["model"]
    if values["task"] != "digits:Digits":
        model["dropout"] = 0.0
    if "lora" in model:
        model["lora"]["dropout"] = 0.0
    return values


@for_tasks("own_task", "tagging", "seq2seq", "masked_lm")
def test_a_run_that_moves_from_three_shards_to_two_and_to_none_follows_an_unsharded_one(make, tmp_path, task):
    values = without_dropout(make(task, val=2))  # fewer examples than processes
    values["train"] = {"max_steps": 50, "batch_size": 5, "micro_batches": 3, "clip_norm": 1.0}  # 22 = 4 * 5 + 2
    values["optimizer"]["lr"] = 0.002
    values["validation"] = {"every_steps": 15, "batch_size": 1}
    train(values)
    moved = {"output": str(tmp_path / "moved")}
    on_ranks(3, stop_at, values, 17, moved | ALL)
    on_ranks(2, stop_at, values, 33, moved | ALL)
    train(values, moved)

    expected = history(values["output"])
    assert len(expected) == 54
    for row, same in zip(history(tmp_path / "moved"), expected, strict=True):
        if task.endswith("bf16"):  # a sum's last bit can decide a rounding, so only bf16's own 8 bits agree
            assert row["loss"] == pytest.approx(same["loss"], rel=2**-8)
        else:
            assert row["loss"] == pytest.approx(same["loss"], abs=1e-4)
            assert numbers(row) == pytest.approx(numbers(same), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("causal_lm", {}),
        ("causal_lm_with_lora", {"train.gradient_checkpointing": True}),
        pytest.param("causal_lm", {"train.precision": "bf16", "train.gradient_checkpointing": True}, marks=long),
        pytest.param("causal_lm", {"train.precision": "fp16"}, marks=long),
        pytest.param("causal_lm", {"train.threads": 2}, marks=long),
        pytest.param("causal_lm", {"model.freeze": {"layers": [0], "embeddings": True}}, marks=long),
        pytest.param("causal_lm", {"train.clip_norm": None, "train.clip_value": 0.001}, marks=long),
        pytest.param("causal_lm_with_lora", {"train.precision": "bf16"}, marks=long),
        pytest.param("causal_lm_with_lora_in_bf16", {}, marks=long),
        *(
            pytest.param("causal_lm", {"optimizer": {"type": name, "lr": 0.01} | keys}, marks=long)
            for name, keys in {
                "sgd": {"momentum": 0.9},
                "adam": {},
                "radam": {},
                "adagrad": {},
                "adadelta": {},
                "rmsprop": {},
            }.items()
        ),
    ],
    ids=str,
)
def test_an_exact_language_model_has_the_same_bits_however_it_is_sharded(make, tmp_path, task, changes):
    values = exact(make(task))
    values["validation"]["patience"] = None
    values["train"]["epochs"] = 4
    train(values, changes)
    moved = changes | {"output": str(tmp_path / "moved")}
    on_ranks(3, stop_at, values, 3, moved | ALL)
    stop_at(values, 4, moved)
    on_ranks(2, stop_at, values, 5, moved | ALL)
    on_ranks(4, train, values, moved | NODE, per_node=2)
    assert outcome_of(tmp_path / "moved") == outcome_of(values["output"])


def resume_sharded(values, whole):
    train(values, ALL | {"output": whole})
    stops = [stop_at(values, step, ALL) for step in (1, 3, 5)]  # at 3 the stop comes during a validation
    train(values, ALL)
    return stops


@for_tasks("classification")
def test_a_sharded_run_resumes_bit_for_bit(make, tmp_path, task):
    values = make(task)
    assert on_ranks(2, resume_sharded, values, str(tmp_path / "whole")) == [[1, 3, 5]] * 2
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")
