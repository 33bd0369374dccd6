"""With any chat template, a model that has learnt its rows scores perfectly, or the row is refused with the reason."""

import re

import pytest

from tests.support.models.chat_templates import HARDER_ROWS, OWN_TEMPLATES, ROWS, tokenizer_for, trl_templates
from tests.support.models.language_models import tiny_language_model
from train_entry import InputError, Trainer, load_experiment
from train_entry.commands.checks import preview
from train_entry.data.language.chats import Chat, read_turns
from train_entry.data.tables.rows import Row
from train_entry.tasks.chats.format import ChatFormat
from train_entry.tasks.chats.keys import ChatData, ChatModel
from train_entry.tasks.chats.template_choice import choose_template
from train_entry.tasks.language.tokenizing import ExampleTokenizer

TRL = [pytest.param(file.read_text(), id=file.stem, marks=pytest.mark.long) for file in trl_templates()]
OWN = [pytest.param(template, id=name) for name, template in OWN_TEMPLATES.items()]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 2048}


def writes_calls(template):
    """Tells from transformers alone whether a template writes a call and ends its turn, with any type of arguments."""
    tokenizer, row = tokenizer_for(template), ROWS["call"]
    question, answer = row["messages"]
    (call,) = answer["tool_calls"]
    for arguments in (call["function"]["arguments"], '{"port": "Brill"}'):
        turn = answer | {"tool_calls": [call | {"function": {"name": "tide", "arguments": arguments}}]}
        try:
            if "Brill" in tokenizer.apply_chat_template([question, turn], row["tools"], tokenize=False):
                return True
        except Exception:
            continue
    return False


def chat_of(cells):
    row = Row("rows", 1, cells, {})
    return Chat(row, read_turns(row, "messages", cells["messages"]), cells.get("tools"))


def expected_fields(row, keeps_reasoning=True):
    answer = row["messages"][-1]
    inline, content = re.fullmatch(r"(?:<think>\n(.*)\n</think>\n\n)?(.*)", answer["content"]).groups()
    calls = [{"type": "function", "function": call["function"]} for call in answer.get("tool_calls", ())]
    return content, answer.get("reasoning_content", inline) if keeps_reasoning else None, calls


@pytest.mark.long
def test_trl_is_installed_with_its_templates():
    assert len(TRL) > 100


@pytest.mark.parametrize("template", OWN + TRL)
def test_a_model_that_knows_its_rows_by_heart_scores_one(experiment, tmp_path, messages, template):
    model = tiny_language_model(tmp_path / "model", tokenizer=tokenizer_for(template), **SIZES)
    rows = dict(ROWS)
    if not writes_calls(template):
        with pytest.raises(InputError, match=r"rows.jsonl:1: the chat template (leaves out a tool call|refuses this)"):
            preview(load_experiment(experiment([rows.pop("call")], model)))
    keys = {"train.max_steps": 1000, "train.batch_size": len(rows), "schedule.type": "constant"}
    keys |= {"validation.every_steps": 5, "model.generation.max_new_tokens": 150}
    with Trainer(load_experiment(experiment(rows.values(), model, val=None), keys)) as trainer:
        while trainer.step().train_loss > 0.05 or (scores := trainer.evaluate("train"))["token_accuracy"] < 1:
            assert not trainer.finished
        questions = [row | {"messages": row["messages"][:1]} for row in rows.values()]
        predictions = trainer.predict(questions)
    assert (scores["exact_match"], scores["chrf"], scores["generation_rows"]) == (1, 100, len(rows))
    keeps_reasoning = "leaves out the reasoning" not in messages.text
    assert keeps_reasoning or template not in OWN_TEMPLATES.values()
    for prediction, row in zip(predictions, rows.values(), strict=True):
        found = prediction["prediction"].strip(), prediction["reasoning"], prediction.get("tool_calls", [])
        assert found == expected_fields(row, keeps_reasoning)


@pytest.mark.parametrize("template", OWN + TRL)
def test_every_kind_of_turn_follows_the_prompt_and_is_read_back(template):
    tokenizer = tokenizer_for(template)
    model_keys, data_keys = ChatModel(), ChatData(train="rows")
    choose_template(tokenizer, model_keys, data_keys, [chat_of(ROWS["reasoning"])], {})
    chats = ChatFormat(tokenizer, model_keys, data_keys)
    parser, encoder = chats.parser, ExampleTokenizer(chats, 8192)
    is_own = template in OWN_TEMPLATES.values()
    for name, cells in (ROWS | HARDER_ROWS).items():
        chat = chat_of(cells)
        try:
            (tokenized,) = encoder.tokenize([chat], with_prompts=True)
        except InputError as error:
            assert not is_own and name not in ("answer", "reasoning") and "the chat template" in str(error)
            continue
        ids, (start, end) = tokenized.ids, tokenized.spans[-1]
        prompt = chats.template.render(chat, chat.messages[:-1], as_prompt=True)
        assert ids[:start] == tokenized.prompt == tokenizer.encode(prompt, add_special_tokens=False)
        response = parser.parse(ids[start:end], ids[:start], chat.tools or ())
        reference, notes = tokenized.reference, " ".join(tokenized.problems)
        assert response == parser.parse_text(reference, ids[:start], chat.tools or ()), name
        answer, reasoning, calls = expected_fields(cells, keeps_reasoning="leaves out the reasoning" not in notes)
        if "cannot be read back" in notes:  # LFM 2.5 does not escape a line break
            assert name == "typed arguments" and not is_own and not response.tool_calls
            continue
        assert [call.as_json() for call in response.tool_calls] == calls, name
        if "leaves out the text" not in notes and response.reasoning != answer:  # gpt-oss makes reasoning of that text
            assert (response.answer.strip(), response.reasoning) == (answer, reasoning), name
