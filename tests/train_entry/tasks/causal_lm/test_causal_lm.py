import datetime
import json
import math
import shutil

import pytest
import transformers

from launcher.actions.submitting.uploads import plan_upload, with_uploads
from tests.support.inference import printed
from tests.support.models.language_models import CHAT_TEMPLATE, tiny_language_model
from tests.support.processes import podtrain, write_experiment
from tests.support.training import fit, history, stop_at
from train_entry import InputError, Trainer, load_experiment
from train_entry.commands.checks import preview
from train_entry.config.mixture import NO_SOURCE
from train_entry.context import Context
from train_entry.runs.starting.identity import changed_keys, identify
from train_entry.tasks.registry import task_of

ANSWERS = {"red cat": "runs in paris", "blue bird": "sings"}
CHATS = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in ANSWERS.items()]
ROWS = [{"messages": messages} for messages in CHATS]


def test_an_overfitted_model_stops_by_itself_though_its_end_token_pads(experiment, base_model, tmp_path):
    values = experiment([{"prompt": a, "completion": f" {b}"} for a, b in ANSWERS.items()], base_model)
    values["model"]["tokenizer_params"] = {"pad_token": "</s>"}
    fit(values, {"train.max_steps": 60, "validation.every_steps": 60})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    output = model.generate(**tokenizer("red cat", return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(output[0]) == "<s>red cat runs in paris</s>"


def test_a_base_model_learns_chats_and_answers_every_kind_of_input(experiment, base_model, tmp_path):
    values = experiment(ROWS, base_model, CHAT_TEMPLATE)
    trainer = Trainer(load_experiment(values, {"train.max_steps": 80, "validation.every_steps": 80}))
    trainer.fit()
    questions = [messages[:1] for messages in CHATS]
    for given in (list(ANSWERS), questions, CHATS, ROWS, [{"prompt": each} for each in ANSWERS]):
        assert [each["prediction"] for each in trainer.predict(given)] == list(ANSWERS.values())
    assert [each["prediction"] for each in trainer.predict(questions[1])] == ["sings"]
    with pytest.raises(InputError, match="Item 2 of the list is 3"):
        trainer.predict(["a", 3])

    for name in ("chat.jinja", "rows.jsonl"):  # the export must need neither
        (tmp_path / name).unlink()
    (tmp_path / "questions.txt").write_text("blue bird\n")
    rows = printed("predict", tmp_path / "run/model", tmp_path / "questions.txt")
    assert rows == [{"text": "blue bird", "prediction": "sings", "finish_reason": "stop"}]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template == CHAT_TEMPLATE


def test_raw_text_logs_generations_only_on_request(experiment, tmp_path, messages):
    values = experiment([{"text": "the red cat runs in paris"}, {"text": "a dog sleeps"}], max_length=6)
    fit(values, {"validation.examples": None, "train.max_steps": 1})
    assert "finish_reason" not in messages.text
    trainer = Trainer(load_experiment(values, {"validation.examples": 1, "output": tmp_path / "other"}))
    trainer.fit()
    assert "finish_reason" in messages.text and "<s>the" in messages.text
    with pytest.raises(InputError, match="one prediction each"):
        trainer.predict("train")


def test_a_resume_on_another_day_has_the_same_tokens(experiment, tmp_path, monkeypatch):
    values = experiment(ROWS, template="{{ strftime_now('%-d %B %Y') }}" + CHAT_TEMPLATE)
    unbroken = fit(values, {"output": tmp_path / "unbroken"})
    stop_at(values, 2)

    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.now(tz) + datetime.timedelta(days=1)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    monkeypatch.setenv("PODTRAIN_CACHE", str(tmp_path / "another node"))
    shutil.rmtree(tmp_path / "run/cache")
    resumed = fit(values)
    assert all((resumed[name] == weight).all() for name, weight in unbroken.items())
    assert preview(load_experiment(values))["train"][NO_SOURCE]["rendered"][0]["text"].startswith("1 January 2025<s>")


def test_examples_whose_answers_are_cut_off_are_counted_and_leave_the_loss_finite(experiment, decoder, messages):
    rows = [{"prompt": "a" + " cat" * count, "completion": " runs in paris"} for count in range(10)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(decoder)
    lost = sum(len(tokenizer(row["prompt"])["input_ids"]) >= 8 for row in rows)
    cut = sum(len(tokenizer(row["prompt"] + row["completion"])["input_ids"]) + 1 > 8 for row in rows) - lost
    values = experiment(rows, max_length=8)
    fit(values, {"train.batch_size": 1, "train.max_steps": 10, "logging.every_steps": 1})
    assert f"rows.jsonl:{11 - lost}: no token of the answer is within the first 8 tokens" in messages.text
    assert f"nothing in the loss. This concerns {lost} of 10 examples." in messages.text
    assert f"its end is cut off. This concerns {cut} of 10 examples." in messages.text
    losses = [row["loss"] for row in history(values["output"])]
    assert lost and cut and len(losses) > 10 and all(0 < loss < math.inf for loss in losses)


def test_a_run_without_any_target_fails(experiment):
    values = experiment(ROWS, max_length=6)
    with pytest.raises(InputError, match=r"rows.jsonl:1: neither this example nor any other .* data.max_length"):
        fit(values)
    with pytest.raises(InputError, match="No train example has a target"):
        preview(load_experiment(values))


def test_end_tokens_are_untrained_unless_the_model_stops_on_them(experiment, decoder, base_model):
    def untrained(values, stops):
        task = task_of(load_experiment(values))
        task.context = Context()
        task.setup(task.splits())
        model = task.build_model()
        model.generation_config.eos_token_id = stops
        return task.tokenizer.convert_ids_to_tokens(task.untrained_tokens(model))

    assert untrained(experiment(ROWS), 2) == ["<|end|>"]
    assert untrained(experiment(ROWS), [2, 4]) == []
    assert untrained(experiment([{"text": "a cat"}]), 2) == []
    borrowing = experiment(ROWS, base_model)
    borrowing["model"]["chat_template"] = str(decoder)
    assert untrained(borrowing, [2, 4]) == ["<|end|>"]
    borrowing["model"]["chat_template"] = str(base_model)
    with pytest.raises(InputError, match=r"model.chat_template: .* has no chat template"):
        untrained(borrowing, 2)


def test_a_template_file_is_uploaded_and_is_part_of_the_runs_identity(experiment, tmp_path):
    loaded = load_experiment(experiment(ROWS, template=CHAT_TEMPLATE))
    upload = plan_upload(next(each for each in loaded.inputs() if "chat_template" in each.key), loaded.output)
    upload.execute()
    in_pods = load_experiment(with_uploads(loaded, [upload]).to_dict())
    assert in_pods.model.chat_template.path.is_relative_to(tmp_path / "run/inputs")
    before = identify(loaded, {})
    assert changed_keys(before, identify(in_pods, {})) == []
    (tmp_path / "chat.jinja").write_text(f"{CHAT_TEMPLATE} ")
    assert changed_keys(before, identify(loaded, {})) == ["model.chat_template"]


def test_the_preview_counts_the_targets(experiment, decoder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(decoder)
    facts = preview(load_experiment(experiment(ROWS)))["val"][NO_SOURCE]
    assert facts["tokens"] == sum(map(len, tokenizer.apply_chat_template(CHATS)["input_ids"]))
    assert facts["target_tokens"] == sum(len(tokenizer.tokenize(answer)) + 1 for answer in ANSWERS.values())


def test_the_preview_shows_the_target_of_an_encoder_decoder(experiment, tmp_path):
    values = experiment([{"source": "a cat", "target": "a dog"}], tiny_language_model(tmp_path / "t5", "t5"))
    facts = preview(load_experiment(values | {"task": "seq2seq"}))["train"][NO_SOURCE]
    assert facts["target_pieces"] == [["a", "Ġdog", "</s>"]] and facts["target_tokens"] == 3
    assert facts["rendered"] == [{"text": "a cat</s>", "trained": False}, {"text": "a dog</s>", "trained": True}]


def test_validate_marks_the_trained_text_and_warns(experiment, tmp_path):
    messages = [{"role": "user", "content": "a\x1b[2J\x9b"}, {"role": "assistant", "content": "b <s>"}]
    done = podtrain("validate", write_experiment(tmp_path, experiment([{"messages": messages}])), "--data")
    assert [line for line in done.stdout.splitlines() if line.startswith(("  context ", "  trained "))][-3:] == [
        r'  context  "<s><|start|>user\na\u001b[2J\x9b<|end|>\n<|start|>assistant\n"',
        r'  trained  "b <s><|end|>"',
        r'  context  "\n"',
    ]
    assert "; 4 target tokens;" in done.stdout and "rows.jsonl:1: a turn's text spells a special token" in done.stderr


@pytest.mark.long
def test_validate_gives_json_and_fails_without_a_template(experiment, base_model, tmp_path):
    done = podtrain("validate", write_experiment(tmp_path, experiment(ROWS)), "--data", "--json")
    assert {"rows", "tokens", "target_tokens", "sample"} <= json.loads(done.stdout)["data"]["val"].keys()
    done = podtrain("validate", write_experiment(tmp_path, experiment(ROWS, base_model)), "--data", code=2)
    assert "rows.jsonl:1: this chat needs a chat template" in done.stderr
