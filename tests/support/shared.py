"""Public data and upstream CRDs, which are not part of the project. PODTRAIN_SHARED says where they are."""

import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def unavailable(reason):
    """In CI everything must be there."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared_path(relative):
    path = Path(os.environ.get("PODTRAIN_SHARED", CHECKOUT.parent / "shared")).absolute() / relative
    if not path.exists():
        unavailable(f"{path} is absent; set PODTRAIN_SHARED to the folder that holds {relative}")
    return path
