"""`kind: pytorchjob`, for the Kubeflow training operator, which adds the `PET_*` variables and the Services."""

from launcher.manifests.pod import pod_template
from launcher.manifests.queues import volcano_queue
from launcher.manifests.resources import PYTORCHJOB, Manifest
from train_entry.config.experiment import Experiment


def build(experiment: Experiment, metadata: Manifest) -> list[Manifest]:
    cluster = experiment.cluster_config
    spec: Manifest = {
        # The default, auto, starts a process for each CPU of the node.
        "nprocPerNode": str(cluster.procs),
        # The job ends with its Master, and by default the Workers would keep their GPUs.
        "runPolicy": {"cleanPodPolicy": "Running"},
        "pytorchReplicaSpecs": {
            role: _replicas(experiment, count)
            for role, count in (("Master", 1), ("Worker", cluster.nodes - 1))
            if count
        },
    }
    if queue := volcano_queue(cluster):
        spec["runPolicy"]["schedulingPolicy"] = {"queue": queue, "minAvailable": cluster.nodes}
    return [PYTORCHJOB.manifest(metadata, spec)]


def size(job: Manifest) -> int:
    return sum(role.get("replicas", 1) for role in job["spec"]["pytorchReplicaSpecs"].values())


def node_of(pod: Manifest) -> int:
    labels = pod["metadata"]["labels"]
    is_worker: bool = labels["training.kubeflow.org/replica-type"] == "worker"
    return int(labels["training.kubeflow.org/replica-index"]) + is_worker


def _replicas(experiment: Experiment, count: int) -> Manifest:
    template = pod_template(experiment, port_name="pytorchjob-port")
    # The operator derives the pod's policy from the replica's, and warns of a template that has its own.
    template["spec"].pop("restartPolicy", None)
    # ExitCode replaces a pod that exits with 128 or more, and fails the job on any lower code.
    return {"replicas": count, "restartPolicy": "ExitCode", "template": template}
