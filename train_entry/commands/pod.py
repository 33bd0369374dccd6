"""The first process of a pod."""

import contextlib
import json
import os
from pathlib import Path

from train_entry import pod_contract as contract
from train_entry.console import log, log_to_stderr, treat_stdout_as_log
from train_entry.errors import InputError, PodtrainError
from train_entry.loading import load_experiment
from train_entry.redaction import without_secrets
from train_entry.runs.attempts import Owner
from train_entry.runs.status import JobReference
from train_entry.storage import retry_policy
from train_entry.supervision.pod_supervisor import PodSupervisor
from train_entry.supervision.supervisor import Supervisor
from train_entry.supervision.topology import Topology


def main() -> int:
    """Supervises the experiment in the environment, and returns the exit code of the pod."""
    log_to_stderr()
    treat_stdout_as_log()
    try:
        code, reason = _supervise()
    except PodtrainError as error:
        code, reason = error.exit_code, str(error)
    if code in (1, 2):
        log.error("%s", reason)
    elif reason:
        log.info("%s.", reason[0].upper() + reason[1:].rstrip("."))
    with contextlib.suppress(OSError):
        if reason and Path(contract.TERMINATION_LOG).exists():
            Path(contract.TERMINATION_LOG).write_bytes(without_secrets(reason).encode(errors="replace")[:4000])
    return code


def _supervise() -> tuple[int, str | None]:
    """Runs the supervisor to its end, and returns the exit code and the reason."""
    if contract.EXPERIMENT_VARIABLE not in os.environ:
        raise InputError(f"{contract.EXPERIMENT_VARIABLE} is not set. To train on this machine, use `podtrain run`.")
    retry_policy.ride_out_outages()
    try:
        experiment = load_experiment(json.loads(os.environ[contract.EXPERIMENT_VARIABLE]))
    except (InputError, ValueError) as error:
        version = os.environ.get(contract.VERSION_VARIABLE, "of an unknown version")
        if version == contract.VERSION:
            raise InputError(f"This pod cannot read the experiment that the launcher rendered. {error}") from None
        raise InputError(
            f"This image's podtrain {contract.VERSION} cannot read the experiment that podtrain {version} rendered. "
            f"Use an image and a launcher of the same version. {error}"
        ) from None
    job = JobReference(
        kind=os.environ.get(contract.JOB_KIND_VARIABLE, experiment.cluster_config.kind),
        namespace=os.environ.get(contract.NAMESPACE_VARIABLE, ""),
        name=os.environ.get(contract.JOB_NAME_VARIABLE, experiment.name),
    )
    port = experiment.logging.prometheus_port or contract.METRICS_PORT
    topology = Topology.from_environment(os.environ)
    supervisor = PodSupervisor if topology.nodes > 1 else Supervisor
    outcome = supervisor(experiment, topology, Owner.this_process(job), port).run()
    return outcome.exit_code, outcome.reason
