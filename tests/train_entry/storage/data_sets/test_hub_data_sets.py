"""Data sets from a stand-in hub. The client reads HF_ENDPOINT on import, so it runs in a process of its own."""

import itertools
import multiprocessing
import os
import shutil
import struct
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.support.data_sets import experiment_on, write_repository
from tests.support.hub import COMMIT, StandInHub
from tests.support.processes import write_experiment
from train_entry import InputError, load_experiment
from train_entry.commands.models import ModelRequest, find_model
from train_entry.commands.prediction.work import Work, plan_prediction
from train_entry.data.cards import class_labels
from train_entry.data.files import data_files
from train_entry.data.token_files.pairs import TokenFile, token_prefixes
from train_entry.errors import StorageError
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.admission import admit
from train_entry.runs.starting.identity import check_same_run, content_digest
from train_entry.runs.starting.pinning import with_pinned_data
from train_entry.storage import Location, retry_policy
from train_entry.tasks.registry import spec_of

FILES = ["data/train-00000-of-00001.csv", "data/validation-00000-of-00001.csv", "data/test-00000-of-00001.csv"]
CARD = {"dataset_info": {"features": [{"name": "label", "dtype": {"class_label": {"names": {"0": "a", "1": "b"}}}}]}}
_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def server():
    with StandInHub() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def node(server, tmp_path_factory):
    """Calls a function in a process that knows only the stand-in."""
    ours = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path_factory.mktemp("hf")), "NO_PROXY": "127.0.0.1"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("HF_")]:
                patch.delenv(name)
            for name, value in (ours | {"HF_HUB_DISABLE_TELEMETRY": "1"}).items():
                patch.setenv(name, value)
            pool.submit(shorten_waits).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def hub(server, tmp_path):
    """Serves a new data set, which no cache has."""
    server.name, server.requests, server.fault = f"someone/set-{next(_NUMBERS)}", [], lambda method, path: None
    server.commit = server.publish(server.name, write_repository(tmp_path / "first", FILES, CARD))
    server.address = f"hf://datasets/{server.name}"
    return server


def shorten_waits():
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.01))


def texts(path, key="train", patience=0):
    retry_policy.seconds = patience
    files = data_files(getattr(experiment_on(**{"train": path, key: path}).data, key))
    assert all(file.name.endswith(".csv") and file.size() == len(file.read()) for file in files)
    return [file.read().decode().split()[1].partition(",")[0] for file in files]


def labels(path):
    return class_labels(experiment_on(train=path).data.train, "label")


def token_ids(path):
    return [TokenFile(prefix).ids(0).tolist() for prefix in token_prefixes(Location(path))]


def start(folder, data):
    """Admits a run as a pod does, and stores its record. Returns that, and the texts that its workers read."""
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text("{}")
    experiment = load_experiment(
        experiment_on(folder / "run", **data).to_dict(), {"model.pretrained": folder / "model"}
    )
    record = admit(experiment, Owner.this_process(), keeps_revisions=True).record
    RunFolder(experiment.output).write_record(record, experiment.to_yaml())
    pinned = with_pinned_data(experiment, record.revisions)
    assert pinned.to_dict() == experiment.to_dict()
    return record, [example.row["text"] for example in spec_of(pinned).splits().train]


def train(values):
    """Trains to the next validation, as a script does. Returns the step, and the commits in run.json."""
    from train_entry import Trainer

    with Trainer(values) as trainer:
        step = trainer.step().step
    return step, RunFolder(Location(values["output"])).record().revisions


def planned_prediction(folder, address, is_flag):
    """Returns what the launcher hands to the processes of `predict --output`, for --data or for the file's split."""
    file = write_experiment(folder, experiment_on(train=folder / "first" if is_flag else address).to_dict())
    model = Path(__file__).parents[3] / "stored/format-1/bert"
    request = ModelRequest(run=str(file), model=str(model), data=address if is_flag else None, split="train")
    found = find_model(request, folder / "model", labelled=False)
    work = plan_prediction(found, Location(str(folder / "out.csv")), overwrite=False, device=None)
    return work.model_dump(mode="json"), found.experiment.to_dict()


