"""A split is encoded once, into shards that any process count, any later start and any other run can use."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.cases import write_table
from tests.support.processes import on_ranks
from tests.support.training import encoded, fit
from train_entry import Draw, InputError, StreamingTask, Trainer, load_experiment
from train_entry.data.encoded import Table, ragged
from train_entry.importing import import_object, source_digest
from train_entry.storage import Location

ROWS, SHARD = 3500, 1024


class Counting(StreamingTask):
    """Learns a number's remainder from its digits. It notes each pass over its file, and each shard's first number."""

    def __init__(self, after_chunk=lambda: None, offset=0):
        self.passes, self.shards, self.after_chunk, self.offset = 0, [], after_chunk, offset

    def stream(self, path, labelled):
        self.passes += 1
        with path.open() as file:
            yield from map(int, file)

    def encoding_key(self):
        return self.offset

    def encode_chunk(self, examples):
        self.after_chunk()
        self.shards.append(examples[0])
        return [{"digits": list(map(int, str(each))), "rest": float(each % 3 + self.offset)} for each in examples]

    def lengths(self, data):
        return data.lengths("digits")

    def batch(self, data, draw):
        return torch.tensor([[data[index]["digits"].sum(), data[index]["rest"]] for index in draw.indices]).float()

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        return model(batch[:, :1])

    def losses(self, output, batch):
        return {"loss": (output - batch[:, 1:]).square().sum()}


@pytest.fixture
def values(tmp_path, monkeypatch):
    monkeypatch.setenv("PODTRAIN_CACHE", str(tmp_path / "node"))
    (tmp_path / "numbers").write_text("".join(f"{number}\n" for number in range(ROWS)))
    data = {"train": str(tmp_path / "numbers"), "cache": str(tmp_path / "cache")}
    return {"name": "counting", "output": str(tmp_path / "run"), "data": data, "train": {"max_steps": 1}}


def start(values, **options):
    """Starts a run, checks every example that it has, and returns its task."""
    task = Counting(**options)
    with Trainer(values, task) as trainer:
        passes, shards = task.passes, list(task.shards)
        data = encoded(trainer, "train")
    found = [(each["digits"].tolist(), each["rest"]) for each in map(data.__getitem__, range(len(data)))]
    assert found == [(list(map(int, str(number))), number % 3 + task.offset) for number in range(ROWS)]
    return passes, shards


def shard_files(values):
    return sorted(Path(values["data"]["cache"]).glob("*/*.safetensors"))


ALL = list(range(0, ROWS, SHARD))


def test_a_second_start_reads_no_row_and_encodes_nothing(values, tmp_path):
    assert start(values) == (2, ALL)
    assert start(values) == (0, [])
    assert start(values | {"output": str(tmp_path / "other")}, offset=1) == (1, ALL)


def test_finished_shards_survive_an_interruption(values):
    calls = []

    def die_at_the_third():
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(values, after_chunk=die_at_the_third)
    assert start(values) == (1, ALL[2:])


DAMAGE = {
    "cut short": lambda content, other: content[:-5],
    "empty": lambda content, other: b"",
    "one bit": lambda content, other: content[:-1] + bytes([content[-1] ^ 1]),
    "another type": lambda content, other: content.replace(b'"U8"', b'"I8"'),
    "another shard": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_only_a_damaged_shard_is_made_again(values, messages, damage):
    start(values)
    first, second, *_ = shard_files(values)
    whole = second.read_bytes()
    second.unlink()  # the first start still has it mapped
    second.write_bytes(DAMAGE[damage](whole, first.read_bytes()))
    assert start(values) == (1, [SHARD])
    assert f"{second} is damaged" in messages.text and len(second.read_bytes()) == len(whole)


def test_damaged_counts_are_not_trusted(values, tmp_path, messages):
    start(values)
    for file in tmp_path.rglob("survey-*.json"):
        file.write_text(file.read_text().replace("256", "255", 1))
    assert start(values) == (1, []) and "is damaged" in messages.text


def test_nothing_is_cached_from_a_file_that_changes_meanwhile(values, tmp_path):
    file = Path(values["data"]["train"])
    before = file.read_text()
    with pytest.raises(InputError, match="changed"):
        start(values, after_chunk=lambda: file.write_text(before.replace("3400", "3401")))
    file.write_text(before)
    assert start(values)[1] == ALL[1:]


class From(Counting):
    def __init__(self, least, names_it):
        super().__init__()
        self.least, self.names_it = least, names_it

    def stream(self, path, labelled):
        return (number for number in super().stream(path, labelled) if number >= self.least)

    def stream_key(self):
        return self.least if self.names_it else None


@pytest.mark.parametrize(("cache", "names_it"), [(None, False), ("shared", True)])
def test_another_object_of_a_class_gets_its_own_examples(values, tmp_path, cache, names_it):
    values["data"]["cache"] = cache and str(tmp_path / cache)
    for least in (3000, 0):
        with Trainer(values | {"output": str(tmp_path / str(least))}, From(least, names_it)) as trainer:
            assert len(encoded(trainer, "train")) == ROWS - least


def test_a_stream_that_gives_more_than_was_counted_is_refused(values):
    task = From(3000, names_it=False)
    task.setup = lambda splits: setattr(task, "least", 0)
    with pytest.raises(InputError, match="another number of examples"):
        Trainer(values, task)


def test_a_change_to_an_imported_module_of_the_user_changes_the_key(tmp_path, monkeypatch):
    (tmp_path / "own_cleaning.py").write_text("def clean(text): return text")
    (tmp_path / "own_task.py").write_text("import numpy\nfrom own_cleaning import clean\nclass Mine: pass")
    monkeypatch.syspath_prepend(tmp_path)
    mine = import_object("own_task:Mine")
    before = source_digest(mine)
    assert source_digest(mine) == before
    (tmp_path / "own_cleaning.py").write_text("def clean(text): return text.lower()")
    assert source_digest(mine) != before


def test_a_column_keeps_the_values_of_shards_of_different_types():
    whole = {"y": np.array([3])} | ragged("x", np.zeros(0, np.int64), np.array([0]))
    table = Table([whole, {"y": np.array([2.75])} | ragged("x", np.full((1, 2), 0.5), np.array([1]))])
    assert table["y"].take(np.arange(2)).tolist() == [3, 2.75] and table["x"].take(np.arange(2)).tolist() == [
        [0.5, 0.5]
    ]


def start_on_a_node(values, node, alone=False):
    os.environ["PODTRAIN_CACHE"] = node
    if alone:
        values = values | {"output": values["output"] + os.environ["RANK"]}
        os.environ["WORLD_SIZE"] = "1"
    return start(values)[1]


def test_processes_divide_the_shards_that_one_would_make(values, tmp_path):
    assert on_ranks(3, start_on_a_node, values, str(tmp_path / "node")) == [[0, 3 * SHARD], [SHARD], [2 * SHARD]]
    assert start(values | {"output": str(tmp_path / "one")}) == (0, [])


def test_several_runs_fill_one_cache_at_once(values, tmp_path):
    made = on_ranks(3, start_on_a_node, values, str(tmp_path / "node"), True)
    assert {first for shards in made for first in shards} == set(ALL) and len(shard_files(values)) == len(ALL)


def test_a_remote_cache_is_fetched_once_a_node(values, tmp_path, monkeypatch):
    values["data"]["cache"], fetched, read = f"memory://{tmp_path.name}", [], Location.read

    def counting(file, *arguments):
        if file.url.startswith("memory") and file.name.endswith(".safetensors"):
            fetched.append(file.name)
        return read(file, *arguments)

    start(values)
    monkeypatch.setattr(Location, "read", counting)
    monkeypatch.setenv("PODTRAIN_CACHE", str(tmp_path / "another node"))
    assert start(values) == start(values) == (0, []) and len(fetched) == len(ALL)


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(make, tmp_path, messages):
    (tmp_path / "cache").write_text("a file")
    found = fit(make("probe"), {"data.cache": tmp_path / "cache"})
    assert "own cache is used instead" in messages.text
    np.testing.assert_equal(found, fit(make("probe"), {"output": tmp_path / "other"}))


def test_only_what_changes_the_tokens_misses_the_cache(make, tiny, tmp_path, messages):
    values = make()
    values["data"] |= {"cache": str(tmp_path / "cache"), "val": None}
    original = Path(values["data"]["train"])
    (tmp_path / "moved").mkdir()
    moved, edited = shutil.copy(original, tmp_path / "moved"), tmp_path / "edited/train.csv"
    edited.parent.mkdir()
    edited.write_bytes(original.read_bytes().replace(b"red", b"rod", 1))
    changes = [
        ({}, True),
        ({"seed": 9, "optimizer.lr": 0.5, "train.batch_size": 3, "model.dropout": 0.3, "data.workers": 1}, False),
        ({"data.train": moved, "model.pretrained": shutil.copytree(tiny(), tmp_path / "same model")}, False),
        ({"data.train": edited}, True),
        ({"model.pretrained": tiny("roberta")}, True),
        ({"model.tokenizer_params.do_lower_case": False}, True),
        ({"model.tokenizer_params.truncation_side": "left"}, True),
        ({"model.tokenizer_params.chat_template": "{{ messages }}"}, True),
        ({"data.max_length": 8}, True),
        ({"data.text": "size"}, True),
        ({"data.text_pair": "size"}, True),
        ({"data.label": "reds"}, True),
        ({"data.unlabelled": "cat"}, True),
        ({"data.val_fraction": 0.2}, True),
        ({"data.val_fraction": 0.2, "data.split_seed": 1}, True),
    ]
    for number, (keys, misses) in enumerate(changes):
        messages.clear()
        Trainer(load_experiment(values, keys | {"output": tmp_path / str(number)})).close()
        assert ("Tokenizing" in messages.text) == misses, keys


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_batches_from_several_shards_hold_what_the_tokenizer_gives(make, tiny, tmp_path, messages, architecture):
    values = make("classification", architecture)
    keys = {"data.train": write_table(tmp_path / "many.csv", 9000, 5), "data.text_pair": "size", "data.max_length": 16}
    with Trainer(load_experiment(values, keys)) as trainer:
        examples, indices = trainer.task.splits().train, np.array([8999, 0, 8191, 8192, 77])
        batch = trainer.task.batch(encoded(trainer, "train"), Draw(indices))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(architecture))
    texts, pairs = [each.text for each in examples], [each.pair for each in examples]
    expected = tokenizer(texts, pairs, truncation=True, max_length=16)
    assert batch.inputs.ids.tolist() == [id_ for index in indices for id_ in expected["input_ids"][index]]
    if architecture == "bert":
        assert batch.inputs.types.tolist() == [id_ for index in indices for id_ in expected["token_type_ids"][index]]
    names = trainer.task.objective.labels.names
    assert [[names[id_]] for id_ in batch.labels.tolist()] == [examples[index].labels for index in indices]
    cut = sum(len(ids) > 16 for ids in tokenizer(texts, pairs)["input_ids"])
    assert f"{cut:,} of 9,000 texts are over 16 tokens" in messages.text


@pytest.mark.parametrize("name", ["classification", "tagging", "masked_lm", "probe", "distillation", "text_to_pose"])
def test_a_run_of_each_task_on_another_machine_finds_all_the_work_done(make, tmp_path, monkeypatch, name):
    values = make(name) | {"train": {"max_steps": 3}}
    values["data"]["cache"] = str(tmp_path / "cache")
    first = fit(values)
    stored = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("*.*")}
    monkeypatch.setenv("PODTRAIN_CACHE", str(tmp_path / "another node"))
    np.testing.assert_equal(fit(values, {"output": tmp_path / "second"}), first)
    assert not (tmp_path / "another node/encoded").exists()  # where it would have put any counts of its own
    assert len(shard_files(values)) >= 2
    assert stored == {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("*.*")}
