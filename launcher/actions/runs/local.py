"""`run` trains an experiment on this machine."""

import contextlib
import importlib.util
from dataclasses import replace

from launcher.actions.runs.gpus import training_processes
from launcher.actions.runs.locating import Locator
from train_entry.config.experiment import Experiment
from train_entry.console import log, quietly
from train_entry.errors import missing_extra
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.admission import admit, check_process_count, stored_micro_batches
from train_entry.runs.starting.pinning import with_stored_settings
from train_entry.runs.starting.restarts import cancel_restart, check_restart_flags, restarting
from train_entry.supervision.reporting.exporter import Exporter
from train_entry.supervision.supervisor import Supervisor
from train_entry.supervision.topology import Topology
from train_entry.supervision.torchrun import Torchrun
from train_entry.tasks.registry import spec_of
from train_entry.tasks.splits import training_splits


def run_here(
    experiment: Experiment,
    procs: int | None,
    overwrite: bool = False,
    from_step: int | None = None,
    force: bool = False,
) -> Outcome:
    """Trains with `procs` processes, by default one for each GPU.

    `overwrite` and `from_step` remove nothing until the first step is done.
    """
    check_restart_flags(overwrite, from_step)
    procs = procs or training_processes(experiment, overwrite)
    check_process_count(experiment, procs)
    if experiment.logging.wandb and not importlib.util.find_spec("wandb"):
        raise missing_extra("logging.wandb", "wandb")
    owner, guard, topology = Owner.this_process(), Locator({}).guard(force), Topology(procs)
    folder = RunFolder(experiment.output)
    with contextlib.closing(Torchrun(topology, experiment)) as torchrun:
        guard.check_run(folder)
        admission = admit(experiment, owner, overwrite)
        if not (overwrite or admission.finished):
            check_process_count(experiment, procs, stored_micro_batches(experiment))
        if admission.finished and from_step is None:
            cancel_restart(folder)
            folder.models.repair(folder.models.current())
            log.info("%s is already finished. To train it again, add --overwrite.", experiment.output)
            return Outcome(ending="succeeded", exit_code=0)
        if from_step is not None:
            folder.kept_step(from_step)
        record = admission.record
        with quietly():  # the workers find the data's counts in the cache, and give its warnings then
            spec = spec_of(with_stored_settings(experiment, record.revisions, record.build))
            spec.check_data(training_splits(spec))
        port = experiment.logging.prometheus_port
        supervisor = Supervisor(experiment, topology, owner, Exporter(experiment.name, port) if port else None)
        with restarting(folder, owner, overwrite, from_step):
            return supervisor.run(replace(admission, finished=False), torchrun)
