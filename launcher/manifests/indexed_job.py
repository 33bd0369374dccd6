"""`kind: job`: an Indexed Job and a headless Service, which need no operator."""

from launcher.manifests.names import CONTAINER
from launcher.manifests.pod import RENDEZVOUS_PORT, field_variable, pod_template, variable
from launcher.manifests.resources import JOB, SERVICE, Manifest
from train_entry.config.experiment import Experiment

_INDEX = "batch.kubernetes.io/job-completion-index"
# Only for failures that the supervisor never sees, such as a command that cannot start.
_UNEXPLAINED_FAILURES_PER_NODE = 10


def build(experiment: Experiment, metadata: Manifest) -> list[Manifest]:
    cluster, name = experiment.placement, metadata["name"]
    topology = [
        variable("PET_NNODES", cluster.nodes),
        field_variable("PET_NODE_RANK", f"metadata.annotations['{_INDEX}']"),
        variable("PET_NPROC_PER_NODE", cluster.procs),
        variable("PET_MASTER_ADDR", f"{name}-0.{name}"),
        variable("PET_MASTER_PORT", RENDEZVOUS_PORT),
    ]
    template = pod_template(experiment, env=topology)
    template["spec"]["subdomain"] = name
    job = {
        "completionMode": "Indexed",
        "completions": cluster.nodes,
        "parallelism": cluster.nodes,
        "backoffLimit": _UNEXPLAINED_FAILURES_PER_NODE * cluster.nodes,
        # A replacement must not start while the evicted pod is still storing its checkpoint.
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {
            "rules": [
                _on_exit("FailJob", [1, 2]),
                _on_exit("Ignore", [137, 143]),
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            ]
        },
        "template": template,
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": name},
        "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
    }
    return [JOB.manifest(metadata, job), SERVICE.manifest(dict(metadata), service)]


def node_of(pod: Manifest) -> int:
    return int(pod["metadata"]["annotations"][_INDEX])


def _on_exit(action: str, codes: list[int]) -> Manifest:
    return {"action": action, "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": codes}}
