import contextlib
import csv
import itertools
import json
import re

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from train_entry import InputError
from train_entry.config.section import DataPath
from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import read_examples
from train_entry.data.language.shapes import LanguageData
from train_entry.data.reading import Reading

FORMATS = ["jsonl", "csv", "parquet", "xlsx", *(pytest.param(name, marks=pytest.mark.long) for name in ("json", "tsv"))]
USER, ASSISTANT = {"role": "user", "content": "red?"}, {"role": "assistant", "content": "no"}
SYSTEM = {"role": "system", "content": "be good"}
FUNCTION = {"name": "look", "parameters": {"type": "object"}}


def write(folder, rows, suffix="jsonl"):
    path, columns = folder / f"rows.{suffix}", list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(name, "") for name in columns] for row in rows]
    cells = [[each if isinstance(each, str) else json.dumps(each) for each in line] for line in cells]
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in columns}), path)
    elif suffix == "xlsx":
        book = openpyxl.Workbook()
        for line in (columns, *cells):
            book.active.append(line)
        book.save(path)
    elif suffix in ("csv", "tsv"):
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if suffix == "csv" else "\t").writerows([columns, *cells])
    else:
        path.write_text(json.dumps(rows) if suffix == "json" else "".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, labelled=True, **keys):
    config = LanguageData(train=DataPath(str(path)), **keys)
    return list(read_examples(config.train, config, labelled))


def plain(example):
    if not isinstance(example, Chat):
        return example.text
    texts = {message["role"]: message["content"] for message in example.messages}
    return (texts["user"], texts.get("assistant")) if example.kind == "prompt" else example.messages


def calling(**arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": "1", "text": " a cat "}, "a cat"),
        ({"prompt": "a, b ", "completion": "c\n"}, ("a, b ", "c\n")),
        ({"Input": "a", "Output": " b"}, ("a", " b")),
        ({"prompt": [USER], "completion": [ASSISTANT]}, [USER, ASSISTANT]),
        ({"prompt": "red?", "messages": [SYSTEM, USER, ASSISTANT]}, [SYSTEM, USER, ASSISTANT]),
        (
            {
                "conversations": [{"from": "human", "value": "red?"}, {"from": "gpt", "value": "no"}],
                "system": "be good",
            },
            [SYSTEM, USER, ASSISTANT],
        ),
        ({"instruction": "red?", "input": "", "output": "no", "text": "all of it"}, [USER, ASSISTANT]),
        (
            {"instruction": "a", "input": "b", "output": "no", "system": "be good", "history": [["red?", "no"]]},
            [SYSTEM, USER, ASSISTANT, {"role": "user", "content": "a\nb"}, ASSISTANT],
        ),
        (
            {
                "messages": [
                    {"role": r, "content": [{"type": "text", "text": t} for t in ("r", "o")]} for r in ("user", "gpt")
                ]
            },
            [{"role": "user", "content": "ro"}, {"role": "assistant", "content": "ro"}],
        ),
    ],
)
def test_each_shape_needs_no_keys_in_any_format(tmp_path, suffix, row, expected):
    assert list(map(plain, read(write(tmp_path, [row, row], suffix)))) == [expected, expected]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx"])
def test_keys_name_other_columns(tmp_path, suffix):
    path = write(tmp_path, [{"q": "a", "a": "b", "talk": [USER, ASSISTANT], "text": "c", "messages": "d"}], suffix)
    assert plain(read(path, prompt="q", completion="a")[0]) == ("a", "b")
    assert plain(read(path, messages="talk")[0]) == [USER, ASSISTANT]
    assert plain(read(path, text="q")[0]) == "a"
    with pytest.raises(InputError, match=r"Set data.messages: messages, or data.text: text"):
        read(path)
    with pytest.raises(InputError, match=r"no column 'tlak'. Did you mean 'talk'"):
        read(path, messages="tlak")


def test_a_table_without_a_header_and_one_that_pandas_wrote(tmp_path):
    (tmp_path / "pairs.txt").write_text("a\tb\nc\td\n")
    pairs = read(tmp_path / "pairs.txt", prompt="0", completion="1", header=False)
    assert list(map(plain, pairs)) == [("a", "b"), ("c", "d")]
    assert plain(read(write(tmp_path, [{"messages": repr([USER, ASSISTANT])}], "csv"))[0]) == [USER, ASSISTANT]


