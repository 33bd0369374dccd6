"""A run's check of its own fast path, which compares a loss and its gradient with the stock model's.

The gradients go through the run's strategy, so the check serves a sharded model too. Each is folded into a few sums
at once, so that no second copy of it is needed.
"""

import contextlib
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from train_entry.console import log
from train_entry.context import Context
from train_entry.distributed.determinism import EPSILON_32, describe_platform, rounding_step
from train_entry.distributed.devices import is_device_fault, is_out_of_memory
from train_entry.distributed.sharding.weights import local_piece
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.errors import PodtrainError, first_line
from train_entry.models.adaptations import warn_of_stock_path
from train_entry.pod_contract import VERSION
from train_entry.tasks.base import Task
from train_entry.tasks.capabilities import HasFastPath
from train_entry.training.progress import Progress

_LOSS = "the loss"
_SUMS = 251
"""The sums that a gradient is folded into. A prime, so that each takes values from all rows and columns."""
_SMALL_GRADIENT = 0.01
"""The share of the whole gradient's norm below which a difference is measured against that share."""
_TOLERANCES_32 = 1e-4, 1e-2
_TOLERANCES_16 = 1e-2, 0.15
"""The relative differences in the loss and in a gradient that rounding explains, in so many bits."""
_NOISE_FACTOR = 3
_NOISE_DRAWS = 4
"""A single draw may leave a single number, such as the loss, almost as it was."""


def check_fast_path(task: Task, strategy: ParallelStrategy, progress: Progress, context: Context) -> None:
    """Checks the fast path unless it has passed on every rank's platform, and switches it. This is a collective."""
    switch, platform = task.adaptations.fast_path, f"{describe_platform(context.device)}, podtrain {VERSION}"
    # If a group broke during the check, only some of its ranks have the result.
    states = context.ranks.all_gather_values((platform, progress.fast_path, progress.fast_path_checked_on))
    platforms, checked = {each for each, _, _ in states}, {each for _, _, some in states for each in some}
    switch.is_on = all(is_on for _, is_on, _ in states)
    model = strategy.state.model
    if switch.is_on and platforms - checked and isinstance(task, HasFastPath) and (loss := task.trial_loss(model)):
        trial = _Trial(task, strategy, context, loss)
        with _in_eval_mode(model), _with_nonzero_adapter(task, model):
            fault = trial.find_fault()
        switch.is_on, checked = fault is None, checked | platforms
        if fault:
            warn_of_stock_path(fault)
    progress.fast_path, progress.fast_path_checked_on = switch.is_on, sorted(checked)


@dataclass(frozen=True)
class _Result:
    """One path's loss, which is not finite if it failed on any rank, and this rank's folded gradients."""

    loss: float
    gradients: Tensor
    error: str | None


