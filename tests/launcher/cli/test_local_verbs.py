import json
import os
import pty
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cases import case
from tests.support.processes import PODTRAIN, eventually, free_port, podtrain, write_experiment
from tests.support.training import fit, folder_of


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("trained")
    file = write_experiment(folder, case("classification", folder, tiny()) | {"logging": {"every_steps": 4}})
    return file, folder / "run", podtrain("run", file, "--procs", 2)


def test_run_logs_plain_lines_to_stderr_and_the_result_to_stdout(trained):
    _, output, done = trained
    assert "step 8/9" in done.stderr and "processes: 2" in done.stderr and "\x1b" not in done.stderr
    assert str(output / "model") in done.stdout
    assert "step 8/9" in "".join(path.read_text() for path in (output / "logs").iterdir())


def test_status_and_metrics(trained):
    file, output, _ = trained
    rows = [json.loads(line) for line in podtrain("metrics", output).stdout.splitlines()]
    assert [row["step"] for row in rows if row["split"] == "train"] == list(range(1, 10))
    assert {"loss", "lr", "examples", "tokens", "seconds"} < set(rows[0])
    best = min((row for row in rows if row["split"] == "val"), key=lambda row: row["loss"])
    status = json.loads(podtrain("status", file, "--json").stdout)
    assert (status["state"], status["step"], status["attempts"]) == ("succeeded", 9, 1)
    assert status["best"] == {"step": best["step"], "metric": "loss", "value": best["loss"]}
    assert json.loads((output / "status.json").read_text())["best"] == status["best"]


def test_a_finished_run_says_so(trained):
    assert "already finished" in podtrain("run", trained[0]).stderr
    assert folder_of(trained[1]).status().attempts == 1


def test_evaluate_repeats_the_best_validation(trained):
    scores = json.loads(podtrain("evaluate", trained[1], "--json").stdout)
    assert scores == pytest.approx(folder_of(trained[1]).models.current().metrics)


def test_a_downloaded_model_predicts_unlabelled_rows_as_a_pipeline_does(trained, tmp_path):
    import transformers

    podtrain("download", trained[1], tmp_path / "model")
    (tmp_path / "new.csv").write_text("id,text\n7,None\n8,the red dog runs in paris\n")
    rows = [
        json.loads(line)
        for line in podtrain("predict", tmp_path / "model", "--data", tmp_path / "new.csv").stdout.splitlines()
    ]
    assert [(row["id"], row["text"]) for row in rows] == [("7", "None"), ("8", "the red dog runs in paris")]
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "model"))
    for row in rows:
        assert pipeline(row["text"]) == [
            {"label": row["prediction"], "score": pytest.approx(row["probability"], abs=1e-5)}
        ]


@pytest.mark.long
def test_a_probe_is_usable_after_its_language_model_is_gone(make, tiny, tmp_path):
    values = make("probe")
    fit(values, {"model.language_model": shutil.copytree(tiny(), tmp_path / "lm")})
    shutil.rmtree(tmp_path / "lm")
    scores = json.loads(podtrain("evaluate", values["output"], "--data", values["data"]["val"], "--json").stdout)
    assert scores == pytest.approx(folder_of(values["output"]).models.current().metrics)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epohcs=1", "train.epohcs: unknown key. Did you mean 'epochs'?"),
        ("train.epochs=many", "train.epochs: expected a whole number"),
        ("data.val=nowhere.csv", "nowhere.csv does not exist"),
        ("data.text=sentence", "train.csv:1: there is no column 'sentence'"),
        ("data.targets=[label]", "train.csv:2: label must be a number, not 'cat'"),
        ("model.language_model=./nowhere", "model.language_model: "),
    ],
)
@pytest.mark.parametrize("verb", [["run"], ["validate", "--data"]])
def test_a_mistake_gives_one_message_and_writes_nothing(make, tmp_path, verb, assignment, message):
    file = write_experiment(tmp_path, make("probe"))
    before = sorted(tmp_path.rglob("*"))
    done = podtrain(*verb, file, "--set", assignment, code=2, cwd=tmp_path)
    assert message in done.stderr and done.stderr.count("\n") == 1 and not done.stdout
    assert sorted(tmp_path.rglob("*")) == before


def test_a_held_out_share_of_changed_data_is_not_scored(make):
    values = make("probe")
    fit(values, {"data.val_fraction": 0.3})
    with Path(values["data"]["train"]).open("a") as file:
        file.write("more,cat,1,1\n")
    assert "has changed since training" in podtrain("evaluate", values["output"], code=2).stderr


@pytest.mark.parametrize("verb", ["status", "metrics", "evaluate"])
def test_a_missing_run(tmp_path, verb):
    assert "There is no run at" in podtrain(verb, tmp_path / "nothing", code=2).stderr


def test_validate_counts_rows_and_labels_and_needs_torch_only_for_that(make, tmp_path):
    file = write_experiment(tmp_path, make())
    train = json.loads(podtrain("validate", file, "--data", "--json").stdout)["data"]["train"]
    assert (train["rows"], train["labels"]) == (22, {"cat": 8, "dog": 7, "bird": 7})
    pieces = ["[CLS]", "dog", "sings", "sleeps", "[SEP]"]
    assert train["sample"][1] == {"text": "dog sings sleeps", "labels": ["dog"], "pieces": pieces}
    command = [sys.executable, "-X", "importtime", "-m", "launcher", "validate", file]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and "torch" not in imported


def test_the_help_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "launcher", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"pydantic", "yaml", "fsspec", "kubernetes", "numpy", "torch"}


def test_labels_cannot_steer_the_terminal(make, tmp_path):
    values = make()
    Path(values["data"]["val"]).write_text("text,label\na,\x1b[2Jx\n")
    assert "\\x1b[2Jx" in podtrain("validate", "--data", write_experiment(tmp_path, values)).stdout


@pytest.mark.long
def test_a_label_that_the_terminal_cannot_show(make, tmp_path):
    values = make()
    Path(values["data"]["val"]).write_text("text,label\na,caf\u00e9\nb,cafe\u0301\n")
    done = podtrain(
        "validate", "--data", write_experiment(tmp_path, values), env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "1 labels: caf\\xe9 (2)" in done.stdout


def test_a_terminal_gets_a_bar_and_prometheus_gets_every_rank(make, tmp_path):
    port = free_port()
    values = make("probe") | {"train": {"epochs": 100_000}, "logging": {"prometheus_port": port}}
    values["checkpoint"] = {"every_steps": 20}
    screen, terminal = pty.openpty()
    command = [*PODTRAIN, "run", write_experiment(tmp_path, values), "--procs", "2"]
    process = subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    try:
        shown = b""
        while b" left" not in shown:
            shown += os.read(screen, 65536)

        def scrape():
            os.read(screen, 65536)
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                families = text_string_to_metric_families(response.read().decode())
            samples = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
            return samples.get(("podtrain_checkpoint_step", "tiny")) and samples

        samples = eventually(scrape)
    finally:
        process.kill()
        process.wait()
    assert b"/100000" in shown and b"step 50/" not in shown
    assert samples["podtrain_examples_total", "tiny"] == 22 * samples["podtrain_step", "tiny"]
    for name in ("step_duration_seconds", "data_wait_seconds", "memory_bytes"):
        assert samples[f"podtrain_{name}", "0", "tiny"] > 0 < samples[f"podtrain_{name}", "1", "tiny"]
    assert samples["podtrain_validation", "mse", "tiny"] > 0
