"""The loss is a global mean, however a batch is cut."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.processes import on_ranks
from tests.support.training import drawn_batches, first_gradients, fit, history, weights_of
from train_entry import Splits, Task, Trainer, load_experiment
from train_entry.distributed.gradients.buffer import GradientBuffer


def plain_loss(model, values, indices):
    with Path(values["data"]["train"]).open() as file:
        rows = list(csv.DictReader(file))
    tokenizer = transformers.AutoTokenizer.from_pretrained(values["model"]["pretrained"])
    inputs = tokenizer([rows[index]["text"] for index in indices], padding=True, return_tensors="pt")
    return model(**inputs, labels=torch.tensor([model.config.label2id[rows[i]["label"]] for i in indices])).loss


def untrained(values, tmp_path):
    """A stock transformers model with the weights that the run starts from."""
    trainer = Trainer(load_experiment(values, {"output": tmp_path / "untrained"}))
    trainer.close()
    trainer.model.save_pretrained(tmp_path / "stock")
    return transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "stock")


def test_gradients_equal_a_plain_loops_for_any_slices_and_processes(make, tmp_path):
    values = make()
    values["model"]["dropout"] = 0.0
    values["train"] = {"batch_size": 7}  # so that one of 8 slices is empty

    def variants(slices, name):
        return [{"train.micro_batches": count, "output": str(tmp_path / f"{name}{count}")} for count in slices]

    with drawn_batches() as batches:
        found = first_gradients(values, variants([1, 2, 8], "one"))
    for rank in on_ranks(2, first_gradients, values, variants([None, 2, 8], "two")):
        found += rank
    model = untrained(values, tmp_path)
    plain_loss(model, values, batches[0]).backward()
    assert len(found) == 9
    for gradients in found:
        for name, parameter in model.named_parameters():
            np.testing.assert_allclose(gradients[name], parameter.grad, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("clipping", [{"clip_norm": 0.3}, {"clip_value": 0.01}])
def test_an_epoch_with_clipping_and_a_short_last_batch_equals_a_plain_loops(make, tmp_path, clipping):
    values = make() | {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}, "schedule": {}}
    values["model"]["dropout"] = 0.0
    values["train"] = {"epochs": 1, "batch_size": 8, "micro_batches": 4} | clipping
    with drawn_batches() as batches:
        weights = fit(values)

    model, losses = untrained(values, tmp_path), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    clip = torch.nn.utils.clip_grad_norm_ if "clip_norm" in clipping else torch.nn.utils.clip_grad_value_
    for indices in batches.values():
        optimizer.zero_grad()
        losses.append(plain_loss(model, values, indices))
        losses[-1].backward()
        clip(model.parameters(), *clipping.values())
        optimizer.step()
    rows = history(values["output"], "train")
    assert [row["examples"] for row in rows] == [8, 8, 6]
    assert [row["loss"] for row in rows] == pytest.approx([loss.item() for loss in losses], abs=1e-5)
    for name, expected in weights_of(model).items():
        np.testing.assert_allclose(weights[name], expected, atol=2e-6, err_msg=name)


class Narrow(Task):
    """Every example has a loss of 1, and gives the weight a gradient of 1."""

    def __init__(self, dtype):
        self.dtype = dtype

    def splits(self):
        return Splits([torch.ones(1, dtype=self.dtype)] * 4096)

    def build_model(self):
        model = torch.nn.Linear(1, 1, bias=False, dtype=self.dtype)
        torch.nn.init.ones_(model.weight)
        return model

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        return model(batch)

    def losses(self, output, batch):
        return {"loss": output.sum()}


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 512), (torch.float16, 4096)])
def test_sums_over_many_micro_batches_are_right_for_16_bit_weights(tmp_path, dtype, count):
    train = {"max_steps": 1, "batch_size": count, "micro_batches": count}
    values = {"name": "a", "output": tmp_path, "train": train, "optimizer": {"type": "sgd", "lr": 0.25}}
    trainer = Trainer(values, Narrow(dtype))
    trainer.fit()
    (row,) = history(tmp_path)
    assert (row["loss"], row["gradient_norm"], trainer.model.weight.item()) == (1, 1, 0.75)


def test_the_norm_of_more_weights_than_cuda_takes_in_one_product():
    """The weights have no memory, and a stand-in for CUDA's `dot` treats every value as 1."""

    class CudaDot(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is not torch.Tensor.dot:
                return function(*arguments, **keywords or {})
            if len(arguments[0]) >= 2**31:
                raise RuntimeError("dot only supports n, incx, incy with the bound [val] <= 2147483647")
            return torch.tensor(float(len(arguments[0])))

    gradients = GradientBuffer([torch.nn.Parameter(torch.empty(2**32, device="meta"))], 1)
    with CudaDot():
        assert gradients.norm() == 2**16


@pytest.mark.gpu
def test_the_norm_of_more_than_two_billion_weights_on_a_gpu():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    count = 2**31 + 2**20
    weight = torch.nn.Parameter(torch.zeros(1, device="cuda").expand(count))
    gradients = GradientBuffer([weight], 1)
    gradients.clear()
    weight.grad[:: 2**10] = 1
    assert gradients.norm() == pytest.approx((count / 2**10) ** 0.5)
