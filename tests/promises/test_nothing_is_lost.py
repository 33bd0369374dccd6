"""No verb removes its own input, and no interruption leaves a run saying one thing and holding another."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest

from launcher.actions.jobs.guard import Guard
from launcher.actions.submitting.planning import plan_submission
from launcher.actions.sweeping.sweep import Sweeper
from launcher.cli import app
from launcher.cluster.client import Kubernetes
from tests.support.processes import PODTRAIN, eventually, podtrain, write_experiment
from tests.support.tasks.troubled_task import Line, line_experiment
from tests.support.training import fit, folder_of, history, outcome_of, stop_at
from train_entry import Callback, InputError, PodtrainError, Trainer, load_experiment
from train_entry.commands.preprocess import Request, preprocess
from train_entry.runs.attempts import Owner
from train_entry.runs.claim import Claim
from train_entry.runs.starting.restarts import carry_out_restart, request_restart
from train_entry.storage import Location


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def command(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def test_no_verb_removes_or_replaces_its_own_input(make, tiny, tmp_path):
    values = make() | {"checkpoint": {"every_steps": 3}}
    run, file = Path(values["output"]), write_experiment(tmp_path, values)
    fit(values)
    (tmp_path / "link").symlink_to(run / "model")
    command("download", run, tmp_path / "base")
    fit(values, {"output": tmp_path / "tuned", "model.pretrained": tmp_path / "base"})
    for name in ("corpus.bin", "corpus.meta.json", "corpus-tokenizer/tokenizer.json", "search/best.yaml"):
        Location(str(tmp_path / name)).write("the cat\n")

    def submit(overrides, **flags):
        """The checks come before any request, so this needs no cluster."""
        mounts = {"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}
        mounts["containers"] = [{"name": "pytorch", "volumeMounts": [{"name": "v", "mountPath": str(tmp_path)}]}]
        experiment = load_experiment(values, overrides | {"cluster.pod.spec": mounts})
        plan_submission(experiment, cluster := Kubernetes(None, "default"), Guard.on_cluster(cluster), **flags)

    def tokenize(name, **keys):
        preprocess(Request(inputs=[str(tmp_path / name)], output=str(tmp_path / "corpus"), overwrite=True, **keys))

    search = values | {"output": tmp_path / "search", "sweep": {"space": {"seed": [1, 2]}}}
    verbs = [
        lambda: command("run", file, "--overwrite", f"--set=model.pretrained={run}/model"),
        lambda: command("run", file, "--overwrite", f"--set=model.pretrained={run}"),
        lambda: command("run", file, "--overwrite", f"--set=model.tokenizer={tmp_path}/link"),
        lambda: command("run", file, "--overwrite", f"--set=train.init_from={run}"),
        lambda: command("run", file, "--overwrite", f"--set=distill.teacher={run}"),
        lambda: command("run", file, "--overwrite", f"--set=data.test={run}/metr*/*.jsonl"),
        lambda: command("run", file, "--from-step=3", f"--set=data.test={run}/best_metrics.csv"),
        lambda: submit({"model.pretrained": run / "model"}, overwrite=True),
        lambda: submit({"data.test": run / "best_metrics.csv"}, from_step=3),
        lambda: fit(values, {"output": tmp_path / "base", "model.pretrained": tmp_path / "base"}),
        lambda: command("download", tmp_path / "tuned", tmp_path / "base"),
        lambda: command("download", tmp_path / "tuned", run / "model"),
        lambda: command("download", run, tmp_path / "link"),
        lambda: command("init", "probe", "--output", file),
        lambda: tokenize("corpus.bin", tokenizer=str(tiny())),
        lambda: tokenize("corpus.meta.json", tokenizer=str(tiny())),
        lambda: tokenize("corpus-tokenizer/tokenizer.json", vocabulary_size=300),
        lambda: Sweeper(lambda more: load_experiment(search, more)),
    ]
    before = files_of(tmp_path)
    for verb in verbs:
        with pytest.raises(InputError, match=r"Choose another"):
            verb()
        assert files_of(tmp_path) == before


@pytest.mark.parametrize("name", ["run/model", "elsewhere"])
def test_a_model_that_the_run_reaches_through_a_link_is_its_own(make, tmp_path, name):
    fit(values := make())
    (tmp_path / "run/model").symlink_to(shutil.move(tmp_path / "run/model", tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="Nothing was removed"):
        command("run", write_experiment(tmp_path, values), "--overwrite", f"--set=model.pretrained={tmp_path / name}")
    assert (tmp_path / "elsewhere/model.safetensors").exists()


def test_inputs_may_lie_in_the_output_where_the_run_writes_nothing(make, tmp_path):
    values = make("probe")
    (tmp_path / "run/logs").mkdir(parents=True)
    fit(values, {"data.train": shutil.move(values["data"]["train"], tmp_path / "run/logs")})
    folder_of(values["output"]).overwrite(Owner.this_process())
    assert (tmp_path / "run/logs/train.csv").exists()


@pytest.mark.parametrize("name", ["t.bin", "t.meta.json", "t-tokenizer/tokenizer.json"])
def test_preprocess_replaces_no_file_without_overwrite(tmp_path, name):
    Location(str(tmp_path / name)).write("mine")
    (tmp_path / "a.txt").write_text("the cat\n")
    with pytest.raises(InputError, match="--overwrite"):
        preprocess(Request(inputs=[str(tmp_path / "a.txt")], output=str(tmp_path / "t"), vocabulary_size=300))
    assert (tmp_path / name).read_text() == "mine"


@contextlib.contextmanager
def running(values, folder, output):
    """Starts `podtrain run` with both its streams going to the descriptor `output`, and waits for a step."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the command would ignore it too
    process = subprocess.Popen([*PODTRAIN, "run", write_experiment(folder, values)], stdout=output, stderr=output)
    signal.signal(signal.SIGHUP, inherited)
    os.close(output)
    try:
        eventually(lambda: getattr(folder_of(values["output"]).status(), "step", 0))
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("connect", "number", "code"),
    [(pty.openpty, signal.SIGHUP, 143), pytest.param(os.pipe, signal.SIGINT, 130, marks=pytest.mark.long)],
)
def test_a_terminal_or_pipe_that_goes_away_costs_no_checkpoint(tmp_path, connect, number, code):
    values = line_experiment(tmp_path, "step slowly", 0.5, train={"max_steps": 1000, "batch_size": 8})
    reader, writer = connect()
    with running(values, tmp_path, writer) as process:
        os.close(reader)
        process.send_signal(number)
        assert process.wait() == code
    folder = folder_of(values["output"])
    assert folder.status().state == "stopped" and folder.status().step == folder.checkpoints.newest_step() > 0


