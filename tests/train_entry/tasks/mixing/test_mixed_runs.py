"""A mixture in the rest of a run's life: its cache, its forks, its sweeps, and all that shows its scores."""

import urllib.request

import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from launcher.actions.runs.forking import fork
from launcher.actions.runs.plotting import plot
from launcher.actions.sweeping.sweep import Sweeper
from tests.support.processes import free_port
from tests.support.sweeps import InProcess
from tests.support.training import folder_of, history, train
from train_entry import DataSection, InputError, Splits, StreamingTask, Trainer, load_experiment
from train_entry.storage import Location

long = pytest.mark.long


class Numbers(DataSection):
    source_keys = ("factor",)
    factor: float = 1


class Mean(StreamingTask):
    """Learns the mean of the numbers that it is shown."""

    Data = Numbers

    def stream(self, path, labelled):
        return (float(word) * self.data_keys.factor for word in path.read().split())

    def encode_chunk(self, numbers):
        return [{"number": np.float32([number])} for number in numbers]

    def encoding_key(self):
        return None

    def build_model(self):
        return torch.nn.Embedding(1, 1)

    def counts(self, batch):
        return {"loss": len(batch["number"])}

    def forward(self, model, batch):
        return model.weight[0]

    def losses(self, output, batch):
        return {"loss": (output - batch["number"]).square().sum()}


@pytest.fixture
def values(tmp_path):
    """Three examples of 2 for each of 10, whose mean is 4."""
    (ones := tmp_path / "ones.txt").write_text("1 1 1 1")
    files = {"train": str(ones), "val": str(ones)}
    return {
        "name": "mean",
        "task": f"{__name__}:Mean",
        "output": str(tmp_path / "run"),
        "data": {"factor": 2, "sources": {"low": files | {"weight": 3}, "high ü": files | {"factor": 10}}},
        "train": {"max_steps": 4, "batch_size": 4},
        "optimizer": {"type": "sgd", "lr": 0.5},
        "checkpoint": {"every_steps": 2},
    }


def test_a_task_of_your_own_learns_the_weighted_mean_and_prometheus_has_each_sources_loss(values):
    port = free_port()
    with Trainer(values | {"logging": {"prometheus_port": port}}) as trainer:
        metrics = trainer.step().metrics
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            families = {each.name: each.samples for each in text_string_to_metric_families(response.read().decode())}
    assert metrics == pytest.approx({"loss": 20, "loss/high ü": 36, "loss/low": 4})
    assert {sample.labels["metric"]: sample.value for sample in families["podtrain_validation"]} == metrics


def test_a_task_that_makes_its_own_splits_is_refused(values):
    class Unmixed(Mean):
        def splits(self):
            return Splits([1.0, 2.0])

    with pytest.raises(InputError, match=r"data.sources: Unmixed.splits\(\) must return"):
        Trainer(values, Unmixed())


def test_a_fork_goes_on_with_the_mixture_and_other_weights_are_another_run(values, tmp_path):
    train(values)
    Trainer(fork(folder_of(values["output"]), "child", 2, {}, False)).fit()
    assert history(tmp_path / "child") == history(values["output"])
    with pytest.raises(InputError, match=r"data.sources.low.weight was 3.0 and is 1.0"):
        train(values, {"data.sources.low.weight": 1})


def test_a_sweep_over_a_weight_ranks_by_a_sources_loss_and_encodes_once(values, messages):
    keys = {
        "validation": {"metric": "loss/high ü"},
        "sweep": {"space": {"data.sources.low.weight": [3, 1]}, "sampler": "grid"},
    }
    sweeper = Sweeper(lambda more: load_experiment(values | keys, more))
    sweeper.run(InProcess())
    ranked = [(row["keys"]["data.sources.low.weight"], row["score"]) for row in sweeper.ranking()]
    assert ranked == [(1, pytest.approx(16)), (3, pytest.approx(36))]
    assert messages.text.count("Encoding 8 examples") == 1


@long
def test_tensorboard_and_the_plot_have_a_curve_for_each_source(values, tmp_path):
    import matplotlib
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(values | {"logging": {"tensorboard": True}})
    (events,) = {file.parent for file in (tmp_path / "run").rglob("events.out.*")}
    assert EventAccumulator(str(events)).Reload().Scalars("val/loss/high ü")[-1].value == pytest.approx(36)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot(folder_of(values["output"]).history(), Location(str(tmp_path / "curves.svg")))
    assert all(f">{label}<" in (tmp_path / "curves.svg").read_text() for label in ("val", "val/low", "val/high ü"))
