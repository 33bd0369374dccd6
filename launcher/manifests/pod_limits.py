"""Reads the limits in a pod template that the kubelet enforces, so that the supervisor can stop short of them."""

from typing import Any

from launcher.manifests.resources import Manifest
from train_entry.errors import InputError, quoted


def limits_of(spec: Manifest, container: Manifest) -> dict[str, Any]:
    """Returns the fields of the supervisor's `PodLimits` that are set."""
    on_disk = {
        volume["name"]: volume["emptyDir"].get("sizeLimit")
        for volume in spec.get("volumes", [])
        if isinstance(volume.get("emptyDir"), dict) and not volume["emptyDir"].get("medium")
    }
    mounts = {
        mount["mountPath"]: on_disk[mount["name"]]
        for mount in container.get("volumeMounts", [])
        if mount["name"] in on_disk
    }
    disk = [([path], quantity_bytes(limit)) for path, limit in mounts.items() if limit]
    if limit := container.get("resources", {}).get("limits", {}).get("ephemeral-storage"):
        disk.append((list(mounts), quantity_bytes(limit)))
    seconds = spec.get("activeDeadlineSeconds")
    if not isinstance(seconds, int | None):
        raise InputError(f"cluster.pod.spec.activeDeadlineSeconds: expected a whole number, not {quoted(seconds)}.")
    return {name: value for name, value in {"seconds": seconds, "disk": disk}.items() if value}


def quantity_bytes(quantity: object) -> int:
    from kubernetes.utils import parse_quantity  # which is slow to import

    try:
        return int(parse_quantity(quantity))
    except (ValueError, TypeError):
        raise InputError(f"cluster.pod: {quoted(quantity)} is not an amount, such as 512Mi or 16Gi.") from None
