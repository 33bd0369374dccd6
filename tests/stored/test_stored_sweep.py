"""The record of a sweep in format 2, which holds a run's record in its format 2."""

from pathlib import Path

from launcher.actions.sweeping.record import SweepRecord
from train_entry.storage import Location


def test_the_record_of_a_sweep_is_read():
    record = SweepRecord.required(Location(str(Path(__file__).parent / "format-3/study/sweep.json")))
    assert (record.config.seeds, record.config.variants) == ([1], {"a\x1b[2Jb": {}})
    assert [(trial.state, min(trial.scores)) for trial in record.trials] == [("succeeded", 13.628927230834961)]
