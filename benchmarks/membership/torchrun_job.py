"""The peer: plain torchrun in elastic mode."""

import re
import sys
from pathlib import Path

from tests.support.jobs.local_job import LocalJob
from tests.support.processes import free_port


class TorchrunJob(LocalJob):
    """Node 0 hosts the c10d rendezvous, as the first Worker of an elastic PyTorchJob does."""

    _port = 0

    def command(self, node: int, metrics_port: int, prelude: str) -> list[str]:
        self._port = self._port or free_port()
        sizes = f"--nnodes={self.values['cluster']['min_nodes']}:{self.nodes}"
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._port}", "--local-addr=127.0.0.1"]
        # The defaults would wait 30 s for latecomers at each restart.
        tuning = [f"--rdzv-conf=is_host={int(node == 0)},last_call_timeout=2", "--max-restarts=1000"]
        worker = [
            str(Path(__file__).with_name("torchrun_worker.py")),
            str(self.folder / "checkpoint.pt"),
            str(self.step_seconds),
        ]
        torchrun = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable, "-m", "torch.distributed.run"]
        return [*torchrun, sizes, *rendezvous, *tuning, *worker]

    def latest(self) -> tuple[float, int, int]:
        """Returns the time, the number and the process count of the last step."""
        lines = (line for pod in self.started for line in re.findall(r"step (\d+)/0 at (\S+) on (\d+)\n", pod.log))
        return max(((float(at), int(step), int(size)) for step, at, size in lines), default=(0, 0, 0))

    def latest_size(self) -> int:
        return self.latest()[2]

    def step(self) -> int:
        return self.latest()[1]
