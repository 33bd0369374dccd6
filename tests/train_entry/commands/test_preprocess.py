import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cases import sentences
from tests.support.models.tiny import tiny_tokenizer
from tests.support.processes import podtrain
from tests.support.training import fit
from tests.train_entry.data.test_token_files import read
from train_entry import InputError
from train_entry.commands.preprocess import Request, preprocess
from train_entry.models.text.splitting import tokenize_documents
from train_entry.storage import Location

TEXTS = [" ".join(words) for words in sentences(40, 0, longest=60)]


@given(st.lists(st.text("ab \u200b", max_size=40), min_size=1, max_size=6), st.integers(3, 9))
def test_long_documents_are_split_and_no_token_is_dropped(documents, max_length):
    tokenizer = tiny_tokenizer("bert")
    ((count, sequences),) = tokenize_documents(tokenizer, documents, max_length)
    pieces = [ids.tolist() for ids in np.split(sequences.ids, sequences.lengths.cumsum())[:-1]]
    assert count == len(documents) and all(p[0] == 2 and p[-1] == 3 and 3 <= len(p) <= max_length for p in pieces)
    expected = [token for ids in tokenizer(documents, add_special_tokens=False)["input_ids"] for token in ids]
    assert [token for piece in pieces for token in piece[1:-1]] == expected


def test_text_and_json_lines_become_a_tokenizer_and_token_files_that_train(make, tmp_path):
    (tmp_path / "a.txt").write_text("\r\n \r\n".join(TEXTS[:20]))
    (tmp_path / "b.jsonl.gz").write_bytes(
        gzip.compress("".join(json.dumps({"text": t}) + "\n" for t in TEXTS[20:]).encode())
    )
    prefix = tmp_path / "out/corpus"
    done = podtrain("preprocess", tmp_path / "[ab].*", "-o", prefix, "--train-tokenizer", 300, "--max-length", 32)
    assert done.stdout.split()[:2] == ["documents", "40"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{prefix}-tokenizer")
    assert len(tokenizer) == 300 and read(prefix).lengths.max() <= 32
    assert "".join(tokenizer.decode(ids.tolist(), skip_special_tokens=True) for ids in read(prefix)) == "".join(TEXTS)

    config = {"model_type": "roberta", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    values = make("masked_lm") | {"data": {"train": str(prefix)}, "train": {"max_steps": 2}}
    with pytest.raises(InputError, match="made with another tokenizer"):
        fit(values)
    fit(values | {"model": {"tokenizer": f"{prefix}-tokenizer", "config": config}})


def test_token_files_equal_training_on_the_text_itself(make, tiny, tmp_path):
    values = make("masked_lm")
    preprocess(
        Request(inputs=[values["data"]["train"]], output="memory://tokens/t", tokenizer=str(tiny()), max_length=20)
    )
    from_tokens = fit(values, {"data.max_length": 20, "data.train": "memory://tokens/t", "output": tmp_path / "b"})
    np.testing.assert_equal(from_tokens, fit(values, {"data.max_length": 20}))


def test_an_interrupted_output_is_never_taken_for_whole(tiny, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    request = Request(inputs=[str(tmp_path / "a.txt")], output=str(tmp_path / "t"), tokenizer=str(tiny()))
    preprocess(request)
    with pytest.raises(InputError, match="--overwrite"):
        preprocess(request)

    Location(str(tmp_path / "bad.jsonl")).write('{"text": "a"}\n{"body": "b"}\n')
    with pytest.raises(InputError, match=r"bad\.jsonl:2: there is no column 'text'"):
        preprocess(request.replace(inputs=[str(tmp_path / "bad.jsonl")], overwrite=True))
    assert len(read(tmp_path / "t")) == 40

    rename = Path.replace
    monkeypatch.setattr(Path, "replace", lambda old, new: 1 / 0 if new.suffix == ".idx" else rename(old, new))
    with pytest.raises(ZeroDivisionError):
        preprocess(request.replace(overwrite=True))
    with pytest.raises(InputError, match=r"t\.idx does not exist"):
        read(tmp_path / "t")
