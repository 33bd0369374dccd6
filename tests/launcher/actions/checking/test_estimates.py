"""The estimate of a process's memory, against real tensors and published sizes."""

import json
import re

import numpy as np
import pytest
import torch
import yaml

from launcher.actions.checking.estimates import advice_for, setup_of
from tests.support.models.language_models import byte_tokenizer, tiny_language_model
from tests.support.processes import podtrain, write_experiment
from tests.support.training import encoded
from train_entry import Draw, Trainer, load_experiment
from train_entry.commands.checks import measure

GIB = 1 << 30
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def large(tmp_path, make):
    """An experiment whose model's folder has a config and a tokenizer, and no weights."""
    values, folder = make("causal_lm"), tmp_path / "large"
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA_3_8B))
    values["model"] = {"pretrained": str(folder)}
    values["train"] |= {"batch_size": 16, "precision": "bf16"}
    return values


def test_the_sizes_are_the_published_ones(large):
    sizes = measure(load_experiment(large | {"model": large["model"] | {"lora": {"rank": 16}}}))
    assert (sizes.weights, sizes.adapter_weights) == (8_030_261_248, 41_943_040)
    assert sizes.weights == 32 * sizes.block_weights + sizes.weights_outside_blocks
    assert sizes.weights_outside_blocks == (2 * 128_256 + 2 * 32 + 1) * 4096


@pytest.mark.parametrize(("shard", "shards"), [("node", 8), ("all", 16)])
def test_a_sharded_state_is_divided_among_the_fewest_processes_that_may_hold_a_copy(large, shard, shards):
    experiment = load_experiment(large, {"train.shard": shard, "cluster": {"gpus": 8, "nodes": 4, "min_nodes": 2}})
    parts = setup_of(experiment, measure(load_experiment(large)), {}).process()
    assert 2 * parts["gradients"] == parts["optimizer"] == 8 * 8_030_261_248 / shards
    assert parts["gathered"] > 8 * 2 * 128_256 * 4096  # the table and the head, and their gradients


@pytest.mark.parametrize("task", ["causal_lm", "causal_lm_with_lora", "seq2seq"])
def test_the_parts_are_near_the_bytes_that_training_holds(make, tmp_path, task):
    values = make(task)
    wide = {"d_model": 64, "d_ff": 256, "d_kv": 32} if task == "seq2seq" else {"hidden_size": 64, "head_dim": 16}
    wide |= {} if task == "seq2seq" else {"intermediate_size": 192}
    folder = tiny_language_model(tmp_path / "wide", "t5" if task == "seq2seq" else "llama", **wide)
    values["model"] = {"pretrained": str(folder), "lora": values["model"].get("lora") and {"rank": 16}}
    values["train"], values["schedule"] = {"max_steps": 1, "batch_size": 22}, {}
    trainer = Trainer(values)
    trainer.fit()
    data, weights = encoded(trainer, "train"), list(trainer.model.parameters())
    lengths, kept = trainer.task.lengths(data), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = trainer.task.forward(trainer.model.train(), trainer.task.batch(data, Draw(np.arange(22), 0)))
    assert output.total.requires_grad
    for weight in weights:
        kept.pop(weight.untyped_storage().data_ptr(), None)

    facts = {"rows": 22, "tokens": int(lengths.sum()), "longest": int(lengths.max())}
    parts = setup_of(trainer.experiment, measure(load_experiment(values)), facts).process()
    assert parts["weights"] == pytest.approx(sum(weight.nbytes for weight in weights), rel=0.01)
    trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
    assert parts["optimizer"] / 2 == parts["gradients"] == pytest.approx(trained, rel=0.01)
    assert 1 < parts["activations"] / sum(kept.values()) < 2.5


@pytest.mark.parametrize(
    ("limit", "gpus", "keys"),
    [
        ("1000Gi", 1, None),
        ("200Gi", 1, ["train.micro_batches"]),
        ("80Gi", 8, ["train.shard"]),
        ("80Gi", 1, ["model.lora", "train.micro_batches"]),
        ("24Gi", 1, ["model.lora", "model.dtype", "train.gradient_checkpointing", "train.micro_batches"]),
        ("8Gi", 1, []),
    ],
)
def test_the_advice_names_the_mildest_keys_and_following_it_fits(large, limit, gpus, keys):
    large["cluster"] = {"gpus": gpus}

    def advice(overrides):
        setup = setup_of(load_experiment(large, overrides), sizes, {}, has_gpu=True)
        return advice_for(setup, lambda each: sum(each.process().values()), limit, "--gpu-memory")

    sizes = measure(load_experiment(large))
    if keys is None:
        assert advice({}) == []
        return
    (message,) = advice({})
    changes = dict(re.findall(r"`([\w.]+): (.+?)`", message))
    assert list(changes) == keys
    assert advice({key: yaml.safe_load(value) for key, value in changes.items()}) == ([] if keys else [message])


def test_validate_prints_the_estimate_and_warns_of_a_small_pod(large, tmp_path):
    file = write_experiment(tmp_path, large | {"cluster": {"gpus": 2, "memory": "32Gi"}})
    done = podtrain("validate", file, "--json")
    memory = json.loads(done.stdout)["memory"]
    assert (memory["device"], memory["tokens"], memory["parts"]["optimizer"]) == ("cuda", 8 * 2048, 8 * 8_030_261_248)
    assert memory["pod"] > 32 * GIB
    assert re.search(r"cluster.memory is 32Gi, and training needs about .* Raise cluster.memory", done.stderr)
