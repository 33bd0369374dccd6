from pathlib import Path

import numpy as np
import pytest

from train_entry import InputError
from train_entry.config.reading import read_document, with_defaults, with_overrides


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    (tmp_path / "e.yaml").write_text("a: " + "x" * 100_001)
    with pytest.raises(InputError, match="over the limit of 100,000 bytes"):
        read_document(tmp_path / "e.yaml")


def test_a_callers_values_become_those_that_yaml_has():
    document, base = read_document({"a": (np.int64(1), Path("/b"))}, {"c.d": np.float32(0.5)})
    assert base is None and repr(document.values) == "{'a': [1, '/b'], 'c': {'d': 0.5}}"


def test_only_an_override_with_a_value_displaces_the_keys_that_it_excludes():
    document, _ = read_document({"train": {"epochs": 2, "batch_size": 4}})
    assert with_overrides(document, {"train.max_steps": 5}).values == {"train": {"max_steps": 5, "batch_size": 4}}
    assert with_overrides(document, {"train.max_steps": None}).values == {"train": {"epochs": 2, "batch_size": 4}}


def test_a_default_gives_way_to_a_key_that_excludes_it():
    defaults = {"train": {"epochs": 2, "batch_size": 4}}
    assert with_defaults({"train": {"max_steps": 5}}, defaults) == {"train": {"max_steps": 5, "batch_size": 4}}
    assert with_defaults({}, defaults) == {"train": {"epochs": 2, "batch_size": 4}}
