"""The promises, with `train.shard`."""

import json
import shutil
from collections import defaultdict

import pytest
import torch

from tests.promises.test_every_task import for_tasks, numbers
from tests.promises.test_exact import exact
from tests.support.cases import SHARDABLE
from tests.support.models.language_models import tiny_language_model
from tests.support.processes import on_ranks
from tests.support.shared import CHECKOUT
from tests.support.training import folder_of, history, outcome_of, stop_at, train
from train_entry import InputError, PodtrainError, Trainer, load_experiment
from train_entry.distributed.sharding.weights import differentiable
from train_entry.runs.weights.checkpoints import Receipt

ALL, NODE = {"train.shard": "all"}, {"train.shard": "node"}
long = pytest.mark.long


def without_dropout(values):
    model = values["model"]
    if values["task"] != "digits:Digits":
        model["dropout"] = 0.0
    if "lora" in model:
        model["lora"]["dropout"] = 0.0
    return values


def with_wide_matrices(values, folder):
    """Weights are cut only at multiples of 1,024 values, so the matrices of a tiny model would stay whole."""
    if values["model"].get("dtype") is None:
        values["model"]["pretrained"] = str(tiny_language_model(folder / "wide", hidden_size=40, intermediate_size=77))
    return values


def assert_follows(output, expected, tolerance=1e-4):
    for row, same in zip(history(output), history(expected), strict=True):
        assert row["loss"] == pytest.approx(same["loss"], abs=tolerance)
        assert numbers(row) == pytest.approx(numbers(same), rel=10 * tolerance, abs=tolerance)


@for_tasks(among=SHARDABLE)  # in CI, the exact language model makes such a move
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
    if task.endswith("bf16"):  # a sum's last bit can decide a rounding, so only bf16's own 8 bits agree
        losses = [row["loss"] for row in history(tmp_path / "moved")]
        assert losses == pytest.approx([row["loss"] for row in expected], rel=2**-8)
    else:
        assert_follows(tmp_path / "moved", values["output"])


@long
@pytest.mark.parametrize("changes", [{}, {"train.compile": True}], ids=str)
def test_two_nodes_that_each_shard_a_copy_follow_an_unsharded_run(make, tmp_path, changes):
    values = without_dropout(with_wide_matrices(make("causal_lm"), tmp_path))
    values["train"]["micro_batches"] = 6
    train(values)
    on_ranks(4, train, values, NODE | changes | {"output": str(tmp_path / "sharded")}, per_node=2)
    assert_follows(tmp_path / "sharded", values["output"])


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("causal_lm", {}),
        ("causal_lm_with_lora", {"train.gradient_checkpointing": "all"}),
        ("causal_lm", {"train.precision": "bf16", "train.gradient_checkpointing": "all"}),
        ("causal_lm", {"train.precision": "fp16"}),
        ("causal_lm", {"train.threads": 2}),
        ("causal_lm", {"model.freeze": {"layers": [0], "embeddings": True}}),
        ("causal_lm", {"train.clip_norm": None, "train.clip_value": 0.001}),
        ("causal_lm_with_lora", {"train.precision": "bf16"}),
        ("causal_lm_with_lora_in_bf16", {}),
        *(
            ("causal_lm", {"optimizer": {"type": name, "lr": 0.01} | keys})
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
@pytest.mark.long
def test_an_exact_language_model_has_the_same_bits_however_it_is_sharded(make, tmp_path, task, changes):
    values = exact(with_wide_matrices(make(task), tmp_path))
    values["validation"]["patience"] = None
    values["train"]["epochs"] = 4
    train(values, changes)
    moved = changes | {"output": str(tmp_path / "moved")}
    on_ranks(3, stop_at, values, 3, moved | ALL)
    stop_at(values, 4, moved)
    on_ranks(2, stop_at, values, 5, moved | ALL)
    on_ranks(4, train, values, moved | NODE, per_node=2)
    assert outcome_of(tmp_path / "moved") == outcome_of(values["output"])


@long
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_that_are_gathered_in_bf16_give_an_unsharded_runs_bits(make, tmp_path, family):
    values = exact(make("causal_lm"))
    model = tiny_language_model(tmp_path / family, family, num_local_experts=3, num_experts_per_tok=2)
    changes = {"model.pretrained": str(model), "train.precision": "bf16"}
    train(values, changes)
    by_dtype = on_ranks(2, names_by_gathered_dtype, values, changes | ALL | {"output": str(tmp_path / "sharded")})[0]
    assert outcome_of(tmp_path / "sharded") == outcome_of(values["output"])
    assert {"gate_up_proj", "down_proj"} <= by_dtype[torch.bfloat16] - by_dtype[torch.float32]


def names_by_gathered_dtype(values, changes):
    """Trains, and returns the last parts of the weights' names."""
    trainer, names = Trainer(load_experiment(values, changes)), defaultdict(set)
    trainer.fit()
    for name, weight in trainer.model.named_parameters():
        names[differentiable(weight).dtype].add(name.rpartition(".")[2])
    return names


def resume_sharded(values, whole):
    train(values, ALL | {"output": whole})
    stops = [stop_at(values, step, ALL) for step in (1, 3, 5)]  # at 3 the stop comes during a validation
    train(values, ALL)
    return stops


@for_tasks("own_task", among=SHARDABLE)
def test_a_sharded_run_resumes_bit_for_bit(make, tmp_path, task):
    values = make(task)
    assert on_ranks(2, resume_sharded, values, str(tmp_path / "whole")) == [[1, 3, 5]] * 2
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


DAMAGES = {
    "missing": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-4]),
    "flipped": flip_a_bit,
}


