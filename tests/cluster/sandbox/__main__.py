"""`python -m tests.cluster.sandbox COMMAND...` runs a command beside the cluster, and then removes the cluster."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.sandbox import control_plane, image, isolation, node, store
from tests.cluster.sandbox.daemons import Daemons

FOLDER_VARIABLE = "PODTRAIN_SANDBOX"
PROGRAMS = "unshare ip openssl busybox containerd ctr runc etcd kube-apiserver kubelet kubectl coredns weed".split()  # noqa: SIM905


def outside(command: list[str]) -> int:
    if not command:
        sys.exit(__doc__)
    if os.geteuid():
        sys.exit("The private cluster needs root. To use another cluster, set PODTRAIN_TEST_KUBECONFIG.")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(f"Not on PATH: {', '.join(missing)}. Run tests/cluster/install.")
    if not control_plane.CRDS.is_dir():
        sys.exit(f"{control_plane.CRDS} does not exist. Set PODTRAIN_SHARED to a folder that has cluster/crds.")
    with tempfile.TemporaryDirectory(prefix="podtrain-sandbox-") as folder:
        # When the first process of a PID namespace ends, the kernel ends all the others.
        unshare = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
        again = [sys.executable, "-m", "tests.cluster.sandbox", *command]
        with subprocess.Popen([*unshare, *again], env=os.environ | {FOLDER_VARIABLE: folder}) as process:
            signal.signal(signal.SIGTERM, lambda number, frame: process.kill())
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command gets it from the terminal
            return process.wait()


def inside(command: list[str], folder: Path) -> int:
    started = time.monotonic()
    isolation.isolate(folder)
    daemons = Daemons(folder)
    store.start(daemons)
    control_plane.start(daemons)
    node.start(daemons)
    store.make_bucket(daemons)
    print(f"The cluster was ready in {time.monotonic() - started:.0f} s. Its logs are in {folder}.", file=sys.stderr)

    kubeconfig = str(control_plane.kubeconfig(folder))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= store.ENVIRONMENT | {
        "KUBECONFIG": kubeconfig,
        "HF_HUB_OFFLINE": "1",
        "PODTRAIN_TEST_KUBECONFIG": kubeconfig,
        "PODTRAIN_TEST_IMAGE": image.IMAGE,
        "PODTRAIN_TEST_STORE": f"s3://{store.BUCKET}",
        "PODTRAIN_TEST_HOST_MOUNTS": "1",
        "PODTRAIN_TEST_STAND_IN": "1",
    }
    process = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:  # containers' shims become children of the first process, which must reap them
        pid, status = os.wait()
        if pid == process.pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


if __name__ == "__main__":
    is_inside = os.getpid() == 1 and FOLDER_VARIABLE in os.environ
    sys.exit(inside(sys.argv[1:], Path(os.environ[FOLDER_VARIABLE])) if is_inside else outside(sys.argv[1:]))
