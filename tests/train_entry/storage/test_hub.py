"""Hub models, from a stand-in hub. The client reads HF_ENDPOINT on import, so it runs in processes of its own."""

import importlib
import itertools
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.cases import case
from tests.support.hub import COMMIT, DROP, StandInHub
from tests.support.training import weights_of
from train_entry import Trainer, load_experiment
from train_entry.errors import PodtrainError
from train_entry.runs.starting.identity import identify
from train_entry.storage import retry_policy
from train_entry.storage.hub import hub_commit, hub_folder

_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def server():
    with StandInHub() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def environment(server, tmp_path_factory):
    ours = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path_factory.mktemp("hf")), "NO_PROXY": "127.0.0.1"}
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return others | ours | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@pytest.fixture(scope="module")
def node(environment):
    """Calls a function in a process that knows only the stand-in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name in os.environ.keys() - environment.keys():
                patch.delenv(name)
            for name, value in environment.items():
                patch.setenv(name, value)
            pool.submit(shorten_waits).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def hub(server, tiny, tmp_path):
    """Serves a new model, which no cache has, with files beside it that training does not need."""
    folder = shutil.copytree(tiny(), tmp_path / "published")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "onnx").mkdir()
    for name in ("README.md", "tf_model.h5", "trainer_state.json", "onnx/model.onnx", "onnx/config.json"):
        (folder / name).write_text("{}")
    server.name, server.folder = f"someone/model-{next(_NUMBERS)}", folder
    server.models[server.name], server.requests, server.fault = folder, [], lambda method, path: None
    return server


def shorten_waits():
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.01))


def start(values, in_a_pod=True):
    """Returns the sum of the model's embeddings, or the exit code and the message."""
    retry_policy.seconds = 900 if in_a_pod else 0
    try:
        with Trainer(load_experiment(values)) as trainer:
            assert not [thread for thread in threading.enumerate() if "conversion" in thread.name]
            return float(weights_of(trainer.model)["bert.embeddings.word_embeddings.weight"].sum())
    except PodtrainError as error:
        return error.exit_code, str(error)


def start_together(experiments):
    for module in ("torch._dynamo", "transformers.models.bert.modeling_bert", "train_entry.tasks.classification.task"):
        importlib.import_module(module)  # once, and not in each fork
    with ProcessPoolExecutor(len(experiments), multiprocessing.get_context("fork")) as pool:
        return list(pool.map(start, experiments))


def load_with_transformers(name):
    transformers.AutoTokenizer.from_pretrained(name, revision=COMMIT)
    transformers.AutoModel.from_pretrained(name, revision=COMMIT)


def experiment(hub, folder, output="run", **model):
    values = case("classification", folder, hub.name)
    return values | {"output": str(folder / output), "model": values["model"] | model, "train": {"device": "cpu"}}


@pytest.fixture
def published(tiny):
    weights = load_file(tiny() / "model.safetensors")["embeddings.word_embeddings.weight"]
    return pytest.approx(weights.sum().item(), abs=1e-3)


@pytest.mark.parametrize("weights", ["safetensors", "bin", "shards"])
def test_a_pinned_model_is_fetched_once_a_node_and_then_costs_no_request(hub, node, tmp_path, published, weights):
    needed = ["pytorch_model.bin"] if weights == "bin" else ["model.safetensors"]
    if weights == "shards":
        transformers.AutoModel.from_pretrained(hub.folder).save_pretrained(hub.folder, max_shard_size="15KB")
        needed = [file.name for file in hub.folder.glob("model[-.]*") if file.name != "model.safetensors"]
        assert len(needed) > 2
    if weights != "safetensors":
        (hub.folder / "model.safetensors").unlink(missing_ok=True)
    experiments = [experiment(hub, tmp_path, f"run-{number}", revision=COMMIT) for number in range(4)]
    assert node(start_together, experiments[:3]) == [published] * 3
    assert len(hub.api_calls()) == 1
    assert hub.downloads() == sorted(["config.json", "tokenizer.json", "tokenizer_config.json", *needed])
    hub.requests.clear()
    assert node(start, experiments[3]) == published
    assert hub.requests == []


