"""A `--from-step` that release 0.3.0 stored for a job, and that no pod has carried out."""

from pathlib import Path

from tests.support.tasks.failing_task import failing_experiment
from tests.support.training import fit, folder_of


def test_a_stored_request_still_narrows_the_checkpoints_to_its_step(tmp_path):
    fit(values := failing_experiment(tmp_path))
    folder = folder_of(values["output"])
    folder.attempts.restart_file.write((Path(__file__).parent / "format-3/restart-request.json").read_bytes())
    (folder.attempts.folder / "reset.json").write((Path(__file__).parent / "format-3/reset.json").read_bytes())
    assert (folder.status().state, folder.status().step) == ("pending", 2)
    restart = folder.attempts.pending_restart()
    assert (str(restart.owner), restart.earlier.state) == ("the job job/n/line", "succeeded")
    assert (folder.checkpoints.newest_step(), folder.checkpoints.to_resume().newest_step()) == (6, 2)
