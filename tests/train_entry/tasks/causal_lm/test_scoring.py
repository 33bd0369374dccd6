"""What the metrics and the predictions of a decoder make of calls, reasoning and special tokens."""

import json

import pytest
import transformers

from tests.support.inference import printed
from tests.support.models.chat_templates import OWN_TEMPLATES, ROWS, asked, calls, tokenizer_for
from tests.support.models.language_models import tiny_language_model
from tests.support.training import fit, history
from train_entry import Trainer, load_experiment


@pytest.fixture(scope="module")
def calling_model(tmp_path_factory):
    return tiny_language_model(tmp_path_factory.mktemp("calls"), tokenizer=tokenizer_for(OWN_TEMPLATES["blocks"]))


def overfit(steps):
    return {"train.max_steps": steps, "validation.every_steps": steps, "optimizer.lr": 2e-2}


def test_rows_whose_answer_is_a_call_count_in_every_metric(experiment, calling_model, tmp_path):
    rows = [ROWS["answer"], *(asked(f"day {number}", tool_calls=calls({"days": number})) for number in range(9))]
    (tmp_path / "val.jsonl").write_text("\n".join(map(json.dumps, rows)))
    values = experiment(rows[:1], calling_model, val=str(tmp_path / "val.jsonl"))
    fit(values, overfit(40) | {"model.generation.max_new_tokens": 16})
    (scores,) = history(values["output"], "val")
    assert (scores["exact_match"], scores["rouge1"]) == (0.1, 0.1) and scores["chrf"] < 10
    assert (scores["generation_rows"], scores["target_rows"]) == (10, 10)


def test_validation_data_of_calls_alone_has_the_metric(experiment, calling_model):
    values = experiment([ROWS["call"]], calling_model)
    fit(values, {"train.max_steps": 1, "validation.metric": "exact_match", "model.generation.max_new_tokens": 2})
    assert history(values["output"], "val")[0]["exact_match"] == 0


def test_the_loss_covers_only_the_rows_that_keep_a_target(experiment):
    rows = [{"prompt": "a" + " cat" * count, "completion": " runs"} for count in (1, 20)]
    with Trainer(load_experiment(experiment(rows, max_length=8), {"model.generation.max_new_tokens": 1})) as trainer:
        scores = trainer.evaluate()
    assert (scores["target_rows"], scores["generation_rows"]) == (1, 2)


def test_long_reasoning_is_not_cut_off_before_its_answer(experiment, tmp_path):
    tokenizer = tokenizer_for(OWN_TEMPLATES["opens reasoning"])
    model = tiny_language_model(
        tmp_path / "model", tokenizer=tokenizer, max_position_embeddings=300, num_hidden_layers=1
    )
    others = [id_ for id_ in range(len(tokenizer)) if id_ != tokenizer.convert_tokens_to_ids("a")]
    values = experiment([ROWS["answer"]], model)
    with Trainer(load_experiment(values, {"model.generation.suppress_tokens": others})) as trainer:
        (row,) = trainer.predict(["sky"])
    assert len(row["reasoning"]) > 256 and (row["prediction"], row["finish_reason"]) == ("", "length")


def test_a_special_token_can_be_the_answer(experiment, base_model):
    rows = [{"prompt": "red", "completion": "<|start|>"}, {"prompt": "blue", "completion": "<|end|>"}]
    trainer = Trainer(load_experiment(experiment(rows, base_model), overfit(30) | {"validation.metric": "exact_match"}))
    assert trainer.fit().metrics["exact_match"] == 1
    assert [each["prediction"] for each in trainer.predict(["red", "blue"])] == ["<|start|>", "<|end|>"]


def test_the_export_has_the_prompt_of_its_training_and_predicts_the_same_fields_for_all_rows(experiment, tmp_path):
    model = tiny_language_model(
        tmp_path / "model", tokenizer=tokenizer_for("{{ mood }}" + OWN_TEMPLATES["closes reasoning"])
    )
    values = experiment([ROWS["reasoning"]], model)
    fit(
        values,
        {"train.max_steps": 1, "model.chat_template_params.mood": "it's\n", "model.generation.max_new_tokens": 1},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    question = ROWS["reasoning"]["messages"][:1]
    assert tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False) == (
        "it's\n<|user|>moss<|end|><|assistant|><think>\n"
    )
    assert tokenizer.apply_chat_template(question, mood="", tokenize=False) == "<|user|>moss<|end|>"
    (tmp_path / "questions.txt").write_text("moss\n")
    (row,) = printed("predict", tmp_path / "run/model", tmp_path / "questions.txt")
    assert list(row) == ["text", "prediction", "reasoning", "tool_calls", "finish_reason"]
