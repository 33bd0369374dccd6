"""Which tokens a decoder gets, and which of them it is trained on."""

import re

import numpy as np
import pytest
import tokenizers
import transformers

from tests.support.models.language_models import byte_tokenizer, tiny_language_model
from tests.support.models.tiny import WORDS
from tests.support.tasks.decoders import chat, sequences, trained_texts, whole_batch
from train_entry.data.token_files.pairs import TokenNotes, TokenWriter
from train_entry.models.text.splitting import vocabulary_digest
from train_entry.storage import Location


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
    assert list(filter(None, labels)) == ["Ġruns", "</s>", "Ġdog", "Ġsings", "</s>"] and task.counts(batch) == {
        "loss": 5
    }


def test_training_and_prediction_have_the_templates_ids_with_one_start_token(experiment):
    messages = chat("the cat", "runs", "a dog", "sleeps")
    task, batch = whole_batch(experiment([{"messages": messages}]))
    apply = task.tokenizer.apply_chat_template
    assert sequences(batch.tokens) == [apply(messages)["input_ids"]]
    assert sequences(batch.prompts.tokens) == [apply(messages[:3], add_generation_prompt=True)["input_ids"]]
    assert task.tokenizer("a")["input_ids"][0] == 1 and batch.tokens.ids.tolist().count(1) == 1
    assert batch.prompts.references == ["sleeps"] and task.decoder.chats.parser.stop_ids == [4, 2]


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
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
        "{% else %}{{ bos_token }}(ask) {{ m.content }} (/ask){% endif %}{% endfor %}"
    )
    values = experiment([{"messages": chat("a", "b", "c", "d")}], model, template)
    values["model"]["tokenizer_class"] = "ByT5Tokenizer"
    assert trained_texts(values) == [" b</s>", " d</s>"]


def test_a_plain_prompt_that_ends_within_a_token_is_counted(experiment, messages):
    whole_batch(experiment([{"prompt": "red", "completion": " cat"}, {"prompt": "red ", "completion": "cat"}]))
    assert re.search(r"rows.jsonl:2: the prompt ends within a token.* 1 of 2 examples", messages.text)


def test_a_long_document_is_split_and_ends_once(experiment):
    text = " ".join(WORDS[:11])
    task, batch = whole_batch(experiment([{"text": text}, {"text": "a"}], max_length=6))
    *pieces, short = sequences(batch.tokens)
    assert [id_ for piece in pieces for id_ in piece[1:]] == task.tokenizer(f"{text}</s>")["input_ids"][1:]
    assert {piece[0] for piece in pieces} == {1} and max(map(len, pieces)) <= 6 and len(short) == 3
    assert batch.is_target.tolist() == [id_ != 1 for id_ in batch.tokens.ids.tolist()]
    assert set(batch.prompts.references) == {None}


def test_token_files_are_split_and_keep_their_ids(experiment, tmp_path, messages):
    tokenizer = byte_tokenizer()
    (tmp_path / "scratch").mkdir()
    writer = TokenWriter(tmp_path / "scratch", len(tokenizer))
    writer.add(np.arange(10, 23), np.array([3, 1, 9]))
    notes = TokenNotes(vocabulary=vocabulary_digest(tokenizer), documents=3, sequences=3, tokens=13)
    writer.commit(Location(str(tmp_path / "corpus")), notes)
    task, batch = whole_batch(experiment([], train=str(tmp_path / "corpus"), val=None, max_length=5))
    assert sequences(batch.tokens) == [[10, 11, 12], [14, 15, 16, 17, 18], [19, 20, 21, 22]]
    assert task.counts(batch)["loss"] == task.count_targets(task.splits().train) == 9
    assert "1 sequences have fewer than two tokens" in messages.text


def test_the_default_length_is_far_below_a_long_context(experiment, tmp_path):
    model = tiny_language_model(tmp_path / "model", max_position_embeddings=131_072)
    assert whole_batch(experiment([{"text": "a"}], model))[0].max_length == 2048
    assert whole_batch(experiment([{"text": "a"}], model, max_length=5000))[0].max_length == 5000