class _Trial:
    """Computes a loss and its gradient on either path, on every rank."""

    def __init__(self, task: Task, strategy: ParallelStrategy, context: Context, loss: Callable[[], Tensor]) -> None:
        self._adaptations = task.adaptations
        self._strategy = strategy
        self._context = context
        self._loss = loss
        self._model = strategy.state.model
        named = self._model.named_parameters()
        self._trained = {name: local_piece(weight) for name, weight in named if weight.requires_grad}

    def find_fault(self) -> str | None:
        """Says how the fast path differs from the stock one, or returns None if rounding explains that."""
        try:
            own = self._strategy.track_gradients(self._trained.values(), 1, self._context.ranks.world_size)
            return self._compare(lambda is_fast: self._run(own, is_fast))
        finally:
            self._adaptations.fast_path.is_on = True
            self._strategy.close()
            for weight in self._trained.values():
                weight.grad = None

    def _compare(self, run: Callable[[bool], _Result]) -> str | None:
        stock = run(False)
        if not math.isfinite(stock.loss):
            log.warning("The fast path is not checked, since the stock model %s.", stock.error or "gave no finite loss")
            return None
        fast = run(True)
        if not math.isfinite(fast.loss):
            return f"it {fast.error or 'gave no finite loss and gradient'}"
        with self._context.autocast():
            epsilon = rounding_step(self._model, self._context.device)
        for_loss, for_gradient = _TOLERANCES_32 if epsilon == EPSILON_32 else _TOLERANCES_16
        differences = self._differences(fast, stock)
        excess = {
            name: size for name, size in differences.items() if size > (for_loss if name == _LOSS else for_gradient)
        }
        if excess:  # some models magnify rounding, such as a mixture whose router is undecided
            noise = self._rounding_noise(run, stock, epsilon)
            excess = {name: size for name, size in excess.items() if size > _NOISE_FACTOR * noise[name]}
        worst = max(excess, key=excess.__getitem__, default=None)
        return worst and f"{worst} differs by {excess[worst]:.2%}"

    def _rounding_noise(self, run: Callable[[bool], _Result], stock: _Result, epsilon: float) -> dict[str, float]:
        """Returns the largest differences that rounding makes in the stock model. Warns if they would hide a fault."""
        draws = []
        for seed in range(_NOISE_DRAWS):
            with _with_rounding_noise(self._model, epsilon, seed):
                draws.append(self._differences(run(False), stock))
        noise = {name: max(draw[name] for draw in draws) for name in draws[0]}
        if _NOISE_FACTOR * (usual := statistics.median(noise.values())) > 1:
            log.warning(
                "Rounding alone changes this model's gradient by about %.0f%% on a trial input, so the fast path "
                "cannot be checked closely. If it trains badly in 16 bits, start again with train.precision: fp32.",
                100 * usual,
            )
        return noise

    def _run(self, own: Sequence[int], is_fast: bool) -> _Result:
        errors = []

        def forward_backward(number: int) -> None:
            try:
                with self._context.autocast():
                    loss = self._loss()
                self._strategy.add_loss(0, loss)
                if loss.requires_grad:
                    loss.backward()
            except Exception as error:
                if isinstance(error, PodtrainError) or is_out_of_memory(error) or is_device_fault(error):
                    raise
                errors.append(f"failed with {first_line(error)}")
                self._strategy.add_loss(0, torch.tensor(math.nan))

        self._adaptations.fast_path.is_on = is_fast
        # A graph that is compiled without dropout would not serve for training.
        with torch.compiler.set_stance("force_eager") if self._adaptations.is_compiled else contextlib.nullcontext():
            self._strategy.accumulate(own, forward_backward)
        (loss,), norm = self._strategy.finish_backward()
        self._strategy.finalise_gradients(1.0, None)
        gradients = [weight.grad for weight in self._trained.values() if weight.grad is not None]
        folded = [_folded(gradient).to(self._context.device) for gradient in gradients]
        return _Result(loss if math.isfinite(norm) else math.nan, torch.stack(folded).cpu(), next(iter(errors), None))

    def _differences(self, result: _Result, stock: _Result) -> dict[str, float]:
        """Returns the relative differences in the loss, and in the gradient of each kind of weight over all layers."""
        squares = torch.stack([result.gradients - stock.gradients, stock.gradients], 1).double().square().sum(2)
        self._strategy.shards.all_reduce(squares)
        by_kind: dict[str, Tensor] = defaultdict(lambda: squares.new_zeros(2))
        for name, row in zip(self._trained, squares, strict=True):
            by_kind[re.sub(r"\.\d+\.", ".*.", name)] += row
        floor = _SMALL_GRADIENT**2 * float(squares[:, 1].sum()) + 1e-30
        return {_LOSS: abs(result.loss - stock.loss) / (abs(stock.loss) + 1e-6)} | {
            f"the gradient of {kind}": math.sqrt(error / (size + floor)) for kind, (error, size) in by_kind.items()
        }


def _folded(gradient: Tensor) -> Tensor:
    """Returns `_SUMS` sums of the gradient's values. Two gradients' sums differ by about the share that they do."""
    values = gradient.flatten()
    whole_rows = len(values) // _SUMS * _SUMS
    sums = values[:whole_rows].view(-1, _SUMS).sum(0, dtype=torch.float32)
    sums[: len(values) - whole_rows] += values[whole_rows:]
    return sums


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Turns off dropout, whose masks differ between the paths. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


@contextlib.contextmanager
def _with_nonzero_adapter(task: Task, model: nn.Module) -> Iterator[None]:
    """Fills a new adapter's zero matrices for a while. They would hide its term, and half of its gradients."""
    named = model.named_parameters() if task.adaptations.adapter else ()
    pieces = [local_piece(weight).detach() for name, weight in named if "lora_" in name]
    zeros = [piece for piece in pieces if not piece.any()]
    try:
        for piece in zeros:
            piece.copy_(0.01 * _pattern(piece))
        yield
    finally:
        for piece in zeros:
            piece.zero_()


@contextlib.contextmanager
def _with_rounding_noise(model: nn.Module, epsilon: float, seed: int) -> Iterator[None]:
    """Changes the embeddings' outputs by about as much as rounding does, which shows how the model magnifies that."""

    def disturb(module: nn.Module, arguments: object, output: Tensor) -> Tensor:
        return (output * (1 + epsilon * _pattern(output, seed))).to(output.dtype)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            # peft's wrapper for a table in which some rows train never calls that table.
            if isinstance(getattr(module, "original_module", module), nn.Embedding):
                hooks.enter_context(module.register_forward_hook(disturb))
        yield


def _pattern(like: Tensor, seed: int = 0) -> Tensor:
    """Returns normal random numbers in that tensor's shape, and leaves the global generators alone."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like.device)
