"""A program that was written against a release keeps working. Never change a surface file: a release adds its own."""

import json
import signal
from pathlib import Path
from typing import Annotated

import pytest
import yaml

from launcher import render
from launcher.manifests.pod_experiment import values_for_pods
from tests.stored.surface import surface
from train_entry import Section, Task, load_experiment
from train_entry.config.document import flattened
from train_entry.config.section import AddedIn

STORED = Path(__file__).parent
FIRST_SURFACE = set((STORED / "surface-0.1.0.txt").read_text().splitlines())


def test_every_released_surface_is_a_subset_of_todays(tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        today = surface(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, handler)  # `sweep` sets its own
    for file in STORED.glob("surface-*.txt"):
        assert sorted(set(file.read_text().splitlines()) - today) == [], file.name


def experiment_in_pod(source, overrides):
    job = yaml.safe_load(render(source, overrides | {"output": "s3://bucket/run", "cluster.image": "image:1"}))
    (container,) = job["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["containers"]
    return json.loads(next(each["value"] for each in container["env"] if each["name"] == "PODTRAIN_EXPERIMENT"))


@pytest.mark.parametrize("file", sorted(STORED.glob("format-1/*.yaml")), ids=lambda file: file.stem)
def test_an_experiment_of_the_first_release_gives_its_pods_only_keys_of_that_release(file):
    """This fails for a new key until it is annotated with `AddedIn`."""
    known = {fact.split()[1] for fact in FIRST_SURFACE if fact.startswith("key ")}
    keys = {key for key, _ in flattened(experiment_in_pod(file, {"logging.wandb.project": "a"}))}
    assert keys > {"train.shuffle", "cluster.grace_seconds"} and keys - known == set()


class Newer(Task):
    class Model(Section):
        class Inner(Section):
            depth: Annotated[int, AddedIn("9.0.0")] = 1

        old: int = 1
        new: Annotated[int, AddedIn("9.0.0")] = 1
        usual: Annotated[int, AddedIn("9.0.0")] = 1
        inner: Inner = Inner()

    defaults = {"model": {"usual": 2}}


def test_a_new_key_reaches_the_pods_only_if_they_would_not_come_to_the_same_value():
    def model_in_pod(**keys):
        experiment = load_experiment({"name": "a", "task": f"{__name__}:Newer", "model": keys})
        assert load_experiment(values_for_pods(experiment)).model == experiment.model
        return values_for_pods(experiment)["model"]

    assert model_in_pod() == model_in_pod(new=1, inner={"depth": 1}) == {"old": 1, "inner": {}}
    assert model_in_pod(new=2, usual=1, inner={"depth": 2}) == {"old": 1, "new": 2, "usual": 1, "inner": {"depth": 2}}
