import json
import os
from unittest import mock

import pytest
import transformers

from tests.support.models.language_models import tiny_language_model
from tests.support.processes import on_ranks, write_experiment
from tests.support.training import fit, history, outcome_of, stop_at
from train_entry import InputError, Trainer, load_experiment
from train_entry.commands.inference import print_predictions
from train_entry.commands.models import ModelRequest
from train_entry.errors import Stopped
from train_entry.models.generation.generate import Generator
from train_entry.tasks.language.keys import GENERATION_METRICS

TURNS = [("the red cat", "a dog runs"), ("ada", "alan sings in paris"), ("a bird sleeps on", "not"), ("bad", "good")]
CHATS = [[{"role": "user", "content": ask}, {"role": "assistant", "content": answer}] for ask, answer in TURNS]
SAMPLING = {"do_sample": True, "temperature": 2.0, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def instruct_model(tmp_path_factory):
    """A chat model whose own settings are to sample, and do not stop at the end of a turn."""
    folder = tiny_language_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=48)
    transformers.GenerationConfig(do_sample=True, temperature=9.0, eos_token_id=2).save_pretrained(folder)
    return folder


@pytest.fixture
def values(tmp_path, instruct_model):
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in CHATS))
    return {
        "name": "e",
        "task": "causal_lm",
        "output": str(tmp_path / "run"),
        "model": {"pretrained": str(instruct_model)},
        "data": dict.fromkeys(("train", "val"), str(tmp_path / "chats.jsonl")),
        "train": {"max_steps": 1, "batch_size": 4, "device": "cpu"},
    }


@pytest.fixture
def raw_text(tmp_path):
    (tmp_path / "raw.txt").write_text("the red cat runs\na dog sleeps in paris\n")
    return dict.fromkeys(("data.train", "data.val"), str(tmp_path / "raw.txt"))


def predicted(capsys, run, overrides, model=None):
    """Returns the texts that `podtrain predict` prints for the validation data."""
    capsys.readouterr()
    print_predictions(ModelRequest(run=str(run), model=model, overrides=overrides | {"train.device": "cpu"}))
    return [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()]


def plain_generate(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [
        tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt") for chat in CHATS
    ]
    outputs = [model.generate(**prompt, **options)[0, prompt.input_ids.shape[1] :] for prompt in prompts]
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


def test_the_export_stops_where_the_answer_ends_in_plain_generate_and_in_a_pipeline(values):
    overfit = {"train.max_steps": 50, "validation.every_steps": 50, "optimizer.lr": 2e-2}
    fit(values, overfit | {"validation.metric": "exact_match"})
    assert history(values["output"], "val")[-1]["exact_match"] == 1
    folder, answers = f"{values['output']}/model", [answer for _, answer in TURNS]
    assert plain_generate(folder, do_sample=False) == answers
    pipeline = transformers.pipeline("text-generation", folder)
    assert [pipeline(chat[:1], do_sample=False)[0]["generated_text"][-1]["content"] for chat in CHATS] == answers


def test_the_export_has_the_experiments_settings_and_predict_takes_others(values, tmp_path, capsys):
    fit(values, {"model.generation": SAMPLING})
    folder = f"{values['output']}/model"
    exported = transformers.GenerationConfig.from_pretrained(folder).to_dict()
    assert exported.items() >= (SAMPLING | {"eos_token_id": [4, 2]}).items()

    beams = {"model.generation.do_sample": False, "model.generation.num_beams": 4}
    expected = plain_generate(folder, do_sample=False, num_beams=4)
    assert expected != plain_generate(folder, do_sample=False)
    assert predicted(capsys, values["output"], beams) == expected
    file = write_experiment(tmp_path, values | {"model": {"pretrained": "other/model", "generation": SAMPLING}})
    assert predicted(capsys, file, beams, model=folder) == expected


def test_samples_follow_the_seed_and_the_row_and_not_the_step(values, tmp_path):
    keys = {"model.generation": SAMPLING, "optimizer.lr": 1e-30}
    trainer = Trainer(load_experiment(values, keys))
    before = trainer.predict(["a cat"] * 3)
    trainer.fit()
    assert trainer.predict(["a cat", "the very good dog", "a cat"])[::2] == before[::2]
    assert len({row["prediction"] for row in before}) == 3
    with Trainer(load_experiment(values, keys | {"seed": 1, "output": str(tmp_path / "other")})) as other:
        assert other.predict(["a cat"] * 3) != before


def test_a_resumed_run_generates_as_one_that_exported_before(values, tmp_path):
    keys = {"model.generation": SAMPLING, "train.max_steps": 3}
    fit(values, keys | {"output": str(tmp_path / "whole")})
    assert stop_at(values, 2, keys) == 2
    fit(values, keys)
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("overrides", "is_scored"),
    [
        ({}, False),
        ({"model.generation": {}}, True),
        ({"validation.metric": "rougeL"}, True),
        ({"validation.answer_pattern": r"\w+$"}, True),
    ],
)
def test_a_decoder_generates_for_all_validation_data_only_on_request(values, messages, overrides, is_scored):
    fit(values, overrides)
    scores = history(values["output"], "val")[0].keys() - {"step", "split"}
    of_generations = {*GENERATION_METRICS, "generation_rows"} if is_scored else set()
    assert scores == {"loss", "perplexity", "token_accuracy", "target_rows", *of_generations}
    assert messages.text.count("prediction: ") == 3


