"""`examples/assistant/`, from its data to its export, and that export in real Ollama."""

import json
import runpy
import shutil

import pytest
import transformers

from tests.support.models.served import qwen2_tokenizer, served_model
from tests.support.ollama import as_prediction, comparable, running_ollama
from tests.support.processes import podtrain
from tests.support.shared import CHECKOUT
from tests.support.training import history
from train_entry import Trainer, load_experiment


@pytest.fixture
def example(tmp_path):
    """The experiment file in a copy of the example, whose data has been written."""
    folder = shutil.copytree(CHECKOUT / "examples/assistant", tmp_path / "examples/assistant")
    runpy.run_path(folder / "make_data.py")["main"](tmp_path / "runs/data/assistant")
    return folder / "assistant.yaml"


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_it_trains_a_stand_in_and_exports_it_with_its_tools(example, tmp_path):
    template = example.with_name("template.jinja").read_text()
    model = served_model(tmp_path / "model", tokenizer=qwen2_tokenizer(template), num_hidden_layers=1)
    keys = {"model.pretrained": str(model), "output": str(tmp_path / "run"), "train.max_steps": 2}
    with Trainer(load_experiment(example, keys | {"model.generation.max_new_tokens": 2})) as trainer:
        trainer.fit()
    assert {"right_action", "right_action/tools", "loss/chats"} <= set(history(tmp_path / "run", "val")[-1])
    said = podtrain("download", tmp_path / "run", tmp_path / "export", "--merge").stderr
    modelfile = (tmp_path / "export/Modelfile").read_text()
    assert "\nFROM .\n" in modelfile and "{{- if .ToolCalls }}<tool_call>" in modelfile and "differ" not in said


def test_its_scorer_wants_the_right_call_or_none(example):
    def turn(content="", **arguments):
        calls = [{"type": "function", "function": {"name": "timer", "arguments": arguments}}] if arguments else []
        return [{"role": "assistant", "content": content, "tool_calls": calls}]

    right_action = runpy.run_path(example.with_name("scorers.py"))["right_action"]
    completions = [turn(minutes=5), turn(minutes=6), turn("Soon."), turn("Hi."), turn(minutes=5), turn()]
    references = [turn(minutes=5)] * 3 + [turn("Hello.")] * 3
    assert right_action(completions=completions, references=references) == [1, 0, 0, 1, 0, 0]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_ollama_answers_as_podtrain_does(example, tmp_path):
    (tmp_path / "home").mkdir()
    with running_ollama(tmp_path / "home") as ollama:
        podtrain("run", example, "--procs", 2, cwd=tmp_path)
        podtrain("download", "runs/assistant", "export", "--merge", cwd=tmp_path)
        ollama.create("assistant", tmp_path / "export/Modelfile")

        # Each turn of the assistant in the test data, after all that comes before it.
        rows = [row for file in sorted(tmp_path.glob("runs/data/assistant/*-test.jsonl")) for row in rows_of(file)]
        turns = [(row, n) for row in rows for n, turn in enumerate(row["messages"]) if turn["role"] == "assistant"]
        chats = [row | {"messages": row["messages"][:number]} for row, number in turns]
        (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        printed = podtrain("predict", "runs/assistant", "--data", "chats.jsonl", cwd=tmp_path).stdout
        predictions = [comparable(json.loads(line)) for line in printed.splitlines()]
        answers = [ollama.chat("assistant", **chat) for chat in chats]
        cut = ollama.chat("assistant", **chats[0], options={"num_predict": 2})

    assert list(map(as_prediction, answers)) == predictions
    assert {each["finish_reason"] for each in predictions} == {"stop"} and cut["done_reason"] == "length"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "runs/assistant/model")
    prompts = [tokenizer.apply_chat_template(c["messages"], c.get("tools"), add_generation_prompt=True) for c in chats]
    assert [answer["prompt_eval_count"] for answer in answers] == [len(prompt["input_ids"]) for prompt in prompts]

    due = [row["messages"][number].get("tool_calls", []) for row, number in turns]
    is_right = [each["tool_calls"] == calls for each, calls in zip(predictions, due, strict=True)]
    assert sum(is_right) >= 0.95 * len(due) and sum(map(bool, due)) > 20
    assert sum(chat["messages"][-1]["role"] == "tool" for chat in chats) > 10
