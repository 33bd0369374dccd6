"""Creates a TrainJob past the admission webhooks of Trainer and Kueue.

Both refuse a TrainJob whose runtime they cannot find, and both look in a cache that lags behind the API server.
"""

import time

from launcher.cluster.client import Kubernetes, Rejected
from launcher.manifests.resources import TRAINJOB, Manifest

CACHE_LAG_SECONDS = 15
_POLL_SECONDS = 0.3


def may_lack_runtime(manifest: Manifest, error: Rejected) -> bool:
    """Returns whether a refusal may be only for want of a TrainJob's runtime.

    Each webhook has its own wording, so any refusal counts that comes from a webhook named for TrainJobs. A site's own
    policy webhook counts only if it speaks of the runtime.
    """
    if manifest["kind"] != TRAINJOB.kind or error.webhook is None:
        return False
    return "trainjob" in error.webhook or "runtime" in str(error).lower()


def wait_until_runtime_is_forgotten(cluster: Kubernetes, trainjob: Manifest) -> None:
    """Waits until the webhooks no longer find a deleted runtime of the same name.

    Trainer builds the pods from its cache, so it could otherwise give the new job the experiment of the old one.
    """
    deadline = time.monotonic() + CACHE_LAG_SECONDS
    while time.monotonic() < deadline:
        try:
            cluster.create(trainjob, dry_run=True)
        except Rejected:
            return
        time.sleep(_POLL_SECONDS)


def create_when_accepted(cluster: Kubernetes, manifest: Manifest) -> Manifest:
    """Creates an object. A TrainJob is tried again until the webhooks have seen its runtime."""
    deadline = time.monotonic() + CACHE_LAG_SECONDS
    while True:
        try:
            return cluster.create(manifest)
        except Rejected as error:
            if not may_lack_runtime(manifest, error) or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)
