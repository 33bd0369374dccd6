"""`import podtrain` gives the whole public API."""

import re
import subprocess
import sys

import pytest

import launcher
import podtrain
import train_entry
from tests.support.shared import CHECKOUT


def test_it_gives_all_that_the_two_halves_export():
    exported = {name: getattr(half, name) for half in (launcher, train_entry) for name in half.__all__}
    assert {name: getattr(podtrain, name) for name in dir(podtrain)} == exported
    with pytest.raises(ImportError, match="'Trianer' from 'podtrain'"):
        from podtrain import Trianer  # noqa: F401


def test_an_experiment_loads_without_torch_and_beside_a_launcher_of_ones_own(tmp_path):
    (tmp_path / "launcher.py").write_text("raise SystemExit('this is the script that starts my jobs')")
    program = "import sys; from podtrain import Task, load_experiment; print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_the_manual_and_the_examples_import_nothing_but_podtrain():
    pages = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md"), *(CHECKOUT / "examples").rglob("*.py")]
    inner = re.compile(r"^(from|import) (train_entry|launcher)\b", re.MULTILINE)
    assert [page.name for page in pages if inner.search(page.read_text())] == []
