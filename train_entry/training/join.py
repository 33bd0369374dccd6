"""The second half of a start: what depends on the ranks and on the attempt, up to a loop that is ready to train."""

from typing import Any

from train_entry.checkpointing.checkpointer import Checkpointer
from train_entry.checkpointing.export import ModelExporter
from train_entry.config.experiment import Experiment
from train_entry.config.optimization import Plateau
from train_entry.console import log
from train_entry.data.plan import BatchPlan, total_steps
from train_entry.distributed.determinism import describe_platform, warn_of_other_platforms
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.strategy import Replicated
from train_entry.errors import InputError
from train_entry.optim.schedules import LearningRate, warmup_steps
from train_entry.runs.admission import check_process_count
from train_entry.runs.folder import RunFolder
from train_entry.runs.inputs import check_inputs_unchanged
from train_entry.tasks.base import mode_of
from train_entry.tasks.capabilities import check_data
from train_entry.tracking.choice import start_trackers
from train_entry.training.coordinator import Coordinator
from train_entry.training.evaluation import Evaluator
from train_entry.training.load import Loaded
from train_entry.training.loader import Loader
from train_entry.training.loop import TrainingLoop
from train_entry.training.metrics_logger import MetricsLogger
from train_entry.training.progress import LoopState, Progress
from train_entry.training.selection import ModelSelection, SelectionRules
from train_entry.training.session import Session
from train_entry.training.train_module import TrainModule
from train_entry.training.validation import Validator


def join(loaded: Loaded, ranks: Ranks, session: Session) -> TrainingLoop:
    """Lays the model out over the ranks, resumes from the newest whole checkpoint, and returns the loop."""
    experiment, task, context = loaded.experiment, loaded.task, loaded.context
    context.ranks = ranks
    platforms = ranks.all_gather_object(describe_platform(context.device)) if experiment.train.exact else []
    train_data, val_data = _precompute(loaded, ranks, session)

    strategy = Replicated(ranks, experiment.train.exact)
    model = strategy.wrap(loaded.model)
    module = TrainModule(task, model, task.used_rows(model, train_data), experiment, context, strategy)
    plan = BatchPlan(experiment.train, experiment.seed, len(train_data), task.lengths(train_data))
    steps = total_steps(experiment.train, plan.steps_per_epoch)

    exporter = ModelExporter(task, experiment, context)
    checkpointer = Checkpointer(experiment, model, module.optimizer, exporter, ranks, strategy)
    state = _resume(checkpointer, module, experiment, ranks, steps)
    progress = state.progress
    progress.platform = (progress.platform or platforms[0]) if platforms else None
    if progress.platform:
        warn_of_other_platforms(progress.platform, platforms)
    learning_rate = _learning_rate(loaded, progress.warmup_steps, steps)
    if progress.step == 0:
        check_data(task, loaded.splits)
        learning_rate.check_warmup_fits()
    _log_summary(loaded, plan, progress, steps)

    checkpointer.begin_attempt(session.attempt_id, session.scratch, session.heartbeat)
    logger = MetricsLogger(
        state=state,
        total_steps=steps,
        steps_per_epoch=plan.steps_per_epoch,
        print_every=experiment.logging.every_steps,
        device=context.device,
        heartbeat=session.heartbeat,
        save_row=checkpointer.save_metrics,
        trackers=start_trackers(experiment, session.attempt_id, progress.step) if ranks.is_main else [],
    )
    logger.log_start()

    validator = None
    if (val_examples := loaded.splits.val) is not None:
        evaluator = Evaluator(task, model, experiment, context)
        validator = Validator(
            experiment.validation, evaluator, strategy, train_data, val_data, lambda i: task.shown(val_examples[i])
        )
    own = module.track_gradients(progress.micro_batches)
    return TrainingLoop(
        state=state,
        total_steps=steps,
        steps_per_epoch=plan.steps_per_epoch,
        validate_every=experiment.validation.every_steps or plan.steps_per_epoch,
        checkpoint_every=experiment.checkpoint.every_steps,
        loader=Loader(task, train_data, plan, progress.micro_batches, own, experiment),
        coordinator=Coordinator(ranks, module.loss_terms, session.should_stop),
        learning_rate=learning_rate,
        module=module,
        validator=validator,
        rules=_selection_rules(loaded, progress.warmup_steps),
        checkpointer=checkpointer,
        logger=logger,
    )


