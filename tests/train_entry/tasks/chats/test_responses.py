"""How generated ids are parsed, and which responses count as equal."""

import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models.chat_templates import OWN_TEMPLATES, TOOLS, tokenizer_for
from train_entry.tasks.chats.format import infer_response_format
from train_entry.tasks.chats.responses import Response, ResponseParser
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.tool_calls import ToolCall, infer_call_syntax
from train_entry.tasks.language.metrics import is_exact_match

TIDE = ToolCall("tide", {"port": "Ash", "days": 2})


@functools.cache
def tokenizer_and_parser(name):
    tokenizer = tokenizer_for(OWN_TEMPLATES[name])
    template = ChatTemplate(tokenizer, {})
    return tokenizer, ResponseParser(tokenizer, template.stop_ids, infer_response_format(template))


def parsed(name, text, prompt="", tools=()):
    tokenizer, parser = tokenizer_and_parser(name)
    return parser.parse(tokenizer.encode(text), tokenizer.encode(prompt), tools)


@pytest.mark.parametrize(
    ("name", "prompt", "text", "expected"),
    [
        ("blocks", "", "<think>hm</think>blue<|end|>more", Response("blue", "hm")),
        ("blocks", "", "  say <think> and </think><|end|>", Response("  say <think> and </think>")),
        ("blocks", "", "<think>blue, or", Response("", "blue, or")),
        ("blocks", "", "<s>a<pad><|user|>b<|end|>", Response("a<|user|>b")),
        (
            "blocks",
            "",
            '<call> {"arguments":{"days":2,"port":"Ash"},"name":"tide"}</call>',
            Response("", None, (TIDE,)),
        ),
        ("blocks", "", '<call>{"name": "tide"}</call><|end|>', Response('<call>{"name": "tide"}</call>')),
        ("opens reasoning", "<think>\n", "hm</think>blue<|end|>", Response("blue", "hm")),
        ("opens reasoning", "<think>\n", "blue<|end|>", Response("blue")),
        ("opens reasoning", "<think>\n", "blue", Response("", "blue")),
        ("channels", "", "<|to|>self<|says|>hm<|next|><|to|>user<|says|>blue<|end|>", Response("blue", "hm")),
        ("channels", "", "<|to|>tool<|says|>tide(port='Ash',days=2)<|end|>", Response("", None, (TIDE,))),
    ],
)
def test_a_generation_is_split_into_its_parts(name, prompt, text, expected):
    assert parsed(name, text, prompt) == expected


def test_the_tools_tell_a_text_from_a_number_and_a_value_keeps_its_spaces():
    text = "<use tide><set code>\n7\n</set><set days>\n7\n</set><set port>\n  a\n\n</set></use><|end|>"
    assert parsed("closes reasoning", text, tools=TOOLS).tool_calls[0].arguments == {
        "code": "7",
        "days": 7,
        "port": "  a\n",
    }


def test_a_call_without_markers_must_end_the_text():
    sample = (
        '{"name": "sample_tool", "args": {"first_key": "first_value", "second_key": "second_value", "third_key": 7}}'
    )
    syntax, call = infer_call_syntax(sample, ""), json.dumps({"name": "tide", "args": TIDE.arguments})
    assert syntax.extract(f"Wait. {call}", ()) == ("Wait. ", [TIDE])
    assert syntax.extract(f"{call} is JSON.", ()) == (f"{call} is JSON.", [])


PIECES = ["<think>", "</think>", "<call>", "</call>", "<|call|>", "<|with|>", "<|to|>tool<|says|>", "<use f>", "</use>"]
PIECES += ["<set a>", "</set>", "f(a=", ")", '{"name": "f", "arguments": ', '{"a": ', "}", "NaN", '"\\ud800"', "[", "1"]


@pytest.mark.parametrize("name", OWN_TEMPLATES)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_whatever_a_model_writes_can_be_parsed_and_printed(name, text):
    response = parsed(name, text)
    json.dumps([call.as_json() for call in response.tool_calls], ensure_ascii=False, allow_nan=False).encode()
    assert is_exact_match(response, response)


@pytest.mark.parametrize(
    ("calls", "is_equal"),
    [
        ([ToolCall("f", {"b": [1.0], "a": "x"})], True),
        ([ToolCall("g", {"a": "x", "b": [1]})], False),
        ([ToolCall("f", {"a": "x", "b": [True]})], False),
        ([ToolCall("f", {"a": "x", "b": ["1"]})], False),
        ([ToolCall("f", {"a": "x"})], False),
        ([ToolCall("f", {"a": "x", "b": [1]})] * 2, False),
        ([], False),
    ],
)
@pytest.mark.parametrize("pattern", [None, r"\d+"])
def test_calls_are_compared_by_name_and_arguments(calls, is_equal, pattern):
    reference = Response("", "so", (ToolCall("f", {"a": "x", "b": [1]}),))
    assert is_exact_match(Response("", "hm", tuple(calls)), reference, pattern) == is_equal
