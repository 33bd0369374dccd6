"""`examples/assistant` in two pods, of which one is killed."""

import json
import runpy
import shutil

import pytest
import transformers

from tests.cluster.harness.drill import last_step
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.pretrained import download_chat_model
from tests.support.models.language_models import byte_tokenizer, tiny_language_model
from tests.support.shared import CHECKOUT
from tests.support.training import history, outcome_of, train
from train_entry import load_experiment

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(2400)]


def example(bench, base, overrides=None):
    """Returns the example's values. Pods cannot reach the hub here, so `submit` uploads the base."""
    code = shutil.copytree(CHECKOUT / "examples/assistant", bench.folder / "examples/assistant")
    runpy.run_path(str(code / "make_data.py"))["main"](bench.folder / "runs/data/assistant")
    keys = {"model.pretrained": base, "cluster.cpu": "50m", "cluster.kind": "job", "logging.every_steps": 1}
    experiment = load_experiment(code / "assistant.yaml", keys | (overrides or {}))
    values = experiment.model_dump(mode="json", exclude_unset=True)
    return {key: value for key, value in values.items() if key not in ("name", "output")}


def train_through_a_lost_pod(bench, values):
    job = bench.job("assistant", values)
    job.submit().finish(0)
    pods = [job.running_pod(node) for node in (0, 1)]
    eventually(lambda: max(last_step(job.log(pod)) for pod in pods) >= 3, "the third step", 600, pause=0.2)
    first = job.run.groups.newest()
    job.processes(1)[0].kill()
    assert job.ending(1500)["type"] == "Complete"

    last, steps = job.run.groups.newest(), values["train"]["max_steps"]
    assert last.members != first.members and 0 < last.position // 2 < steps
    assert [row["step"] for row in history(job.output, "train")] == list(range(1, steps + 1))
    assert {"loss/tools", "loss/chats", "right_action"} <= history(job.output, "val")[-1].keys()
    return job


def test_with_a_tiny_stand_in_for_its_model_it_ends_with_the_bits_of_an_undisturbed_run(bench):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    base = tiny_language_model(bench.folder / "base", tokenizer=tokenizer, max_position_embeddings=2048)
    keys = {"train.max_steps": 100, "train.exact": True, "train.micro_batches": 2, "validation.every_steps": 50}
    values = example(bench, base, keys | {"model.generation.max_new_tokens": 4})
    job = train_through_a_lost_pod(bench, values)
    train(values, {"name": "whole", "output": bench.folder / "whole"})
    assert outcome_of(job.output) == outcome_of(bench.folder / "whole")


@pytest.mark.long
def test_it_learns_to_call_tools_and_exports(bench):
    base = shutil.copytree(download_chat_model(), bench.folder / "base")
    job = train_through_a_lost_pod(bench, example(bench, base))
    assert job.run.status().best.value >= 0.9

    bench.podtrain("download", job.output, bench.folder / "merged", "--merge").finish(0)
    assert {"Modelfile", "README.md"} <= {file.name for file in (bench.folder / "merged").iterdir()}
    rows = map(json.loads, (bench.folder / "runs/data/assistant/tools-test.jsonl").read_text().splitlines())
    row = next(row for row in rows if "tool_calls" in row["messages"][1])
    pipeline = transformers.pipeline("text-generation", str(bench.folder / "merged"), device="cpu")
    (answer,) = pipeline(row["messages"][:1], tools=row["tools"], do_sample=False)
    assert json.dumps(row["messages"][1]["tool_calls"][0]["function"]) in answer["generated_text"][-1]["content"]
