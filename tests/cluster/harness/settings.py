"""Which cluster the tests use. Never the ambient one: they create and delete things."""

import os
from dataclasses import dataclass

from tests.support.shared import unavailable

_REQUIRED = ("PODTRAIN_TEST_KUBECONFIG", "PODTRAIN_TEST_IMAGE", "PODTRAIN_TEST_STORE")


@dataclass(frozen=True)
class Settings:
    kubeconfig: str
    image: str
    store: str
    pod_endpoint: str | None
    prometheus: str | None
    host_mounts: bool
    stand_in: bool

    @classmethod
    def from_environment(cls) -> "Settings":
        if missing := [name for name in _REQUIRED if not os.environ.get(name)]:
            unavailable(f"No test cluster: run tests/cluster/run, or set {', '.join(missing)}.")
        return cls(
            *(os.environ[name] for name in _REQUIRED),
            pod_endpoint=os.environ.get("PODTRAIN_TEST_POD_ENDPOINT") or os.environ.get("AWS_ENDPOINT_URL"),
            prometheus=os.environ.get("PODTRAIN_TEST_PROMETHEUS"),
            host_mounts=os.environ.get("PODTRAIN_TEST_HOST_MOUNTS") == "1",
            stand_in=os.environ.get("PODTRAIN_TEST_STAND_IN") == "1",
        )
