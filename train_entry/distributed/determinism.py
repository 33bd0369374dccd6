"""What `train.exact` needs besides the order of the sums: the same threads, kernels and hardware in every process."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from train_entry.config.loop import Train
from train_entry.console import log
from train_entry.errors import InputError, listed

EPSILON_32 = torch.finfo(torch.float32).eps
_ALIGNMENT = 64
_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_NO_DETERMINISTIC_KERNEL = re.compile(r"(.+) does not have a deterministic implementation")


@contextlib.contextmanager
def compute_settings(train: Train, device: torch.device) -> Iterator[None]:
    """Applies `train.threads` and `train.exact`, chooses the attention kernels, and restores all that afterwards."""
    with contextlib.ExitStack() as restore:
        # On an H100, torch prefers cuDNN's attention, which plans anew for each shape, and few batches share one.
        restore.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        if threads := train.thread_count:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        # On one CPU thread, every kernel adds in a fixed order anyway.
        if train.exact and (device.type == "cuda" or isinstance(train.device, dict) or threads != 1):
            restore.enter_context(_deterministic_kernels())
        yield


@contextlib.contextmanager
def _deterministic_kernels() -> Iterator[None]:
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    strict_mode: Any = torch.utils.deterministic  # mypy does not see this module's properties
    fills, has_workspace = strict_mode.fill_uninitialized_memory, _CUBLAS_WORKSPACE in os.environ
    os.environ.setdefault(_CUBLAS_WORKSPACE, ":4096:8")  # torch reads it at the first matrix product on a GPU
    # This is `use_deterministic_algorithms`, less its slow import of the compiler.
    torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.benchmark = False
    strict_mode.fill_uninitialized_memory = False  # or else each `empty` would cost a kernel
    try:
        yield
    except RuntimeError as error:
        if found := _NO_DETERMINISTIC_KERNEL.match(str(error)):
            raise InputError(
                f"train.exact: the model uses {found[1]}, for which torch has no deterministic kernel here. "
                "Use another operation, or remove the key."
            ) from error
        raise
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark
        strict_mode.fill_uninitialized_memory = fills
        if not has_workspace:
            os.environ.pop(_CUBLAS_WORKSPACE, None)


def reject_max_norm_embeddings(model: nn.Module, key: str = "train.exact") -> None:
    """Refuses an embedding that rescales the rows which it looks up, since each rank would rescale others."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"{key}: {name or 'the model'} has max_norm, which changes its weights in the forward pass. "
                "Normalise its output instead, or remove the key."
            )


def align_weights(model: nn.Module) -> None:
    """Copies memory-mapped weights that are not aligned, since a matrix product's bits depend on the alignment."""
    for weight in model.parameters():
        if weight.data_ptr() % _ALIGNMENT:
            weight.data = weight.data.clone()


def describe_platform(device: torch.device) -> str:
    """Returns the kind of processor and the versions of its libraries, which choose the kernels and so the bits."""
    if device.type == "cuda":
        # The public `version()` raises if the host has put an older cuDNN first, even for a model that never uses it.
        cudnn = torch._C._cudnn.getVersionInt()
        versions = f"torch {torch.__version__}, CUDA {torch.version.cuda} and cuDNN {cudnn}"
        return f"{torch.cuda.get_device_name(device)} with {versions}"
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"^(?:model name|CPU part)\s*: (.+)", cpuinfo.read_text(), re.MULTILINE)
    name = model[1] if model else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}) with torch {torch.__version__}"


def rounding_step(model: nn.Module, device: torch.device) -> float:
    """Returns the epsilon of the coarsest type in which the model now computes: its own, autocast's or TF32."""
    dtypes = {torch.float32, *(weight.dtype for weight in model.parameters() if weight.is_floating_point())}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    # A user's program or image may turn TF32 on, which has as many digits as fp16.
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def warn_of_other_platforms(first: str, of_ranks: Sequence[str]) -> None:
    """Names the ranks whose platform is not `first`, the one on which the run became exact."""
    for other in dict.fromkeys(each for each in of_ranks if each != first):
        ranks = [str(rank) for rank, each in enumerate(of_ranks) if each == other]
        log.warning(
            "train.exact: the run began on %s, and %s on %s. The bits may differ from those of a run on one kind.",
            first,
            f"rank {ranks[0]} runs" if len(ranks) == 1 else f"ranks {listed(ranks)} run",
            other,
        )
