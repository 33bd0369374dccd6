"""Data sets in folders. The `datasets` library writes them, or says which files each split has."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from datasets.data_files import DataFilesDict, get_data_patterns

from launcher.actions.submitting.uploads import plan_upload, with_uploads
from launcher.manifests.mounts import Mounts
from tests.support.data_sets import datasets, experiment_on, write_repository
from train_entry import InputError, load_experiment
from train_entry.config.section import DataPath
from train_entry.data.cards import class_labels
from train_entry.data.files import data_files
from train_entry.data.token_files.pairs import token_prefixes
from train_entry.runs.starting.identity import data_identity, input_files
from train_entry.runs.starting.inputs import input_stamps
from train_entry.storage import Location
from train_entry.tasks.labels.reading import label_set
from train_entry.tasks.registry import spec_of

FEATURES = datasets.Features(
    text=datasets.Value("string"),
    label=datasets.ClassLabel(names=["no", "yes", "1"]),
    ner_tags=datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER"])),
)
CONFIGS = [
    {
        "config_name": "en",
        "data_files": [{"split": "train", "path": ["en/z*", "./en/a.csv"]}, {"split": "dev", "path": "en/held/**"}],
    },
    {"config_name": "de", "data_dir": "de"},
    {"config_name": "fr", "data_files": "fr/*.csv"},
]
CONFIG_FILES = ["en/a.csv", "en/z.csv", "en/held/out/b.csv", "de/train.csv", "de/test.csv", "fr/all.csv"]


def rows(prefix, count):
    columns = {"text": [f"{prefix}{n}" for n in range(count)], "label": [1] * count, "ner_tags": [[0, 1]] * count}
    return datasets.Dataset.from_dict(columns, FEATURES)


def path_of(text, key="train"):
    return getattr(experiment_on(**{"train": str(text), key: str(text)}).data, key)


def names(folder, choice="", key="train"):
    return [file.url.removeprefix(f"{folder}/") for file in data_files(path_of(f"{folder}{choice}", key))]


def texts(path):
    tables = [pyarrow.ipc.open_stream(file.read()).read_all() for file in data_files(path)]
    return pyarrow.concat_tables(tables)["text"].to_pylist()


@pytest.fixture
def saved(tmp_path):
    splits = datasets.DatasetDict(train=rows("t", 4), validation=rows("v", 2), extra=rows("e", 1))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "validation": 1, "extra": 1})
    return tmp_path / "saved"


def test_the_key_or_the_path_picks_the_split_of_a_saved_data_set(saved):
    assert texts(path_of(saved)) == ["t0", "t1", "t2", "t3"]
    assert texts(path_of(saved, "val")) == ["v0", "v1"]
    assert texts(path_of(f"{saved}#extra")) == texts(path_of(saved / "extra", "test")) == ["e0"]
    assert token_prefixes(path_of(saved)) == []
    with pytest.raises(InputError, match=r"no split 'test'\. End the path with one of: #train, #validation, #extra"):
        data_files(path_of(saved, "test"))
    with pytest.raises(InputError, match="it has several splits"):
        data_files(DataPath(str(saved)))


def test_rows_get_the_names_of_their_labels(saved, tmp_path):
    card = {"dataset_info": {"features": [{"name": "label", "dtype": {"class_label": {"names": ["zero", "one"]}}}]}}
    clone = write_repository(tmp_path / "clone", ["train.csv"], card)
    for data, counts in ((saved, {"yes": 4}), (rows("t", 2), {"yes": 2}), (clone, {"zero": 1})):
        spec = spec_of(experiment_on(train=data))
        assert label_set(spec, spec.read(spec.data_keys.train)).counts == counts


def test_the_state_gives_the_shards_and_their_order(saved):
    rows("left over", 1).save_to_disk(saved / "other")
    (saved / "other/data-00000-of-00001.arrow").rename(saved / "train/cache-1.arrow")
    state = json.loads((saved / "train/state.json").read_text())
    state["_data_files"].reverse()
    (saved / "train/state.json").write_text(json.dumps(state))
    assert texts(path_of(saved)) == list(datasets.load_from_disk(saved)["train"]["text"]) == ["t2", "t3", "t0", "t1"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train/data-00001-of-00002.arrow", None, "does not exist, and its data set needs it"),
        ("train/state.json", None, "Copy the whole folder"),
        ("train/state.json", "{", r"state\.json is not as the datasets library writes it"),
        ("train/state.json", '{"_data_files": [{"filename": "../../x"}]}', r"_data_files\.0\.filename"),
        ("dataset_dict.json", "[]", r"dataset_dict\.json is not as"),
    ],
)
def test_a_damaged_folder_is_refused(saved, file, content, message):
    (saved / file).unlink()
    if content:
        (saved / file).write_text(content)
    with pytest.raises(InputError, match=f"^data.train: .*{message}"):
        input_files(path_of(saved), "data.train")


def test_labels_are_named_by_a_saved_folder_and_by_a_card(saved, tmp_path):
    card = datasets.info.DatasetCardData()
    datasets.info.DatasetInfosDict(default=datasets.DatasetInfo(features=FEATURES)).to_dataset_card_data(card)
    clone = write_repository(tmp_path / "clone", ["train.csv"], card.to_dict())
    for folder in (saved, clone):
        found = [class_labels(path_of(folder), column) for column in ("label", "NER tags", "text", "absent")]
        assert found == [["no", "yes", "1"], ["O", "B-PER"], None, None]
    assert class_labels(path_of(clone / "train.csv"), "label") is None


def test_each_config_of_a_card_written_by_hand_has_its_own_labels(tmp_path):
    write_repository(tmp_path, ["a/train.csv", "b/train.csv"])
    header = """---
