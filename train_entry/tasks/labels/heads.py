"""Chooses the labels of a transformers model's head: those of the data, of a teacher, or of a trained model."""

from typing import Any

from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.labels.label_set import Labels
from train_entry.data.reading import refuse_or_warn
from train_entry.data.streams import Examples
from train_entry.errors import InputError, listed, quoted
from train_entry.models.heads import label_names
from train_entry.models.sources import ModelSource
from train_entry.tasks.distillation import TEACHER_KEY
from train_entry.tasks.labels.objectives import LabelObjective, label_objective, labels_in, matching_or_unknown
from train_entry.tasks.labels.reading import is_multi_label
from train_entry.tasks.objective import check_takes_labels
from train_entry.tasks.transformer.task import TransformerHeadTask

_DECLARED = "labels_are_declared"
_FOR_NUMBERS = "To predict numbers, use task: regression with data.targets."


def objective_for_training(task: TransformerHeadTask, train: Examples) -> LabelObjective:
    """Returns the objective of a run, with the labels of its teacher, of `train.init_from`, or else of its data."""
    _check_keys(task)
    distill, found = task.experiment.distill, labels_in(task, train)
    if distill:
        labels = _stored_labels(task.trained_source(distill.teacher, TEACHER_KEY), TEACHER_KEY)
        _check_knows(labels, labels.matching(found, by_index=True), TEACHER_KEY, "Choose a teacher for these labels.")
    elif task.origin and task.origin_task == task.experiment.task:
        labels = _stored_labels(task.origin, "train.init_from")
        advice = "For a new head on its encoder, remove train.init_from, and name that run in model.pretrained."
        if not task.origin.card():  # peft stores no labels
            advice = "Put a config.json with its id2label beside the adapter, or give the labels as numbers from 0."
        _check_knows(labels, matching_or_unknown(labels, found), "train.init_from", advice)
    else:
        labels = Labels.of_training_data(found)
    if (count := task.model_keys.config.get("num_labels", len(labels))) != len(labels):
        raise InputError(
            f"model.config.num_labels: it is {quoted(count)}, and the task has {len(labels)} labels. "
            f"Remove the key. {_FOR_NUMBERS}"
        )
    objective = label_objective(task, labels, "name or index" if distill else "name")
    objective.fit(train)
    return objective


def objective_of_trained(task: TransformerHeadTask, hf_config: Any, path: ModelPath) -> LabelObjective:
    """Returns the objective of the trained model at `path`, and refuses one whose head is of another kind."""
    labels, trained_for = Labels(label_names(hf_config), getattr(hf_config, _DECLARED, False)), hf_config.problem_type
    if len(labels) < 2:
        raise InputError(f"{path} gives one number, and chooses no label. Name a model with two labels or more.")
    if trained_for not in (None, problem_type(task)):
        reading = "any labels, each by itself" if is_multi_label(task) else "one label: the one with the highest logit"
        advice = _FOR_NUMBERS if trained_for == "regression" else "Set data.multi_label to fit it."
        refuse_or_warn(
            f"{path} was trained for {trained_for}, and is read as choosing {reading}. {advice}", task.is_lenient
        )
    # podtrain sorts the labels that it finds in the data, so their numbers mean nothing to the user.
    by_index = task.experiment.distill or not task.has_own_model
    return label_objective(task, labels, "name or index" if by_index else "name")


def labels_config(labels: Labels) -> dict[str, Any]:
    """Returns the values of a transformers config that name the labels."""
    order = {_DECLARED: True} if labels.are_declared else {}
    return {"id2label": dict(enumerate(labels.names)), "label2id": labels.ids} | order


def problem_type(task: TransformerHeadTask) -> str:
    """Returns transformers' name for the task's kind of head."""
    return "multi_label_classification" if is_multi_label(task) else "single_label_classification"


def _check_keys(task: TransformerHeadTask) -> None:
    """Refuses the keys that ask for another kind of head."""
    keys = task.model_keys
    if keys.criterion and not is_multi_label(task):
        check_takes_labels(keys.criterion, f"Remove the key. {_FOR_NUMBERS}")
    if (wanted := keys.config.get("problem_type")) not in (None, problem_type(task)):
        advice = _FOR_NUMBERS if wanted == "regression" else "data.multi_label decides how many labels a row has."
        raise InputError(
            f"model.config.problem_type: this run is a {problem_type(task)}, and cannot train for "
            f"{quoted(wanted)}. Remove the key. {advice}"
        )
    for name in sorted({"id2label", "label2id"} & keys.config.keys()):
        log.warning("model.config.%s has no effect, because the labels are named in the data. Remove it.", name)


def _stored_labels(source: ModelSource, key: str) -> Labels:
    """Returns the labels in the config.json of a trained model, which the experiment names in `key`."""
    hf_config = source.read_json()
    if not hf_config:
        raise InputError(f"{key}: {source.name} has no config.json that can be read. Name a fine-tuned model.")
    id2label = hf_config.get("id2label") or {index: f"LABEL_{index}" for index in range(hf_config.get("num_labels", 2))}
    return Labels([str(id2label[index]) for index in sorted(id2label, key=int)], _DECLARED in hf_config)


def _check_knows(labels: Labels, names: dict[str, str], key: str, advice: str) -> None:
    """Refuses a trained model that lacks one of the training data's labels, which `names` maps to the model's."""
    if unknown := sorted(label for label, name in names.items() if name not in labels.ids):
        raise InputError(f"{key}: its labels are {listed(labels.names)}; data.train has {quoted(unknown[0])}. {advice}")
