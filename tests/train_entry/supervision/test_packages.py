"""`cluster.pip`, with the real pip and an index in a folder."""

import importlib
import os
import shutil
import sys

import pytest

from tests.support.package_index import add_wheel
from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.supervision.packages import install_packages


@pytest.fixture
def index(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": (tmp_path / "index").as_uri(), "PYTHONPATH": ""}
    for name, value in (variables | {"PODTRAIN_CACHE": str(tmp_path / "pod")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "index"


def test_a_replaced_pod_gets_the_first_pods_wheels_and_the_image_keeps_its_own(index, tmp_path):
    add_wheel(index, "garnish", "1.0", "parsley", "numpy")
    add_wheel(index, "parsley", "1.0")
    add_wheel(index, "numpy", "99.0")
    folder, before = Location(str(tmp_path / "run/pip")), list(sys.path)
    install_packages(["garnish"], folder)
    assert len([name for name in folder.names() if name.endswith(".whl")]) == 2

    shutil.rmtree(tmp_path / "pod")
    sys.path[:] = before
    add_wheel(index, "parsley", "2.0")
    install_packages(["garnish"], folder)
    assert importlib.import_module("parsley").VERSION == "1.0"
    assert sys.path[-1] in os.environ["PYTHONPATH"]

    sys.path[:] = before
    (folder / next(name for name in folder.names() if name.endswith(".whl"))).write("damaged")
    with pytest.raises(InputError, match="is missing or damaged"):
        install_packages(["garnish"], folder)


@pytest.mark.parametrize(
    ("requirement", "reason"),
    [("absent", "No matching distribution found for absent"), ("greedy", r"greedy 1.0 depends on numpy>=99.*numpy==2")],
)
def test_a_failure_has_pips_reason_on_one_line_and_stores_nothing(index, tmp_path, requirement, reason):
    add_wheel(index, "greedy", "1.0", "numpy>=99")
    add_wheel(index, "numpy", "99.0")
    with pytest.raises(InputError, match=f"^cluster.pip: pip failed.*{reason}") as failure:
        install_packages([requirement], folder := Location(str(tmp_path / "pip")))
    assert "\n" not in str(failure.value) and folder.names() == []