def test_a_pipe_that_nobody_reads_costs_no_checkpoint_and_one_that_closes_no_run(tmp_path):
    values = line_experiment(tmp_path, "talk a lot", train={"max_steps": 1000, "batch_size": 8})
    reader, writer = os.pipe()
    folder = folder_of(values["output"])
    with running(values, tmp_path, writer) as process:
        process.terminate()
        assert 0 < eventually(folder.checkpoints.newest_step) < 1000
        os.close(reader)
        assert process.wait() == 143

    reader, writer = os.pipe()
    os.close(reader)
    with running(line_experiment(tmp_path, output=str(tmp_path / "short")), tmp_path, writer) as process:
        assert process.wait() == 0


class AfterFirstModel(Callback):
    def __init__(self, action):
        self.action = action

    def on_step(self, trainer, step, losses):
        if step == 4:
            trainer.checkpoint()
            self.action()


@pytest.mark.parametrize("removed", ["", "run.json", "attempts"])
def test_a_run_whose_output_is_removed_fails(make, removed):
    path = Path(make()["output"], removed)
    remove = AfterFirstModel(lambda: shutil.rmtree(path) if path.is_dir() else path.unlink())
    with pytest.raises(PodtrainError, match="was removed during the run"):
        Trainer(make(), callbacks=[remove]).fit()


@pytest.mark.parametrize("mode", ["min", "max"])  # with max, the first model stays the best
def test_a_run_that_loses_one_copy_of_its_model_ends_with_a_whole_one(make, tmp_path, mode):
    values = make("probe") | {"validation": {"mode": mode}}
    fit(values, {"output": tmp_path / "whole"})
    Trainer(values, callbacks=[AfterFirstModel(lambda: shutil.rmtree(tmp_path / "run/model"))]).fit()
    assert sorted(files_of(tmp_path / "run/model").values()) == sorted(files_of(tmp_path / "whole/model").values())


def test_data_that_changes_between_its_digest_and_its_reading_is_not_trained_on(tmp_path):
    values = line_experiment(tmp_path, "cut the data")
    assert "data.train changed while" in podtrain("run", write_experiment(tmp_path, values), code=2).stderr
    assert history(values["output"]) == []


def test_data_that_changes_between_its_reading_and_its_digest_is_not_trained_on(tmp_path):
    class Racing(Line):
        def splits(self):
            splits = super().splits()
            self.data_keys.train.write("0.5\n0.6\n")
            return splits

    with pytest.raises(InputError, match=r"data\.train changed while"):
        Trainer(line_experiment(tmp_path), Racing())


@pytest.mark.parametrize("in_place", [True, False])
def test_a_token_file_that_is_written_during_the_run_stops_it(make, tiny, tmp_path, in_place):
    values, tokens = make("masked_lm"), tmp_path / "t.bin"
    preprocess(
        Request(inputs=[values["data"]["train"]], output=str(tmp_path / "t"), tokenizer=str(tiny()), max_length=20)
    )
    values["data"]["train"] = str(tmp_path / "t")

    def write():
        if not in_place:  # the run keeps the file that it mapped
            tokens.unlink()
            tokens.touch()
        with tokens.open("r+b") as file:
            file.write(bytes([7, 0] * 5))

    with pytest.raises(InputError, match=r"t\.bin changed during") if in_place else contextlib.nullcontext():
        Trainer(values, callbacks=[AfterFirstModel(write)]).fit()
    folder = folder_of(values["output"])
    assert folder.checkpoints.newest_step() == (4 if in_place else folder.status().total_steps)


