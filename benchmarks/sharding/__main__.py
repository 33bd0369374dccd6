"""Measures `train.shard` on a Llama of 341 million weights, in 20 GB of memory, or with `--delay` on a small one."""

import argparse
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.resume_memory import peaks_of_run
from benchmarks.sharding.link import at_both_ends, delayed_link
from benchmarks.sharding.workload import LARGE, SMALL, write_workload
from benchmarks.speed.turns import Runner, run_in_turn
from train_entry.supervision.torchrun import SHARDED_ALLOCATOR

STEPS, DELAYED_STEPS = 6, 12
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STEP = r"step \d+/"
_AS_IN_A_WORKER = SHARDED_ALLOCATOR | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_IDLE = "import train_entry.tasks.causal_lm.task, train_entry.training.trainer; print(open('/proc/self/status').read())"


def measure_memory(file: Path) -> None:
    """Each run loads the model, makes two steps with a checkpoint after each, and exports."""
    status = subprocess.check_output([sys.executable, "-c", _IDLE], text=True)
    idle = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    print(f"an idle process: {idle:,.0f} MB, which the following leave out")

    def report(name: str, processes: int, shard: str) -> None:
        keys = [f"train.shard={shard}", f"train.batch_size={processes}", "checkpoint.every_steps=1"]
        peaks = peaks_of_run(file, 2, processes, *keys)
        shutil.rmtree(file.with_name("run"))
        print(f"{name}: {', '.join(f'{peaks[rank] - idle:,.0f}' for rank in sorted(peaks))} MB", flush=True)

    report("4 processes, sharded", 4, "all")
    report("2 processes, unsharded", 2, "none")  # a process's memory is the same at any count


def measure_speed(file: Path) -> None:
    ours = [sys.executable, "-m", "launcher", "run", file, "--procs=2", "--set=train.batch_size=2"]
    runners = {
        "podtrain": Runner([*ours, f"--set=train.max_steps={STEPS}"], _AS_IN_A_WORKER),
        "bare FSDP2": _under_torchrun("bare_fsdp2", file.parent, STEPS),
    }
    _compare_steps(runners)
    shutil.rmtree(file.with_name("run"))


def measure_delayed_speed(file: Path, milliseconds: float) -> None:
    commands = {
        "podtrain": [sys.executable, "-m", f"{__package__}.fit", file, DELAYED_STEPS],
        "bare FSDP2": [sys.executable, "-m", f"{__package__}.bare_fsdp2", file.parent, DELAYED_STEPS],
    }
    print(f"with {milliseconds:g} ms added in each direction:")
    with delayed_link(milliseconds / 1000):
        numbered = enumerate(commands.items(), start=29500)
        _compare_steps({name: Runner(at_both_ends(each, port), _AS_IN_A_WORKER) for port, (name, each) in numbered})
    shutil.rmtree(file.with_name("run"))


def _compare_steps(runners: dict[str, Runner]) -> None:
    """Prints the median time of each runner's steps after the second."""
    run_in_turn(list(runners.values()), _STEP)
    medians = {}
    for name, runner in runners.items():
        seconds = [end - start for start, end in pairwise(runner.times_of(_STEP)[1:])]
        medians[name] = statistics.median(seconds)
        print(f"{name}: {medians[name]:.2f} s a step, from {min(seconds):.2f} to {max(seconds):.2f}")
    print(f"podtrain's speed is {medians['bare FSDP2'] / medians['podtrain']:.2f} of bare FSDP2's", flush=True)


def measure_stall(file: Path, url: str) -> None:
    for runner in (
        _under_torchrun("stall", file, f"{url}/podtrain"),
        _under_torchrun("bare_fsdp2", file.parent, 1, f"{url}/torch"),
    ):
        subprocess.run(runner.command, env=runner.environment, check=True)


def _under_torchrun(module: str, *arguments: object) -> Runner:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    return Runner([*torchrun, "-m", f"{__package__}.{module}", *arguments], _AS_IN_A_WORKER)


def _interrupt_once(*_: object) -> None:
    """Ignores further signals, which would cut short the removal of the paused ranks and their namespaces."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("--memory", action="store_true", help="Each process's peak, sharded and not.")
    parser.add_argument("--speed", action="store_true", help="Seconds a step, beside a bare FSDP2 loop.")
    parser.add_argument("--delay", metavar="MS", type=float, nargs="+", help="The same over a delayed link, as root.")
    parser.add_argument("--stall", metavar="URL", help="The stop for a checkpoint there, beside torch's own.")
    arguments = parser.parse_args()
    if not any(vars(arguments).values()):
        parser.error("choose at least one measure")
    if arguments.delay and (arguments.memory or arguments.speed or arguments.stall):
        parser.error("--delay takes a smaller model, so run it alone")
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt_once)
    with tempfile.TemporaryDirectory() as scratch:
        file = write_workload(Path(scratch), SMALL if arguments.delay else LARGE)
        for milliseconds in arguments.delay or ():
            measure_delayed_speed(file, milliseconds)
        if arguments.memory:
            measure_memory(file)
        if arguments.speed:
            measure_speed(file)
        if arguments.stall:
            measure_stall(file, f"{arguments.stall}/{int(time.time())}")


if __name__ == "__main__":
    main()
