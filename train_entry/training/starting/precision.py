"""Chooses a run's precision at its first start, and holds every later process to it."""

import torch

from train_entry.config.experiment import Experiment
from train_entry.config.loop import Precision
from train_entry.console import log
from train_entry.context import Context
from train_entry.distributed.devices import has_bf16
from train_entry.distributed.ranks import Ranks
from train_entry.runs.folder import RunFolder


def agree_on_precision(experiment: Experiment, ranks: Ranks, context: Context, is_agreed: bool = False) -> Precision:
    """Returns the run's precision, and stores it if the run has none yet. This is a collective.

    `context` has what this process would take. With `is_agreed`, it has trained in that with an earlier group,
    whose state may be in no checkpoint yet. Otherwise bf16 is chosen only if it suits the devices of all ranks.
    """
    offers = ranks.all_gather_values((context.precision, is_agreed))
    wanted = {precision for precision, counts in offers if counts} or {precision for precision, _ in offers}
    proposal = wanted.pop() if len(wanted) == 1 else "fp32"
    folder = RunFolder(experiment.output)
    agreed: Precision = ranks.run_on_main(lambda: folder.first_precision(proposal, context.build.trains_on_cpu))
    return agreed


def warn_if_bf16_is_slow(experiment: Experiment, context: Context) -> None:
    """Warns of bf16 on a GPU that only emulates it, and of bf16 on a CPU unless the experiment asks for that."""
    is_auto, device = experiment.train.precision == "auto", context.device
    if context.precision == "bf16" and not has_bf16(device) and (is_auto or device.type == "cuda"):
        log.warning(
            "This run trains in bf16, %s. That may be very slow on %s. For another precision, go on with "
            "`podtrain fork --weights-only --set train.precision=fp32`, or start again with --overwrite.",
            "which its first start chose" if is_auto else "as train.precision says",
            f"the {torch.cuda.get_device_name(device)}, which only emulates it" if device.type == "cuda" else "a CPU",
        )