def test_a_download_that_races_with_a_new_best_gets_the_new_one(make, tmp_path, monkeypatch):
    values, copy = make("probe") | {"checkpoint": {"keep": 1}}, Location.copy_from
    trainer = Trainer(values)
    trainer.step()
    trainer.checkpoint()

    def finish_the_run_first(target, source):
        monkeypatch.setattr(Location, "copy_from", copy)
        trainer.fit()
        copy(target, source)

    monkeypatch.setattr(Location, "copy_from", finish_the_run_first)
    command("download", values["output"], tmp_path / "got")
    assert folder_of(values["output"]).models.current().step == 9
    got, stored = (files_of(folder) for folder in (tmp_path / "got", tmp_path / "run/model"))
    assert sorted(got.values()) == sorted(stored.values())


def test_a_download_that_fails_leaves_the_earlier_one_whole(make, tmp_path):
    values = make("probe")
    stop_at(values, 4)
    command("download", values["output"], tmp_path / "got")
    before = files_of(tmp_path / "got")
    fit(values)
    weights = folder_of(values["output"]).models.current().files["model.safetensors"]
    for name in (f"best/{weights.name}", "model/model.safetensors"):
        (tmp_path / "run" / name).write_text("damaged")
    with pytest.raises(InputError, match="missing or damaged"):
        command("download", values["output"], tmp_path / "got")
    assert files_of(tmp_path / "got") == before


class Killed(BaseException):
    pass


@pytest.mark.parametrize("removals", [3, 5, 7])
def test_going_back_is_finished_by_the_next_start_if_it_is_killed(make, monkeypatch, messages, removals):
    values = make("probe") | {"checkpoint": {"every_steps": 4}}
    fit(values)
    folder, expected, remove, done = folder_of(values["output"]), outcome_of(values["output"]), Location.remove, []

    request_restart(folder, Owner.this_process(), False, 4)
    (claim := Claim(load_experiment(values), Owner.this_process())).abandon()

    def die_in_time(file):
        if len(done) == removals:
            raise Killed
        done.append(remove(file))

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Location, "remove", die_in_time)
        carry_out_restart(folder, claim.attempt.id)
    assert (folder.status().step, folder.history()[-1]["step"], folder.models.current().step) == (4, 4, 3)
    fit(values)
    assert "Resuming from step 4" in messages.text and outcome_of(values["output"]) == expected


def test_the_next_start_removes_what_a_killed_run_left(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    values = line_experiment(tmp_path, "step slowly", 0.2, train={"max_steps": 1000, "batch_size": 8})
    with running(values, tmp_path, os.open(os.devnull, os.O_WRONLY)):
        assert list(temporary.glob("*podtrain*"))
    Location(str(tmp_path / "run/model/model.safetensors.0123abcd.tmp")).write("half of an export")
    podtrain("run", write_experiment(tmp_path, line_experiment(tmp_path)), "--overwrite")
    assert [*temporary.glob("*podtrain*"), *(tmp_path / "run").rglob("*.tmp")] == []


def test_the_next_preprocess_removes_what_a_killed_one_left(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("the cat\n")
    request = Request(inputs=[str(tmp_path / "a.txt")], output=str(tmp_path / "out/t"), tokenizer=str(tiny()))
    script = (
        "import os, sys; from train_entry.commands import preprocess as p; p.TokenWriter.add = lambda *_: os._exit(9);"
        "p.preprocess(p.Request.model_validate_json(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, request.model_dump_json()], check=False).returncode == 9
    assert list((tmp_path / "out").iterdir())
    preprocess(request)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["t.bin", "t.idx", "t.meta.json"]


def reseal(manifest):
    text = json.dumps(manifest | {"checksum": ""}, sort_keys=True, separators=(",", ":"))
    return json.dumps(manifest | {"checksum": sha256(text.encode()).hexdigest()})


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["state"]["progress"].update(newer=1),
        lambda manifest: manifest["state"].update(newer={}),
        lambda manifest: manifest.update(format=99),
        lambda manifest: manifest.update(tensors=[manifest["tensors"]]),
    ],
)
def test_a_checkpoint_of_a_later_release_asks_for_an_upgrade_and_is_kept(make, change):
    values = make("probe") | {"checkpoint": {"every_steps": 2}}
    stop_at(values, 5)
    checkpoints = Path(values["output"], "checkpoints")
    for file in checkpoints.glob("step-00000005/*manifest.json"):
        change(manifest := json.loads(file.read_text()))
        file.write_text(reseal(manifest))
    before = files_of(checkpoints)
    with pytest.raises(InputError, match=r"step-00000005 was written by a later podtrain.*Upgrade"):
        fit(values)
    assert files_of(checkpoints) == before


def test_a_run_with_a_later_releases_key_asks_for_an_upgrade_and_not_for_overwrite(make):
    stop_at(values := make("probe"), 1)
    file = Path(values["output"], "run.json")
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"first_version": "0.10.0", "identity": record["identity"] | {"newer": 1}}))
    with pytest.raises(InputError, match=r"begun by podtrain 0\.10\.0.*Upgrade"):
        fit(values)
