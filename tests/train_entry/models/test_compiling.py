import copy
import functools

import numpy as np
import pytest
import torch

from tests.support.training import fit, history
from train_entry import InputError
from train_entry.models.adaptations import FastPath
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.pipeline import compile_blocks


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", [pytest.param("classification", marks=pytest.mark.long), "own_task"])
def test_a_compiled_run_follows_an_uncompiled_one_without_a_graph_for_each_shape(
    make, tmp_path, monkeypatch, task, device
):
    values = make(task)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, values: values)
    values["model"] |= {"dropout": 0.0} if task == "classification" else {}
    values |= {"optimizer": {"type": "sgd", "lr": 0.05}, "train": values["train"] | {"device": device}}
    expected = fit(values, {"output": tmp_path / "plain"})
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    found = fit(values, {"train.compile": True})
    assert counters["stats"]["unique_graphs"] in (1, 2)  # a size that equals another at first costs one more
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)
    losses = ([row["loss"] for row in history(output)] for output in (values["output"], tmp_path / "plain"))
    np.testing.assert_allclose(*losses, atol=1e-5)


def test_the_repeated_blocks_are_compiled_and_not_the_model_around_them():
    blocks = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])
    model = torch.nn.ModuleDict({"blocks": blocks, "head": torch.nn.Linear(2, 1)})
    compile_blocks(model, torch.device("cpu"))
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == ["blocks.0", "blocks.1"]


def test_blocks_with_kernels_share_one_graph_and_each_computes_with_its_own_weights(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    torch.compiler.reset()
    stock = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()) for _ in range(3))
    blocks, values = copy.deepcopy(stock), torch.randn(5, 2)
    use_kernels(blocks, FastPath())
    compile_blocks(blocks, torch.device("cpu"))
    torch.testing.assert_close([block(values) for block in blocks], [block(values) for block in stock])
    assert len(graphs) == 1


def test_a_missing_compiler_is_named_before_the_first_step(make, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"train\.compile: it needs the compiler no-such-compiler"):
        fit(make(), {"train.compile": True, "train.device": "cpu"})