def test_tool_calls_are_parsed_and_lose_the_nulls_of_parquet(tmp_path):
    result, tools = {"role": "tool", "content": "3"}, [{"type": "function", "function": FUNCTION}]
    expected = [[USER, calling(city="paris"), result, ASSISTANT], [USER, calling(day=1)]]
    chats = read(write(tmp_path, [{"messages": each, "tools": tools} for each in expected], "parquet"))
    assert list(map(plain, chats)) == expected and chats[0].tools == tools

    call = {"function": {"name": "look", "arguments": '{"city": null}'}}
    openai = {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [call]}], "tools": tools}
    turns = [("human", "red?"), ("function_call", '{"name": "look", "arguments": {"city": null}}')]
    sharegpt = {"conversations": [{"from": r, "value": v} for r, v in turns], "tools": json.dumps([FUNCTION])}
    chats = read(write(tmp_path, [openai, sharegpt]))
    assert [(chat.messages, chat.tools) for chat in chats] == [([USER, calling(city=None)], tools)] * 2


def test_flags_and_a_prompt_of_messages_leave_turns_untrained(tmp_path):
    part = {"role": "assistant", "content": [{"type": "text", "text": "no", "train": False}]}
    flagged = [USER | {"weight": 0}, ASSISTANT | {"weight": 0}, USER, part, USER, ASSISTANT | {"weight": 1.0}]
    rows = [{"messages": flagged}, {"prompt": [USER, ASSISTANT] * 2 + [USER], "completion": [ASSISTANT]}]
    for chat in read(write(tmp_path, rows)):
        assert chat.messages == [USER, ASSISTANT] * 3
        assert [turn.is_trained for turn in chat.turns] == [False] * 5 + [True]


def parts(*each):
    return {"messages": [USER, {"role": "assistant", "content": list(each)}]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [SYSTEM, USER]}, "no assistant turn"),
        ({"messages": [USER, ASSISTANT | {"train": False}]}, "no assistant turn"),
        ({"messages": [ASSISTANT]}, "nothing before its only answer"),
        ({"messages": [USER, ASSISTANT | {"role": "asistant"}]}, "turn 2 .* unknown role 'asistant'. Did you mean"),
        ({"messages": [{"content": "a"}]}, "has no role"),
        ({"messages": [USER, {"role": "assistant"}]}, "has no content"),
        ({"messages": []}, "must be a list of messages"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": '[{"role": "user", "content": "\\ud83d"}]'}, "not valid JSON"),
        ({"messages": [USER | {"train": True}, ASSISTANT]}, "only an assistant's turns"),
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, "weight is 0.5"),
        (parts({"type": "image_url", "image_url": "a.png"}), "part of type 'image_url'"),
        (parts({"type": "text", "text": "a"}, {"type": "text", "text": "b", "weight": 0}), "trained in part"),
        ({"messages": [USER, ASSISTANT], "images": ["a.png"]}, "has an image"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{"name": "f", "arguments": "{a"}]}]}, "arguments.* not valid"),
        ({"messages": [SYSTEM, USER, ASSISTANT], "system": "be bad"}, "different system prompts"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "pairs"),
        ({"prompt": "a", "completion": None}, "completion must be text, not null"),
        ({"prompt": "a", "response": "b"}, "data.completion"),
        ({"question": "a", "answer": "b"}, "data.prompt and data.completion. The columns are: question, answer"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, row, message):
    path = write(tmp_path, [{"messages": [USER, ASSISTANT]}, row])
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}:2: .*{message}"):
        read(path)


def test_rows_for_prediction_need_no_answer_and_keep_their_places(tmp_path):
    rows = [{"prompt": "a "}, {"text": ""}, {"instruction": "red?"}, {"messages": [USER, ASSISTANT, USER]}]
    examples = read(write(tmp_path, rows), labelled=False, prompt="question", completion="answer")
    assert list(map(plain, examples)) == [("a ", None), ("", None), [USER], [USER, ASSISTANT, USER]]
    assert examples[3].answer_index is None
    one_chat = [USER, ASSISTANT | {"name": "ada"}, USER]
    assert list(map(plain, read(write(tmp_path, one_chat, "json"), labelled=False))) == [one_chat]
    (tmp_path / "lines.txt").write_text("a, b\n\nc\n")
    prompts = read(tmp_path / "lines.txt", labelled=False, messages="talk")
    assert list(map(plain, prompts)) == [("a, b", None), ("", None), ("c", None)]
    assert list(map(plain, read(tmp_path / "lines.txt"))) == ["a, b", "c"]


