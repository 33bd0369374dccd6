"""The first process of a pod that predicts. An eviction costs the parts that were under way."""

import json
import os
from typing import Any

from train_entry import pod_contract as contract
from train_entry.commands.arrival import Arrival, await_store
from train_entry.commands.pod import check_version
from train_entry.commands.prediction.node import predict_share, waiting_workers
from train_entry.commands.prediction.work import Work
from train_entry.commands.requests import serve_request
from train_entry.config.reading import read_document
from train_entry.console import log
from train_entry.errors import InputError
from train_entry.loading import build_experiment
from train_entry.storage import retry_policy
from train_entry.supervision.limits import pod_start
from train_entry.supervision.packages import install_packages
from train_entry.supervision.reporting.exporter import Exporter
from train_entry.supervision.topology import Topology


def _serve(_: dict[str, Any]) -> None:
    check_version()
    born = pod_start()
    retry_policy.ride_out_outages()
    values = json.loads(os.environ[contract.EXPERIMENT_VARIABLE])
    work = Work.model_validate_json(os.environ[contract.PREDICTION_VARIABLE])
    outline, topology = build_experiment(*read_document(values), imports=False), Topology.from_environment(os.environ)
    # It has no series to give, but the pod's port must answer Prometheus.
    exporter = Exporter.of_pod(outline, os.environ)
    work = work.replace(endpoint=outline.storage.endpoint_url)
    await_store(work.parts.folder, Arrival.from_environment(outline.cluster_config, os.environ, born), exporter)
    parts, plan = work.parts, work.parts.plan()
    if plan is None and parts.output.exists():
        if topology.node == 0:
            parts.remove()
        log.info("The prediction had finished already.")
        return
    if plan != work.plan:
        raise InputError(f"{parts.folder} was removed, or taken for another prediction. Run `podtrain predict` again.")
    if outline.cluster_config.pip:
        install_packages(outline.cluster_config.pip, parts.folder / "pip")
    with waiting_workers(topology.procs) as workers:
        predict_share(work, values, topology, workers, is_pod=True)


if __name__ == "__main__":
    serve_request(_serve)
