import gc
import logging
import os
import sys
from pathlib import Path

# Before torch or boto is imported. One thread makes results comparable bit for bit between processes.
os.environ.update(OMP_NUM_THREADS="1", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import hypothesis
import pytest

from tests.support.cases import case
from tests.support.models.tiny import tiny_model
from train_entry.gc_settings import collect_garbage_rarely
from train_entry.models.quantized.library import import_before_peft
from train_entry.storage import access_memory

_NEED_A_CLUSTER = [Path(__file__).parent / name for name in ("cluster", "image")]

collect_garbage_rarely()
hypothesis.settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PODTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def untried_credentials():
    """A refusal is retried if the credentials have worked, and no earlier test must count for that."""
    access_memory.forget()


@pytest.fixture(scope="module", autouse=True)
def no_ambient_cluster(request, tmp_path_factory):
    """Reading verbs ask the configured cluster for site defaults, and it must not be the developer's."""
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(request.path.is_relative_to, _NEED_A_CLUSTER)):
            patch.setenv("KUBECONFIG", str(tmp_path_factory.mktemp("kube") / "absent"))
            patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of an architecture."""
    root = tmp_path_factory.mktemp("models")
    return lambda name="bert": root / name if (root / name).exists() else tiny_model(root / name, name)


@pytest.fixture
def make(tmp_path, tiny):
    """The values of a task's small experiment."""
    return lambda name="classification", architecture="bert", **sizes: case(name, tmp_path, tiny(architecture), **sizes)


@pytest.fixture
def gpu():
    """Two simulated H100s, for this process and those that it starts."""
    from tests.support.gpu import simulated_gpu

    with simulated_gpu() as simulated:
        yield simulated


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, "podtrain")
    return caplog


def pytest_collection_finish():
    if "torch" in sys.modules:  # tests call peft themselves, as a reference
        import_before_peft()
    gc.freeze()  # so that no collection searches the libraries again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
