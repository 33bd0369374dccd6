"""`validate`'s plan for large models, of which only the configs exist."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from launcher.actions.checking.plan import check_plan
from launcher.actions.checking.storing import disk_warnings, grace_warnings
from launcher.cli import app
from tests.support.models.bases import edit_json
from tests.support.models.language_models import byte_tokenizer
from tests.support.processes import write_experiment
from train_entry import load_experiment

LLAMA_3 = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
LLAMA_3_8B = LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
LLAMA_3_70B = LLAMA_3 | {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}
WEIGHTS_OF_8B = 8_030_261_248


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The values of a full fine-tune of 8B, whose folder has a config and a tokenizer."""
    folder = tmp_path_factory.mktemp("large")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "model/config.json").write_text(json.dumps(LLAMA_3_8B | {"dtype": "bfloat16"}))
    (folder / "texts.txt").write_text("a cat\n")
    values = {"name": "large", "task": "causal_lm", "output": str(folder / "run"), "train": {"batch_size": 16}}
    return values | {"model": {"pretrained": str(folder / "model")}, "data": {"train": str(folder / "texts.txt")}}


def plan_of(values, overrides, gpu_memory="80Gi"):
    return check_plan(load_experiment(values, overrides), {}, None, gpu_memory)


def advised(message):
    return {key: yaml.safe_load(value) for key, value in re.findall(r"`([\w.]+): (.+?)`", message)}


def test_a_70b_job_is_warned_of_its_disk_grace_and_batch_and_is_advised_more_nodes(large, tmp_path, capsys):
    def warnings(*flags):
        app(["validate", str(file), "--gpu-memory", "80Gi", "--json", *flags], standalone_mode=False)
        return json.loads(capsys.readouterr().out)["warnings"]

    model = {"tokenizer": large["model"]["pretrained"], "config": LLAMA_3_70B | {"num_attention_heads": 64}}
    train = {"batch_size": 8, "precision": "bf16", "shard": "all", "gradient_checkpointing": True}
    cluster = {"nodes": 8, "gpus": 8, "memory": "1000Gi", "disk": "100Gi", "grace_seconds": 10}
    data = large["data"] | {"max_length": 4096}
    file = write_experiment(tmp_path, large | {"model": model, "data": data, "train": train, "cluster": cluster})
    disk, grace, batch = warnings()
    assert disk.startswith("cluster.disk is 100.0 GiB, and a pod writes about 135.3 GiB")
    # An eighth of 70.55 billion weights and of their two moments, at four bytes each.
    assert grace.startswith("cluster.grace_seconds is 10, and a pod needs about 530 s") and "200 MB/s" in grace
    assert batch.startswith("train.batch_size is 8, which leaves the job's 64 GPUs idle 88% of the time")
    memory, *others = warnings("--set", "cluster.nodes=4")
    assert list(advised(memory)) == ["cluster.nodes"] and 4 < advised(memory)["cluster.nodes"] <= 8
    assert len(others) == 3


def test_the_time_of_an_upload_follows_the_store_and_the_fewest_pods_that_share_it(large):
    def seconds(output, **cluster):
        experiment = load_experiment(large | {"output": output, "cluster": cluster | {"grace_seconds": 10}})
        estimate = SimpleNamespace(experiment=experiment, footprint=SimpleNamespace(checkpoint=96e9, shards=1))
        return [int(re.search(r"about (\d+) s", warning)[1]) for warning in grace_warnings(estimate)]

    assert (seconds("/volume/run"), seconds("s3://bucket/run")) == ([480], [240])
    assert (seconds("s3://bucket/run", nodes=8), seconds("s3://bucket/run", nodes=8, min_nodes=2)) == ([30], [120])
    assert seconds("s3://bucket/run", nodes=64) == []


def test_the_sizes_are_the_published_ones_and_auto_is_bf16_on_the_gpus_of_a_job(large):
    estimate = plan_of(large, {"model.lora.rank": 16, "cluster.gpus": 1}, None).estimate
    sizes, parts = estimate.model.sizes, estimate.as_json()["parts"]
    assert (sizes.weights, sizes.trained_weights) == (WEIGHTS_OF_8B, 41_943_040)
    assert sizes.weights == 32 * sizes.block_weights + sizes.weights_outside_blocks
    assert parts["weights"] == 2 * WEIGHTS_OF_8B + 4 * 41_943_040


@pytest.mark.parametrize("skipped", [None, [], ["down_proj"]], ids=["nf4", "published", "published_in_part"])
def test_a_base_in_four_bits_takes_four_and_a_half_bits_for_each_weight_of_its_blocks(large, tmp_path, skipped):
    keys = {"model.lora.rank": 16, "cluster.gpus": 1, "model.dtype": "nf4"}
    if skipped is not None:
        folder = shutil.copytree(large["model"]["pretrained"], tmp_path / "published")
        quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": skipped}
        edit_json(folder / "config.json", quantization_config=quantization)
        keys |= {"model.pretrained": folder, "model.dtype": None}
    block = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336
    small = 32 * (block - 4096 * 14336 * len(skipped or ()))
    expected = 4.5 / 8 * small + 2 * (WEIGHTS_OF_8B - small) + 2 * block + 4 * 41_943_040
    assert plan_of(large, keys, None).estimate.as_json()["parts"]["weights"] == expected