def test_a_model_that_only_lends_its_tokenizer_keeps_its_weights(hub, node, tiny, tmp_path, published):
    assert node(start, experiment(hub, tmp_path, pretrained=str(tiny()), tokenizer=hub.name)) == published
    assert hub.downloads() == ["config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize(
    ("where", "status"), [("/resolve/main/", 429), ("/resolve/main/", DROP), ("/tree/", 503), (".safetensors", 500)]
)
def test_a_pod_rides_out_an_outage(hub, node, tmp_path, published, where, status):
    faults = iter([status] * 20)  # more than the client's own retries
    hub.fault = lambda method, path: next(faults, None) if where in path else None
    assert node(start, experiment(hub, tmp_path)) == published
    assert next(faults, None) is None


def fetch_slowly(name, minutes_and_faults):
    """Returns the files that a pod gets, when each download in turn takes these minutes and may then fail."""
    retry_policy.seconds, now, script = 900, 0, iter(minutes_and_faults)
    download = huggingface_hub.hf_hub_download

    def slow_download(*arguments, **options):
        nonlocal now
        minutes, fails = next(script, (0, False))
        now += 60 * minutes
        if fails:
            raise ConnectionError("reset")
        return download(*arguments, **options)

    clock = SimpleNamespace(monotonic=lambda: now, sleep=lambda seconds: None)
    with (
        mock.patch("train_entry.storage.hub.time", clock),
        mock.patch("huggingface_hub.hf_hub_download", slow_download),
    ):
        return len(list(hub_folder(name, COMMIT, "model.pretrained", True, "").iterdir()))


@pytest.mark.parametrize(
    "script",
    [[(16, True)], [(16, False), (0, True)], [(0, True), (10, True), (0, False), (10, True), (10, True)]],
    ids=["a long first try", "a long first file", "two outages"],
)
def test_the_time_for_retries_counts_from_the_first_failure_since_a_file_arrived(hub, node, script):
    assert node(fetch_slowly, hub.name, script) == 4


def test_files_that_arrived_earlier_do_not_prolong_an_outage(hub, node):
    with pytest.raises(PodtrainError, match="hub is not available"):
        node(fetch_slowly, hub.name, [(0, False), (0, True), (10, True), (10, True)])


@pytest.mark.parametrize("status", [429, 503, DROP])
@pytest.mark.parametrize("revision", [None, COMMIT])
def test_an_outage_that_lasts_is_no_mistake_of_the_users(hub, node, tmp_path, revision, status):
    hub.fault = lambda method, path: status
    code, message = node(start, experiment(hub, tmp_path, revision=revision), False)
    assert code == 1 and "hub is not available" in message


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"pretrained": "someone/else"}, "does not give a model of that name"),
        ({"pretrained": "someone/else", "revision": COMMIT}, "does not give a model of that name"),
        ({"revision": "v9"}, "has no revision 'v9'"),
        ({"revision": "9" * 40}, "has no revision '999"),
    ],
)
def test_a_wrong_name_is_refused_at_once_even_in_a_pod(hub, node, tmp_path, model, message):
    code, said = node(start, experiment(hub, tmp_path, **model))
    assert code == 2 and "model.pretrained: " in said and message in said
    assert len(hub.api_calls()) + sum("/resolve/" in path for _, path in hub.requests) == 1


def test_a_model_that_transformers_cached_loads_during_an_outage(hub, node, tmp_path, published):
    node(load_with_transformers, hub.name)
    hub.fault = lambda method, path: 503
    assert node(start, experiment(hub, tmp_path, revision=COMMIT), False) == published


def test_a_pinned_commit_is_not_looked_up(hub, node):
    assert node(hub_commit, hub.name, COMMIT, "model.pretrained") == COMMIT
    assert hub.requests == []


@pytest.mark.long
def test_an_adapter_on_the_hub_trains_on_with_its_base_held_to_a_commit(hub, node, tmp_path, published):
    import peft

    model = transformers.AutoModelForMaskedLM.from_pretrained(hub.folder)
    model.name_or_path = hub.name
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    hub.models[adapter := f"{hub.name}-lora"] = tmp_path / "adapter"
    values = case("masked_lm", tmp_path, hub.name) | {"model": {"lora": {}}}
    assert node(start, values | {"train": {"init_from": adapter}}) == published
    assert "adapter_model.safetensors" in hub.downloads() and "README.md" not in hub.downloads()
    revisions = node(pinned_by, values | {"train": {"init_from": adapter}})
    assert revisions == {adapter: COMMIT, hub.name: COMMIT}
    assert "For a whole model on the hub, use" in node(start, values | {"train": {"init_from": hub.name}})[1]


def pinned_by(values):
    return identify(load_experiment(values), {}).revisions
