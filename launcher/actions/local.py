"""`run` and `validate` train and check an experiment on this machine."""

import importlib.util
import json
import math
import subprocess
import sys
from dataclasses import replace

from launcher.actions.locating import Locator
from launcher.actions.preflight import apply_restart_flags, check_restart_flags
from train_entry.config.document import dotted
from train_entry.config.experiment import Experiment
from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.errors import InputError, TrainingError, missing_extra
from train_entry.pod_contract import FIRST_RELEASE
from train_entry.runs.admission import admit, check_process_count, stored_micro_batches
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.identity import input_files
from train_entry.runs.outcome import Outcome
from train_entry.runs.pinning import with_pinned_data
from train_entry.supervision.exporter import Exporter
from train_entry.supervision.supervisor import Supervisor
from train_entry.supervision.topology import Topology
from train_entry.supervision.torchrun import Torchrun
from train_entry.tasks.capabilities import check_data
from train_entry.tasks.registry import spec_of
from train_entry.tasks.streaming import training_splits


def run_here(
    experiment: Experiment, procs: int, overwrite: bool = False, from_step: int | None = None, force: bool = False
) -> Outcome:
    """Trains with `procs` processes. Every check comes first, so that a mistake writes and removes nothing."""
    check_restart_flags(overwrite, from_step)
    check_process_count(experiment, procs)
    if experiment.logging.wandb and not importlib.util.find_spec("wandb"):
        raise missing_extra("logging.wandb", "wandb")
    owner, guard, topology = Owner.this_process(), Locator({}).guard(force), Topology(procs)
    with Torchrun(topology, experiment) as torchrun:
        guard.check_run(RunFolder(experiment.output))
        admission = admit(experiment, owner, overwrite)
        if not (overwrite or admission.finished):
            check_process_count(experiment, procs, stored_micro_batches(experiment))
        if admission.finished and from_step is None:
            models = RunFolder(experiment.output).models
            models.repair(models.current())
            log.info("%s is already finished. To train it again, add --overwrite.", experiment.output)
            return Outcome(ending="succeeded", exit_code=0)
        if from_step is not None:
            RunFolder(experiment.output).kept_step(from_step)
        _read_quietly(with_pinned_data(experiment, admission.record.revisions))
        if (overwrite or from_step is not None) and _needs_rehearsal(RunFolder(experiment.output), overwrite):
            _rehearse(experiment)
        port = experiment.logging.prometheus_port
        supervisor = Supervisor(experiment, topology, owner, Exporter(experiment.name, port) if port else None)
        apply_restart_flags(experiment, owner, overwrite, from_step)
        return supervisor.run(replace(admission, finished=False), torchrun)


def check_local_inputs(experiment: Experiment) -> None:
    """Checks that the local inputs exist. With a `cluster.pod`, a missing one may lie on a volume."""
    for named in experiment.inputs():
        if named.path.is_local and not (isinstance(named.path, ModelPath) and named.path.on_hub):
            try:
                input_files(named.path, dotted(named.key))
            except InputError as error:
                if not experiment.cluster_config.pod:
                    raise
                log.warning("%s Pods must find it on a volume.", error)


def speed_by_size(experiment: Experiment) -> dict[int, float]:
    """Returns an elastic job's share of its full speed at each number of nodes, from its busiest process's load."""
    from train_entry.data.plan import default_micro_batches  # which imports numpy

    cluster = experiment.cluster_config
    if not cluster.is_elastic:
        return {}
    count = experiment.train.micro_batches or default_micro_batches(experiment, cluster.world_size)
    loads = {
        nodes: math.ceil(count / (nodes * cluster.procs)) for nodes in range(cluster.fewest_nodes, cluster.nodes + 1)
    }
    return {nodes: loads[cluster.nodes] / load for nodes, load in loads.items()}


def _needs_rehearsal(folder: RunFolder, overwrite: bool) -> bool:
    """A rehearsal is a new run, so it may refuse what a run of the first release is still allowed to resume with."""
    if not folder.has_results():
        return False
    record = folder.record()
    return overwrite or record is None or record.first_version != FIRST_RELEASE


def _rehearse(experiment: Experiment) -> None:
    """Builds the model in another process, so that results are removed only for an experiment that can start."""
    command = [sys.executable, "-P", "-m", "train_entry.commands.rehearsal", json.dumps(experiment.to_dict())]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("error: ")[2] or "building the model failed."
        error_type = InputError if done.returncode == InputError.exit_code else TrainingError
        raise error_type(f"{cause} Nothing was removed.")


def _read_quietly(experiment: Experiment) -> None:
    """Checks the data with the log off. The workers find its counts in the cache, and give its warnings then."""
    log.disabled = True
    try:
        spec = spec_of(experiment)
        check_data(spec, training_splits(spec))
    finally:
        log.disabled = False
