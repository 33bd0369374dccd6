"""What a save or a reading of the history costs does not grow with the run."""

import contextlib
import io
import json
from collections import Counter

import pytest

from launcher.actions.runs import plotting
from launcher.cli import app
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import fit, folder_of
from train_entry import Callback, Trainer
from train_entry.runs import history
from train_entry.storage import Location


@pytest.fixture
def requests(monkeypatch):
    """Counts the reads and the listings, by the name of the run's folder that they go to."""
    counts = Counter()

    def counted(method):
        def call(location, *arguments):
            counts[location.url.partition("/run/")[2].partition("/")[0]] += 1
            return method(location, *arguments)

        return call

    for name in ("read", "names"):
        monkeypatch.setattr(Location, name, counted(getattr(Location, name)))
    return counts


@pytest.mark.parametrize("keep", [1000, 8])
def test_a_save_makes_as_many_requests_with_many_kept_checkpoints_as_with_few(tmp_path, requests, keep):
    costs = []

    class SaveEachStep(Callback):
        def on_step(self, trainer, step, losses):
            before = requests["checkpoints"]
            trainer.checkpoint()
            costs.append(requests["checkpoints"] - before)

    values = line_experiment(tmp_path, train={"max_steps": 20, "batch_size": 8}, checkpoint={"keep": keep})
    Trainer(values, callbacks=[SaveEachStep()]).fit()
    assert costs[1] == 2 and max(costs[1:]) <= 3  # the folder, the new checkpoint, and the one that goes
    assert folder_of(values["output"]).checkpoints.steps() == list(range(1, 21))[-keep:]


def test_metrics_prints_each_piece_before_it_reads_the_next(tmp_path, requests, monkeypatch):
    monkeypatch.setattr(history, "ROWS_PER_PIECE", 10)
    fit(values := line_experiment(tmp_path))
    folder = folder_of(values["output"])
    rows = [{"step": step, "split": "train", "loss": 1 / step} for step in range(1, 101)]
    writer = history.HistoryWriter(folder.metrics, folder.attempts.ids()[0], 0)
    for start in range(0, 100, 10):
        writer.store(rows[start : start + 10])
    requests.clear()
    reads_at_row = []

    class Output(io.StringIO):
        def write(self, text):
            reads_at_row.append(requests["metrics"] - 1)  # less the listing
            return super().write(text)

    with contextlib.redirect_stdout(Output()) as output:
        app(["metrics", values["output"]], standalone_mode=False)
    assert list(map(json.loads, output.getvalue().splitlines())) == rows
    assert all(reads <= index // 10 + 2 for index, reads in enumerate(reads_at_row))


def test_many_rows_at_once_are_stored_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "ROWS_PER_PIECE", 10)
    folder, rows = Location(str(tmp_path / "metrics")), [{"step": step, "split": "train"} for step in range(1, 26)]
    history.HistoryWriter(folder, "00001-abcdef", 0).store(rows)
    assert [file.read().count(b"\n") for file in folder.files()] == [10, 10, 5]
    assert list(history.read_history(folder, 0)) == rows


def test_a_long_curve_is_thinned_and_keeps_its_ends_and_spikes():
    curve, spikes = plotting.Curve(), {1234: 9.0, 54_321: -9.0}
    for step in range(1, 60_001):
        curve.add(step, spikes.get(step, step % 7 / 7))
    steps = [step for step, _ in curve.points]
    assert len(steps) <= 20_000 and steps == sorted(steps) and (steps[0], steps[-1]) == (1, 60_000)
    assert spikes.items() <= dict(curve.points).items()
