"""The `cluster` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from train_entry.config.section import AddedIn, CodePath, KeyProblem, Section, check_no_credentials
from train_entry.redaction import SECRET_NAME, holds_credentials

KindName = Literal["pytorchjob", "job", "trainjob"]

_QUANTITY = re.compile(r"\d+(\.\d+)?([KMGTP]i|[kMGTP])")
_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


class Cluster(Section):
    """The job that `submit` creates, and the resources of its pods."""

    kind: KindName = "pytorchjob"
    image: str | None = None
    namespace: str | None = None
    nodes: Annotated[int, Field(ge=1, le=10_000)] = 1
    """The number of pods."""
    min_nodes: Annotated[PositiveInt | None, AddedIn("0.2.0")] = None
    """The fewest pods that train. The default is all of them."""
    max_wait_seconds: Annotated[PositiveInt | None, AddedIn("0.2.0")] = None
    """How long the job waits with fewer pods than that before it ends. By default it waits for ever."""
    cpu: PositiveFloat | str | None = None
    """The CPUs per pod, as 4 or 500m."""
    memory: str | None = None
    """The memory per pod, as 16Gi."""
    gpus: NonNegativeInt = 0
    """The GPUs per pod."""
    procs_per_node: PositiveInt | None = None
    """The training processes per pod. The default is one per GPU, or else 1."""
    env: dict[str, str] = Field(default_factory=dict)
    secrets: list[str] = Field(default_factory=list)
    """The names of Secrets whose keys become environment variables."""
    service_account: str | None = None
    queue: str | None = None
    queue_system: Literal["kueue", "volcano"] = "kueue"
    code: CodePath | None = None
    """A folder of your own modules, which `submit` packs for the pods."""
    grace_seconds: Annotated[int, Field(ge=10)] = 120
    """How long an evicted pod has to store its checkpoint."""
    max_failures: PositiveInt = 3
    """How many crashes in a row may leave the run no further."""
    stall_seconds: Annotated[int, Field(ge=5)] = 1800
    """A process that makes no progress for this long counts as crashed."""
    pod: dict[str, Any] = Field(default_factory=dict)
    """A pod template that is merged in last. The container is named pytorch."""

    @property
    def procs(self) -> int:
        """The number of training processes in each pod, with the default filled in."""
        return self.procs_per_node or self.gpus or 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs

    @property
    def fewest_nodes(self) -> int:
        """The `min_nodes` key, with its default filled in."""
        return self.min_nodes or self.nodes

    @property
    def is_elastic(self) -> bool:
        """Whether the job trains on with a pod missing."""
        return self.fewest_nodes < self.nodes

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the pods get GPUs, through `gpus` or through their template."""
        containers = (self.pod.get("spec") or {}).get("containers") or []
        container: dict[str, Any] = next((each for each in containers if each.get("name") == "pytorch"), {})
        limits = (container.get("resources") or {}).get("limits") or {}
        return str(limits.get("nvidia.com/gpu", self.gpus) or 0) != "0"

    @property
    def cores(self) -> float | None:
        """The `cpu` key as a number of cores, or None if it is not set."""
        if isinstance(self.cpu, str):
            return float(self.cpu[:-1]) / 1000 if self.cpu.endswith("m") else float(self.cpu)
        return self.cpu

    @model_validator(mode="after")
    def _minimum_fits(self) -> Self:
        if self.fewest_nodes > self.nodes:
            raise KeyProblem("min_nodes", f"is above cluster.nodes ({self.nodes}). Lower it, or ask for more nodes.")
        return self

    @field_validator("cpu")
    @classmethod
    def _is_cpu(cls, cpu: float | str | None) -> float | str | None:
        if isinstance(cpu, str) and not (re.fullmatch(r"\d+m|\d+(\.\d+)?", cpu) and float(cpu.rstrip("m"))):
            raise ValueError("expected a number of CPUs, as 4, 0.5 or 500m.")
        return cpu

    @field_validator("memory", mode="before")
    @classmethod
    def _is_memory(cls, memory: Any) -> Any:
        if memory is not None and not (isinstance(memory, str) and _QUANTITY.fullmatch(memory)):
            raise ValueError("expected an amount with a Kubernetes unit, as 512Mi or 16Gi.")
        return memory

    @field_validator("namespace", "service_account", "secrets", "queue")
    @classmethod
    def _is_object_name(cls, value: str | list[str] | None) -> str | list[str] | None:
        names = [value] if isinstance(value, str) else value or []
        if not all(_OBJECT_NAME.fullmatch(name) for name in names):
            raise ValueError("a Kubernetes name has only lower-case letters, digits, '-' and '.'.")
        return value

    @field_validator("env", mode="before")
    @classmethod
    def _is_environment(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return env
        texts = {
            name: str(value).lower() if isinstance(value, bool | int | float) else value for name, value in env.items()
        }
        for name, value in texts.items():
            if not re.fullmatch(r"[A-Za-z_][\w.-]*", str(name), re.ASCII):
                raise ValueError(f"{name!r} is not the name of an environment variable.")
            _check_not_secret(name, value)
        return texts

    @field_validator("pod")
    @classmethod
    def _is_pod_template(cls, pod: dict[str, Any]) -> dict[str, Any]:
        if stray := sorted(set(pod) - {"metadata", "spec"}):
            raise ValueError(f"a pod template has only metadata and spec. Put {stray[0]!r} under one of them.")
        _check_no_secret_values(pod)
        return pod


def _check_not_secret(name: str, value: object) -> None:
    if SECRET_NAME.search(name):
        raise ValueError(f"{name} is a secret. Put it in a Kubernetes Secret, and name that in cluster.secrets.")
    check_no_credentials(str(value))
    if holds_credentials(str(value)):
        raise ValueError(f"{name} holds credentials. Put it in a Kubernetes Secret, and name that in cluster.secrets.")


def _check_no_secret_values(value: Any) -> None:
    """Refuses each `{name, value}` pair in a pod template that looks like a secret."""
    if isinstance(value, dict) and "name" in value and "value" in value:
        _check_not_secret(str(value["name"]), value["value"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_no_secret_values(item)
