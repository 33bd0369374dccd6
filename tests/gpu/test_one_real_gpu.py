"""What one real GPU can show, and `podtrain selftest` does not."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.processes import on_ranks
from train_entry.distributed import process_group
from train_entry.distributed.devices import has_bf16
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost
from train_entry.models.adaptations import UNADAPTED
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.text.tokens import Tokens, concat_ranges

pytestmark = pytest.mark.gpu

LLAMA = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 128_256}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 4}
LENGTHS = np.random.default_rng(0).integers(128, 1024, 8)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*arguments, **keywords or {})


def loss_gradient_and_peak(model, loss_of):
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of()
    loss.backward()
    peak = torch.cuda.max_memory_allocated()
    return loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu(), peak


def test_a_packed_llama_takes_the_variable_length_kernel_in_every_layer_and_never_has_whole_logits():
    if not has_bf16(torch.device("cuda")):
        pytest.skip("this GPU has no FlashAttention")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).cuda().train()
    tokens = Tokens(torch.randint(LLAMA["vocab_size"], (LENGTHS.sum(),)).cuda(), LENGTHS)
    is_target = concat_ranges(np.zeros_like(LENGTHS), LENGTHS) >= np.repeat(LENGTHS // 3, LENGTHS)
    labels = tokens.ids.where(torch.from_numpy(is_target).cuda(), -100)

    def padded(values, padding):
        return pad_sequence(list(values.split(LENGTHS.tolist())), True, padding)

    def ours():
        return -token_logprobs(model, tokens, is_target, UNADAPTED, weights=1.0).total / is_target.sum()

    def stock():
        mask = padded(torch.ones_like(labels), 0)
        return model(padded(tokens.ids, 0), mask, labels=padded(labels, -100), use_cache=False).loss

    loss, gradient, peak = loss_gradient_and_peak(model, ours)
    stock_loss, stock_gradient, stock_peak = loss_gradient_and_peak(model, stock)
    assert loss == pytest.approx(stock_loss, rel=0.01)
    assert (gradient - stock_gradient).norm() < 0.1 * stock_gradient.norm()
    assert peak < stock_peak - 4 * LLAMA["vocab_size"] * len(labels)
    with Operations() as operations, torch.autocast("cuda", torch.bfloat16):
        ours()
    assert operations.counts["_flash_attention_forward"] == LLAMA["num_hidden_layers"]


def regroup_alone():
    device, store = torch.device("cuda", 0), process_group.host_store()
    for number in range(1, 4):
        ranks = process_group.connect(store.port, number, Ranks(), device, 30, lambda: False)
        assert "nccl" in dist.get_backend()
        values = torch.randn(1 << 20, device=device)
        received = torch.zeros_like(values)
        dist.all_to_all_single(received, values, [len(values)], [len(values)])
        assert torch.equal(received, values)

        ranks.world_size = 2  # so that it makes the calls which it skips when it is alone
        ranks.all_reduce(received)
        assert torch.equal(received, values)
        pending = ranks.start_all_reduce(values)
        ranks.world_size = 1
        ranks.abort()
        with pytest.raises(PeerLost):
            pending.wait()
        process_group.disconnect(ranks)
    return torch.ones(8, device=device).sum().item()


def test_a_non_blocking_communicator_of_one_process_is_made_aborted_and_made_again(monkeypatch):
    """NCCL refuses two processes on one GPU, so no data travels here, and no peer dies."""
    for name in ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_RETHROW_CUDA_ERRORS"):  # as a worker has them
        monkeypatch.setenv(name, "0")
    assert on_ranks(1, regroup_alone) == [8]
