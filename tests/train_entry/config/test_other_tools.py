"""The keys of TRL and Axolotl get an error that gives podtrain's."""

import pydantic
import pytest

from launcher.actions.checking.schema import experiment_schema
from train_entry import InputError, Section, Task, load_experiment
from train_entry.config.other_tools.table import COUNTERPARTS

EXPERIMENT = {"name": "a", "task": "causal_lm", "model": {"pretrained": "a/b"}, "data": {"train": "a.jsonl"}}
NAMES = [name for each in COUNTERPARTS for name in each.names.split()]
PLAIN_NAMES = [name for name in NAMES if "." not in name]


class OwnTask(Task):
    Model = pydantic.create_model(
        "Model", __base__=Section, **dict.fromkeys(set(PLAIN_NAMES) - {"model_config"}, (int, 0))
    )


class BareTask(Task):
    pass


def refusal(source, overrides=None):
    with pytest.raises(InputError) as raised:
        load_experiment(source, overrides)
    return str(raised.value)


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("gradient_accumulation_steps", 4, "use train.batch_size. That counts the examples of a whole step"),
        ("train.per_device_train_batch_size", 4, "use train.batch_size. That counts"),
        ("train.learning_rate", 0.1, "use optimizer.lr."),
        ("optimizer.learning_rate", 0.1, "use optimizer.lr."),
        ("model.lora.r", 8, "In place of it, use model.lora.rank."),
        ("lora.r", 8, "In place of lora.r, use model.lora.rank."),
        ("lora.rank", 8, "use model.lora."),
        ("model.peft_config.lora_alpha", 8, "use model.lora.alpha."),
        ("fsdp_config.activation_checkpointing", True, "use train.shard."),
        ("adapter", "qlora", "also set model.dtype: nf4."),
        ("model.load_in_4bit", True, "use model.dtype."),
        ("data.sample_packing", True, "It is not needed, because podtrain packs"),
        ("data", {"sources": {"a": {"path": "a/b"}}}, "use data.train. It takes a file"),
        ("optimizer", "adamw_torch", "Give the name in optimizer.type. Did you mean 'adamw'?"),
        ("optimizer", {"type": "torch.optim:NAdam", "learning_rate": 0.1}, "use optimizer.lr."),
        ("optimizer.r", 0.1, "Did you mean 'lr'?"),
    ],
)
def test_a_key_gets_its_advice_wherever_it_stands(key, value, advice):
    message = refusal(EXPERIMENT, {key: value})
    assert message.startswith("--set: ") and advice in message


def test_a_few_keys_in_a_file_get_the_line_of_the_first(tmp_path):
    (tmp_path / "e.yaml").write_text("name: a\ntask: causal_lm\nbase_model: a/b\nnum_epochs: 2\nsequence_len: 64\n")
    assert refusal(tmp_path / "e.yaml").endswith(
        "e.yaml:3: base_model: unknown key. In place of it, use model.pretrained."
    )


@pytest.mark.parametrize(("tool", "other"), [("Axolotl", "model_name_or_path"), ("TRL", "base_model")])
def test_a_whole_file_gets_one_short_message(tool, other):
    message = refusal(dict.fromkeys(set(PLAIN_NAMES) - {other}, 1) | {"optimizer": "adamw_torch", "unheard_of": 1})
    assert f"a file for {tool}" in message and "learning_rate -> optimizer.lr" in message
    assert len(message.splitlines()) == 10


def test_a_task_of_ones_own_may_have_these_keys_and_is_not_sent_to_those_that_it_lacks():
    keys = dict.fromkeys(OwnTask.Model.model_fields, 2)
    assert load_experiment({"name": "a", "task": f"{__name__}:OwnTask", "model": keys}).model.learning_rate == 2
    assert (
        "model.lora"
        not in refusal({"name": "a", "task": f"{__name__}:BareTask", "model": {"lora_r": 2}}).split(": ")[-1]
    )


def test_each_key_that_the_advice_names_is_in_the_schema():
    schema = experiment_schema()

    def sections(node):
        """Yields the maps of keys that a part of the schema may stand for."""
        yield node.get("properties", {})
        inner = [*node.get("anyOf", ()), *node.get("allOf", ()), *([node["then"]] if "then" in node else ())]
        for each in [*inner, *([schema["$defs"][node["$ref"].rpartition("/")[2]]] if "$ref" in node else ())]:
            yield from sections(each)

    def has(node, first, *rest):
        return any(first in keys and (not rest or has(keys[first], *rest)) for keys in sections(node))

    words = {word.strip(".,:") for each in COUNTERPARTS for word in each.advice.split()}
    named = {each.key for each in COUNTERPARTS if each.key}
    named |= {word for word in words if "." in word and word.partition(".")[0] in schema["properties"]}
    assert "train.micro_batches" in named and not has(schema, "train", "learning_rate")
    assert [key for key in sorted(named) if not has(schema, *key.split("."))] == []
    assert len(set(NAMES)) == len(NAMES)
