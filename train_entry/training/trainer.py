"""The one loop: plan, forward, backward, step, report."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

from train_entry.config.experiment import Experiment
from train_entry.config.loading import Source, build_experiment, read_document
from train_entry.config.section import DataPath
from train_entry.errors import InputError, Stopped, TrainingError, suggestion
from train_entry.pod_contract import FIRST_RELEASE
from train_entry.runs.admission import check_process_count
from train_entry.runs.inputs import input_stamps
from train_entry.tasks.base import Examples, Task, examples_of, mode_of
from train_entry.tasks.registry import task_of
from train_entry.training.callbacks import Callback, Result
from train_entry.training.evaluation import evaluate, predict
from train_entry.training.preparation import prepare
from train_entry.training.ranks import PeerLost, Ranks
from train_entry.training.session import Session, StandaloneSession, keeping_first_error
from train_entry.training.update import NotFinite

Data = str | os.PathLike[str] | Examples


class Trainer:
    """Trains an experiment, or resumes it if its output holds checkpoints.

    `experiment` is an `Experiment`, or what `load_experiment` takes. `task` is a ready task, which may hold your own
    model and data; the experiment then needs no `task` key. Under torchrun, every process makes the same calls.
    """

    def __init__(
        self,
        experiment: Experiment | Source,
        task: Task | None = None,
        callbacks: Sequence[Callback] = (),
        *,
        _session: Session | None = None,
    ) -> None:
        if task and isinstance(experiment, Experiment):  # its keys were checked for another task
            experiment = experiment.to_dict()
        if not isinstance(experiment, Experiment):
            experiment = build_experiment(*read_document(experiment), task)
        self.experiment = experiment
        self.task = task.bound_to(experiment) if task else task_of(experiment)
        self._callbacks = list(callbacks)
        stamps = {} if _session else input_stamps(experiment)
        splits = self.task.splits()
        ranks = _session.ranks if _session else Ranks.from_environment(2 * experiment.placement.stall_seconds)
        check_process_count(experiment, ranks.size)
        self._session = _session or StandaloneSession(ranks, experiment, stamps)
        try:
            self._run = prepare(self.task, splits, self._session)
        except BaseException as error:
            with keeping_first_error():
                self._session.close(error, None)
            raise
        self.model = self._run.updater.model
        self._progress = self._run.progress
        self._saved = self._position()
        self._closed = False
        if self.finished:  # nothing may call `step`, and the run must not stay claimed
            with self._ending_on_error():
                self._finish()

    @property
    def finished(self) -> bool:
        progress = self._progress
        return bool(progress.ended_early) or (progress.step >= self._run.total_steps and not progress.validation_due)

    def fit(self) -> Result:
        """Trains to the end."""
        result = self.step()
        while not self.finished:
            result = self.step()
        return result

    def step(self) -> Result:
        """Trains to the next validation. Without validation data, to where it would be."""
        if self._closed and not self.finished:
            raise InputError("This trainer is closed. A new one resumes from the last checkpoint.")
        if not self._closed:
            with self._ending_on_error():
                while not self._progress.validation_due:
                    self._train_step()
                self._validate()
                if self.finished:
                    self._finish()
                    for callback in self._callbacks:
                        callback.on_end(self, self._result())
        return self._result()

    def evaluate(self, data: Data = "val") -> dict[str, float]:
        """Scores the current weights on "train", "val" or "test", on a file, or on the task's own examples."""
        return evaluate(self.task, self.model, self._encoded(data, labelled=True))

    def predict(self, data: Data) -> list[dict[str, Any]]:
        """With the current weights, for what `evaluate` takes. No labels are needed."""
        return predict(self.task, self.model, self._encoded(data, labelled=False))

    def checkpoint(self) -> None:
        """Stores a checkpoint now, and waits until it is whole."""
        if not self._closed:
            with self._ending_on_error():
                self._checkpoint()
                self._run.recorder.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with keeping_first_error() if any(exception) else contextlib.nullcontext():
            self.close()

    def _encoded(self, data: Data, labelled: bool) -> Examples:
        self._session.ranks.copy_from_main(self._run.buffers)
        if isinstance(data, str) and data in ("train", "val", "test"):
            return self.task.encode(examples_of(self.task, None, data, labelled), training=False)
        if isinstance(data, str | os.PathLike):
            data = self.task.read(
                DataPath(os.fspath(data)).resolved(None, self.experiment.storage.endpoint_url), labelled
            )
        return self.task.encode(data, training=False)

    def close(self) -> None:
        """Stores a checkpoint and gives up the output, so that the run can be resumed elsewhere."""
        if not self._closed:
            with self._ending_on_error():
                self._checkpoint()
                self._close(None if self.finished else Stopped("closed"))

    def _finish(self) -> None:
        """Stores the last checkpoint, and ends the run as a success only if it has a best model, whole."""
        self._checkpoint()
        self._run.recorder.flush()
        self._run.recorder.check_model_is_stored()
        # The first release called such a run a success, and a finished run must stay one.
        if (
            self._run.val is not None
            and self._progress.best is None
            and self.task.context.first_version != FIRST_RELEASE
        ):
            raise TrainingError(
                f"validation.metric: {self.experiment.validation.metric} was not finite at any validation, so there is "
                f"no best model; model/ has the weights of step {self._progress.step}. "
                "Check for constant targets or predictions, or choose another metric."
            )
        self._close(None)

    def _train_step(self) -> None:
        run, progress, terms = self._run, self._progress, self._run.updater.terms
        started = time.perf_counter()
        share = run.loader.share(progress.step)
        waited = time.perf_counter() - started

        # The processes add up their counts before the forward pass, and so also agree on the step to stop at.
        stop, overdue, examples, tokens, *counts = self._session.ranks.add(
            [self._session.should_stop(), run.recorder.checkpoint_is_overdue(), share.examples, share.tokens]
            + [share.counts[term] for term in terms]
        )
        if stop:
            raise Stopped("stopped on request")
        if overdue:
            self._checkpoint()

        lr = run.learning_rate.at(progress.step, progress.reductions)
        done = progress.step / run.total_steps
        update = run.updater.update(share, dict(zip(terms, counts, strict=True)), progress, done, lr)

        progress.after_step(update.losses["loss"], int(examples), int(tokens))
        progress.validation_due = progress.step % run.validate_every == 0 or progress.step == run.total_steps
        run.reporter.step(update, lr, int(examples), int(tokens), time.perf_counter() - started, waited)
        for callback in self._callbacks:
            callback.on_step(self, progress.step, update.losses)
        if not progress.validation_due:
            self._checkpoint_if_scheduled()

    def _validate(self) -> None:
        run, progress, keys = self._run, self._progress, self.experiment.validation
        metrics: dict[str, float] = {}
        if run.val is None:
            is_best = progress.step >= run.total_steps
        else:
            self._session.ranks.copy_from_main(run.buffers)
            metrics = evaluate(self.task, self.model, run.val)
            if keys.on_train:
                metrics |= {
                    f"train_{name}": value for name, value in evaluate(self.task, self.model, run.train).items()
                }
            if not math.isfinite(metrics["loss"]):
                raise NotFinite("validation loss", progress.step)
            if keys.metric not in metrics:
                raise InputError(
                    f"validation.metric: the task gave no {keys.metric!r}. {suggestion(keys.metric, metrics)}"
                )
            examples = predict(self.task, self.model, run.val, keys.examples) if keys.examples else []
            is_best = progress.after_validation(self.experiment, mode_of(self.task), metrics[keys.metric])
            run.reporter.validation(metrics, is_best, examples)
            # A metric can be undefined throughout, as is the correlation of constant predictions.
            is_best = is_best or progress.best is None
        progress.close_validation(metrics)
        if is_best:
            run.recorder.best_model(self.task, self.model, progress.step, metrics)
        wishes = [bool(callback.on_validation(self, self._result())) for callback in self._callbacks]
        if self._session.ranks.add([any(wishes)])[0] and not self.finished:
            progress.ended_early = "a callback ended the run"
            if run.val is None:
                run.recorder.best_model(self.task, self.model, progress.step, metrics)
        self._checkpoint_if_scheduled()

    def _result(self) -> Result:
        progress = self._progress
        metrics = {name: math.nan if value is None else value for name, value in progress.last_metrics.items()}
        epoch = progress.step / self._run.loader.plan.steps_per_epoch
        return Result(progress.step, epoch, progress.last_train_loss, metrics.get("loss"), metrics)

    def _position(self) -> tuple[int, bool, str | None]:
        return self._progress.step, self._progress.validation_due, self._progress.ended_early

    def _checkpoint_if_scheduled(self) -> None:
        every = self.experiment.checkpoint.every_steps
        if every and self._progress.step % every == 0:
            self._checkpoint()

    def _checkpoint(self) -> None:
        if self._position() != self._saved:
            self._run.reporter.flush()
            self._run.recorder.checkpoint(self.model, self._run.updater.optimizer, self._progress)
            self._saved = self._position()

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Stopped, PeerLost) as error:
            # Both arise before an update, so the weights are whole. Running statistics may have moved, though.
            with self._ending_on_error():
                if isinstance(error, Stopped) or not self._run.buffers:
                    self._checkpoint()
                self._close(error)
            raise
        except BaseException as error:
            if isinstance(error, NotFinite):
                self._session.vitals.losses = {"loss": math.nan}
            with keeping_first_error():
                self._close(error)
            raise

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            with contextlib.closing(self._run):
                self._run.recorder.flush()
        except BaseException as failure:
            # A stop whose checkpoint was not stored is a failure. Any other error stays the run's reason.
            is_first = error is None or isinstance(error, Stopped | PeerLost)
            with keeping_first_error():
                self._session.close(failure if is_first else error, self._progress.ended_early)
            raise
        self._session.publish()
        self._session.close(error, self._progress.ended_early)
        if error is None:
            self._run.reporter.end()
