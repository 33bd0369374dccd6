"""Chooses a run's precision at its first start, and holds every later process to it."""

import torch

from train_entry.config.experiment import Experiment
from train_entry.config.loop import Precision
from train_entry.console import log
from train_entry.context import Context
from train_entry.distributed.devices import has_bf16
from train_entry.distributed.ranks import Ranks
from train_entry.errors import listed
from train_entry.runs.folder import RunFolder


def agree_on_precision(experiment: Experiment, ranks: Ranks, context: Context, has_agreed: bool = False) -> Precision:
    """Returns the run's precision, and stores it if the run has none yet. This is a collective.

    `context` has what this process would take. With `has_agreed`, it has trained in that with an earlier group, whose
    state may be in no checkpoint yet. Otherwise bf16 is chosen only if it suits the devices of all ranks.
    """
    offers = ranks.all_gather_values((context.precision, has_agreed, _slow_device(experiment, context.device)))
    wanted = {precision for precision, is_binding, _ in offers if is_binding} or {offer[0] for offer in offers}
    proposal = wanted.pop() if len(wanted) == 1 else "fp32"
    folder = RunFolder(experiment.output)
    agreed: Precision = ranks.run_on_main(lambda: folder.first_precision(proposal, context.build.trains_on_cpu))
    if agreed == "bf16" and (slow := sorted({device for _, _, device in offers if device})):
        log.warning(
            "This run trains in bf16, %s. That may be very slow on %s. For fp32, go on with "
            "`podtrain fork --weights-only --set train.precision=fp32`, or start again with --overwrite.",
            "which its first start chose" if experiment.train.precision == "auto" else "as train.precision says",
            listed(slow),
        )
    return agreed


def _slow_device(experiment: Experiment, device: torch.device) -> str | None:
    """Names a GPU that only emulates bf16, or a CPU, unless the experiment itself asks for a precision there."""
    if device.type == "cpu":
        return "a CPU" if experiment.train.precision == "auto" else None
    return None if has_bf16(device) else f"the {torch.cuda.get_device_name(device)}"
