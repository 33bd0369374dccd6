"""The pieces of a streamed response add up to the parsed one, and hold no part of a marker or a character."""

import itertools
from dataclasses import replace

import pytest

from tests.support.models.chat_templates import HARDER_ROWS, ROWS, asked, tokenizer_for
from tests.support.models.language_models import byte_tokenizer
from tests.train_entry.tasks.chats.test_every_template import OWN, TRL, chat_of
from train_entry import InputError
from train_entry.tasks.chats.format import ChatFormat
from train_entry.tasks.chats.keys import ChatData, ChatModel
from train_entry.tasks.chats.responses import THINK, ResponseParser
from train_entry.tasks.chats.streaming import ResponseStream
from train_entry.tasks.chats.template_choice import choose_template


def streamed(parser, text, prompt=""):
    """Feeds a text in tokens of single bytes. Returns the response, its joined pieces, and those before its end."""
    encode, pieces = lambda each: parser.tokenizer.encode(each, add_special_tokens=False), []
    ids, prompt_ids = list(itertools.chain.from_iterable(map(encode, text))), encode(prompt)
    stream = ResponseStream(parser, prompt_ids, lambda *piece: pieces.append(piece))

    def joined():
        return tuple("".join(text for own, text in pieces if own == part) for part in ("reasoning", "answer"))

    for count in range(1, len(ids) + 1):
        stream.update(ids[:count])
    early, response = joined(), parser.parse([*ids, parser.stop_ids[0]], prompt_ids)
    stream.finish(response)
    return response, joined(), early


@pytest.mark.parametrize("template", OWN + TRL)
def test_every_kind_of_turn_streams_as_it_is_parsed(template):
    tokenizer, model_keys, data_keys = tokenizer_for(template), ChatModel(), ChatData(train="rows")
    choose_template(tokenizer, model_keys, data_keys, [chat_of(ROWS["reasoning"])], {})
    chats = ChatFormat(tokenizer, model_keys, data_keys)
    rows = ROWS | HARDER_ROWS | {"long": asked("why", "a < b, é 🌊 and so on", reasoning_content="1 < 2, so yes")}
    for name, cells in rows.items():
        try:
            written = chats.write(chat_of(cells))
        except InputError:
            continue
        response, (reasoning, answer), early = streamed(chats.parser, written.reference, written.prompt)
        # If a prompt opens the reasoning and the model never closes it, only its end shows that it was the answer.
        is_never_closed = THINK.are_open_after(written.prompt) and THINK.closing not in written.reference
        expected = response.answer if is_never_closed else response.reasoning or ""
        assert (reasoning, answer.strip()) == (expected, response.answer.strip()), name
    assert early[0] == reasoning and early[not is_never_closed].strip().startswith("a < b, é 🌊 and so")


@pytest.mark.parametrize(
    ("text", "before_end", "whole"),
    [("one STOP two", "one", "one "), ("one STO", "one", "one STO"), ("STOUT", "STOUT", "STOUT")],
)
def test_the_start_of_a_stop_string_waits(text, before_end, whole):
    parser = replace(ResponseParser(byte_tokenizer(), [2]), stop_strings=["STOP"])
    assert streamed(parser, text)[1:] == (("", whole), ("", before_end))
