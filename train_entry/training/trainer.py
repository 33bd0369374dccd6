"""The `Trainer`: trains in the caller's own process, with no supervisor, and ends the run cleanly."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from train_entry.config.experiment import Experiment
from train_entry.config.reading import ExperimentSource, read_document
from train_entry.config.section import DataPath
from train_entry.console import advising_in_python
from train_entry.data.splits import Subset
from train_entry.data.streams import Examples, Stream
from train_entry.data.tables.frames import is_frame, write_frame
from train_entry.data.token_files.pairs import Corpus
from train_entry.distributed.determinism import compute_settings
from train_entry.distributed.ranks import Ranks
from train_entry.errors import InputError, PeerLost, Stopped
from train_entry.loading import build_experiment
from train_entry.models.adaptations import Adaptations
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.quantized.qlora import move_model
from train_entry.models.sources import model_folder
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.admission import check_process_count
from train_entry.runs.starting.inputs import input_stamps
from train_entry.runs.starting.pinning import pinned_path, with_stored_settings
from train_entry.storage import retry_policy
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.base import Task
from train_entry.tasks.capabilities import HasFastPath
from train_entry.tasks.registry import task_of
from train_entry.tasks.specs import StreamingSpec
from train_entry.tasks.splits import examples_of, training_splits
from train_entry.training.callbacks import Callback, Result
from train_entry.training.evaluation.scoring import Evaluator
from train_entry.training.evaluation.sources import ScoredSplit
from train_entry.training.starting.join import join
from train_entry.training.starting.load import context_for, load
from train_entry.training.starting.precision import agree_on_precision
from train_entry.training.starting.replica import prepare
from train_entry.training.starting.session import StandaloneSession, keeping_first_error

_ARGUMENTS = {"--overwrite": "overwrite=True", "--from-step": "`podtrain run --from-step`"}

Data = str | os.PathLike[str] | Examples | Any
"""The name of a split, a path, a list, a pandas DataFrame or a `datasets.Dataset`."""


class Trainer:
    """Trains an experiment, or resumes it if its output holds checkpoints.

    `experiment` is an `Experiment`, or what `load_experiment` takes. `task` is a ready task, which may hold your own
    model and data; the experiment then needs no `task` key. With `overwrite`, it starts again, and removes the
    run's own files once it has made its first step. Under torchrun, every process makes the same calls.
    """

    def __init__(
        self,
        experiment: Experiment | ExperimentSource,
        task: Task | None = None,
        callbacks: Sequence[Callback] = (),
        *,
        overwrite: bool = False,
    ) -> None:
        self._closed = False
        self._callbacks = list(callbacks)
        with self._serving_call():
            self._start(experiment, task, overwrite)

    @property
    def finished(self) -> bool:
        """Whether the run is trained to its end."""
        return self._loop.finished

    def fit(self) -> Result:
        """Trains to the end."""
        result = self.step()
        while not self.finished:
            result = self.step()
        return result

    def step(self) -> Result:
        """Trains to the next validation or, without validation data, to where it would be."""
        if self._closed and not self.finished:
            raise InputError("This trainer is closed. A new one resumes from the last checkpoint.")
        if not self._closed:
            with self._serving_call(), self._closing_on_error(), self._computing():
                self._loop.train_to_next_validation()
                if self.finished:
                    self._finish()
                    for callback in self._callbacks:
                        callback.on_end(self, self._result())
        return self._result()

    def evaluate(self, data: Data = "val") -> dict[str, float]:
        """Scores the current weights on "train", "val" or "test", a file, a table, or the task's own examples."""
        with self._serving_call(), self._computing(), _given_examples(self.task, data, labelled=True) as examples:
            return ScoredSplit.encode(self._evaluator, self.task, examples).scores()

    def predict(self, data: Data) -> list[dict[str, Any]]:
        """Returns the current weights' predictions for what `evaluate` takes, or for a list of texts."""
        with self._serving_call(), self._computing(), _given_examples(self.task, data, labelled=False) as examples:
            predictions = self._evaluator.predict(self.task.encode_for_prediction(examples)) if len(examples) else []
            if type(self.task).complete_prediction is Task.complete_prediction:  # its examples may only be indexed
                return predictions
            return list(map(self.task.complete_prediction, examples, predictions))

    def load_best(self) -> None:
        """Makes the run's best model the one that `model`, `evaluate` and `predict` use. Training must be over."""
        if not self._closed:
            raise InputError("load_best() would replace the weights that still train. Call fit() or close() first.")
        self._context.ranks.barrier()  # after which the first rank has stored it
        with self._serving_call():
            self.model = move_model(self.task.load(model_folder(self.experiment.output)), self._context.device)
        self.task.adaptations = Adaptations(fast_path=self.task.adaptations.fast_path)
        if isinstance(self.task, HasFastPath):
            use_kernels(self.model, self.task.adaptations.fast_path)
        self._evaluator = Evaluator(self.task, self.model, self.experiment, self._context)

    def checkpoint(self) -> None:
        """Stores a checkpoint now, and waits until it is whole."""
        if not self._closed:
            with self._serving_call(), self._closing_on_error():
                self._loop.checkpoint()
                self._loop.output.uploader.flush()

    def request_stop(self) -> None:
        """Asks all processes to stop before the next step or validation batch. It is safe in a signal handler.

        `fit` or `step` then stores a checkpoint, closes the trainer, and raises a `PodtrainError` with exit code 143.
        """
        self._session.stop_requested = True

    def close(self) -> None:
        """Stores a checkpoint and gives up the output, so that the run can be resumed elsewhere."""
        if not self._closed:
            with self._serving_call(), self._closing_on_error():
                self._loop.checkpoint()
                self._close(None if self.finished else Stopped("closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with keeping_first_error() if any(exception) else contextlib.nullcontext():
            self.close()

    def _start(self, experiment: Experiment | ExperimentSource, task: Task | None, overwrite: bool) -> None:
        if task and isinstance(experiment, Experiment):  # its keys were checked for another task
            experiment = experiment.to_dict()
        if not isinstance(experiment, Experiment):
            experiment = build_experiment(*read_document(experiment), task)
        record = RunRecord() if overwrite else RunFolder(experiment.output).record_to_continue()
        self.experiment = experiment = with_stored_settings(experiment, record.revisions, record.build)
        self.task = task.bound_to(experiment) if task else task_of(experiment)
        stamps = input_stamps(experiment)
        splits = training_splits(self.task)  # before the run is claimed, so that bad data writes nothing
        ranks = self._join_ranks(experiment)
        check_process_count(experiment, ranks.world_size)
        self._session = StandaloneSession(ranks, experiment, stamps, overwrite)
        try:
            precision = agree_on_precision(experiment, ranks, context_for(experiment, self._session))
            self._context = context = context_for(experiment, self._session, precision)
            with self._computing():
                replica = prepare(load(experiment, self.task, splits, context), ranks, self._session)
                self._loop = join(replica, ranks, self._session)
        except BaseException as error:
            with keeping_first_error():
                self._session.close(Outcome.of_error(error))
            raise
        self._loop.on_step, self._loop.on_validation = self._after_step, self._after_validation
        self.model = self._loop.module.model
        self._evaluator = Evaluator(self.task, self.model, experiment, context)
        if self.finished:  # nothing may call `step`, and the run must not stay claimed
            with self._closing_on_error():
                self._finish()

    def _join_ranks(self, experiment: Experiment) -> Ranks:
        """Returns the processes that train together. `podtrain selftest` brings its own."""
        return Ranks.from_environment(2 * experiment.cluster_config.stall_seconds)

    @contextlib.contextmanager
    def _serving_call(self) -> Iterator[None]:
        """Waits for a store as long as a job does, and gives a program its advice in Python's terms."""
        with retry_policy.unattended(), advising_in_python(_ARGUMENTS):
            yield

    def _computing(self) -> contextlib.AbstractContextManager[None]:
        return compute_settings(self.experiment.train, self._context.device)

    def _after_step(self, step: int, losses: Mapping[str, float]) -> None:
        for callback in self._callbacks:
            callback.on_step(self, step, losses)

    def _after_validation(self) -> bool:
        wishes_to_end = [callback.on_validation(self, self._result()) for callback in self._callbacks]
        return any(wishes_to_end)

    def _result(self) -> Result:
        progress = self._loop.state.progress
        metrics = {name: math.nan if value is None else value for name, value in progress.last_metrics.items()}
        return Result(progress.step, self._loop.logger.epoch, progress.last_train_loss, metrics.get("loss"), metrics)

    def _finish(self) -> None:
        self._loop.store_results()
        self._close(None)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Stopped, PeerLost) as error:
            with self._closing_on_error():
                if isinstance(error, PeerLost) and self._context.is_sharded:
                    self._context.ranks.abort()  # its piece is gone, and no upload may wait for it
                else:  # both arise before an update, so the weights are whole
                    self._loop.checkpoint()
                self._close(error)
            raise
        except BaseException as error:
            with keeping_first_error():
                self._close(error)
            raise

    def _close(self, error: BaseException | None) -> None:
        """Stores what is still queued, frees the loop's threads, and stores how the attempt ended."""
        if self._closed:
            return
        self._closed, loop = True, self._loop
        outcome = Outcome.of_error(error) if error else Outcome.success(loop.state.selection.ended_early)
        try:
            with (
                contextlib.closing(loop.trackers),
                contextlib.closing(loop.output.uploader),
                contextlib.closing(loop.loader),
                contextlib.closing(loop.module.strategy),
            ):
                loop.output.uploader.flush()
        except BaseException as failure:
            # A stop whose checkpoint was not stored is a failure. Any other error stays the run's reason.
            is_first_error = error is None or isinstance(error, Stopped | PeerLost)
            with keeping_first_error():
                self._session.close(Outcome.of_error(failure) if is_first_error else outcome)
            raise
        self._session.close(outcome)
        if error is None:
            loop.logger.log_end()


@contextlib.contextmanager
def _given_examples(task: Task, data: Data, labelled: bool) -> Iterator[Examples]:
    """Yields the examples in `data`. Whatever is given to a task of the user's own is taken for its examples."""
    if isinstance(data, str) and data in ("train", "val", "test"):
        yield examples_of(task, None, data, labelled)
    elif isinstance(data, str | os.PathLike):
        path = DataPath(os.fspath(data)).resolved(None, task.experiment.storage.endpoint_url)
        yield examples_of(task, pinned_path(path, dict(task.context.revisions)), "", labelled)
    elif (
        task.experiment.has_own_task
        or not isinstance(task, StreamingSpec)
        or isinstance(data, Stream | Subset | Corpus)
    ):
        yield data
    elif isinstance(data, Mapping):
        raise InputError("A dict is not a list of examples. Give one dict for each row, or make it a DataFrame.")
    else:
        rows = data if is_frame(data) else list(data)
        if is_frame(rows) or (rows and isinstance(rows[0], Mapping)):
            with scratch_folder() as folder:
                yield examples_of(task, DataPath(write_frame(rows, folder).url), "", labelled)
        else:
            yield _of_values(task, rows, labelled)


def _of_values(task: StreamingSpec, values: Any, labelled: bool) -> Examples:
    examples = [task.example_of(value, number) for number, value in enumerate(values, start=1)]
    are_plain = any(example is not value for example, value in zip(examples, values, strict=True))
    if labelled and (are_plain or not examples):
        raise InputError("Scores need examples with labels. Give a table, or one dict for each row, or call predict.")
    return examples
