"""Builds `kind: pytorchjob`, for the Kubeflow training operator, which adds the `PET_*` variables and Services."""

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


def node_count(job: Manifest) -> int:
    return sum(role.get("replicas", 1) for role in job["spec"]["pytorchReplicaSpecs"].values())


def find_pod_template(objects: list[Manifest]) -> Manifest | None:
    job = PYTORCHJOB.first_in(objects)
    return job["spec"]["pytorchReplicaSpecs"]["Master"]["template"] if job else None


def node_rank(pod: Manifest) -> int:
    labels = pod["metadata"]["labels"]
    index = int(labels["training.kubeflow.org/replica-index"])
    return index + 1 if labels["training.kubeflow.org/replica-type"] == "worker" else index


def _replicas(experiment: Experiment, count: int) -> Manifest:
    template = pod_template(experiment, port_name="pytorchjob-port")
    # The operator derives the pod's policy from the replica's, and warns of a template that has its own.
    template["spec"].pop("restartPolicy", None)
    # ExitCode replaces a pod that exits with 128 or more, and fails the job on any lower code.
    return {"replicas": count, "restartPolicy": "ExitCode", "template": template}
