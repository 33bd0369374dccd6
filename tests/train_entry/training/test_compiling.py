import numpy as np
import pytest
import torch

from tests.support.training import fit, history
from train_entry import InputError


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", ["classification", "probe"])
def test_a_compiled_run_follows_an_uncompiled_one_with_one_graph(make, tmp_path, task, device):
    values = make(task)
    values["model"]["dropout"] = 0.0
    values |= {"optimizer": {"type": "sgd", "lr": 0.05}, "train": values["train"] | {"device": device}}
    expected = fit(values, {"output": tmp_path / "plain"})
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    found = fit(values, {"train.compile": True})
    assert counters["stats"]["unique_graphs"] == 1
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)
    losses = ([row["loss"] for row in history(output)] for output in (values["output"], tmp_path / "plain"))
    np.testing.assert_allclose(*losses, atol=1e-5)


def test_a_missing_compiler_is_named_before_the_first_step(make, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"train\.compile: it needs the compiler no-such-compiler"):
        fit(make(), {"train.compile": True, "train.device": "cpu"})
