"""A tiny model learns rows by heart in each way of writing calls, and real Ollama must read them as podtrain does."""

import pytest

from tests.support.models.chat_templates import calls, trl_templates, turn
from tests.support.models.served import qwen2_tokenizer, served_model
from tests.support.ollama import as_prediction, comparable
from tests.support.processes import podtrain
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from train_entry import Trainer, load_experiment

pytestmark = pytest.mark.long

TEMPLATES = {file.stem: file for file in trl_templates()}
_PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer"}, "port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": _PARAMETERS}}]
ANSWERS = {
    "sky": turn("assistant", "blue"),
    "sea": turn("assistant", tool_calls=calls({"days": 2, "port": "Brill"})),
    "cove": turn("assistant", tool_calls=calls({"port": "Ash"}, {"days": 3})),
    "moss": turn("assistant", "green", reasoning_content="it grows"),
}
# How many of the answers each template can write.
COUNTS = {"qwen3": 4, "qwen3_5_think": 4, "qwen3_5_nothink": 3, "llama3_1": 2, "mistral_medium_3_5": 3}
COUNTS |= {"deepseekv3_v4": 3}


@pytest.mark.parametrize("name", COUNTS)
def test_ollama_parses_answers_reasoning_and_calls(ollama, experiment, tmp_path, name):  # noqa: F811
    model = served_model(tmp_path / "base", tokenizer=qwen2_tokenizer(TEMPLATES[name].read_text()))
    answers = dict(list(ANSWERS.items())[: COUNTS[name]])
    # A question that is said many times stands out from the long prompt.
    questions = [
        {"messages": [turn("system", "Hi"), turn("user", f" {word}" * 30)], "tools": TOOLS} for word in answers
    ]
    rows = [q | {"messages": [*q["messages"], answer]} for q, answer in zip(questions, answers.values(), strict=True)]
    keys = {"train.max_steps": 120, "train.batch_size": len(rows), "model.generation.max_new_tokens": 150}
    with Trainer(load_experiment(experiment(rows, model, val=None), keys)) as trainer:
        trainer.fit()
        predictions = list(map(comparable, trainer.predict(questions)))
    learnt = [(each["prediction"], each["reasoning"], len(each["tool_calls"])) for each in predictions]
    assert learnt == [
        (a["content"], a.get("reasoning_content"), len(a.get("tool_calls", ()))) for a in answers.values()
    ]

    podtrain("download", tmp_path / "run", tmp_path / "export", "--merge")
    ollama.create("parrot", tmp_path / "export/Modelfile")
    assert [as_prediction(ollama.chat("parrot", **question)) for question in questions] == predictions