configs: [{config_name: a, data_dir: a, default: true}, {config_name: b, data_dir: b, data_files: null}]
dataset_info:
- {config_name: a, features: [{name: label, dtype: {class_label: {names: {1: yes, 0: no}}}}]}
- {config_name: b, features: [{name: label, sequence: {class_label: {names: [1, 2]}}}]}
---
"""
    (tmp_path / "README.md").write_bytes(header.replace("\n", "\r\n").encode("utf-8-sig"))
    assert class_labels(path_of(tmp_path), "label") == ["no", "yes"]
    assert class_labels(path_of(f"{tmp_path}#b"), "label") == ["1", "2"]


@pytest.mark.parametrize(
    "files",
    [
        ["data/train-00000-of-00002.csv", "data/train-00001-of-00002.csv", "data/ood-00000-of-00001.csv", "test.csv"],
        ["train/a.csv", "train/deep/b.csv", "my_dev_2/c.csv", "test.csv", "__pycache__/train/d.csv"],
        ["train.csv", "x/sst_train2.csv", "contest.csv", "valid.csv", "eval-1.csv", ".git/train.csv", "pretrain.csv"],
        ["a.csv", "more/b.csv", ".hidden.csv"],
    ],
)
def test_file_names_give_the_splits_that_the_datasets_library_finds(tmp_path, files):
    write_repository(tmp_path, files)
    expected = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), str(tmp_path))
    assert "train" in expected
    for split, paths in expected.items():
        assert names(tmp_path, f"#{split}") == sorted(Path(each).relative_to(tmp_path).as_posix() for each in paths)


def test_splits_that_the_datasets_library_would_refuse_are_read(tmp_path):
    write_repository(tmp_path / "dash", ["data/train-00000-of-00001.csv", "data/test-ood-00000-of-00001.csv"])
    assert names(tmp_path / "dash", "#test-ood") == ["data/test-ood-00000-of-00001.csv"]
    twice = [{"split": "train", "path": "b.csv"}, {"split": "train", "path": "**a.csv"}]
    write_repository(tmp_path / "twice", ["a.csv", "b.csv"], {"configs": [{"config_name": "x", "data_files": twice}]})
    assert names(tmp_path / "twice") == ["b.csv", "a.csv"]


def test_only_a_published_data_set_imports_datasets_and_none_imports_torch(saved, tmp_path):
    script = (
        "import sys, launcher.cli; from train_entry.data.files import data_files, Location\n"
        "for path in sys.argv[1:]: data_files(Location(path)); print(sorted({'datasets', 'torch'} & set(sys.modules)))"
    )
    clone = write_repository(tmp_path / "clone", ["train.csv"])
    output = subprocess.check_output([sys.executable, "-c", script, clone / "train.csv", saved / "train", clone])
    assert output.decode().splitlines() == ["[]", "[]", "['datasets']"]


def test_rows_that_are_published_in_two_formats_are_read_once(tmp_path):
    write_repository(tmp_path, ["train.csv", "train.jsonl.gz", "train.py"])
    assert names(tmp_path) == ["train.jsonl.gz"]


def test_a_card_gives_configs_and_their_files(tmp_path):
    write_repository(tmp_path, CONFIG_FILES, {"configs": CONFIGS})
    assert names(tmp_path, "#en") == ["en/z.csv", "en/a.csv"]
    assert names(tmp_path, "#en", "val") == ["en/held/out/b.csv"]
    assert names(tmp_path, "#de/test") == ["de/test.csv"]
    assert names(tmp_path, "/#fr") == ["fr/all.csv"]
    assert len(spec_of(experiment_on(train=f"{tmp_path}#en")).splits().train) == 2


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("", "several configs. End the path with one of: #en, #de, #fr"),
        ("#es/train", "no config 'es'"),
        ("#de", "no split 'val'. End the path with one of: #de/train, #de/test. Or set data.val_fraction"),
    ],
)
def test_an_open_or_wrong_choice_lists_the_choices(tmp_path, choice, message):
    write_repository(tmp_path, CONFIG_FILES, {"configs": CONFIGS})
    with pytest.raises(InputError, match=message):
        names(tmp_path, choice, "val")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("corpus.py", "", "it has a loading script and no data files"),
        ("train.zip", "", "no Parquet, Arrow, JSON, CSV or text files"),
        ("README.md", "---\nconfigs: [\n---\n", "its YAML header cannot be read"),
        ("README.md", "---\nconfigs: [{data_dir: a}]\n---\n", r"configs\.0\.config_name"),
        ("README.md", f"---\na: {'[' * 600}\n---\n", "its YAML header cannot be read"),
    ],
    ids=["pointer", "script", "archive", "syntax", "keys", "nesting"],
)
def test_a_clone_without_readable_data_says_why(tmp_path, file, content, message):
    (write_repository(tmp_path, []) / file).write_text(content)
    with pytest.raises(InputError, match=message):
        names(tmp_path)


def test_a_hash_in_a_files_name_or_a_pattern_is_no_choice(tmp_path):
    write_repository(tmp_path, ["#1.csv", "train.csv"])
    assert names(tmp_path, "/#1.csv") == names(tmp_path, "/#*.csv") == ["#1.csv"]


def test_only_the_splits_files_and_the_description_count_for_identity(tmp_path):
    experiment = experiment_on(tmp_path / "run", train=write_repository(tmp_path / "set", ["train.csv", "test.csv"]))
    for file, counts in {"test.csv": False, "train.csv": True, "README.md": True}.items():
        identity, stamps = data_identity(experiment.data.train, "key"), input_stamps(experiment)
        (tmp_path / "set" / file).write_text("other")
        assert (data_identity(experiment.data.train, "key") != identity) == counts
        assert (input_stamps(experiment) != stamps) == counts


def test_an_uploaded_split_is_the_same_input_to_a_pod(saved, tmp_path):
    clone = write_repository(tmp_path / "clone [1]", CONFIG_FILES, {"configs": CONFIGS})
    bare = write_repository(tmp_path / "bare", ["train.csv", "test.csv"])
    (bare / "README.md").rename(bare / ".gitattributes")
    local = experiment_on(f"memory://{secrets.token_hex(4)}/run", train=f"{clone}#en", val=saved, test=bare)
    uploads = [plan_upload(named, local.output) for named in Mounts(local).local_only_inputs()]
    assert [sorted(upload.sizes) for upload in uploads] == [
        ["README.md", "en/a.csv", "en/z.csv"],
        ["dataset_dict.json", *(f"validation/{file.name}" for file in sorted((saved / "validation").iterdir()))],
        [".gitattributes", "test.csv"],
    ]
    for upload in uploads:
        upload.execute()
    remote = load_experiment(with_uploads(local, uploads).to_dict())
    for key in ("train", "val", "test"):
        before, after = getattr(local.data, key), getattr(remote.data, key)
        assert not after.is_local and data_identity(after, key) == data_identity(before, key)
    assert class_labels(remote.data.val, "label") == ["no", "yes", "1"]


def test_a_data_set_that_is_a_whole_volume_is_not_uploaded():
    pod = {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "containers": [{"name": "pytorch", "volumeMounts": [{"name": "data", "mountPath": "/glue"}]}],
    }
    experiment = load_experiment(experiment_on(train="/glue#cola").to_dict(), {"cluster.pod": {"spec": pod}})
    assert Mounts(experiment).contains(experiment.data.train)
    assert not Mounts(experiment).contains(Location("/other#cola"))


def test_render_neither_looks_up_a_data_set_nor_imports_a_client():
    values = experiment_on("s3://bucket/run", train="hf://datasets/someone/set@v1#en/train").to_dict()
    script = (
        "import json, sys; sys.modules.update(dict.fromkeys(['huggingface_hub', 'fsspec', 'pyarrow', 'pandas']));"
        "import launcher; print(launcher.render(json.loads(sys.argv[1])))"
    )
    manifests = subprocess.check_output([sys.executable, "-c", script, json.dumps(values)], text=True)
    assert "hf://datasets/someone/set@v1#en/train" in manifests
