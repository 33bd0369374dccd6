"""One rank, as torchrun starts it. It tells its supervisor how it ended, since torchrun's exit code cannot."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from train_entry.console import log, log_to_stderr, steps_log, treat_stdout_as_log
from train_entry.errors import PodtrainError, Stopped, Superseded, whole_text
from train_entry.garbage import collect_garbage_rarely
from train_entry.runs.attempts import Outcome
from train_entry.storage import patience
from train_entry.supervision.control import WorkerChannel
from train_entry.supervision.vitals import Vitals

_LESS_MEMORY = "Raise train.micro_batches or, if it was validating, lower validation.batch_size."


def main(folder: Path) -> None:
    collect_garbage_rarely()
    rank = int(os.environ["RANK"])
    channel = WorkerChannel(folder, int(os.environ["LOCAL_RANK"]))
    signals: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        signals.append(number)
        (folder / "stop").touch()

    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)
    channel.send_output_to_supervisor()
    channel.write_vitals(Vitals(rank=rank, pid=os.getpid(), beat=time.monotonic()))
    threading.Thread(target=_die_with, args=[channel.orders.supervisor_pid], daemon=True).start()
    log_to_stderr(logging.INFO if rank == 0 else logging.ERROR)
    treat_stdout_as_log()
    steps_log.disabled = not channel.orders.show_steps
    patience.ride_out_outages()

    outcome = _train(channel, rank)
    if signals and outcome.ending == "interrupted":
        reason = f"rank {rank} was stopped by {signal.Signals(signals[0]).name}"
        outcome = Outcome(ending="evicted", reason=reason, exit_code=128 + signals[0])
    sys.stdout.flush()
    sys.stderr.flush()
    channel.write_outcome(outcome)
    os._exit(0)  # tearing down a process group can hang when a peer is gone


def _train(channel: WorkerChannel, rank: int) -> Outcome:
    from train_entry.config.loading import load_experiment
    from train_entry.training.devices import check_gpu_works, is_out_of_memory
    from train_entry.training.ranks import PeerLost, Ranks
    from train_entry.training.session import SupervisedSession
    from train_entry.training.trainer import Trainer

    try:
        experiment = load_experiment(channel.orders.experiment)
        if channel.orders.needs_gpu and experiment.train.device != "cpu":
            check_gpu_works(int(os.environ["LOCAL_RANK"]))
        session = SupervisedSession(Ranks.from_environment(2 * experiment.placement.stall_seconds), channel)
        Trainer(experiment, _session=session).fit()
    except (Stopped, PeerLost, Superseded) as error:
        return Outcome(ending="interrupted", reason=str(error))
    except PodtrainError as error:
        return Outcome(ending="fatal", reason=str(error), exit_code=error.exit_code)
    except Exception as error:
        if is_out_of_memory(error):  # the same step would need as much again
            return Outcome(ending="fatal", reason=f"Rank {rank} ran out of memory. {_LESS_MEMORY} {whole_text(error)}")
        log.error("Rank %d crashed:\n%s", rank, traceback.format_exc().rstrip())
        return Outcome(ending="crashed", reason=f"rank {rank} crashed: {type(error).__name__}: {whole_text(error)}")
    return Outcome(ending="succeeded", reason=session.ended_early, exit_code=0)


def _die_with(supervisor: int) -> None:
    """A worker whose supervisor was killed must not train on, unseen, beside the next run."""
    try:
        process = psutil.Process(supervisor)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