def texts_to_predict(work, values):
    return [example.row["text"] for example in Work.model_validate(work).found(values).examples(labelled=False)]


@pytest.mark.parametrize("is_flag", [False, True])
def test_a_prediction_keeps_the_commit_that_it_was_planned_on(hub, node, tmp_path, is_flag):
    planned = node(planned_prediction, tmp_path, f"{hub.address}#train", is_flag)
    hub.publish(hub.name, write_repository(tmp_path / "second", ["data/train-new.csv"]))
    assert node(texts_to_predict, *planned) == [FILES[0]]


def swept(values, trials):
    """Runs a sweep up to so many trials. Returns the commit of each one's data, and the revision of its model."""
    from launcher.actions.sweeping.sweep import Sweeper
    from tests.support.sweeps import InProcess

    keys = {"space": {"seed": [1, 2]}, "sampler": "grid", "trials": trials}
    sweeper = Sweeper(lambda more: load_experiment(values | {"sweep": keys}, more))
    sweeper.run(InProcess())
    runs = [RunFolder(Location(row["output"])) for row in sweeper.ranking() if row["state"] == "succeeded"]
    return [
        (run.record().identity["data.train"]["commit"], run.experiment_values()["model"]["revision"]) for run in runs
    ]


def test_a_sweeps_later_trials_keep_its_first_commits(hub, node, make, tiny, tmp_path):
    (tmp_path / "first" / FILES[0]).write_text("text,label\ngood,0\nbad,1\n")
    hub.models["someone/swept"] = tiny()
    values = make() | {"train": {"epochs": 3, "device": "cpu"}, "data": {"train": hub.address, "val": hub.address}}
    values["model"] = {"pretrained": "someone/swept"}
    assert node(swept, values, 1) == [(hub.commit, COMMIT)]
    hub.publish(hub.name, shutil.copytree(tmp_path / "first", tmp_path / "second"))
    assert node(swept, values, 2) == [(hub.commit, COMMIT)] * 2


def test_a_trainer_resumes_on_its_first_commit(hub, node, make, tmp_path):
    (tmp_path / "first" / FILES[0]).write_text("text,label\ngood,0\nbad,1\n")
    values = make() | {"train": {"epochs": 3, "device": "cpu"}, "data": {"train": hub.address, "val": hub.address}}
    assert node(train, values) == (1, {hub.address: hub.commit})
    hub.publish(hub.name, write_repository(tmp_path / "second", ["other.csv"]))
    assert node(train, values) == (2, {hub.address: hub.commit})


def test_a_source_of_a_mixture_keeps_its_first_commit(hub, node, tmp_path):
    data = {"sources": {"a": {"train": hub.address, "val": hub.address}}}
    (tmp_path / "first" / FILES[0]).write_text("text,label\ngood,0\nbad,1\n")
    record, read = node(start, tmp_path, data)
    assert read == ["good", "bad"] and record.identity["data.sources.a.train"] != record.identity["data.sources.a.val"]
    hub.publish(hub.name, write_repository(tmp_path / "second", ["other.csv"]))
    again, read = node(start, tmp_path, data)
    assert read == ["good", "bad"] and again.revisions == {hub.address: hub.commit}


def test_only_the_keys_split_is_fetched_and_a_commit_then_costs_no_request(hub, node):
    pinned = f"{hub.address}@{hub.commit}"
    assert node(texts, pinned, "val") == [FILES[1]]
    assert hub.downloads() == ["README.md", FILES[1]] and len(hub.api_calls()) == 1
    hub.requests.clear()
    assert (node(texts, pinned, "val"), node(labels, pinned)) == ([FILES[1]], ["a", "b"])
    assert hub.requests == []


