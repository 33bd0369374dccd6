"""The host waits for a GPU only after a step's last micro-batch.

torch's meta device stands in for the GPU. It takes the same branches, and holds no values, so each call that needs one
shows. A wait inside a CUDA kernel's own host code does not, which the test on a real GPU is for.
"""

import collections
import contextlib
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.training import encoded
from train_entry import Trainer, load_experiment
from train_entry.context import Context
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.strategy import Replicated
from train_entry.models.language import attention as language_attention
from train_entry.models.language import sizes
from train_entry.models.packed_bert import attention
from train_entry.training.train_module import TrainModule

aten = torch.ops.aten
META = torch.device("meta")
SHAPED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten._coalesce, aten.equal}
TASKS = ["classification", "regression", "multi_label", "tagging", "distillation", "masked_lm", "probe"]
TASKS += ["causal_lm", "causal_lm_with_lora", "seq2seq", "seq2seq_with_lora", "classification_with_lora"]
IN_CI = ("classification", "tagging", "masked_lm", "probe", "causal_lm_with_lora", "seq2seq")


class Waits(TorchDispatchMode):
    """Counts the calls for which a GPU's host would wait. Those that read values get ones."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operation.overloadpacket
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if kind is aten._to_copy and args[0].is_meta and kwargs.get("device", META) != META:
            self.counts["copy to the host"] += 1
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        if kind is aten._to_copy and args[0].is_cpu and kwargs.get("device") == META and not kwargs.get("non_blocking"):
            self.counts["blocking copy to the device"] += 1
        if any(tensor.is_meta for tensor in tensors):
            if kind is aten._local_scalar_dense:
                self.counts["item"] += 1
                return 1
            indices = [each for each in args[1] if each is not None] if kind in (aten.index, aten.index_put_) else []
            lacks_size = operation is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
            if kind in SHAPED_BY_VALUES or lacks_size or any(i.dtype == torch.bool or i.is_cpu for i in indices):
                raise AssertionError(f"The host would wait in {operation}.")
        return operation(*args, **kwargs)


@pytest.fixture(params=[False, True], ids=["grouped", "variable length"])
def on_meta(request, monkeypatch):
    """Gives the meta device the sizes of a GPU, with and without FlashAttention."""
    monkeypatch.setitem(attention.MAX_PADDING, "meta", attention.MAX_PADDING["cuda"])
    monkeypatch.setitem(sizes._CHUNK_LOGITS, "meta", sizes._CHUNK_LOGITS["cuda"])
    for module in (attention, language_attention):
        monkeypatch.setattr(module, "has_flash_kernel", lambda query, *others: request.param and query.is_meta)
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **options: contextlib.nullcontext())  # it has none


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=() if task in IN_CI else pytest.mark.long) for task in TASKS]
)
def test_a_step_of_four_micro_batches_reads_only_its_losses_and_its_norm(make, on_meta, task):
    values = make(task)
    values["optimizer"] = {"type": "rmsprop", "lr": 0.01}  # the fused ones refuse the meta device
    with Trainer(load_experiment(values, {"train.micro_batches": 4})) as trainer:
        trainer._loop.train_step()  # what is done once in a run does not count
        batch, data = trainer._loop.loader.load(1), encoded(trainer, "train")
    trainer.model.zero_grad()
    model = trainer.model.to(META)
    strategy = Replicated(ModelState(model))
    module = TrainModule(trainer.task, data, Context(device=META), strategy)
    module.track_gradients(4)
    for step in (0, 1):
        with Waits() as waits:
            batch = module.prepare(batch, step)
            module.train_step(batch, batch.counts, step, 0.5, 0.01)
    assert len(batch.micro_batches) == 4
    assert waits.counts == {"copy to the host": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_a_real_gpu_is_waited_for_no_more_often_with_more_micro_batches(make, tmp_path, task):
    values, counts = make(task), []
    for count in (1, 4):
        keys = {"train.micro_batches": count, "train.device": "cuda", "output": tmp_path / str(count)}
        with Trainer(load_experiment(values, keys)) as trainer, warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            trainer._loop.train_step()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer._loop.train_step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            counts.append(sum("called a synchronizing" in str(each.message) for each in seen))
    assert counts[0] == counts[1] > 0
