"""Builds the optimizer, the batch plan and the rest of what a process keeps from one group to the next."""

from dataclasses import dataclass, replace
from typing import Any

from train_entry.checkpointing.output import RunOutput
from train_entry.console import log
from train_entry.data.mixing.plan import batch_plan
from train_entry.data.mixing.streams import Mixture, map_sources
from train_entry.data.plan import BatchPlan, total_steps
from train_entry.data.streams import Examples
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.strategy import Sharded
from train_entry.distributed.strategy import ParallelStrategy, Replicated
from train_entry.errors import first_line
from train_entry.models.config import TransformerModel
from train_entry.models.memory.footprint import ModelSizes
from train_entry.runs.groups import NO_POSITION
from train_entry.runs.starting.inputs import check_inputs_unchanged, share_digests
from train_entry.tasks.base import Task
from train_entry.tasks.specs import mode_of
from train_entry.tracking.choice import Trackers
from train_entry.training.evaluation.scoring import Evaluator
from train_entry.training.evaluation.sources import ScoredSplit
from train_entry.training.evaluation.validation import Validator
from train_entry.training.progress import LoopState
from train_entry.training.starting.load import Loaded
from train_entry.training.starting.session import Session
from train_entry.training.train_module import TrainModule


@dataclass
class Replica:
    """The model with its optimizer, its data and its plan. It has no state to go on from until its first `join`."""

    loaded: Loaded
    train_data: Any
    module: TrainModule
    plan: BatchPlan
    sizes: ModelSizes | None
    """What decides the model's memory, if that is known."""
    total_steps: int
    validator: Validator | None
    output: RunOutput
    trackers: Trackers
    state: LoopState | None = None

    @property
    def position(self) -> int:
        return self.state.progress.position if self.state else NO_POSITION

    def adopt(self, state: LoopState, group: int) -> LoopState:
        """Makes `state` this replica's. `group` is the one in which it last changed."""
        self.state, self.module.scaler, state.group = state, state.scaler, group
        return state


def prepare(loaded: Loaded, ranks: Ranks, session: Session) -> Replica:
    """Runs the task's `precompute`, which `ranks` share out, and builds the replica from its result."""
    experiment, task, context, splits = loaded.experiment, loaded.task, loaded.context, loaded.splits
    context.ranks = ranks
    train_data = task.precompute(loaded.train_data, splits.train, training=True)
    source_sizes = task.source_sizes(train_data, splits.train) if isinstance(splits.train, Mixture) else {}
    val_data, shown = {}, {}
    if splits.val is not None:
        val_data = map_sources(
            splits.val, lambda name, own: task.precompute(loaded.val_data[name], own, training=False)
        )
        shown = map_sources(splits.val, lambda _, own: _shown_inputs(task, own))
    ranks.barrier()  # after which every rank has read all its inputs
    if session.ranks.local_rank == 0:
        check_inputs_unchanged(experiment, session.input_stamps)
    if session.ranks.is_main:
        share_digests(experiment)

    lengths = task.lengths(train_data)
    sizes = None if lengths is None else _sizes_of(loaded)  # before sharding changes the weights
    strategy = _strategy_for(loaded, session)
    module = TrainModule(task, train_data, context, strategy)
    plan = batch_plan(experiment, len(train_data), lengths, source_sizes)
    validator = None
    if splits.val is not None:
        evaluator = Evaluator(task, loaded.model, experiment, context)
        config = experiment.validation.model_copy(update={"mode": mode_of(task)})
        val = ScoredSplit.of_encoded(evaluator, val_data, splits.val)
        train = ScoredSplit.of_training(evaluator, train_data, splits.train, source_sizes) if config.on_train else None
        validator = Validator(config, val, train, shown, context.precision)
    output = RunOutput(task, module.optimizer, strategy, session.scratch, session.outlives_group)
    steps = total_steps(experiment.train, plan.steps_per_epoch)
    return Replica(loaded, train_data, module, plan, sizes, steps, validator, output, Trackers(experiment))


def _shown_inputs(task: Task, examples: Examples) -> list[dict[str, Any]]:
    """Returns the inputs of the validation examples whose predictions are logged."""
    count = min(task.logged_predictions(examples), len(examples)) if len(examples) else 0
    return [task.shown(examples[index]) for index in range(count)]


def _sizes_of(loaded: Loaded) -> ModelSizes | None:
    """Measures a transformers model that lies on one device."""
    if not isinstance(loaded.experiment.model, TransformerModel) or loaded.task.adaptations.has_device_map:
        return None
    import transformers  # which the other tasks never wait for

    from train_entry.models.memory.measuring import measure_model

    if not isinstance(loaded.model, transformers.PreTrainedModel):
        return None
    try:
        return measure_model(loaded.model, loaded.experiment, loaded.context.device.type)
    except Exception as error:  # an architecture whose config is not understood can still train
        log.warning("Memory is not estimated, so steps are not cut to fit: %s", first_line(error))
        return None


def _strategy_for(loaded: Loaded, session: Session) -> ParallelStrategy:
    """Prepares the model for training on several ranks. If that shards it, the task's adaptations then say so."""
    train, task, context = loaded.experiment.train, loaded.task, loaded.context
    state = ModelState(loaded.model, has_frozen_base=task.adaptations.adapter is not None)
    state.check_types()
    if context.is_sharded:
        has_copy_on_each_node = train.shard == "node" and session.node.world_size < session.planned_processes
        node = session.node if has_copy_on_each_node else None
        strategy = Sharded(state, context.device, context.autocast_dtype, node, train.exact, loaded.rebuild)
        task.adaptations = replace(task.adaptations, sharding=strategy.sharding)
        return strategy
    if train.shard != "none":
        log.info("train.shard: one process holds each copy of the model, so nothing is sharded.")
    return Replicated(state, train.exact)
