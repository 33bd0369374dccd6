"""A program that was written against a release keeps working. Never change a surface file: a release adds its own."""

import signal
from pathlib import Path

from tests.stored.surface import surface

STORED = Path(__file__).parent
# Each of these has an upgrade step in CHANGELOG.md.
REMOVED = {"chart oldLaunchers"}


def test_every_released_surface_is_a_subset_of_todays(tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        today = surface(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, handler)  # `sweep` sets its own
    for file in STORED.glob("surface-*.txt"):
        assert sorted(set(file.read_text().splitlines()) - today - REMOVED) == [], file.name
