"""A stand-in for Kueue, with the conditions and messages of its release 0.19.2. It is not Kueue.

Like Kueue as shipped, it manages Jobs and TrainJobs, and no PyTorchJob. Each LocalQueue has a quota of CPUs to itself,
and a Workload preempts those of lower priority. It has no ClusterQueues, flavors, cohorts, admission checks,
finalizers or mutating webhook.
"""

from decimal import Decimal

from kubernetes.utils import parse_quantity

from launcher.cluster.client import Kubernetes
from launcher.manifests.resources import JOB, TRAINING_RUNTIME, TRAINJOB, Manifest, Resource
from tests.cluster.harness.stand_ins.controller import Controller, condition, controlled_by, true_condition
from tests.cluster.harness.stand_ins.trainer import job_spec_in

WORKLOAD = Resource("kueue.x-k8s.io/v1beta2", "Workload")
LOCAL_QUEUE = Resource("kueue.x-k8s.io/v1beta2", "LocalQueue")
PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"

_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_JOB_UID_LABEL = "kueue.x-k8s.io/job-uid"
_QUOTA_ANNOTATION = "podtrain.test/cpu-quota"


def create_queue(cluster: Kubernetes, name: str, cpu: str) -> None:
    queue = LOCAL_QUEUE.manifest({"name": name, "annotations": {_QUOTA_ANNOTATION: cpu}}, {"clusterQueue": name})
    cluster.request("POST", cluster.path(LOCAL_QUEUE), queue)


