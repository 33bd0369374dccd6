"""A program that was written against a release keeps working. Never change a surface file: a release adds its own."""

from pathlib import Path

from tests.stored.surface import surface

STORED = Path(__file__).parent
# Each of these has an upgrade step in CHANGELOG.md.
REMOVED = {"chart oldLaunchers", 'key train.precision defaults to "fp32"'}


def test_every_released_surface_is_a_subset_of_todays(tmp_path):
    today = surface(tmp_path)
    for file in STORED.glob("surface-*.txt"):
        assert sorted(set(file.read_text().splitlines()) - today - REMOVED) == [], file.name