def test_a_split_column_may_withhold_the_answers_of_its_test_rows(tmp_path):
    rows = [("train", [USER, ASSISTANT]), ("test", [USER, ASSISTANT]), ("test", [USER])]
    chats = read(write(tmp_path, [{"part": part, "messages": each} for part, each in rows], "csv"), split_column="part")
    assert [(chat.row.split, chat.row.is_labelled) for chat in chats] == [
        ("train", True),
        ("test", True),
        ("test", False),
    ]


TEXTS = st.text("a \t\r\n\\\"',;[{}]\0é\u2028\ufeff\U0001f600", max_size=12)


@given(
    st.lists(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from(["jsonl", "json", "csv", "parquet"]),
    st.booleans(),
)
def test_any_chats_are_read_back(tmp_path_factory, chats, suffix, as_sharegpt):
    def spelled(role, content, names):
        return [
            [{role: name, content: text} for pair in chat for name, text in zip(names, pair, strict=True)]
            for chat in chats
        ]

    expected = spelled("role", "content", ("user", "assistant"))
    column, cells = (
        ("conversations", spelled("from", "value", ("human", "gpt"))) if as_sharegpt else ("messages", expected)
    )
    path = write(tmp_path_factory.mktemp("chats"), [{column: each} for each in cells], suffix)
    assert list(map(plain, read(path))) == expected


WORDS = st.sampled_from(
    "role content from value user assistant function_call tool tool_calls function name arguments type text "  # noqa: SIM905
    "weight reasoning_content parameters".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | WORDS | st.just("[{"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(WORDS, VALUES, max_size=3), st.dictionaries(st.sampled_from(["tools", "system"]), VALUES))
def test_a_damaged_chat_is_refused_or_has_only_texts(tmp_path_factory, damage, columns):
    path = write(tmp_path_factory.mktemp("chats"), [{"messages": [USER, ASSISTANT | damage]} | columns])
    with contextlib.suppress(InputError):
        assert all(isinstance(message["content"], str) for message in read(path)[0].messages)


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_scale": 0}, {"step_loss_mask": 0}])
def test_a_turn_without_loss_is_neither_trained_nor_the_answer(tmp_path, flag):
    (chat,) = read(write(tmp_path, [{"messages": [USER, ASSISTANT | {"loss": True}, USER, ASSISTANT | flag]}]))
    assert [turn.is_trained for turn in chat.turns] == [False, True, False, False]
    assert chat.messages == [USER, ASSISTANT] * 2 and chat.answer_index == 1


def test_functions_are_tools(tmp_path):
    (chat,) = read(write(tmp_path, [{"messages": [USER, ASSISTANT], "functions": [FUNCTION]}]))
    assert chat.tools == [{"type": "function", "function": FUNCTION}]


def test_the_roles_of_other_programs_are_read(tmp_path):
    roles = ["developer", "user", "model", "ipython", "function", "assistant"]
    rows = [
        [{"role": role, "content": "a"} for role in roles],
        [SYSTEM, SYSTEM | {"role": "developer"}, USER, ASSISTANT],
    ]
    first, second = read(write(tmp_path, [{"messages": messages} for messages in rows]))
    assert [turn.role for turn in first.turns] == ["system", "user", "assistant", "tool", "tool", "assistant"]
    assert second.messages == [SYSTEM | {"content": "be good\n\nbe good"}, USER, ASSISTANT]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("layout", ["{}\n{}\n", "[\n{},\n{}\n]"])
def test_a_bare_list_of_messages_is_a_chat(tmp_path, labelled, layout):
    chats = [[USER, ASSISTANT], [SYSTEM, USER, ASSISTANT]]
    (path := tmp_path / "chats.jsonl").write_text(layout.format(*map(json.dumps, chats)))
    examples = read(path, labelled)
    assert list(map(plain, examples)) == chats and examples[1].row.line == 2 + layout.startswith("[")


def judged(*rows):
    return [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in rows]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "rows",
    [
        judged(("1+1", "2", True), ("2+2", "5", False)),
        judged(("2+2", "4", 1), ("2+2", "5", 0)),
        judged(("1+1", "2", 1.0), ("2+2", "5", 0.0)),
        judged(("1+1", "2", 1), ("2+2", "5", -1)),
        [{"messages": [USER, ASSISTANT], "kto_tag": verdict} for verdict in (True, False)],
    ],
)
def test_a_file_of_feedback_is_refused_for_training(tmp_path, rows, suffix):
    path = write(tmp_path, rows, suffix)
    with pytest.raises(InputError, match=rf"rows.{suffix}:{2 + (suffix == 'csv')}: the column .* good and bad answers"):
        read(path)
    assert len(read(path, labelled=False)) == 2


@pytest.mark.parametrize(
    ("rows", "is_feedback"),
    [
        ([("a", "3", 0), ("b", "5", 0)], True),
        ([("a", "2", True), ("a", "pass", False), ("b", "4", True), ("b", "pass", False)], True),
        ([("a", "no", False), ("b", "yes", True), ("c", "no", False)], False),
        ([("a", "no", False), ("b", "yes", True), ("c", "yes", True)], False),
        ([("a", "a lie", "false"), ("b", "wrong", "false"), ("c", "partly", "half-true")], False),
        ([("a", "it follows", 0), ("b", "so it is", 0), ("c", "it cannot", 2)], False),
        ([("a", "dull", -1), ("b", "slow", -1), ("c", "fair", 0)], False),
    ],
)
def test_feedback_is_told_from_classes_in_any_order(tmp_path, rows, is_feedback):
    for order in itertools.permutations(rows):
        with pytest.raises(InputError, match="good and bad answers") if is_feedback else contextlib.nullcontext():
            assert len(read(write(tmp_path, judged(*order)))) == len(rows)


def test_a_column_of_classes_or_of_good_answers_alone_is_no_feedback(tmp_path):
    assert len(read(write(tmp_path, judged(("dull", "bad", 0), ("fun", "good", 1), ("slow", "bad", 0))))) == 3
    assert len(read(write(tmp_path, judged(("1+1", "2", True), ("2+2", "4", True))))) == 2


@pytest.mark.parametrize(
    "row",
    [{"prompt": "red?"}, {}, {"text": "red?"}, {"messages": [USER]}, {"messages": [USER, ASSISTANT, USER]}],
)
def test_a_file_of_pairs_is_refused(tmp_path, row):
    with pytest.raises(
        InputError, match=r"rows.jsonl:1: this is a file of preference pairs .* data.completion: chosen"
    ):
        read(write(tmp_path, [row | {"chosen": "no", "rejected": "yes"}]))


def test_the_better_answers_of_pairs_are_read_on_request(tmp_path):
    path = write(tmp_path, [{"prompt": "red?", "chosen": "no", "rejected": "yes"}])
    assert list(map(plain, read(path, completion="chosen"))) == [("red?", "no")]


@pytest.mark.parametrize("line", [1, 2])
def test_an_alpaca_row_without_an_instruction_is_refused(tmp_path, line):
    rows = [{"instruction": "add", "input": "1 1", "output": "2"}]
    rows.insert(line - 1, {"input": "2 2", "output": "4"})
    with pytest.raises(
        InputError, match=f"rows.jsonl:{line}: the row has no instruction, and the one on line {3 - line}"
    ):
        read(write(tmp_path, rows))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER, ASSISTANT], "functions": ["main", "parse"]}, "If functions is something else"),
        ({"prompt": "red?", "completion": "no", "tools": "hammer, saw"}, "tools is not valid JSON"),
        ({"prompt": "red?", "completion": "no", "system": {"os": "linux"}}, "system must be text"),
        ({"prompt": "red?", "completion": "no", "chat_template_kwargs": 3}, "must be an object"),
        ({"messages": [USER, ASSISTANT | {"loss_scale": 2.0}]}, "loss_scale is 2.0"),
        ({"messages": [USER | {"loss": True}, ASSISTANT]}, "only an assistant's turns"),
        ({"messages": [USER, ASSISTANT | {"loss": False}]}, "no assistant turn to train on"),
    ],
)
def test_a_doubtful_field_is_refused_or_else_ignored_with_one_warning(tmp_path, row, message):
    config = LanguageData(train=DataPath(str(write(tmp_path, [row, row]))))
    with pytest.raises(InputError, match=f"rows.jsonl:1: .*{message}.*data.lenient"):
        list(Reading().run(read_examples(config.train, config, True)))
    reading = Reading(is_lenient=True)
    for chat in reading.run(read_examples(config.train, config, True)):
        assert (chat.messages, chat.tools, chat.template_params) == ([USER, ASSISTANT], None, {})
        assert [turn.is_trained for turn in chat.turns] == [False, True]
    ((_, warning),) = reading.notes
    assert message in warning
