from tests.support.training import folder_of, stop_at
from train_entry.runs.status import JobReference


def test_a_submitted_experiment_is_the_latest_until_an_attempt_starts(make):
    values = make("probe")
    stop_at(values, 1)
    folder = folder_of(values["output"])
    resized = folder.experiment_values() | {"cluster": {"nodes": 4}}
    folder.mark_submitted(resized, JobReference(kind="job", namespace="nlp", name="tiny"))
    assert folder.latest_experiment_values() == resized != folder.experiment_values()
    stop_at(values, 2)
    assert "cluster" not in folder.latest_experiment_values()
