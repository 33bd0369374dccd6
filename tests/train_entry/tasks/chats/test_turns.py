"""Where the assistant's turns are in the text of a template, and which chats are refused."""

import itertools
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models.language_models import CHAT_TEMPLATE, byte_tokenizer
from tests.support.tasks.decoders import chat, sequences, trained_texts, whole_batch
from train_entry import InputError
from train_entry.data.language.chats import Chat, Turn
from train_entry.data.tables.rows import Row
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.writing import write_with_template

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
# The brackets stand where a marked copy has transformers' `generation` tags.
TEMPLATES = {
    "headers": "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}[[{{ m.content | trim }}<|end|>]]{% else %}{{ m.content | trim }}<|end|>{% endif %}"
    "{{ '\n' }}{% endfor %}" + PROMPT,
    "no header for the assistant": "{% for m in messages %}{% if m.role == 'assistant' %}"
    "[[ {{ m.content }}{{ eos_token }}]]{% else %}{{ bos_token }}(ask) {{ m.content }} (/ask){% endif %}{% endfor %}",
    "numbered turns": "{% for m in messages %}{{ m.role }} {{ loop.index }}:"
    "{% if m.role == 'assistant' %}[[{{ m.content }}<|end|>]]{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {{ messages | length + 1 }}:{% else %}{{ eos_token }}{% endif %}",
}
FORGETFUL = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts | length > 1) %}"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ thought }}</think>{% endif %}"
    "{{ parts[-1] }}<|end|>\n{% endfor %}" + PROMPT
)
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if m.tool_calls else '<|end|>' }}\n{% endfor %}" + PROMPT
)
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": '{"for": "</s>"}'}}]}


def unmarked(template):
    return template.replace("[[", "").replace("]]", "")


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_unmarked_template_gives_the_mask_of_its_marked_copy(experiment, name):
    chats = [chat("red", "red", "red", "red"), chat(" a\n", " b ", "", "", "<|end|>\n<|start|>assistant\n", "c<|end|>")]
    task, batch = whole_batch(experiment([{"messages": each} for each in chats], template=unmarked(TEMPLATES[name])))
    marked = TEMPLATES[name].replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")
    stock = task.tokenizer.apply_chat_template(chats, chat_template=marked, return_assistant_tokens_mask=True)
    assert sequences(batch.tokens) == stock["input_ids"]
    assert batch.is_target.tolist() == list(itertools.chain(*stock["assistant_masks"]))


PIECES = [
    "<|end|>",
    "<|start|>",
    "</s>",
    "assistant",
    "user",
    "\n",
    " ",
    "a",
    "(/ask)",
    "2:",
    "é",
    "\U000f0000",
    "<",
    ">",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.mark.parametrize("name", TEMPLATES)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5))
def test_no_text_shifts_the_turns(tokenizer, name, pairs):
    messages = chat(*itertools.chain(*pairs))
    bracketed = tokenizer.apply_chat_template(messages, chat_template=TEMPLATES[name], tokenize=False)
    tokenizer.chat_template = unmarked(TEMPLATES[name])
    turns = [Turn.of(**message) for message in messages]
    written = write_with_template(ChatTemplate(tokenizer, {}), Chat(Row("rows", 1, {}, {}), turns))
    borders = [match.start() - 2 * number for number, match in enumerate(re.finditer(r"\[\[|]]", bracketed))]
    assert written.text == unmarked(bracketed) and list(itertools.chain(*written.spans)) == borders


def test_a_long_chat_is_rendered_only_a_few_times(experiment, monkeypatch):
    calls, apply = [], transformers.PreTrainedTokenizerBase.apply_chat_template

    def counting(tokenizer, messages, *others, **options):
        calls.append(len(messages))
        return apply(tokenizer, messages, *others, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "apply_chat_template", counting)
    assert trained_texts(experiment([{"messages": chat(*["a", "cat"] * 200)}]))[0] == "cat<|end|>"
    assert sum(calls) < 5 * 400


def test_a_template_that_drops_earlier_reasoning_trains_on_no_users_text(experiment, messages):
    turns = chat("one", "red", "two", "<think>hm</think>green", "three", "blue")
    turns[1]["reasoning_content"], turns[5]["reasoning_content"] = "well", "so"
    texts = trained_texts(experiment([{"messages": turns}], template=FORGETFUL))
    assert texts == ["red<|end|>", "green<|end|>", "<think>so</think>blue<|end|>"]
    assert "rows.jsonl:1: the chat template leaves out the reasoning of a turn" in messages.text


def test_what_the_prompt_already_holds_is_not_trained(experiment):
    template = FORGETFUL.replace(PROMPT, PROMPT.replace("\n", "\n<think>"))
    turns = chat("one", "<b>red", "two", "<think>hm</think>green")
    assert trained_texts(experiment([{"messages": turns}], template=template)) == [
        "<b>red<|end|>",
        "hm</think>green<|end|>",
    ]


