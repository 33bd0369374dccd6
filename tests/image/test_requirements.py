"""What the image installs before podtrain itself."""

import pytest

from deploy.requirements import requirements

PYPROJECT = """
build-system.requires = ["setuptools"]
project.dependencies = ["torch>=2"]
project.optional-dependencies = {gcs = ["gcsfs"], azure = ["adlfs"], stores = ["podtrain[gcs,azure]"]}
"""


@pytest.fixture
def pyproject(tmp_path):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize(("extras", "added"), [([], []), (["gcs"], ["gcsfs"]), (["stores"], ["gcsfs", "adlfs"])])
def test_extras_add_their_packages_and_never_podtrain_itself(pyproject, extras, added):
    assert requirements(pyproject, extras) == ["setuptools", "torch>=2", *added]


def test_an_unknown_extra_is_named(pyproject):
    with pytest.raises(SystemExit, match="no extra 'gsc'"):
        requirements(pyproject, ["gsc"])
