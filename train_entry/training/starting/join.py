"""The second half of a start, which joins a group of ranks, restores the state and builds the training loop."""

from train_entry.console import log
from train_entry.data.mixing.plan import MixedPlan
from train_entry.data.plan import default_micro_batches
from train_entry.distributed.determinism import describe_platform, warn_of_other_platforms
from train_entry.distributed.ranks import Ranks
from train_entry.errors import InputError, listed
from train_entry.optim.schedules import LearningRate, warmup_steps
from train_entry.pod_contract import VERSION
from train_entry.runs.folder import RunFolder
from train_entry.runs.old_records import has_outdated_scores
from train_entry.training.evaluation.selection import ModelSelection
from train_entry.training.loop import TrainingLoop
from train_entry.training.progress import LoopState, Progress
from train_entry.training.starting.activation_room import take_room_after_crash
from train_entry.training.starting.fast_path_check import check_fast_path
from train_entry.training.starting.load import Loaded
from train_entry.training.starting.micro_batches import settle_micro_batches
from train_entry.training.starting.peers import take_from_peers
from train_entry.training.starting.replica import Replica
from train_entry.training.starting.session import Session
from train_entry.training.train_module import Update


def join(replica: Replica, ranks: Ranks, session: Session) -> TrainingLoop:
    """Lays the model out over the ranks, gives all of them the furthest state, and returns the loop."""
    loaded, module, output = replica.loaded, replica.module, replica.output
    experiment, context = loaded.experiment, loaded.context
    context.ranks = ranks
    module.group = session.group
    module.strategy.join(ranks)
    output.join(ranks, session.group, session.attempt_id, session.trains)
    platforms = ranks.all_gather_values(describe_platform(context.device)) if experiment.train.exact else []
    state = take_from_peers(replica, ranks) or _resume(replica, ranks, session)

    progress = state.progress
    if progress.step > replica.total_steps and RunFolder(experiment.output).fork_mark.exists():
        raise InputError(
            f"This fork would end at step {replica.total_steps}, and begins at {progress.step}. "
            "Make it longer, or lower --step."
        )
    check_fast_path(loaded.task, module.strategy, progress, context)
    settle_micro_batches(progress, replica, ranks, session)
    take_room_after_crash(replica, session)
    progress.platform = (progress.platform or platforms[0]) if platforms else None
    if progress.platform:
        warn_of_other_platforms(progress.platform, platforms)
    elif experiment.optimizer.type == "muon":
        _warn_of_drifting_copies(ranks.all_gather_values(describe_platform(context.device)))
    learning_rate = _learning_rate(loaded, progress.warmup_steps, replica.total_steps)
    if progress.step == 0:
        loaded.task.check_data(loaded.splits)
        learning_rate.check_warmup_fits()
        _try_scorers(replica, ranks)

    if output.uploader.writer is None:
        _log_summary(replica, progress)
        replica.trackers.restart(session.attempt_id if ranks.is_main else None, output.backlog.after)
    for row in output.begin_writing(session.attempt_id, session.heartbeat):
        replica.trackers.add_row(row)
    loop = TrainingLoop(replica, state, learning_rate, session)
    if not loop.finished:
        _upgrade_state(state, replica, ranks)
        _follow_scorer(state.selection, replica, ranks)
    return loop


def _resume(replica: Replica, ranks: Ranks, session: Session) -> LoopState:
    """Returns the loop's state from the newest checkpoint, or else that of a first start."""
    experiment, module = replica.loaded.experiment, replica.module
    replica.state = None  # the weights are overwritten in place
    module.record_last_update(None)
    if replica.loaded.context.is_sharded:  # its state is that of other pieces, or of a step that is undone
        module.optimizer.state.clear()
    if stored := replica.output.resume(LoopState.can_read):
        state = LoopState.from_stored(stored)
        if state.selection.best and state.selection.best_loss is None:  # then only the model's record has it
            state.selection.best_loss = replica.output.best_model.loaded.metrics.get("loss")
        session.heartbeat.stats.saved_position = state.progress.position
        log.info("Resuming from step %d.", state.progress.step)
    else:
        module.strategy.broadcast_initial_weights()
        first_count = ranks.run_on_main(lambda: RunFolder(experiment.output).first_process_count(ranks.world_size))
        warmup = warmup_steps(experiment.schedule, replica.total_steps)
        progress = Progress(default_micro_batches(experiment, first_count), warmup)
        state = LoopState(progress, ModelSelection(), module.scaler)
    state.saved_position = state.position_and_end
    module.record_last_update(Update(session.group, step=-1, factor=None, lr=0.0))
    return replica.adopt(state, session.group)