@pytest.mark.parametrize(
    "arguments",
    ["{{ '' + call.function.arguments }}", "{{ call.function.arguments }}", "{{ call.function.arguments | tojson }}"],
)
def test_a_template_gets_a_call_in_the_form_that_it_takes(experiment, arguments):
    template = WITH_TOOLS.replace("{{ call.function | tojson }}", "{{ call.function.name }} " + arguments)
    assert trained_texts(experiment([{"messages": [*chat("a"), CALL]}], template=template)) == [
        'look {"for": "</s>"}</s>'
    ]


def test_a_template_gets_content_in_parts_if_it_takes_no_other(experiment):
    template = CHAT_TEMPLATE.replace("message.content", "message.content[0].text")
    assert trained_texts(experiment([{"messages": chat("a", "b")}], template=template)) == ["b<|end|>"]


def test_a_second_call_of_one_tool_is_not_dropped(experiment, messages):
    rows = [{"messages": [*chat("a"), CALL | {"tool_calls": CALL["tool_calls"] * 2}]}]
    values = experiment(rows, template=WITH_TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"))
    with pytest.raises(InputError, match=r"leaves out a tool call of turn 2.*data\.lenient"):
        whole_batch(values)
    values["data"]["lenient"] = True
    (text,) = trained_texts(values)
    assert text.count("arguments") == 1 and "leaves out a repeated call of a tool" in messages.text


def test_tool_calls_are_trained_and_their_results_are_not(experiment):
    turns = [*chat("where"), CALL, {"role": "tool", "content": "paris"}, *chat("", "in paris")[1:]]
    values = experiment([{"messages": turns, "tools": [{"name": "look"}]}], template=WITH_TOOLS)
    assert trained_texts(values) == ['{"name": "look", "arguments": {"for": "</s>"}}</s>', "in paris<|end|>"]


def test_only_the_turns_that_are_flagged_and_any_order_of_roles(experiment):
    greeting, question, wrong, right = chat("", "hello")[1], *chat("a", "bad"), chat("", "good")[1]
    turns = [greeting, question, wrong | {"weight": 0}, right, question]
    assert trained_texts(experiment([{"messages": turns}])) == ["hello<|end|>", "good<|end|>"]


@pytest.mark.parametrize(
    ("turn", "expected", "warning"),
    [
        ("<|start|>{{ m.role }}:{{ m.content }}", ["b<|start|>", "d<|start|>"], ""),
        ("{{ m.role }}:{{ m.content }}\n", ["b", "d\n</s>"], "ends no turn with a token"),
        ("<|{{ m.role }}|>:{{ m.content }}</s>", ["b</s>", "d</s>"], "writes <|user|>, <|assistant|>, which the"),
    ],
)
def test_templates_with_unusual_markers_still_end_the_answer(experiment, messages, turn, expected, warning):
    header = turn.partition("{{ m.content")[0].replace("{{ m.role }}", "assistant")
    template = f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{header}{{% endif %}}"
    assert trained_texts(experiment([{"messages": chat("a", "b", "c", "d")}], template=template)) == expected
    assert warning in messages.text and bool(warning) == ("concerns 1 of 1" in messages.text)


@pytest.mark.parametrize(
    ("template", "turns", "message"),
    [
        (None, chat("a", "b"), "rows.jsonl:2: this chat needs a chat template.*model.chat_template"),
        (
            "{% if messages | length > 4 %}{{ raise_exception('Too long.') }}{% endif %}" + CHAT_TEMPLATE,
            chat(*"abcdef"),
            "rows.jsonl:2: the chat template refuses this chat: Too long",
        ),
        ("{{ messages.append(1) }}", chat("a", "b"), "rows.jsonl:2: .*unsafe"),
        ("{% for %}", chat("a", "b"), "rows.jsonl:2: the chat template refuses"),
        (CHAT_TEMPLATE, [*chat("a"), CALL], "rows.jsonl:2: the chat template leaves out a tool call of turn 2"),
        (CHAT_TEMPLATE.replace("in messages", "in messages[-4:]"), chat(*"abcdef"), ":2: .*leaves out turn 1"),
        (CHAT_TEMPLATE.replace(".content", ".content[:9]"), chat("a long question", "b"), ":2: .*hides where"),
        (CHAT_TEMPLATE.replace("<|end|>", "<|stop|>"), chat("a", "b"), r"<\|stop\|>, which is not a token.*added_tok"),
    ],
)
def test_a_chat_that_the_template_cannot_write_is_refused(experiment, base_model, template, turns, message):
    with pytest.raises(InputError, match=message):
        whole_batch(experiment([{"text": "a cat"}, {"messages": turns}], base_model, template))
