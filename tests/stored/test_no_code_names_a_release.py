"""Only the readers of stored records know that there were other releases. All other code follows explicit settings."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("launcher", "podtrain", "train_entry")
CONVERTER = "train_entry/runs/old_records.py"


def files_that_match(pattern):
    files = (file for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    return {str(file.relative_to(ROOT)) for file in files if re.search(pattern, file.read_text(), re.IGNORECASE)}


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"(?<![\d.])0[._][1-9][._]\d(?![._]?\d)|first[_\s]release", {CONVERTER, "train_entry/pod_contract.py"}),
        (r"first_version", {CONVERTER, "train_entry/runs/folder.py"}),
    ],
    ids=["a release", "the version that began a run"],
)
def test_no_other_module_names(pattern, allowed):
    assert files_that_match(pattern) == allowed
