"""What a pod's status says, in plain values."""

from dataclasses import dataclass

from launcher.manifests.names import CONTAINER
from launcher.manifests.resources import Manifest

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class PodState:
    name: str
    uid: str
    phase: str
    exit_code: int | None
    """Of the container that trains, once it has ended."""
    detail: str | None
    """Why the pod cannot start, or why it ended."""

    @classmethod
    def of(cls, pod: Manifest) -> "PodState":
        status = pod.get("status", {})
        states = {container["name"]: container["state"] for container in status.get("containerStatuses", [])}
        ended = states.get(CONTAINER, {}).get("terminated", {})
        return cls(
            name=pod["metadata"]["name"],
            uid=pod["metadata"]["uid"],
            phase=status.get("phase", "Pending"),
            exit_code=ended.get("exitCode"),
            detail=_last_line(ended.get("message") or ended.get("reason")) if ended else _obstacle(status),
        )

    def __str__(self) -> str:
        if self.exit_code == 0:
            return f"{self.name} has finished"
        state = f"exited with {self.exit_code}" if self.exit_code else f"is {self.phase.lower()}"
        return f"{self.name} {state}" + (f": {self.detail}" if self.detail else "")


def _obstacle(status: Manifest) -> str | None:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return _last_line(condition.get("message") or condition.get("reason"))
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") and waiting["reason"] not in _ORDINARY_WAITS:
            return _last_line(waiting.get("message") or waiting["reason"])
    return _last_line(status.get("message"))


def _last_line(text: str | None) -> str | None:
    """A container that left no termination message gets the end of its log as one."""
    return (text or "").strip().rpartition("\n")[2] or None