def resume_each(values, outputs):
    for output in outputs:
        train(values, ALL | {"output": output})


def error_of(values, overrides):
    with pytest.raises(InputError) as raised:
        train(values, overrides)
    return str(raised.value)


def test_all_ranks_fall_back_together_if_one_piece_is_damaged(make, tmp_path):
    """A rank that kept its own whole piece of the newer checkpoint would end with other bits."""
    values = exact(make("causal_lm")) | {"checkpoint": {"every_steps": 2}}
    values["validation"]["patience"] = None
    values["train"]["epochs"] = 2
    train(values, {"output": tmp_path / "whole"})
    on_ranks(3, stop_at, values, 4, ALL)
    for number, (name, damage) in enumerate(DAMAGES.items()):
        copy = shutil.copytree(values["output"], tmp_path / name)
        damage(*copy.glob(f"checkpoints/step-00000004/*.piece-0000{number}.safetensors"))
    on_ranks(2, resume_each, values, [str(tmp_path / name) for name in DAMAGES])
    for name in DAMAGES:
        assert outcome_of(tmp_path / name) == outcome_of(tmp_path / "whole"), name

    for piece in tmp_path.glob("run/checkpoints/*/*.piece-00002.safetensors"):
        flip_a_bit(piece)
    for message in on_ranks(2, error_of, values, ALL):
        assert message.startswith("No whole checkpoint to resume")


def train_with_a_store_of_its_own(values):
    """Rank 0 never sees rank 1's receipt, as on nodes whose `output` is a local disk."""
    Receipt.write = lambda *_: None
    try:
        train(values, ALL | {"cluster.stall_seconds": 10})
    except PodtrainError as error:
        return str(error)


@long
def test_no_checkpoint_is_committed_until_every_piece_is_stored(make):
    values = make("own_task")
    assert "Only 1 of the 2 pieces" in on_ranks(2, train_with_a_store_of_its_own, values)[0]
    assert folder_of(values["output"]).checkpoints.committed() == {}


@pytest.mark.parametrize(
    "name",
    ["tagging", *(pytest.param(name, marks=long) for name in ("bitfit", "classification", "masked_lm", "probe"))],
)
def test_a_checkpoint_of_the_first_release_resumes_sharded(tmp_path, name):
    root = shutil.copytree(CHECKOUT / "tests/stored/format-1", tmp_path / "stored")
    on_ranks(2, train, root / f"{name}.yaml", ALL)
    expected = json.loads((root / "losses.json").read_text())[name]
    assert [row["loss"] for row in history(root / name)] == pytest.approx(expected, rel=1e-3)
    assert folder_of(root / name).checkpoints.newest().pieces


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.device": {"bert.embeddings": "cpu"}}, "cannot go with a map in train.device"),
        ({"optimizer": {"type": "torch.optim:Adafactor"}}, "may need their shapes or norms"),
        ({"train.exact": True, "train.threads": 2, "optimizer.type": "radam"}, "depend on where the weights are cut"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_file(make, changes, message):
    load_experiment(make(), changes)
    with pytest.raises(InputError, match=f"train.shard: .*{message}"):
        load_experiment(make(), changes | ALL)
