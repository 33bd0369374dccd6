"""Reads the warnings that Kubernetes records as events."""

from collections.abc import Mapping

from launcher.cluster.client import Kubernetes, Rejected
from launcher.manifests.resources import EVENT


def newest_warning(cluster: Kubernetes, fields: Mapping[str, str], reason: str, since: str = "") -> str | None:
    """Returns the message of the newest warning that matches the field selector and the start of a `reason`.

    Returns None if there is none from the timestamp `since` on, or if the user may not list events.
    """
    try:
        events = cluster.find(EVENT, fields={"type": "Warning", **fields})
    except Rejected:
        return None
    warnings = [
        (event.get("lastTimestamp") or event["metadata"]["creationTimestamp"], event.get("message", ""))
        for event in events
        if event.get("reason", "").startswith(reason)
    ]
    if not warnings:
        return None
    timestamp, message = max(warnings)
    return " ".join(message.split()) if timestamp >= since else None
