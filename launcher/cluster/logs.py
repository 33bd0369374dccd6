"""Pods' logs, read piece by piece, so that a dropped connection loses and repeats nothing."""

import re
from collections.abc import Iterable

from launcher.cluster.client import Kubernetes, Rejected, Unreachable
from launcher.cluster.pods import PodState, epoch_seconds
from launcher.manifests.resources import POD

_STAMPED = re.compile(r"^(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+]\d\d:\d\d)) (.*)\n", re.MULTILINE)
_RETRY_WARNING = re.compile(r"warning: (Cannot \w+ .+ \(.*\)); retrying\.")
_TAIL_LINES = 100
# Each costs a request, and pods that share a store mostly lose it together.
_MOST_PODS_READ = 8


class LogReader:
    def __init__(self, cluster: Kubernetes) -> None:
        self._cluster = cluster
        self._read_up_to: dict[str, str] = {}
        self._drained: set[str] = set()
        self.unanswered: set[str] = set()
        """The pods whose node did not answer when last asked."""

    def new_lines(self, pod: PodState) -> list[str]:
        """None while the pod has not started, once it is gone, or while its node does not answer."""
        if pod.phase == "Pending" or pod.uid in self._drained:
            return []
        since = self._read_up_to.get(pod.uid, "")
        query = {"container": pod.container, "timestamps": "true"} | ({"sinceTime": since} if since else {})
        try:
            text = self._cluster.send("GET", f"{self._cluster.path(POD, pod.name)}/log", query=query)
        except Unreachable:
            self.unanswered.add(pod.name)
            return []
        except Rejected as error:
            if error.status not in (400, 404):
                raise
            return []
        self.unanswered.discard(pod.name)
        if pod.exit_code is not None:
            self._drained.add(pod.uid)
        # The server rounds sinceTime down to the second. Its stamps have a fixed width, so they compare as text.
        lines = [(stamp, line) for stamp, line in _STAMPED.findall(text.decode(errors="replace")) if stamp > since]
        self._read_up_to[pod.uid] = max([since, *(stamp for stamp, _ in lines)])
        return [line for _, line in lines]


def store_outage(cluster: Kubernetes, pods: Iterable[PodState], since: float) -> str | None:
    """Says which running pod cannot reach the store or the hub. Only its log can tell.

    A warning counts if it is the log's last line, or if it was written after the Unix time `since`.
    """
    for pod in [pod for pod in pods if pod.phase == "Running"][:_MOST_PODS_READ]:
        query = {"container": pod.container, "timestamps": "true", "tailLines": str(_TAIL_LINES)}
        try:
            text = cluster.send("GET", f"{cluster.path(POD, pod.name)}/log", query=query)
        except (Rejected, Unreachable):  # the log only adds to the picture
            return None
        lines = _STAMPED.findall(text.decode(errors="replace"))
        for stamp, line in reversed(lines):
            warning = _RETRY_WARNING.fullmatch(line)
            if warning and (stamp == lines[-1][0] or epoch_seconds(stamp) > since):
                return _explained(pod, warning[1])
    return None


def _explained(pod: PodState, warning: str) -> str:
    if " from the hub (" in warning:
        return f"Pod {pod.name} cannot reach the Hugging Face hub, and keeps trying. {warning}."
    return (
        f"Pod {pod.name} cannot reach the store, and keeps trying. {warning}. "
        "Check the store, and its address for pods (storage.endpoint_url, or cluster.env.AWS_ENDPOINT_URL)."
    )