def _upgrade_state(state: LoopState, replica: Replica, ranks: Ranks) -> None:
    """Marks the state as this version's, with a notice if it was not. This is a collective.

    If the best score cannot be compared with later ones, the best model is copied aside and chosen anew.
    """
    if state.progress.version == VERSION:
        return
    log.info(
        "Notice: another version of podtrain stored this checkpoint, and this is %s. If CHANGELOG.md names a change to "
        "this task's data, training or metrics, the rest of the run follows it.",
        VERSION,
    )
    if has_outdated_scores(state.to_stored(), replica.loaded.experiment.task):
        _choose_best_anew(state.selection, replica, ranks)
    state.progress.version = VERSION


def _try_scorers(replica: Replica, ranks: Ranks) -> None:
    """Has one rank try the scorers, and raises its error on all. This is a collective."""
    if not ((validator := replica.validator) and validator.evaluator.scorers):
        return

    def problem() -> str | None:
        try:
            tokenizer = getattr(replica.loaded.task, "tokenizer", None)
            validator.evaluator.scorers.try_on_references(validator.val.scorer_rows, tokenizer)
        except InputError as error:
            return f"{error} This was a trial before training, with references in place of completions."
        return None

    if found := ranks.run_on_main(problem):
        raise InputError(found)


def _follow_scorer(selection: ModelSelection, replica: Replica, ranks: Ranks) -> None:
    """Chooses the best model anew if the code of the scorer that chose it has changed. This is a collective."""
    if not ((validator := replica.validator) and validator.config.choosing_scorer):
        return
    digest = ranks.run_on_main(lambda: validator.evaluator.scorers.digest)
    if selection.best and digest != selection.scorer_digest:
        log.info("Notice: the code of the scorer %s has changed.", validator.config.choosing_scorer)
        _choose_best_anew(selection, replica, ranks)
    selection.scorer_digest = digest


def _choose_best_anew(selection: ModelSelection, replica: Replica, ranks: Ranks) -> None:
    """Copies the best model aside, and forgets its score. This is a collective."""
    best, best_model = selection.best, replica.output.best_model.loaded
    assert best
    folder = RunFolder(replica.loaded.experiment.output)
    copy = folder.root / f"model-of-step-{best['step']}"

    def copy_aside() -> None:
        folder.models.fetch(copy, best_model if best_model.step == best["step"] else None)

    ranks.run_on_main(copy_aside)
    log.warning(
        "The best %s so far, %.4g, cannot be compared with later ones, so the next validation chooses the best "
        "model anew. The best model so far is kept in %s.",
        best["metric"],
        best["value"],
        copy,
    )
    selection.forget_best()


def _warn_of_drifting_copies(platforms: list[str]) -> None:
    """Each rank makes Muon's update by itself, in bf16, so only ranks of one kind keep the same weights."""
    if len(kinds := sorted(set(platforms))) > 1:
        log.warning(
            "optimizer.type: muon rounds differently on %s, so the processes' copies of the model drift apart. "
            "Keep the job on one kind of hardware, or use adamw.",
            " and on ".join(kinds),
        )


def _learning_rate(loaded: Loaded, warmup: int, steps: int) -> LearningRate:
    schedule, hidden_size = loaded.experiment.schedule, None
    if schedule.type == "noam" and (hidden_size := loaded.task.hidden_size(loaded.model)) is None:
        raise InputError("schedule.type: noam scales by the model's width. Define hidden_size(model) in the task.")
    return LearningRate(schedule, loaded.experiment.optimizer.lr, warmup, steps, hidden_size)


def _log_summary(replica: Replica, progress: Progress) -> None:
    loaded, plan, steps = replica.loaded, replica.plan, replica.total_steps
    parameters, context = list(loaded.model.parameters()), loaded.context
    total = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    log.info("Data: %s training and %s validation examples.", f"{plan.count:,}", f"{len(loaded.splits.val or ()):,}")
    if isinstance(plan, MixedPlan):
        log.info("Sources: %s.", listed((f"{name} {float(share):.1%}" for name, share in plan.shares.items()), 20))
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
    if (shards := replica.module.strategy.shards.world_size) > 1:
        log.info("Each copy of the model is sharded over %d processes.", shards)
