import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models.tiny import tiny_tokenizer
from train_entry.data.encoded import Table
from train_entry.tasks.tagging.windows import WordTokenizer, take_words

tokenizer = functools.cache(lambda: tiny_tokenizer("bert"))


@given(st.lists(st.lists(st.text("cat ", max_size=9), max_size=8), min_size=2, max_size=6), st.integers(4, 12))
def test_words_fill_each_window_in_turn(sentences, max_length):
    bert, room = tokenizer(), max_length - 2
    windows, pieces = [], []
    for words in reversed(sentences):
        windows.append([])
        for word in words:
            pieces.append(bert(word, add_special_tokens=False)["input_ids"][:room] or [bert.unk_token_id])
            if len(windows[-1]) + len(pieces[-1]) > room:
                windows.append([])
            windows[-1] += pieces[-1]

    ours = WordTokenizer(bert, max_length, add_spaces=False)
    table = Table([ours.windows(sentences[:1]), ours.windows(sentences[1:])])
    batch = take_words(table, np.arange(len(sentences))[::-1])
    found = [ids.tolist() for ids in batch.tokens.ids.split(batch.tokens.lengths.tolist())]
    assert found == [[bert.cls_token_id, *window, bert.sep_token_id] for window in windows]
    spans = zip(batch.starts, batch.lengths, strict=True)
    assert [batch.tokens.ids[start : start + length].tolist() for start, length in spans] == pieces
