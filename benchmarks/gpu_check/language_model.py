"""A Llama's packed pass with its chunked loss, beside the stock model on a padded batch, in bf16."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu_check.device import announce_device
from train_entry.models.adaptations import UNADAPTED
from train_entry.models.flash_attention import has_flash_kernel
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.text.tokens import Tokens, concat_ranges

_SIZES = {
    "cuda": {"hidden_size": 1024, "num_hidden_layers": 8, "vocab_size": 128_256, "examples": 32, "longest": 1024},
    "cpu": {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 200, "examples": 4, "longest": 32},
}
_PASSES = 3


class Operations(TorchDispatchMode):
    """Counts torch's operations by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.counts[function.overloadpacket.__name__] += 1
        return function(*arguments, **keywords or {})


def measured(name: str, model: Any, loss_of: Callable[[], Tensor], tokens: int) -> tuple[float, Tensor, int]:
    """Prints the speed of a forward and backward pass. Returns its loss, its gradient and its peak bytes on a GPU."""
    device, seconds = model.device, []
    for _ in range(_PASSES):
        model.zero_grad()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of()
        loss.backward()
        value = loss.item()  # which waits for the device
        seconds.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
    print(f"{name}: {tokens / min(seconds):,.0f} real tokens/s" + (f", peak {peak / 1e9:.1f} GB." if peak else "."))
    return value, torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu(), peak


def main() -> None:
    device = announce_device()
    sizes = dict(_SIZES[device])
    examples, longest, width = sizes.pop("examples"), sizes.pop("longest"), sizes["hidden_size"]
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128, "intermediate_size": 4 * width}
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).train()
    lengths = np.random.default_rng(0).integers(longest // 8, longest, examples)
    tokens = Tokens(torch.randint(sizes["vocab_size"], (lengths.sum(),), device=device), lengths)
    is_target = concat_ranges(np.zeros_like(lengths), lengths) >= np.repeat(lengths // 3, lengths)

    def padded(values: Tensor, padding: int) -> Tensor:
        return pad_sequence(list(values.split(lengths.tolist())), True, padding)

    labels = tokens.ids.where(torch.from_numpy(is_target).to(device), -100)
    inputs = {"attention_mask": padded(torch.ones_like(labels), 0), "labels": padded(labels, -100), "use_cache": False}

    def ours() -> Tensor:
        return -token_logprobs(model, tokens, is_target, UNADAPTED, weights=1.0).total / is_target.sum()

    loss, gradient, peak = measured("podtrain", model, ours, len(labels))
    stock_loss, stock_gradient, stock_peak = measured(
        "The stock model", model, lambda: model(padded(tokens.ids, 0), **inputs).loss, len(labels)
    )
    difference = float((gradient - stock_gradient).norm() / stock_gradient.norm())
    print(f"The losses are {loss:.4f} and {stock_loss:.4f}, and the gradients differ by {difference:.1%}.")
    assert abs(loss / stock_loss - 1) < 0.01 and difference < 0.1
    if device == "cpu":
        return
    assert peak < stock_peak - 4 * sizes["vocab_size"] * len(labels), "the whole logits seem to exist"
    with Operations() as operations, torch.autocast(device, torch.bfloat16):
        ours()
    calls = operations.counts["_flash_attention_forward"]
    print(f"The variable-length kernel ran {calls} times.")
    has_kernel = has_flash_kernel(*torch.empty(3, 2, 1, 64, device=device, dtype=torch.bfloat16))
    assert calls == (sizes["num_hidden_layers"] if has_kernel else 0)


if __name__ == "__main__":
    main()
