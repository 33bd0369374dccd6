"""Only what the user wrote is a pattern. Each folder here has a neighbour that its name would match as one."""

import json

import pytest

from launcher.actions.submitting.uploads import plan_upload, with_uploads
from tests.support.processes import podtrain, write_experiment
from train_entry import InputError, load_experiment
from train_entry.data.files import data_files
from train_entry.runs.starting.identity import input_files
from train_entry.storage import Location

VALUES = {"name": "study", "task": "probe", "model": {"type": "single_linear"}, "train": {"epochs": 1}}


def values(train):
    return VALUES | {"data": {"train": train, "features": ["a"], "targets": "y"}}


@pytest.fixture
def study(tmp_path):
    for name, rows in (("study[1]", 5), ("study1", 3)):
        for file in ("part-0.csv", "sub/part-1.csv", "tokens.bin", "tokens.idx"):
            (Location(str(tmp_path)) / name / file).write("a,y\n" + "".join(f"{n},{n}\n" for n in range(rows)))
    (tmp_path / "study1/only-here.csv").write_text("a,y\n1,1\n")
    return tmp_path / "study[1]"


def files_of(experiment):
    return [file.path for file in input_files(experiment.data.train, "data.train")]


def written_out_and_loaded(experiment, folder):
    (folder / "resolved.yaml").write_text(experiment.to_yaml())
    return load_experiment(folder / "resolved.yaml")


@pytest.mark.parametrize(
    ("written", "names"),
    [
        ("part-*.csv", ["part-0.csv"]),
        ("./s[u]b/*.csv", ["sub/part-1.csv"]),
        ("sub/../part-?.csv", ["part-0.csv"]),
        ("**/*.csv", ["part-0.csv", "sub/part-1.csv"]),
        ("tokens", ["tokens.bin", "tokens.idx"]),
        ("../study[[]1]/*.csv", ["part-0.csv"]),
        ("../study[1]/*.csv", ["../study1/only-here.csv", "../study1/part-0.csv"]),
    ],
)
def test_a_path_in_the_file_names_the_same_files_however_it_is_passed_on(study, tmp_path, written, names):
    experiment = load_experiment(write_experiment(study, values(written)))
    again = written_out_and_loaded(experiment, tmp_path)
    as_override = load_experiment(values("other.csv"), {"data.train": experiment.data.train})
    for loaded in (experiment, again, as_override):
        assert files_of(loaded) == [(study / name).resolve() for name in names]
    assert again.to_dict() == experiment.to_dict()


def test_a_missing_file_is_not_looked_for_in_a_neighbour(study, tmp_path):
    experiment = load_experiment(write_experiment(study, values("only-here.csv")))
    with pytest.raises(InputError, match=r"study\[1\]/only-here.csv does not exist"):
        files_of(written_out_and_loaded(experiment, tmp_path))


def test_a_task_can_open_its_file_after_the_experiment_was_written_out(study, tmp_path):
    experiment = load_experiment(write_experiment(study, values("part-0.csv")))
    path = written_out_and_loaded(experiment, tmp_path).data.train
    with path.open() as file:
        assert file.read() == path.read() == (study / "part-0.csv").read_bytes()
    assert (path.name, str(path)) == ("part-0.csv", str(study / "part-0.csv"))


@pytest.mark.parametrize("written", ["part-*.csv", "~/part-*.csv"])
def test_the_working_directory_and_the_home_folder_are_no_patterns(study, monkeypatch, written):
    monkeypatch.chdir(study)
    monkeypatch.setenv("HOME", str(study))
    assert files_of(load_experiment(values(written))) == [study / "part-0.csv"]
    assert [file.path for file in data_files(Location.parse(written))] == [study / "part-0.csv"]


@pytest.mark.parametrize("path", ["/data/a.csv", "/data/set [1]/*.csv", "s3://b/x?/[ab].csv", "https://h.test/a?b=1"])
def test_what_the_user_wrote_is_written_out_unchanged(path):
    assert load_experiment(values(path)).to_dict()["data"]["train"] == path


@pytest.mark.parametrize("written", ["part-*.csv", "*/*.csv", "tokens"])
def test_pods_find_the_uploads_in_an_output_with_brackets(study, tmp_path, written):
    experiment = load_experiment(write_experiment(study, values(written)), {"output": tmp_path / "run[1]"})
    [upload] = [plan_upload(named, experiment.output) for named in experiment.inputs()]
    upload.execute()
    theirs = files_of(load_experiment(with_uploads(experiment, [upload]).to_dict()))
    assert [file.read_bytes() for file in theirs] == [file.read_bytes() for file in files_of(experiment)]
    assert all(file.is_relative_to(tmp_path / "run[1]") for file in theirs)


def test_the_commands_read_the_five_rows_of_the_folder_with_brackets(study, tmp_path):
    said = podtrain("run", write_experiment(study, values("part-*.csv") | {"output": "run"}), cwd=tmp_path).stderr
    assert "4 training and 1 validation examples" in said
    predictions = podtrain("predict", "run", "--data", "part-*.csv", cwd=study).stdout.splitlines()
    assert len([json.loads(line) for line in predictions]) == 5