@pytest.mark.gpu_coverage
def test_a_pods_host_memory_holds_the_base_that_each_of_its_processes_loads(large):
    estimate = plan_of(large, {"model.lora.rank": 16, "cluster.gpus": 8}, None).estimate
    bases = 8 * 2 * WEIGHTS_OF_8B
    assert bases < estimate.footprint.on_host(estimate.load) < 1.2 * bases


@pytest.mark.parametrize(("shard", "shards"), [("node", 8), ("all", 16)])
def test_a_sharded_state_is_divided_among_the_fewest_processes_that_may_hold_a_copy(large, shard, shards):
    plan = plan_of(large, {"train.shard": shard, "cluster": {"gpus": 8, "nodes": 4, "min_nodes": 2}})
    parts = plan.as_json()["memory"]["parts"]
    assert 2 * parts["gradients"] == parts["optimizer"] == 8 * WEIGHTS_OF_8B / shards


@pytest.mark.parametrize(
    ("limit", "overrides", "keys"),
    [
        ("300Gi", {"train.micro_batches": 1}, ["train.micro_batches"]),
        ("80Gi", {"cluster.gpus": 8}, ["train.shard"]),
        ("80Gi", {"cluster.gpus": 1}, ["cluster.nodes", "train.shard", "train.gradient_checkpointing"]),
        ("80Gi", {}, ["model.lora"]),
        ("24Gi", {"train.precision": "fp32"}, ["model.lora", "model.dtype", "train.gradient_checkpointing"]),
        ("16Gi", {}, ["model.lora", "model.dtype", "train.gradient_checkpointing"]),
        ("8Gi", {}, []),
        (
            "80Gi",
            {"train.shard": "all", "train.gradient_checkpointing": True, "cluster": {"nodes": 8, "min_nodes": 1}},
            ["cluster.min_nodes"],
        ),
    ],
)
def test_the_advice_names_the_mildest_keys_and_following_it_fits(large, limit, overrides, keys):
    (message,) = plan_of(large, overrides, limit).memory_warnings
    assert list(advised(message)) == keys
    assert plan_of(large, overrides | advised(message), limit).memory_warnings == ([] if keys else [message])


def test_a_small_pod_is_warned_of_its_host_memory(large):
    (message,) = plan_of(large, {"cluster": {"gpus": 2, "memory": "32Gi"}}, None).memory_warnings
    assert re.fullmatch(r"cluster.memory is 32Gi, and training needs about .* Or raise cluster.memory.", message)


def test_a_healthy_job_gets_no_warning(large):
    cluster = {"gpus": 8, "memory": "256Gi", "disk": "50Gi"}
    assert plan_of(large, {"model.lora.rank": 16, "cluster": cluster}).warnings == []


def test_the_disk_holds_a_fetched_model_and_the_tokens_of_a_remote_cache(make, tmp_path):
    values = make("seq2seq") | {"cluster": {"disk": "1Gi"}}
    values["data"] = {"train": {"source": values["data"]["train"], "target": values["data"]["train"]}}
    estimate = plan_of(values, {}).estimate
    assert disk_warnings(estimate, tokens=1 << 30) == []
    remote = {"model.pretrained": "s3://bucket/model", "data.cache": "s3://bucket/cache"}
    estimate = replace(estimate, experiment=load_experiment(values, remote))
    (message,) = disk_warnings(replace(estimate, model=replace(estimate.model, stored_bytes=3 << 30)), tokens=1 << 30)
    assert "writes about 7.0 GiB: the pretrained model 3.0, the tokens 4.0" in message


def test_a_folder_that_lies_on_a_volume_does_not_count_against_the_disk(large):
    def warns(pod):
        return any("cluster.disk" in each for each in plan_of(large, {"cluster": {"disk": "9Gi", "pod": pod}}).warnings)

    volume = {"name": "tmp", "emptyDir": None, "persistentVolumeClaim": {"claimName": "scratch"}}
    assert warns({}) and not warns({"spec": {"volumes": [volume]}})


@pytest.mark.parametrize(
    ("train", "warning"),
    [
        ({"batch_size": 9}, "train.batch_size is 9, which leaves the job's 8 GPUs idle 44% of the time"),
        ({"batch_size": 64, "micro_batches": 10}, "train.micro_batches is 10, which leaves the job's 8 GPUs idle 38%"),
        ({"batch_size": 12}, None),
    ],
)
def test_a_step_that_loads_the_gpus_unevenly_is_named_for_any_task(make, train, warning):
    values = make("text_to_pose") | {"train": train, "cluster": {"gpus": 8}}
    assert [each.startswith(warning) for each in plan_of(values, {}, None).warnings] == ([True] if warning else [])
