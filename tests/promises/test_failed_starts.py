"""Whatever a verb would remove or replace stays whole if its start fails, at whichever stage."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.cli import app
from tests.support.inference import exporting_here
from tests.support.models.lora import with_lora
from tests.support.processes import PODTRAIN, as_pod, on_ranks, write_experiment
from tests.support.tasks.failing_task import failing_experiment
from tests.support.training import fit, folder_of, outcome_of
from train_entry import PodtrainError, Trainer, load_experiment
from train_entry.commands.preprocess import Request, preprocess
from train_entry.runs.attempts import Owner
from train_entry.runs.starting.restarts import request_restart
from train_entry.runs.status import JobReference
from train_entry.storage import Location

SHARDED = {"train.shard": "all", "train.micro_batches": 2}
# Stages that a key brings about. The task itself fails at the others.
KEYS = {
    "device": {"train.device": "cuda:99"},
    "batches": {"train.max_tokens": 4},
    "schedule": {"train.max_steps": 1, "schedule.warmup_steps": 1},
}
OF_A_RESUME = ("data", "device", "model", "plan", "step", "loss")
OF_A_NEW_RUN = (*OF_A_RESUME, "batches", "schedule")


def command(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def results_in(folder):
    """Returns every file, apart from a run's records of who tried to write it."""
    files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
    bookkeeping = ("run/attempts/", "run/logs/", "run/status.json", "run/cache/")
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith(bookkeeping)}


def overwrite_in_python(values, keys):
    Trainer(load_experiment(values, keys), overwrite=True).fit()


def overwrite_on_a_rank(values, keys, stage):
    os.environ["FAIL_AT"] = stage
    with pytest.raises(PodtrainError) if stage else contextlib.nullcontext():
        overwrite_in_python(values, keys)


def trainer(case, stage):
    with pytest.raises(PodtrainError) if stage else contextlib.nullcontext():
        overwrite_in_python(case.values, KEYS.get(stage))


def sharded_trainer(case, stage):
    on_ranks(2, overwrite_on_a_rank, case.values, SHARDED | KEYS.get(stage, {}), stage)


def verb(name, *flags, keys=None):
    def start(case, stage):
        sets = [f"--set={key}={value}" for key, value in ((keys or {}) | KEYS.get(stage, {})).items()]
        subject = case.values["output"] if name == "fork" else write_experiment(case.folder.parent, case.values)
        done = subprocess.run([*PODTRAIN, name, subject, *flags, *sets], capture_output=True, text=True, check=False)
        assert bool(done.returncode) == bool(stage) and "Traceback" not in done.stderr, done.stderr

    return start


def job(from_step):
    """Stands in for `submit`, with the two records that it stores. The pod is real."""

    def start(case, stage):
        values = load_experiment(case.values, KEYS.get(stage)).to_dict()
        folder, reference = folder_of(values["output"]), JobReference(kind="job", namespace="n", name="line")
        request_restart(folder, Owner.this_process(reference), from_step is None, from_step)
        folder.mark_submitted(values, reference)
        names = {"PODTRAIN_JOB_KIND": "job", "PODTRAIN_NAMESPACE": "n"}
        as_pod(values, {"": 0, "loss": 1}.get(stage, 2), **names)
        assert folder.status().state == ("failed" if stage else "succeeded")

    return start


def download(case, stage):
    """An adapter replaces an earlier download of a plain model."""
    base = shutil.copytree(case.make()["model"]["pretrained"], case.folder.parent / "base")
    values = with_lora(case.make(), pretrained=str(base)) | {"train": {"max_steps": 1}, "schedule": {}}
    fit(values)
    run, flags = Path(values["output"]), {"step": ["--step", 7], "merge": ["--merge"]}.get(stage, [])
    for folder in {"base": (base, run / "base_model"), "merge": (base, run / "base_model")}.get(stage, ()):
        shutil.rmtree(folder)
    for file in [*run.glob("best/*"), run / "model/adapter_model.safetensors"] if stage == "weights" else ():
        file.write_text("damaged")
    with exporting_here(), pytest.raises(PodtrainError):
        command("download", run, case.folder / "model", *flags)


def token_files(case, stage):
    (text := case.folder.parent / "new.jsonl").write_text('{"text": "the dog"}\n' + ("{" if stage == "data" else ""))
    tokenizer = {"tokenizer": "/absent"} if stage == "model" else {"vocabulary_size": 261}
    with pytest.raises(PodtrainError):
        preprocess(Request(inputs=[str(text)], output=str(case.folder / "tokens"), overwrite=True, **tokenizer))


