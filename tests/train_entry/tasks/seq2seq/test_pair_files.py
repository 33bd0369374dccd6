import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from train_entry import InputError, load_experiment
from train_entry.config.section import DataPath
from train_entry.tasks.registry import spec_of

PAIRS = [("a red cat", "eine rote Katze"), ("good, very good", "schön")]
TRANSLATIONS = [{"id": number, "translation": {"de": de, "en": en}} for number, (en, de) in enumerate(PAIRS)]
PARALLEL = {"source": "s.txt", "target": "t.txt"}


@pytest.fixture
def spec(tmp_path, monkeypatch):
    """Writes the files, and returns the spec for these `data` keys."""
    monkeypatch.chdir(tmp_path)

    def spec(files, **data):
        for name, content in files.items():
            if name.endswith(".parquet"):
                pq.write_table(pa.Table.from_pylist(content), name)
            else:
                text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
                (tmp_path / name).write_bytes(text.encode())
        values = {"name": "e", "task": "seq2seq", "model": {"pretrained": "a/model"}, "data": data}
        return spec_of(load_experiment(values))

    return spec


def pairs(examples):
    return [(example.source, example.target) for example in examples]


@pytest.mark.parametrize(
    ("files", "data"),
    [
        ({"t.csv": 'source,target\na red cat,eine rote Katze\n"good, very good",schön\n'}, {"train": "t.csv"}),
        (
            {"t.txt": "".join(f"{de}\t{en}\n" for en, de in PAIRS)},
            {"train": "t.txt", "header": False, "source": 1, "target": 0},
        ),
        (
            {"t.jsonl": [{"text": en, "translation": de} for en, de in PAIRS]},
            {"train": "t.jsonl", "source": "text", "target": "translation"},
        ),
        ({"t.jsonl": TRANSLATIONS}, {"train": "t.jsonl", "source": "en", "target": "de"}),
        ({"t.parquet": TRANSLATIONS}, {"train": "t.parquet", "source": "en", "target": "de"}),
        ({"s.txt": "a red cat\r\ngood, very good", "t.txt": "eine rote Katze\nschön\n\n\n"}, {"train": PARALLEL}),
        (
            {"1.en": "a red cat\n\n", "1.de": "eine rote Katze", "2.en": "good, very good", "2.de": "schön"},
            {"train": {"source": "*.en", "target": "*.de"}},
        ),
    ],
)
def test_every_shape_of_data_gives_the_same_pairs(spec, files, data):
    assert pairs(spec(files, **data).splits().train) == PAIRS


def test_empty_lines_never_shift_the_pairing(spec, messages):
    found = spec({"s.txt": "a\n\n\nd\u2028d\ne\nf\n", "t.txt": "A\n\nC\nD\n \nF\n"}, train=PARALLEL)
    assert pairs(found.splits().train) == [("a", "A"), ("d\u2028d", "D"), ("f", "F")]
    assert "s.txt:3: 2 pairs have an empty source or target, and are left out" in messages.text
    unlabelled = found.read(found.data_keys.train, labelled=False)
    assert [example.source for example in unlabelled] == ["a", "", "", "d\u2028d", "e", "f"]


def test_a_split_column_divides_translations_and_a_test_row_needs_no_target(spec):
    rows = [row | {"part": part} for row, part in zip(TRANSLATIONS, ["train", "dev"], strict=True)]
    rows.append({"translation": {"en": "a dog"}, "part": "test"})
    splits = spec({"t.jsonl": rows}, train="t.jsonl", source="en", target="de", split_column="part").splits()
    assert list(map(pairs, [splits.train, splits.val, splits.test])) == [PAIRS[:1], PAIRS[1:], [("a dog", None)]]


@pytest.mark.parametrize(
    ("name", "text", "sources"),
    [
        ("new.txt", "source\n\none, two\n", ["source", "", "one, two"]),
        ("new.txt", "id\tSource\n1\tone\n", ["one"]),
        ("new.csv", "source\none\n", ["one"]),
        ("new.jsonl", '{"source": "one"}\n{"source": null}', ["one", ""]),
    ],
)
def test_data_to_predict_for_is_plain_lines_or_a_table(spec, tmp_path, name, text, sources):
    examples = spec({name: text}, train=PARALLEL).read(DataPath(str(tmp_path / name)), labelled=False)
    assert pairs(examples) == [(source, None) for source in sources]


@pytest.mark.parametrize(
    ("files", "data", "message"),
    [
        (
            {"s.txt": "a\nb\n\nc", "t.txt": "A\nB"},
            {"train": PARALLEL},
            r"s.txt:4: .* no partner.*t.txt has only 2 lines",
        ),
        ({"s.txt": "a", "t.txt": "A\nB"}, {"train": PARALLEL}, r"t.txt:2: .* no partner.*s.txt has only 1 lines"),
        ({"s.txt": "a"}, {"train": {"source": "s.txt"}}, "No target file goes with"),
        ({"s.txt": "a\n\n", "t.txt": "\nB"}, {"train": PARALLEL}, "has no examples. Each pair has an empty side"),
        (
            {"1.en": "a", "2.en": "b", "1.de": "A\nB"},
            {"train": {"source": "*.en", "target": "*.de"}},
            r"matches 2 files, and .* matches 1",
        ),
        ({"t.jsonl": TRANSLATIONS}, {"train": "t.jsonl"}, r"t.jsonl:1: .*Name the direction.*two of de, en"),
        ({"t.csv": "text,summary\na,b"}, {"train": "t.csv"}, r"t.csv:1: there is no column 'source'"),
        ({"t.jsonl": [{"source": "a", "target": ["b"]}]}, {"train": "t.jsonl"}, r"t.jsonl:1: target must be text"),
    ],
)
def test_data_that_cannot_be_paired_is_refused(spec, files, data, message):
    with pytest.raises(InputError, match=message):
        spec(files, **data).splits()
