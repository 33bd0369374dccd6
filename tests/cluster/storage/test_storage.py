"""Faults of a real S3 server and a real file system. The tests of the local folder run here again, on S3."""

import gc
import os
import secrets
import shutil
import signal
import subprocess
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import fsspec.asyn
import pytest

from tests.cluster.harness.commands import Command
from tests.cluster.harness.drill import numbers
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.storage.relay import relay_to
from tests.cluster.sandbox.__main__ import FOLDER_VARIABLE
from tests.launcher.actions.runs.test_downloading import (
    test_an_upload_that_fails_leaves_the_earlier_download_on_a_store,  # noqa: F401
)
from tests.promises.test_storage_faults import (  # noqa: F401
    test_a_damaged_checkpoint_falls_back_with_a_warning,
    test_a_damaged_model_folder_is_repaired,
    test_a_failure_at_each_write_leaves_a_whole_checkpoint_and_a_loadable_model,
    test_a_listing_shows_what_another_client_wrote,
    test_a_pattern_matches_as_in_a_shell,
    test_a_write_that_fails_half_way_publishes_nothing,
    test_an_old_pod_learns_that_it_was_replaced,
    test_an_old_pod_that_wakes_up_cannot_undo_newer_work,
    test_of_writers_that_race_to_create_a_file_one_wins,
    test_retention_and_overwrite_remove_only_the_runs_own_files,
    test_the_folder_of_an_experiment_is_no_pattern,
    test_the_version_changes_with_the_content_alone,
    test_training_goes_on_during_an_upload_which_holds_its_own_steps_weights,
    test_with_no_whole_checkpoint_it_refuses_to_start_over,
    values,
    whole,
)
from tests.support.processes import PODTRAIN, podtrain, write_experiment
from tests.support.shared import unavailable
from tests.support.training import fit, folder_of, outcome_of, stop_at
from train_entry.errors import StorageError
from train_entry.storage import Location, retry_policy

pytestmark = pytest.mark.cluster


def relay_to_store():
    store = urllib.parse.urlsplit(os.environ.get("AWS_ENDPOINT_URL", ""))
    if store.scheme != "http":
        unavailable("Only a store at an http:// AWS_ENDPOINT_URL can be relayed.")
    return relay_to(store.hostname, store.port or 80)


def fresh_folder(settings):
    return Location.parse(settings.store) / f"podtrain-test-{secrets.token_hex(3)}"


@pytest.fixture
def root(settings):
    return fresh_folder(settings)


def through_a_relay(settings, folder, scenario):
    """Calls `scenario` once `podtrain run` trains. Returns the experiment, and the command when it has ended."""
    experiment = numbers(Location.parse(folder / "numbers.csv")) | {"name": "relayed"}
    experiment["output"] = str(fresh_folder(settings))
    with relay_to_store() as relay:
        file = write_experiment(folder, experiment | {"storage": {"endpoint_url": relay.url}})
        command = Command(*PODTRAIN, "run", file, folder=folder)
        try:
            eventually(lambda: "step 25/" in command.stderr, "training")
            scenario(relay, command)
        finally:
            command.stop()
    return experiment, command


def a_minute_without_the_store(relay, command):
    for relay.state, seconds in (("silent", 35), ("cut", 30)):  # longer than a request's time-out, and than a claim
        time.sleep(seconds)
    assert command.process.poll() is None, command.stderr
    relay.state = "open"
    command.finish()


@pytest.fixture(scope="module", autouse=True)
def outage(request, settings, tmp_path_factory):
    """Passes in the background while the other tests run."""
    is_wanted = any("outage" in item.name for item in request.session.items if item.module is request.module)
    with ThreadPoolExecutor(1) as thread:
        folder = tmp_path_factory.mktemp("outage")
        yield is_wanted and thread.submit(through_a_relay, settings, folder, a_minute_without_the_store)


