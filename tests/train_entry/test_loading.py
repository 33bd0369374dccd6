import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from train_entry import InputError, Task, load_experiment

TEXT = """\
name: demo
task: classification
model:
  pretrained: some/model
  config: {layer_norm_eps: 1e-12}
data:
  train: data/train.csv
train:
  epochs: 2
optimizer:
  lr: 1e-4
  betas: [9e-1, 0.98]
"""


@pytest.fixture
def load(tmp_path):
    def load(text=TEXT, **overrides):
        (tmp_path / "e.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_experiment(tmp_path / "e.yaml", overrides)

    return load


def test_scientific_notation_is_a_number_everywhere(load):
    experiment = load()
    assert (experiment.optimizer.lr, experiment.optimizer.betas) == (1e-4, [0.9, 0.98])
    assert experiment.model.config == {"layer_norm_eps": 1e-12}


def test_paths_follow_the_file_and_overrides_the_working_directory(load, tmp_path):
    experiment = load(**{"data.val": "val.csv"})
    assert experiment.data.train.url == str(tmp_path / "data/train.csv")
    assert experiment.data.val.url == str(Path.cwd() / "val.csv")
    assert experiment.output.url == str(Path.cwd() / "runs/demo")
    assert experiment.model.pretrained.on_hub
    (tmp_path / "some/model").mkdir(parents=True)
    assert load().model.pretrained.url == str(tmp_path / "some/model")


def test_the_resolved_experiment_loads_as_itself(load):
    experiment = load(**{"output": "s3://bucket/run", "cluster.env.NOTE": "1e-4", "model.class": "BertModel"})
    assert load(experiment.to_yaml()).to_dict() == experiment.to_dict()
    assert load_experiment(json.loads(json.dumps(experiment.to_dict()))).to_dict() == experiment.to_dict()


def test_an_override_displaces_its_rival_and_null_removes_a_key(load):
    train = load(**{"train.max_steps": 5}).train
    assert (train.max_steps, train.epochs) == (5, None)
    assert load(**{"optimizer.lr": None}).optimizer.lr == 5e-5
    assert load(**{"optimizer.betas.1": 0.5}).optimizer.betas == [0.9, 0.5]


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbf" + TEXT.encode(), TEXT.replace("\n", "\r\n"), TEXT.encode("utf-16"), f"---\n{TEXT}validation:\n"],
)
def test_files_as_editors_save_them(load, content):
    assert load(content) == load()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epohcs", r"e.yaml:9: train.epohcs: unknown key. Did you mean 'epochs'"),
        ("optimizer", "optimiser", r"e.yaml:10: optimiser: unknown key. Did you mean 'optimizer'"),
        ("  train:", "  trian:", r"e.yaml:7: data.trian: unknown key. Did you mean 'train'"),
        ("epochs: 2", "epochs: two", r"e.yaml:9: train.epochs: expected a whole number, found 'two'"),
        ("epochs: 2", "epochs: true", r"train.epochs: expected a whole number"),
        ("epochs: 2", "epochs: 0", r"train.epochs: should be greater than 0"),
        ("epochs: 2", "epochs: 2\n  epochs: 3", r"e.yaml:10: train.epochs: duplicate key, first on line 9"),
        ("epochs: 2", "epochs: 2\n  max_steps: 3", r"e.yaml:10: train.max_steps: cannot be used with epochs"),
        ("lr: 1e-4", "momentum: 0.9", r"e.yaml:11: optimizer.momentum: unknown key"),
        ("lr: 1e-4", "type: adamww", r"optimizer.type: unknown optimizer 'adamww'. Did you mean 'adamw'"),
        ("lr: 1e-4", "lr: 1e999", r"optimizer.lr: should be a finite number"),
        ("0.98", "x", r"e.yaml:12: optimizer.betas.1: expected a number"),
        ("classification", "clasification", r"e.yaml:2: task: unknown task .* Did you mean 'classification'"),
        ("name: demo", "name: ../x", r"e.yaml:1: name: use up to 200 letters"),
        ("name: demo\n", "", r"e.yaml: name: this key is required"),
        ("  epochs", "\tepochs", r"e.yaml:9: not valid YAML.*Indent with spaces"),
        ("demo", "!!python/object/apply:os.getcwd []", r"e.yaml:1: YAML tags"),
        ("train:\n", "validation: {metric: acuracy}\ntrain:\n", r"e.yaml:8: validation.metric: .*'accuracy'"),
        ("train:\n", "validation: {patience: 2}\ntrain:\n", r"validation.patience: needs validation data"),
        ("train:\n", "cluster: {env: {HF_TOKEN: abc}}\ntrain:\n", r"HF_TOKEN is a secret"),
        ("data/train.csv", "s3://me:hunter2@bucket/train.csv", r"data.train: the URL holds credentials"),
    ],
)
def test_a_mistake_names_its_place(load, old, new, message):
    with pytest.raises(InputError, match=message) as raised:
        load(TEXT.replace(old, new))
    assert "hunter2" not in str(raised.value)


def test_null_neither_turns_a_section_on_nor_turns_back_into_a_default(load, make):
    assert load(**{"logging.wandb.name": None}).logging.wandb is None
    values = make("probe")
    values["data"] |= {"val": None, "val_fraction": None}
    assert not load_experiment(load_experiment(values).to_dict()).data.has_validation


def test_a_mistake_in_an_override_blames_the_override(load):
    with pytest.raises(InputError, match=r"--set: train.epoch: unknown key"):
        load(**{"train.epoch": 1})


class NeedsArguments(Task):
    def __init__(self, model):
        self.model = model

    def metrics(self):
        return {"accuracy": "max"}


def test_a_task_whose_constructor_needs_arguments_still_has_its_keys_checked(monkeypatch):
    monkeypatch.setitem(sys.modules, "needy", SimpleNamespace(NeedsArguments=NeedsArguments))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PODTRAIN_CODE_PATH", "")
    values = {"name": "demo", "task": "needy:NeedsArguments"}
    assert load_experiment(values, {"validation.metric": "accuracy"}).validation.metric == "accuracy"
    with pytest.raises(InputError, match="Did you mean 'accuracy'"):
        load_experiment(values, {"validation.metric": "acuracy"})
