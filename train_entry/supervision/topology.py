"""The shape of a job, and one node's place in it."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass

from train_entry.errors import InputError
from train_entry.pod_contract import JOB_UID_VARIABLE, POD_IP_VARIABLE


@dataclass(frozen=True)
class Topology:
    """The job at its full size. A local run has one node."""

    procs: int
    nodes: int = 1
    node: int = 0
    host: str = "127.0.0.1"
    """The address at which the other nodes reach this one."""
    job_uid: str = ""
    in_pod: bool = False

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Topology":
        """Returns a pod's topology, from the variables in its manifest."""
        try:
            return cls(
                procs=int(environment.get("PET_NPROC_PER_NODE", 1)),
                nodes=int(environment.get("PET_NNODES", "1").rpartition(":")[2]),  # an elastic job's is min:max
                node=int(environment.get("PET_NODE_RANK", 0)),
                host=environment.get(POD_IP_VARIABLE) or socket.gethostname(),
                job_uid=environment.get(JOB_UID_VARIABLE, ""),
                in_pod=True,
            )
        except ValueError as error:
            raise InputError(f"The PET_* variables must be whole numbers, and not 'auto': {error}.") from None

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs
