"""The garbage collector's settings, in a new interpreter."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, sys
from train_entry.gc_settings import *
{before}
with importing_torch():
    print(gc.isenabled())
print(gc.isenabled(), gc.get_freeze_count() > 1000)
"""


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("collect_garbage_rarely()", "False True True"),
        ("", "True True False"),
        ("collect_garbage_rarely(); sys.modules['torch'] = sys", "True True False"),
    ],
)
def test_the_collector_rests_only_during_the_first_imports_of_podtrains_own_process(before, expected):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM.format(before=before)], text=True)
    assert printed.split() == expected.split()
