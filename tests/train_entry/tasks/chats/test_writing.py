"""Which rows go through the template, and how an answer is fitted to the prompt for generation."""

import pytest

from tests.support.models.chat_templates import OWN_TEMPLATES, ROWS, tokenizer_for
from tests.support.models.language_models import CHAT_TEMPLATE, tiny_language_model
from tests.support.tasks.decoders import chat, sequences, trained_texts, whole_batch
from train_entry import InputError


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("opens reasoning", {}, "<think>\n[[\n</think>\n\nb<|end|>"),
        ("opens reasoning", {"reasoning_content": "hm"}, "<think>\n[[hm\n</think>\n\nb<|end|>"),
        ("opens reasoning", {"content": "<think>hm</think>\nb"}, "<think>\n[[hm\n</think>\n\nb<|end|>"),
        ("closes reasoning", {}, "<think>\n\n</think>\n[[b<|end|>"),
        ("closes reasoning", {"reasoning_content": "hm"}, "<think>\n[[hm\n</think>\nb<|end|>"),
    ],
)
def test_the_answer_is_trained_after_the_prompt_for_generation(experiment, tmp_path, name, answer, expected):
    model = tiny_language_model(tmp_path / "model", tokenizer=tokenizer_for(OWN_TEMPLATES[name]))
    question, plain = chat("a", "b")
    task, batch = whole_batch(experiment([{"messages": [question, plain | answer]}], model))
    prompt = task.tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    assert batch.tokens.ids[~batch.is_target].tolist() == batch.prompts.tokens.ids.tolist() == prompt
    texts = (task.tokenizer.decode(ids) for ids in (prompt, batch.tokens.ids[batch.is_target]))
    assert "[[".join(texts) == f"<|user|>a<|end|><|assistant|>{expected}"


def test_reasoning_that_the_experiment_turns_off_is_left_out(experiment, tmp_path, messages):
    model = tiny_language_model(tmp_path / "model", tokenizer=tokenizer_for(OWN_TEMPLATES["closes reasoning"]))
    values = experiment([ROWS["reasoning"]], model)
    values["model"]["chat_template_params"] = {"enable_thinking": False}
    assert trained_texts(values) == ["green<|end|>"] and "leaves out the reasoning of a turn" in messages.text


def test_a_system_prompt_that_only_the_prompt_has_is_trained_with(experiment):
    template = "{% if add_generation_prompt %}{{ messages[0].content }}{% endif %}" + CHAT_TEMPLATE.replace(
        "in messages", "in messages if message.role != 'system'"
    )
    values = experiment([{"messages": chat("a", "b", "c", "d"), "system": "be good"}], template=template)
    task, batch = whole_batch(values)
    assert task.tokenizer.decode(batch.tokens.ids).startswith("be good<s>")
    assert trained_texts(values) == ["b<|end|>", "d<|end|>"]


def test_a_system_column_that_the_template_refuses_is_left_out_on_request(experiment, messages):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system.') }}{% endif %}" + CHAT_TEMPLATE
    values = experiment([{"system": "linux", "prompt": "a", "completion": "b"}], template=template)
    with pytest.raises(InputError, match=r"No system.*data\.lenient"):
        whole_batch(values)
    values["data"]["lenient"] = True
    assert trained_texts(values) == ["b<|end|>"] and "which are left out" in messages.text


@pytest.mark.parametrize(
    ("as_chat", "expected"),
    [
        (False, "<s>be good\na"),
        (True, "<s><|start|>system\nbe good<|end|>\n<|start|>user\na<|end|>\n<|start|>assistant\n"),
    ],
)
def test_a_system_prompt_beside_a_prompt_is_used(experiment, as_chat, expected):
    row = {"system": "be good", "prompt": "a", "completion": " cat"}
    task, batch = whole_batch(experiment([row], use_chat_template=as_chat))
    assert task.tokenizer.decode(batch.prompts.tokens.ids) == expected
    assert task.tokenizer.decode(batch.tokens.ids).startswith(f"{expected} cat")


def test_added_tokens_mend_a_template_whose_markers_are_unknown(experiment, base_model):
    values = experiment([{"messages": chat("a", "b")}], base_model, CHAT_TEMPLATE.replace("<|end|>", "<|stop|>"))
    values["model"]["added_tokens"] = ["<|stop|>"]
    task, batch = whole_batch(values)
    assert task.tokenizer.convert_ids_to_tokens(batch.tokens.ids[batch.is_target].tolist()) == ["b", "<|stop|>"]


@pytest.mark.parametrize(
    ("row", "has_template", "wish", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, True, None, "<s>ab</s>"),
        ({"prompt": "a", "completion": "b"}, True, True, "<s><|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n"),
        ({"instruction": "a", "output": "b"}, True, None, "<s><|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n"),
        ({"instruction": "a", "output": "b"}, True, False, "<s>a\nb</s>"),
        ({"instruction": "a", "output": "b"}, False, None, "<s>### Instruction:\na\n\n### Response:\nb</s>\n\n"),
    ],
)
def test_which_rows_go_through_the_template(experiment, decoder, base_model, row, has_template, wish, expected):
    task, batch = whole_batch(experiment([row], decoder if has_template else base_model, use_chat_template=wish))
    assert task.tokenizer.decode(batch.tokens.ids) == expected
    assert task.tokenizer.decode(batch.prompts.tokens.ids) == expected.partition("b")[0]


def test_variables_reach_the_template_from_the_experiment_and_from_the_row(experiment):
    rows = [{"messages": chat("a", "b")}, {"messages": chat("a", "b"), "chat_template_kwargs": {"mood": "bad"}}]
    values = experiment(rows, template="{{ mood }}" + CHAT_TEMPLATE)
    values["model"]["chat_template_params"] = {"mood": "good"}
    task, batch = whole_batch(values)
    assert [task.tokenizer.decode(ids).partition("<s>")[0] for ids in sequences(batch.tokens)] == ["good", "bad"]