class KueueStandIn(Controller):
    def reconcile(self) -> None:
        workloads = {each["metadata"]["labels"][_JOB_UID_LABEL]: each for each in self.everywhere(WORKLOAD)}
        for resource in (JOB, TRAINJOB):
            for job in self.everywhere(resource):
                if workload := workloads.get(job["metadata"]["uid"]):
                    self._steer(resource, job, workload)
                elif _QUEUE_LABEL in job["metadata"].get("labels", {}):
                    self._create_workload(job)
        for workload in sorted(self.everywhere(WORKLOAD), key=lambda each: -each["spec"]["priority"]):
            if not (true_condition(workload, "QuotaReserved") or true_condition(workload, "Finished")):
                self._schedule(workload)

    def _create_workload(self, job: Manifest) -> None:
        cluster, metadata = self.beside(job), job["metadata"]
        if job["kind"] == JOB.kind:
            pod_set = {"name": "main", "count": job["spec"]["parallelism"], "template": job["spec"]["template"]}
        elif runtime := cluster.get(TRAINING_RUNTIME, job["spec"]["runtimeRef"]["name"]):
            template = job_spec_in(runtime)["template"]
            pod_set = {"name": "node", "count": job["spec"]["trainer"]["numNodes"], "template": template}
        else:
            return
        priority_class = pod_set["template"]["spec"].get("priorityClassName")
        priority = cluster.request("GET", f"{PRIORITY_CLASSES}/{priority_class}")["value"] if priority_class else 0
        own = {
            "name": f"{job['kind'].lower()}-{metadata['name']}-{metadata['uid'][:5]}",
            "labels": {_JOB_UID_LABEL: metadata["uid"]},
            "ownerReferences": controlled_by(job),
        }
        spec = {"queueName": metadata["labels"][_QUEUE_LABEL], "priority": priority, "podSets": [pod_set]}
        cluster.request("POST", cluster.path(WORKLOAD), WORKLOAD.manifest(own, spec))

    def _steer(self, resource: Resource, job: Manifest, workload: Manifest) -> None:
        """Lets a job run just while its Workload is admitted, whoever else has set `suspend`."""
        if ending := true_condition(job, "Complete") or true_condition(job, "Failed"):
            reason = "Failed" if ending["type"] == "Failed" else "Succeeded"
            self.set_conditions(WORKLOAD, workload, condition("Finished", True, reason, ending.get("message", "")))
            return
        evicted = true_condition(workload, "Evicted")
        suspend = bool(evicted or not true_condition(workload, "Admitted"))
        if job["spec"].get("suspend", False) != suspend:
            self.patch(resource, job, {"spec": {"suspend": suspend}})
        elif evicted and true_condition(workload, "QuotaReserved") and not _is_active(job):
            self.set_conditions(
                WORKLOAD,
                workload,
                condition("QuotaReserved", False, "Pending", evicted["message"]),
                condition("Admitted", False, "NoReservation", "The workload has no reservation"),
                condition("Requeued", True, evicted["reason"], evicted["message"]),
            )

    def _schedule(self, workload: Manifest) -> None:
        cluster, name = self.beside(workload), workload["spec"]["queueName"]
        queue = cluster.get(LOCAL_QUEUE, name)
        if queue is None:
            missing = condition("QuotaReserved", False, "Inadmissible", f"LocalQueue {name} doesn't exist")
            self.set_conditions(WORKLOAD, workload, missing)
            return
        holders = [
            each
            for each in cluster.find(WORKLOAD)
            if each["spec"]["queueName"] == name
            and true_condition(each, "QuotaReserved")
            and not true_condition(each, "Finished")
        ]
        quota, wanted = parse_quantity(queue["metadata"]["annotations"][_QUOTA_ANNOTATION]), _cpu(workload)
        lacking = wanted + sum(map(_cpu, holders)) - quota
        if wanted > quota:
            self._hold(
                workload,
                "insufficient quota for cpu in flavor any, previously considered podsets requests (0) + "
                f"current podset request ({_quantity(wanted)}) > maximum capacity ({_quantity(quota)})",
            )
        elif lacking > 0:
            self._hold(workload, f"insufficient unused quota for cpu in flavor any, {_quantity(lacking)} more needed")
            victims = [each for each in holders if each["spec"]["priority"] < workload["spec"]["priority"]]
            for victim in victims if sum(map(_cpu, victims)) >= lacking else ():
                self._preempt(victim, workload)
        else:
            self._admit(workload)

    def _hold(self, workload: Manifest, cause: str) -> None:
        message = f"couldn't assign flavors to pod set {workload['spec']['podSets'][0]['name']}: {cause}"
        self.set_conditions(WORKLOAD, workload, condition("QuotaReserved", False, "Pending", message))

    def _preempt(self, victim: Manifest, preemptor: Manifest) -> None:
        metadata, path = preemptor["metadata"], f"/{victim['spec']['queueName']}"
        message = (
            f"Preempted to accommodate a workload (UID: {metadata['uid']}, JobUID: {metadata['labels'][_JOB_UID_LABEL]}"
            f") due to prioritization in the ClusterQueue; preemptor path: {path}; preemptee path: {path}"
        )
        evicted = condition("Evicted", True, "Preempted", message)
        self.set_conditions(WORKLOAD, victim, evicted, condition("Preempted", True, "InClusterQueue", message))

    def _admit(self, workload: Manifest) -> None:
        queue = workload["spec"]["queueName"]
        past = filter(None, (true_condition(workload, kind) for kind in ("Evicted", "Preempted")))
        self.set_conditions(
            WORKLOAD,
            workload,
            condition("QuotaReserved", True, "QuotaReserved", f"Quota reserved in ClusterQueue {queue}"),
            condition("Admitted", True, "Admitted", "The workload is admitted"),
            *(condition(each["type"], False, "QuotaReserved", f"Previously: {each['message']}") for each in past),
        )


def _is_active(job: Manifest) -> bool:
    status = job.get("status", {})
    return any(each.get("active") for each in status.get("jobsStatus", [status]))


def _cpu(workload: Manifest) -> Decimal:
    [pod_set] = workload["spec"]["podSets"]
    requests = (each.get("resources", {}).get("requests", {}) for each in pod_set["template"]["spec"]["containers"])
    return pod_set["count"] * sum(parse_quantity(each.get("cpu", 0)) for each in requests)


def _quantity(cpu: Decimal) -> str:
    return f"{int(cpu * 1000)}m" if cpu % 1 else str(int(cpu))
