"""A tiny model learns a few rows by heart in each way of writing calls, and real Ollama must read them as podtrain does."""

import pytest

from tests.support.models.chat_templates import HARDER_ROWS, ROWS, trl_templates
from tests.support.models.served import qwen2_tokenizer, served_model
from tests.support.ollama import as_prediction, comparable
from tests.support.processes import podtrain
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from train_entry import Trainer, load_experiment

pytestmark = pytest.mark.long

TEMPLATES = {file.stem: file for file in trl_templates()}
NAMES = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1", "mistral_medium_3_5", "deepseekv3_v4"]


@pytest.mark.parametrize("name", NAMES)
def test_ollama_parses_answers_reasoning_and_calls(ollama, experiment, tmp_path, name):  # noqa: F811
    model = served_model(tmp_path / "base", tokenizer=qwen2_tokenizer(TEMPLATES[name].read_text()), num_hidden_layers=1)
    rows = [ROWS["answer"], ROWS["call"], *([ROWS["reasoning"]] if name in NAMES[:2] else [])]
    rows += [] if name == "llama3_1" else [HARDER_ROWS["two calls"]]
    rows = [row | {"tools": list(map(_with_sorted_parameters, row.get("tools", ())))} for row in rows]
    keys = {"train.max_steps": 100, "train.batch_size": len(rows), "model.generation.max_new_tokens": 150}
    questions = [row | {"messages": row["messages"][:1]} for row in rows]
    with Trainer(load_experiment(experiment(rows, model, val=None), keys | {"optimizer.lr": 0.02})) as trainer:
        trainer.train()
        predictions = trainer.predict(questions)
    assert [len(each["tool_calls"]) for each in predictions] == [
        len(r["messages"][1].get("tool_calls", ())) for r in rows
    ]

    podtrain("download", tmp_path / "run", tmp_path / "export", "--merge")
    ollama.create("parrot", tmp_path / "export/Modelfile")
    answers = [ollama.chat("parrot", **question) for question in questions]
    assert list(map(as_prediction, answers)) == list(map(comparable, predictions))


def _with_sorted_parameters(tool):
    parameters = tool["function"]["parameters"]
    parameters = parameters | {"properties": dict(sorted(parameters["properties"].items()))}
    return tool | {"function": tool["function"] | {"parameters": parameters}}
