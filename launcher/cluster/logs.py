"""Reads pods' logs."""

import re

from launcher.cluster.client import Kubernetes, Rejected, Unreachable
from launcher.cluster.pods import PodState
from launcher.manifests.resources import POD

_TIMESTAMPED_LINE = re.compile(r"^(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+]\d\d:\d\d)) (.*)\n", re.MULTILINE)


class LogReader:
    """A reader that asks for each log from where it left off, so a dropped connection loses and repeats nothing."""

    def __init__(self, cluster: Kubernetes) -> None:
        self._cluster = cluster
        self._read_up_to: dict[str, str] = {}
        self._drained: set[str] = set()
        self.unanswered: set[str] = set()
        """The pods whose node did not answer when last asked."""

    def new_lines(self, pod: PodState) -> list[str]:
        """Returns the lines since the last call. A pod that is pending, gone or out of reach has none."""
        if pod.phase == "Pending" or pod.uid in self._drained:
            return []
        since = self._read_up_to.get(pod.uid, "")
        try:
            lines = read_log(self._cluster, pod, {"sinceTime": since} if since else {})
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
        # The server rounds sinceTime down to the second. Its timestamps have a fixed width, so they compare as text.
        lines = [(timestamp, line) for timestamp, line in lines if timestamp > since]
        self._read_up_to[pod.uid] = max((timestamp for timestamp, _ in lines), default=since)
        return [line for _, line in lines]


def read_log(cluster: Kubernetes, pod: PodState, options: dict[str, str]) -> list[tuple[str, str]]:
    """Returns the lines of a pod's log that the API's `options` select, each as its timestamp and its text."""
    query = {"container": pod.container, "timestamps": "true", **options}
    content = cluster.send("GET", f"{cluster.path(POD, pod.name)}/log", query=query)
    return _TIMESTAMPED_LINE.findall(content.decode(errors="replace"))