def plot(case, stage):
    (case.folder.parent / "empty/attempts").mkdir(parents=True)
    (case.folder.parent / "empty/run.json").write_text("{}")
    with pytest.raises(PodtrainError):
        command("metrics", case.folder.parent / "empty", "--plot", case.folder / "curves.png")


def init(case, stage):
    with pytest.raises(PodtrainError):
        command("init", "probe", "-o", case.folder / "numbers.txt")


TRAINING = {
    "Trainer": (trainer, OF_A_NEW_RUN),
    "sharded Trainer": (sharded_trainer, OF_A_NEW_RUN),
    "run --overwrite": (verb("run", "--overwrite"), (*OF_A_NEW_RUN, "kill")),
    "run --from-step": (verb("run", "--from-step=2"), (*OF_A_RESUME, "kill")),
    "sharded run --overwrite": (verb("run", "--overwrite", "--procs=2", keys=SHARDED), ("device", "batches", "loss")),
    "sharded run --from-step": (verb("run", "--from-step=2", "--procs=2", keys=SHARDED), ("device", "plan", "step")),
    "submit --overwrite": (job(None), ("data", "device", "batches", "loss")),
    "submit --from-step": (job(2), ("model", "step")),
    "fork": (verb("fork", "child", "--step=2"), ("device", "model", "step")),
}
FILES = {
    "download": (download, ("weights", "base", "step", "merge")),
    "preprocess": (token_files, ("data", "model")),
    "metrics --plot": (plot, ("data",)),
    "init": (init, ("output",)),
}
IN_CI = {("sharded Trainer", "batches"), ("download", "base")}


@pytest.fixture
def case(tmp_path, make):
    """A folder with a finished run, and with what the other verbs have written."""
    (folder := tmp_path / "earlier").mkdir()
    values = failing_experiment(folder, logging={"tensorboard": True})
    values["train"]["micro_batches"] = 2
    fit(values)
    command("download", values["output"], folder / "model")
    for name in ("curves.png", "tokens.bin", "tokens.idx", "tokens.meta.json", "tokens-tokenizer/tokenizer.json"):
        Location(str(folder / name)).write(f"the earlier {name}")
    return SimpleNamespace(folder=folder, values=values, make=make)


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        pytest.param(name, stage, marks=() if name == "Trainer" or (name, stage) in IN_CI else pytest.mark.long)
        for name, (_, stages) in (TRAINING | FILES).items()
        for stage in stages
    ],
)
def test_a_start_that_fails_leaves_the_earlier_results_whole(case, monkeypatch, name, stage):
    files, outcome = results_in(case.folder), outcome_of(case.values["output"])
    monkeypatch.setenv("FAIL_AT", stage)
    (TRAINING | FILES)[name][0](case, stage)
    assert results_in(case.folder) == files
    if name.startswith("submit"):  # the status is the failed job's, until a start without the flag
        monkeypatch.delenv("FAIL_AT")
        assert Trainer(case.values).finished
    assert outcome_of(case.values["output"]) == outcome


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "Trainer" else pytest.mark.long) for name in TRAINING if name != "fork"],
)
def test_a_start_that_works_replaces_the_earlier_results(case, monkeypatch, name):
    monkeypatch.setenv("FAIL_AT", "")
    run, is_new_run = Path(case.values["output"]), "--from-step" not in name
    folder, earlier = folder_of(run), folder_of(run).record()
    case.values["train"]["max_steps"] = steps = 3 if is_new_run else 8
    case.values["checkpoint"] = {"every_steps": 1, "keep": 9}
    TRAINING[name][0](case, "")
    assert [row["step"] for row in folder.history() if row["split"] == "train"] == list(range(1, steps + 1))
    attempts = {step: manifest.attempt[:5] for step, manifest in folder.checkpoints.committed().items()}
    assert attempts == {
        step: "00002" if is_new_run or step > 2 else "00001" for step in range(2 - is_new_run, steps + 1)
    }
    assert folder.record().identity["train.max_steps"] == folder.experiment_values()["train"]["max_steps"] == steps
    assert (folder.record().id != earlier.id, not list(run.rglob("*00001-*"))) == (is_new_run, is_new_run)
    assert (folder.status().state, folder.status().attempts) == ("succeeded", 2 - is_new_run)
    assert not (run / "attempts/restart").exists()
