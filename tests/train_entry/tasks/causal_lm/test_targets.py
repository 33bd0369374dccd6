"""Which tokens a decoder gets, and which of them it is trained on."""

import itertools
import re

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models.chat_templates import OWN_TEMPLATES, ROWS, tokenizer_for
from tests.support.models.language_models import CHAT_TEMPLATE, byte_tokenizer, tiny_language_model
from tests.support.models.tiny import WORDS
from train_entry import Draw, InputError, load_experiment
from train_entry.context import Context
from train_entry.data.language.chats import Chat, Turn
from train_entry.data.tables import Row
from train_entry.data.token_files import TokenNotes, TokenWriter
from train_entry.models.text.splitting import vocabulary_digest
from train_entry.storage import Location
from train_entry.tasks.base import encode_split
from train_entry.tasks.chats.answers import written_chat
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.registry import task_of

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


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def unmarked(template):
    return template.replace("[[", "").replace("]]", "")


def whole_batch(values, training=False):
    """Returns the task, and all the training file's examples as one batch."""
    task = task_of(load_experiment(values))
    task.context = Context()
    task.prepare_preview()
    data = encode_split(task, task.splits().train, training)
    return task, task.batch(data, Draw(np.arange(len(data)), 0 if training else None))


def sequences(tokens):
    return [ids.tolist() for ids in tokens.ids.split(tokens.lengths.tolist())]


def trained_texts(values):
    task, batch = whole_batch(values)
    runs = itertools.groupby(zip(batch.tokens.ids.tolist(), batch.is_target, strict=True), lambda pair: pair[1])
    return [task.tokenizer.decode([id_ for id_, _ in run]) for is_target, run in runs if is_target]


def sentencepiece_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *(f"▁{word}" for word in WORDS), *"abcdefghijklmnopqrstuvwxyz"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def test_the_end_token_is_a_target_even_if_it_also_pads(experiment, decoder):
    values = experiment([{"prompt": "red cat", "completion": " runs"}, {"prompt": "a", "completion": " dog sings</s>"}])
    values["model"]["tokenizer_params"] = {"pad_token": "</s>"}
    task, batch = whole_batch(values)
    pieces = task.tokenizer.convert_ids_to_tokens(batch.tokens.ids.tolist())
    labels = [piece if is_target else None for piece, is_target in zip(pieces, batch.is_target, strict=True)]
    assert task.tokenizer.pad_token_id == task.tokenizer.eos_token_id
    assert labels[-5:] == [None, None, "Ġdog", "Ġsings", "</s>"]
    assert list(filter(None, labels)) == ["Ġruns", "</s>", "Ġdog", "Ġsings", "</s>"] and batch.target_count == 5


def test_training_and_prediction_have_the_templates_ids_with_one_start_token(experiment):
    messages = chat("the cat", "runs", "a dog", "sleeps")
    task, batch = whole_batch(experiment([{"messages": messages}]))
    apply = task.tokenizer.apply_chat_template
    assert sequences(batch.tokens) == [apply(messages)["input_ids"]]
    assert sequences(batch.prompts.tokens) == [apply(messages[:3], add_generation_prompt=True)["input_ids"]]
    assert task.tokenizer("a")["input_ids"][0] == 1 and batch.tokens.ids.tolist().count(1) == 1
    assert batch.prompts.references == ["sleeps"] and task.stop_ids() == [4, 2]


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
def test_a_completion_is_tokenized_in_its_context(experiment, tmp_path, make_tokenizer):
    pairs = [("the red ", "cat runs"), ("the red\n", "cat runs"), ("the red c", "at runs"), ("the red", " cat")]
    tokenizer = make_tokenizer()
    model = tiny_language_model(tmp_path / "model", tokenizer=tokenizer)
    _, batch = whole_batch(experiment([{"prompt": a, "completion": b} for a, b in pairs], model))
    joined = [tokenizer(f"{a}{b}</s>", return_offsets_mapping=True) for a, b in pairs]
    assert sequences(batch.tokens) == [each["input_ids"] for each in joined]
    expected = [end > len(a) for each, (a, _) in zip(joined, pairs, strict=True) for _, end in each["offset_mapping"]]
    assert batch.is_target.tolist() == expected
    assert sequences(batch.prompts.tokens) == [tokenizer(a)["input_ids"] for a, _ in pairs]


def test_a_tokenizer_without_offsets_gives_the_same_targets(experiment, tmp_path):
    model = tiny_language_model(tmp_path / "model", tokenizer=transformers.ByT5Tokenizer())
    template = unmarked(TEMPLATES["no header for the assistant"])
    values = experiment([{"messages": chat("a", "b", "c", "d")}], model, template)
    values["model"]["tokenizer_class"] = "ByT5Tokenizer"
    assert trained_texts(values) == [" b</s>", " d</s>"]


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
    marked = written_chat(ChatTemplate(tokenizer, {}), Chat(Row("rows", 1, {}, {}), turns)).marked
    borders = [match.start() - 2 * number for number, match in enumerate(re.finditer(r"\[\[|]]", bracketed))]
    assert marked.text == unmarked(bracketed) and list(itertools.chain(*marked.spans)) == borders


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


def test_a_plain_prompt_that_ends_within_a_token_is_counted(experiment, messages):
    whole_batch(experiment([{"prompt": "red", "completion": " cat"}, {"prompt": "red ", "completion": "cat"}]))
    assert re.search(r"rows.jsonl:2: the prompt ends within a token.* 1 of 2 examples", messages.text)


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


def test_a_long_document_is_split_and_ends_once(experiment):
    text = " ".join(WORDS[:11])
    task, batch = whole_batch(experiment([{"text": text}, {"text": "a"}], max_length=6))
    *pieces, short = sequences(batch.tokens)
    assert [id_ for piece in pieces for id_ in piece[1:]] == task.tokenizer(f"{text}</s>")["input_ids"][1:]
    assert {piece[0] for piece in pieces} == {1} and max(map(len, pieces)) <= 6 and len(short) == 3
    assert batch.is_target.tolist() == [id_ != 1 for id_ in batch.tokens.ids.tolist()]
    assert set(batch.prompts.references) == {None}


def test_token_files_are_split_and_keep_their_ids(experiment, tmp_path, tokenizer, messages):
    (tmp_path / "scratch").mkdir()
    writer = TokenWriter(tmp_path / "scratch", len(tokenizer))
    writer.add(np.arange(10, 23), np.array([3, 1, 9]))
    notes = TokenNotes(vocabulary=vocabulary_digest(tokenizer), documents=3, sequences=3, tokens=13)
    writer.commit(Location(str(tmp_path / "corpus")), notes)
    task, batch = whole_batch(experiment([], train=str(tmp_path / "corpus"), val=None, max_length=5))
    assert sequences(batch.tokens) == [[10, 11, 12], [14, 15, 16, 17, 18], [19, 20, 21, 22]]
    assert batch.target_count == task.count_targets(task.splits().train) == 9
    assert "1 sequences have fewer than two tokens" in messages.text


def test_the_default_length_is_far_below_a_long_context(experiment, tmp_path):
    model = tiny_language_model(tmp_path / "model", max_position_embeddings=131_072)
    assert whole_batch(experiment([{"text": "a"}], model))[0].max_length == 2048
    assert whole_batch(experiment([{"text": "a"}], model, max_length=5000))[0].max_length == 5000
