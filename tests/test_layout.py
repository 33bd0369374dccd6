"""The limits on the size of a folder, and on the number of files that make up a task."""

import inspect
from collections import Counter
from pathlib import Path

import pytest

from tests.support.shared import CHECKOUT
from train_entry.tasks.registry import BUILT_IN, task_class

SOURCE_FOLDERS = ("podtrain", "launcher", "train_entry", "tests", "benchmarks", "examples", "deploy")
INTERFACE = {Path("train_entry/tasks/base.py"), Path("train_entry/tasks/specs.py")}


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_classes_of_a_built_in_task_come_from_at_most_three_files_besides_the_interface(name):
    files = {Path(inspect.getfile(cls)).relative_to(CHECKOUT) for cls in task_class(name).__mro__[:-1]}
    assert len(files - INTERFACE) <= 3, sorted(files)


def test_no_folder_has_more_than_fifteen_modules():
    files = [file.relative_to(CHECKOUT) for folder in SOURCE_FOLDERS for file in (CHECKOUT / folder).rglob("*.py")]
    counts = Counter(str(file.parent) for file in files)
    assert "train_entry/tasks" in counts
    assert {folder: count for folder, count in counts.items() if count > 15} == {}