def _precompute(loaded: Loaded, ranks: Ranks, session: Session) -> tuple[Any, Any]:
    """Returns the training and validation data, after the work on them that the ranks share out."""
    task, splits = loaded.task, loaded.splits
    train_data = task.precompute(loaded.train_data, splits.train, training=True)
    val_data = None if splits.val is None else task.precompute(loaded.val_data, splits.val, training=False)
    ranks.barrier()  # after which every rank has read all its inputs
    ranks.run_on_main(lambda: check_inputs_unchanged(loaded.experiment, session.input_stamps))
    return train_data, val_data


def _resume(
    checkpointer: Checkpointer, module: TrainModule, experiment: Experiment, ranks: Ranks, steps: int
) -> LoopState:
    """Returns the loop's state from the newest checkpoint, or else that of a first start."""
    if stored := checkpointer.load(LoopState.can_read):
        state = LoopState.from_stored(stored)
        module.scaler = state.scaler
        log.info("Resuming from step %d.", state.progress.step)
    else:
        first_count = ranks.run_on_main(lambda: RunFolder(experiment.output).first_process_count(ranks.world_size))
        planned_count = experiment.cluster_config.world_size
        progress = Progress(
            planned_count if planned_count > 1 else first_count, warmup_steps(experiment.schedule, steps)
        )
        state = LoopState(progress, ModelSelection(), module.scaler)

    if experiment.train.micro_batches:
        state.progress.micro_batches = experiment.train.micro_batches
    elif experiment.train.exact:
        check_process_count(experiment, ranks.world_size, state.progress.micro_batches)
        log.info(
            "train.exact: to get these bits in another run, set train.micro_batches: %d.", state.progress.micro_batches
        )
    elif ranks.world_size > state.progress.micro_batches:
        log.info(
            "Notice: train.micro_batches rises from %d to %d, one for each process. "
            "The batches stay the same, but whatever is per micro-batch, such as dropout, falls differently.",
            state.progress.micro_batches,
            ranks.world_size,
        )
        state.progress.micro_batches = ranks.world_size
    return state


def _learning_rate(loaded: Loaded, warmup: int, steps: int) -> LearningRate:
    schedule, hidden_size = loaded.experiment.schedule, None
    if schedule.type == "noam" and (hidden_size := loaded.task.hidden_size(loaded.model)) is None:
        raise InputError("schedule.type: noam scales by the model's width. Define hidden_size(model) in the task.")
    return LearningRate(schedule, loaded.experiment.optimizer.lr, warmup, steps, hidden_size)


def _selection_rules(loaded: Loaded, warmup: int) -> SelectionRules:
    experiment = loaded.experiment
    return SelectionRules(
        metric=experiment.validation.metric,
        mode=mode_of(loaded.task),
        patience=experiment.validation.patience,
        plateau=experiment.schedule if isinstance(experiment.schedule, Plateau) else None,
        peak_lr=experiment.optimizer.lr,
        warmup_steps=warmup,
    )


def _log_summary(loaded: Loaded, plan: BatchPlan, progress: Progress, steps: int) -> None:
    parameters, context = list(loaded.model.parameters()), loaded.context
    total = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    log.info("Data: %s training and %s validation examples.", f"{plan.count:,}", f"{len(loaded.splits.val or ()):,}")
    log.info("Model: %s trainable of %s parameters.", f"{trainable:,}", f"{total:,}")
    log.info(
        "Plan: %s steps, %s per epoch; micro-batches: %d; processes: %d (%s, %s).",
        f"{steps:,}",
        f"{plan.steps_per_epoch:,}",
        progress.micro_batches,
        context.ranks.world_size,
        context.device.type,
        context.precision,
    )