def test_a_path_names_files_a_glob_or_a_folder(hub, node, tmp_path):
    files = ["cola/train-0.csv", "cola/dev-0.csv", "extra/a.csv", "extra/b.csv"]
    hub.publish(hub.name, write_repository(tmp_path / "second", files), "v2")
    assert node(texts, f"{hub.address}#test") == node(texts, f"{hub.address}/{FILES[2]}") == [FILES[2]]
    assert node(texts, f"{hub.address}@v2/**/*-0.csv") == sorted(files[:2])
    assert node(texts, f"{hub.address}@v2/cola", "val") == [files[1]]
    assert node(texts, f"{hub.address}@v2/extra", "val") == files[2:]


def test_the_hubs_converted_copy_has_a_config_for_each_folder(hub, node, tmp_path):
    files = ["en/train/0000.csv", "en/validation_matched/0000.csv", "de/train/0000.csv"]
    (write_repository(tmp_path / "second", files) / "README.md").unlink()
    hub.publish(hub.name, tmp_path / "second", "refs/convert/parquet")
    assert node(texts, f"{hub.address}@refs/convert/parquet#de") == [files[2]]
    assert node(texts, f"{hub.address}@refs%2Fconvert%2Fparquet#en/validation_matched") == [files[1]]


def test_either_token_file_or_their_prefix_fetches_both(hub, node, tmp_path):
    for name in "ab":
        (tmp_path / f"first/{name}.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQiq", 1, 1, 1, 2, 0))
        (tmp_path / f"first/{name}.bin").write_bytes(bytes([5, 6]))
    assert node(token_ids, f"{hub.address}/a") == node(token_ids, f"{hub.address}/b.idx") == [[5, 6]]


@pytest.mark.parametrize("written", ["", "@main", "/data/train-*"])
def test_a_run_keeps_its_commit_when_the_branch_moves(hub, node, tmp_path, written):
    data = {"train": hub.address + written, "test": hub.address}
    first, read = node(start, tmp_path, data)
    assert read == [FILES[0]] and set(first.revisions.values()) == {hub.commit}
    assert FILES[2] not in hub.downloads()
    moved = hub.publish(hub.name, write_repository(tmp_path / "second", ["data/train-new.csv", "test.csv"]))
    assert node(start, tmp_path, data) == (first, read)
    assert node(texts, hub.address) == ["data/train-new.csv"]
    asked, _ = node(start, tmp_path, {"train": f"{hub.address}@{moved}"})
    with pytest.raises(InputError, match=r"data\.train (was at commit|has changed)"):
        check_same_run(Location("run"), first, asked)


def test_another_split_is_another_run_and_files_are_known_by_content(hub, node, tmp_path):
    train, test, file = (node(start, tmp_path, {"train": hub.address + end})[0] for end in ("", "#test", "/*/train*"))
    with pytest.raises(InputError, match=r"the content of data\.train has changed"):
        check_same_run(Location("run"), train, test)
    assert file.identity["data.train"] == {"content": content_digest([Location(f"{tmp_path}/first/{FILES[0]}")])}


@pytest.mark.parametrize("where", ["/resolve/main/", "/tree/", ".csv"])
def test_a_pod_rides_out_an_outage(hub, node, where):
    faults = iter([503] * 15)
    hub.fault = lambda method, path: next(faults, None) if where in path else None
    assert node(texts, hub.address, "train", 900) == [FILES[0]]
    assert next(faults, None) is None


def test_during_an_outage_only_what_was_fetched_is_read(hub, node):
    node(texts, hub.address)
    hub.fault = lambda method, path: 503
    assert node(texts, hub.address) == [FILES[0]]
    with pytest.raises(StorageError, match=r"hub is not available .* download the data set"):
        node(texts, hub.address, "val")


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("-other", "does not give a data set of that name"),
        ("@v9", "has no revision 'v9'"),
        ("/absent.csv", "does not exist. The repository has: README.md, data/test"),
        (f"/{FILES[0]}#train", "is no folder, so it has no splits"),
        ("@", r"data\.train: .* write hf://datasets/owner/name"),
    ],
)
def test_a_wrong_address_is_refused_at_once(hub, node, end, message):
    with pytest.raises(InputError, match=message):
        node(texts, hub.address + end, "train", 900)