def test_cut_generations_and_references_without_an_answer_are_counted(values, messages):
    keys = {"model.generation": {"min_new_tokens": 2, "max_new_tokens": 2}, "validation.answer_pattern": "runs|paris|x"}
    with Trainer(load_experiment(values, keys)) as trainer:
        trainer.evaluate()
        assert trainer.predict(["ada"])[0] == {"prediction": mock.ANY, "answer": None, "finish_reason": "length"}
    assert "4 of 4 generations reached the length limit" in messages.text
    assert "answer_pattern matches nothing in 2 of 4 references" in messages.text


def test_raw_text_logs_no_generations_and_has_no_scores_of_them(values, raw_text, messages):
    fit(values, raw_text | {"model.generation": {"max_new_tokens": 4}})
    assert "prediction" not in messages.text and "bleu" not in history(values["output"], "val")[0]


@pytest.mark.parametrize(("key", "value"), [("validation.metric", "bleu"), ("validation.answer_pattern", "a")])
def test_a_metric_of_generations_on_raw_text_is_refused_before_training(values, raw_text, key, value):
    with pytest.raises(InputError, match=f"{key}: the validation data is raw text"):
        Trainer(load_experiment(values, raw_text | {key: value}))


def test_a_metric_of_the_training_data_is_judged_by_that_data(values, raw_text):
    keys = {"validation.metric": "train_bleu", "validation.on_train": True, "model.generation.max_new_tokens": 2}
    with pytest.raises(InputError, match=r"validation\.metric: the training data is raw text"):
        Trainer(load_experiment(values, keys | {"data.train": raw_text["data.train"]}))
    fit(values, keys | {"data.val": raw_text["data.val"]})
    assert history(values["output"], "val")[0]["train_generation_rows"] == len(CHATS)


def test_an_answer_pattern_must_be_a_regex_and_belong_to_a_task_that_generates(values):
    with pytest.raises(InputError, match=r"validation.answer_pattern: '\(' is not a regular expression"):
        load_experiment(values, {"validation.answer_pattern": "("})
    with pytest.raises(InputError, match=r"validation.answer_pattern: this task has no metric exact_match"):
        load_experiment(values, {"validation.answer_pattern": "a", "task": "classification"})


def passes_until_stopped(values, stopping_rank):
    """Has one rank ask to stop in the third of a generation's 20 steps. Returns how many steps this rank made."""
    trainer = Trainer(load_experiment(values, {"model.generation": {"min_new_tokens": 20, "max_new_tokens": 20}}))
    passes = []

    def count(module, arguments, output):
        passes.append(1)
        if len(passes) == 3 and int(os.environ.get("RANK", 0)) == stopping_rank:
            trainer.request_stop()

    trainer.model.register_forward_hook(count)
    with trainer, pytest.raises(Stopped):
        trainer.predict(["a cat"] * 4)
    return len(passes)


def test_a_stop_ends_a_generation_at_its_next_token(values):
    assert passes_until_stopped(values, 0) == 3


def test_a_stop_within_the_last_generation_of_one_rank_stops_all(values):
    assert on_ranks(2, passes_until_stopped, values | {"validation": {"batch_size": 2}}, 1) == [20, 3]


@pytest.mark.parametrize("task", ["causal_lm", pytest.param("seq2seq", marks=pytest.mark.long)])
def test_the_generator_gets_more_prompts_than_a_training_batch_has_unless_a_size_is_set(make, monkeypatch, task):
    def sizes(keys):
        calls.clear()
        with Trainer(load_experiment(values, {"train.batch_size": 2} | keys)) as trainer:
            trainer.evaluate("val")
            return len(trainer.predict("val")), calls

    def recording(generator, prompts, seeds):
        calls.append(len(seeds))
        return generate(generator, prompts, seeds)

    values, calls, generate = make(task), [], Generator.generate
    monkeypatch.setattr(Generator, "generate", recording)
    rows, found = sizes({})
    assert rows > 3 and found == [rows, rows]
    assert max(sizes({"validation.batch_size": 3})[1]) == 3