def test_ctrl_c_twice_ends_a_run_whose_store_is_gone(settings, tmp_path):
    def impatience(relay, command):
        relay.state = "cut"
        command.process.send_signal(signal.SIGINT)
        eventually(lambda: "retrying" in command.stderr, "a retry")
        command.process.send_signal(signal.SIGINT)
        command.finish(code=130, seconds=120)

    experiment, command = through_a_relay(settings, tmp_path, impatience)
    assert "The status was not stored" in command.stderr and "Traceback" not in command.stderr
    assert folder_of(experiment["output"]).checkpoints.newest_whole().step >= 12


@pytest.mark.parametrize(("error", "is_logged"), [(ConnectionResetError(), False), (TypeError(), True)])
def test_a_dropped_connection_leaves_no_traceback_of_the_client(root, caplog, error, is_logged):
    root.exists()
    fsspec.asyn.get_loop().call_exception_handler({"message": "never retrieved", "exception": error})
    assert ("never retrieved" in caplog.text) == is_logged


def test_the_version_of_an_object_is_the_one_that_names_its_cached_copy(root):
    (file := root / "file").write("content")
    assert file.version() == fsspec.filesystem("s3", use_listings_cache=False).ukey(file.url)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_named_before_training_starts(root, tmp_path, variable):
    experiment = numbers(Location.parse(tmp_path / "numbers.csv")) | {"name": "locked-out", "output": str(root)}
    said = podtrain("run", write_experiment(tmp_path, experiment), code=2, env=os.environ | {variable: "wrong"}).stderr
    assert len(said.splitlines()) == 1 and "Check the store's credentials" in said
    assert root.names() == []


@pytest.fixture
def small_disk(tmp_path):
    if FOLDER_VARIABLE not in os.environ:
        unavailable("A file system is mounted only in the private cluster's namespaces.")
    (tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path / "disk"], check=True)
    yield tmp_path / "disk"
    gc.collect()  # a trainer maps the run's encoded data for as long as it exists
    subprocess.run(["umount", tmp_path / "disk"], check=True)


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(small_disk, tmp_path):
    experiment = numbers(Location.parse(tmp_path / "numbers.csv")) | {"name": "full", "output": str(small_disk / "run")}
    experiment["model"]["dim_hidden"], experiment["train"]["max_steps"] = 10_000, 30
    stop_at(experiment, 4)
    filler = small_disk / "filler"
    for room in (0, 200_000):  # for nothing, and for all but a checkpoint
        filler.write_bytes(b"")
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        said = podtrain("run", write_experiment(tmp_path, experiment), code=1).stderr
        assert "the disk is full" in said.splitlines()[-1] and "Traceback" not in said
        assert ("Resuming from step 4" in said) == bool(room)
        assert not list(small_disk.rglob("*.tmp"))
    folder = folder_of(experiment["output"])
    assert folder.status().state == "failed" and folder.checkpoints.newest_whole().step == 4
    filler.unlink()
    fit(experiment)
    fit(experiment, {"output": tmp_path / "whole"})
    assert outcome_of(experiment["output"]) == outcome_of(tmp_path / "whole")


def test_an_outage_of_a_minute_is_ridden_out(outage, tmp_path):
    experiment, command = outage.result()
    assert "retrying" in command.stderr and "Traceback" not in command.stderr
    assert folder_of(experiment["output"]).status().attempts == 1
    fit(experiment, {"output": tmp_path / "whole"})
    assert outcome_of(experiment["output"]) == outcome_of(tmp_path / "whole")


@pytest.mark.parametrize("method, before", [("write", b"old rows"), ("create", None)])
def test_a_writer_that_dies_between_headers_and_body_changes_nothing(settings, monkeypatch, method, before):
    monkeypatch.setattr(retry_policy, "seconds", 0)
    file = fresh_folder(settings) / "piece.jsonl"
    if before:
        file.write(before)
    with relay_to_store() as relay, pytest.raises(StorageError):
        relay.state = "headers alone"
        getattr(Location(file.url, relay.url), method)(b"old rows and new rows")
    assert file.read_if_present() == before
