import json

import jsonschema
import pytest
from PIL import Image

from tests.support.processes import podtrain, write_experiment
from tests.support.shared import shared_path
from tests.support.training import fit, folder_of
from train_entry import load_experiment
from train_entry.config.document import parse_document
from train_entry.tasks.registry import BUILT_IN


@pytest.fixture(scope="module")
def schema():
    return jsonschema.Draft202012Validator(json.loads(podtrain("schema").stdout))


@pytest.mark.parametrize("task", BUILT_IN)
def test_each_starter_loads_and_fits_the_schema(tmp_path, schema, task):
    podtrain("init", task, "-o", tmp_path / "e.yaml")
    assert load_experiment(tmp_path / "e.yaml").task == task
    schema.validate(parse_document((tmp_path / "e.yaml").read_bytes(), "e").values)


def test_init_replaces_no_file(tmp_path):
    (tmp_path / "mine").write_text("mine")
    podtrain("init", "probe", "-o", tmp_path / "mine", code=2)
    assert (tmp_path / "mine").read_text() == "mine"


def test_the_schema_takes_real_experiments_and_finds_mistakes(schema, make):
    for file in shared_path("experiments").iterdir():
        values = parse_document(file.read_bytes(), file.name).values
        values.get("distill", {})["teacher"] = "runs/teacher"
        schema.validate(values)
    values = make()
    for section, key, value in [("model", "freeze", "bitfit"), ("model", "freeze", {"layers": "1,2"})]:
        schema.validate(values | {section: values[section] | {key: value}})
    for section, key in [("model", "pooling"), ("optimizer", "momentum"), ("train", "epohcs")]:
        assert not schema.is_valid(values | {section: values[section] | {key: 1}})


def test_the_schema_describes_keys_inherited_ones_too(schema):
    sections = schema.schema["$defs"]
    assert sections["Train"]["properties"]["batch_size"]["description"].endswith("step, over all processes.")
    assert "held out" in sections["TaggingData"]["properties"]["val_fraction"]["description"]


def test_compare_and_plot(make, tmp_path):
    values = make("probe")
    copy = tmp_path / "copy.csv"
    copy.write_bytes((tmp_path / "train.csv").read_bytes())
    fit(values)
    fit(values, {"output": tmp_path / "b", "optimizer.lr": 0.02, "data.train": copy})
    rows = json.loads(podtrain("compare", tmp_path / "run", tmp_path / "b", "--json").stdout)
    assert [row["keys"] for row in rows] == [{"optimizer.lr": 0.01}, {"optimizer.lr": 0.02}]
    assert rows[1]["best"] == folder_of(tmp_path / "b").status().best.model_dump()
    assert podtrain("compare", tmp_path / "run", tmp_path / "b").stdout.split()[:4] == [
        "run",
        "state",
        "best",
        "optimizer.lr",
    ]

    podtrain("metrics", tmp_path / "b", "--plot", tmp_path / "curves.png")
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "curves.png").getcolors(1 << 20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # those of the training and the validation curves


def test_validate_gives_an_elastic_jobs_share_of_full_speed_at_each_size(make, tmp_path):
    values = make("probe") | {"train": {"batch_size": 64}, "cluster": {"nodes": 8, "min_nodes": 6}}
    file = write_experiment(tmp_path, values)
    assert json.loads(podtrain("validate", file, "--json").stdout)["speed"] == {"6": 4 / 6, "7": 4 / 5, "8": 1}
    assert "6 to 7 nodes  50% of full speed" in podtrain("validate", file, "--set=train.micro_batches=8").stdout
    assert "is above cluster.nodes" in podtrain("validate", file, "--set=cluster.nodes=4", code=2).stderr
