"""A user's own task and optimizer, with the rates, counts and tensors that the built-in ones never have."""

import math

import pytest
import torch
from safetensors.torch import load, load_file

from tests.support.processes import on_ranks
from tests.support.training import StopAt, folder_of, history
from train_entry import InputError, PodtrainError, Splits, Task, Trainer

RARE_TYPES = [torch.complex64, torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]


class Line(Task):
    """Fits w * 1 + b = 1 from zero, so each of the two has the first gradient -2. Every example weighs `weight`."""

    def __init__(self, weight=1.0, **tensors):
        self.weight, self.tensors = weight, tensors

    def splits(self):
        pairs = [(torch.ones(1), torch.ones(1))] * 8
        return Splits(train=pairs, val=pairs[:3])

    def build_model(self):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(model.weight)
        torch.nn.init.zeros_(model.bias)
        for name, tensor in self.tensors.items():
            (model.register_parameter if tensor.requires_grad else model.register_buffer)(name, tensor)
        return model

    def counts(self, batch):
        return {"loss": self.weight * len(batch[1])}

    def forward(self, model, batch):
        return model(batch[0])

    def losses(self, output, batch):
        return {"loss": self.weight * (output - batch[1]).square().sum()}


class SlowBias(torch.optim.SGD):
    def __init__(self, groups, lr):
        groups[1]["lr"] = lr / 100
        super().__init__(groups, lr=lr)


def keys(folder, optimizer="sgd", **train):
    train = {"max_steps": 1, "batch_size": 4} | train
    return {"name": "line", "output": str(folder), "train": train, "optimizer": {"type": optimizer, "lr": 0.1}}


def stop(values, task, step):
    with pytest.raises(PodtrainError, match="stopped on request"):
        Trainer(values, task, [StopAt(step)]).fit()


def test_the_schedule_scales_each_groups_own_rate_also_after_a_resume(tmp_path):
    values = keys(tmp_path, f"{__name__}:SlowBias", max_steps=4) | {"schedule": {"type": "linear"}}
    stop(values, Line(), 2)
    (trainer := Trainer(values, Line())).fit()

    model = Line().build_model()
    optimizer = SlowBias([{"params": [model.weight]}, {"params": [model.bias]}], lr=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 4)
    for _ in range(4):
        optimizer.zero_grad()
        (model(torch.ones(1)) - 1).square().sum().backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_a_checkpoint_with_one_rate_for_all_groups_goes_on_with_it(tmp_path, monkeypatch):
    """Its groups are those that release 0.2.0 stored."""
    values = keys(tmp_path, f"{__name__}:SlowBias", max_steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(SlowBias, "__init__", torch.optim.SGD.__init__)
        patch.setattr("train_entry.optim.optimizers.section_arguments", lambda config: {})
        stop(values, Line(), 1)
    (trainer := Trainer(values, Line())).fit()
    assert trainer.model.bias.item() == trainer.model.weight.item() == pytest.approx(0.2 + 0.12)


@pytest.mark.parametrize(("weight", "micro_batches"), [(0.4, 1), (0.4, 2), (torch.tensor(0.7), 4)])
def test_a_count_may_be_a_fraction(tmp_path, weight, micro_batches):
    trainer = Trainer(keys(tmp_path, micro_batches=micro_batches), Line(weight))
    result = trainer.fit()
    assert (result.train_loss, trainer.model.weight.item()) == pytest.approx((1, 0.2))
    assert result.val_loss == pytest.approx((1 - 0.4) ** 2)


@pytest.mark.parametrize("weight", [-1, math.nan])
def test_a_count_that_nothing_can_be_divided_by_is_refused(tmp_path, weight):
    with pytest.raises(InputError, match=r"counts\(\) gives .* for 'loss'"):
        Trainer(keys(tmp_path), Line(weight)).fit()


def test_a_term_with_a_loss_and_no_count_is_refused(tmp_path):
    class Uncounted(Line):
        def loss_weights(self, done):
            return {"loss": 1, "size": 1}

        def losses(self, output, batch):
            return super().losses(output, batch) | {"size": (output + 1).sum()}

    with pytest.raises(InputError, match=r"the term 'size', and its counts\(\) does not"):
        Trainer(keys(tmp_path), Uncounted()).fit()


def rare_tensors(start):
    return {f"rare{index}": torch.arange(start, start + 3).to(dtype) for index, dtype in enumerate(RARE_TYPES)}


def are_the_first_rare_tensors(tensors, prefix=""):
    return all(
        tensors[prefix + name].dtype == wanted.dtype and tensors[prefix + name].tolist() == wanted.tolist()
        for name, wanted in rare_tensors(1).items()
    )


def test_tensors_of_rare_types_are_stored_and_restored(tmp_path):
    stop(keys(tmp_path, max_steps=2), Line(**rare_tensors(1)), 1)
    checkpoints = folder_of(tmp_path).checkpoints
    assert are_the_first_rare_tensors(load(checkpoints.tensor_files(checkpoints.newest_whole())[0].read()), "model/")
    Trainer(keys(tmp_path, max_steps=2), Line(**rare_tensors(4))).fit()
    assert are_the_first_rare_tensors(load_file(tmp_path / "model/model.safetensors"))


def _train_with_rare_tensors(folder):
    trainer = Trainer(keys(folder, max_steps=2, micro_batches=4, exact=True), Line(0.1, **rare_tensors(1)))
    trainer.fit()
    return are_the_first_rare_tensors(trainer.model.state_dict())


def test_rare_types_and_fractional_counts_give_the_same_bits_on_two_ranks(tmp_path):
    assert on_ranks(2, _train_with_rare_tensors, tmp_path / "two") == [True, True]
    _train_with_rare_tensors(tmp_path / "one")
    assert history(tmp_path / "two") == history(tmp_path / "one")


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [
        (torch.ones(2, dtype=torch.complex128), "odd is of type torch.complex128, which a checkpoint cannot hold"),
        (torch.eye(2).to_sparse(), "odd is a sparse tensor"),
        (torch.nn.Parameter(torch.ones(2, dtype=torch.complex64)), "odd is of type torch.complex64.*view_as_complex"),
    ],
)
def test_a_tensor_that_cannot_be_stored_or_trained_is_refused_at_the_start(tmp_path, tensor, problem):
    with pytest.raises(InputError, match=problem):
        Trainer(keys(tmp_path), Line(odd=tensor))


def test_read_is_called_as_the_docs_give_it(tmp_path):
    calls = []

    class Reads(Line):
        splits = Task.splits

        def read(self, path, labelled):
            calls.append((path.name, labelled))
            return [(torch.ones(1), torch.ones(1))] * 4

    for name in "ab":
        (tmp_path / name).write_text(name)
    Trainer(
        keys(tmp_path / "run") | {"data": {"train": str(tmp_path / "a"), "val": str(tmp_path / "b")}}, Reads()
    ).fit()
    assert calls == [("a", True), ("b", True)]
