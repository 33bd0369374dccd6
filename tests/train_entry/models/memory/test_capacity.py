"""The memory of a host, under files that stand in for the kernel's cgroups."""

import psutil
import pytest
import torch

from train_entry.models.memory import capacity


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 4096}, 4096),
        ("0::/job/step", {"job/memory.max": 2048, "job/step/memory.max": "max"}, 2048),
        ("5:cpu:/a\n4:memory:/pod/box", {"memory/memory.limit_in_bytes": 1024}, 1024),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63}, None),
    ],
)
def test_the_lowest_limit_above_the_process_counts(tmp_path, monkeypatch, membership, files, expected):
    for name, content in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    monkeypatch.setattr(capacity, "_MEMBERSHIP", tmp_path / "self")
    assert capacity.total_memory(torch.device("cpu")) == (expected or psutil.virtual_memory().total)
