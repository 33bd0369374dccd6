"""The memory of a host, under files that stand in for the kernel's cgroups."""

import psutil
import pytest
import torch

from train_entry.models.memory import capacity


def lay_out(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    monkeypatch.setattr(capacity, "_MEMBERSHIP", tmp_path / "self")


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
    lay_out(tmp_path, monkeypatch, membership, files)
    assert capacity.total_memory(torch.device("cpu")) == (expected or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a", {"a/memory.max": 9000, "memory.max": 9500, "memory.stat": "anon 5000\nfile 4000\nshmem 500"}),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": 9500, "memory/memory.stat": "shmem 1\ntotal_rss 5000\ntotal_shmem 500"},
        ),
    ],
)
def test_what_a_cgroup_holds_is_not_free_but_for_its_cache_of_files(tmp_path, monkeypatch, membership, files):
    lay_out(tmp_path, monkeypatch, membership, files)
    assert capacity.free_memory(torch.device("cpu")) == 4000
