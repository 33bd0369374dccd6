"""Runs `evaluate` and `predict`, in a process of their own, since the launcher imports no torch."""

import sys
from pathlib import Path
from typing import Any, Literal

from train_entry.commands.requests import serve_request
from train_entry.config.experiment import Experiment
from train_entry.config.reading import read_document
from train_entry.config.section import DataPath, ModelPath
from train_entry.console import print_columns
from train_entry.errors import InputError
from train_entry.loading import build_experiment, load_experiment
from train_entry.models.config import TransformerModel
from train_entry.pod_contract import VERSION
from train_entry.runs.folder import RunFolder
from train_entry.runs.history import json_line
from train_entry.runs.identity import data_identity, model_identity
from train_entry.runs.model_card import CARD, ModelCard
from train_entry.runs.pinning import pinned_path, with_pinned_data
from train_entry.storage import Location
from train_entry.storage.cache import local_folder
from train_entry.storage.hub import hub_commit
from train_entry.storage.records import Value
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.base import encode_split, examples_of
from train_entry.tasks.capabilities import Animates, LoadsPretrained
from train_entry.tasks.registry import spec_class, spec_of, task_of

_KEYS_FOR_ANY_MODEL = ("generation", "chat_template", "chat_template_params")


class Request(Value):
    """The arguments of `evaluate` or `predict`, as the launcher passes them."""

    verb: Literal["evaluate", "predict"]
    run: str
    """A run folder, or a model folder that was downloaded from one. With `model`, it is an experiment file."""
    model: str | None
    endpoint: str | None
    overrides: dict[str, Any]
    data: str | None
    split: str
    as_json: bool
    gif: str | None = None


def serve(request: Request, scratch: Path) -> None:
    """Loads the model, and prints its scores or its predictions. `scratch` takes a run's model and the shards."""
    experiment, card, folder = (
        _find_pretrained_model(request) if request.model else _find_trained_model(request, scratch / "model")
    )
    data = DataPath(request.data).resolved(None, experiment.storage.endpoint_url) if request.data else None
    data = data and pinned_path(data, dict(card.revisions))
    examples = examples_of(spec_of(experiment), data, request.split, request.verb == "evaluate")

    # Only now, so that a mistake above is reported without the wait for torch.
    from train_entry.distributed.context import Context
    from train_entry.distributed.devices import choose_device
    from train_entry.training.evaluation import Evaluator

    task = task_of(experiment)
    device = choose_device(request.overrides.get("train.device") or "auto", 0, 1)
    precision = experiment.train.precision if device.type == "cuda" else "fp32"
    task.context = context = Context(
        device=device,
        precision=precision,
        cache_folder=Location(str(scratch / "cache")),  # on disk, so that the data need not fit in memory
        revisions=card.revisions,
        first_version=card.first_version,
    )
    if isinstance(folder, ModelPath):
        assert isinstance(task, LoadsPretrained)
        model = task.load_pretrained(folder)
    else:
        model = task.load(folder)
    evaluator = Evaluator(task, model.to(device), experiment, context)
    encoded = encode_split(task, examples, training=False)
    if request.verb == "predict":
        predictions = evaluator.predictions(encoded)
        for number, (example, prediction) in enumerate(zip(examples, predictions, strict=True), start=1):
            if request.gif:
                if not isinstance(task, Animates):
                    raise InputError("--gif: this model predicts nothing that can be drawn.")
                file = Location.parse(request.gif, request.endpoint) / f"{number:05d}.gif"
                file.write(task.animate(example, prediction))
                prediction["gif"] = file.url
            sys.stdout.write(json_line(_output_row(task.shown(example), prediction)))
    elif request.as_json:
        sys.stdout.write(json_line(evaluator.evaluate(encoded)))
    else:
        print_columns([(name, f"{value:.6g}") for name, value in evaluator.evaluate(encoded).items()])


def _find_pretrained_model(request: Request) -> tuple[Experiment, ModelCard, ModelPath]:
    """Returns the experiment, card and path for `--model`, a model that podtrain need not have trained.

    The experiment only describes the data, and how to generate. The card is made up, to carry the commit of a hub
    model.
    """
    document, base = read_document(request.run, request.overrides)
    if not issubclass(spec_class(str(document.values.get("task"))).Model, TransformerModel):
        raise InputError("--model is for tasks that fine-tune a transformer. Name a run as RUN instead.")
    keys = document.values.get("model")
    kept = {key: keys[key] for key in _KEYS_FOR_ANY_MODEL if isinstance(keys, dict) and key in keys}
    for key, value in {"model": {"pretrained": request.model} | kept, "distill": None}.items():
        document.override(key, value)
    experiment = build_experiment(document, base)
    path = spec_of(experiment).model_keys.pretrained
    revision = request.overrides.get("model.revision")
    revisions = {path.url: hub_commit(path.url, revision, "--model")} if path.on_hub else {}
    model_identity(path, revisions, "--model")  # refuses a folder with no model in it
    return experiment, ModelCard(experiment={}, revisions=revisions, first_version=VERSION), path


def _find_trained_model(request: Request, scratch: Path) -> tuple[Experiment, ModelCard, Path]:
    """Returns the experiment, card and local folder of a run's best model, or of a downloaded one."""
    root = Location(request.run, request.endpoint)
    run = RunFolder(root)
    if run.exists():
        run.models.fetch(Location(str(scratch)))
    folder = scratch if run.exists() else local_folder(root)
    card = ModelCard.required(Location(str(folder / CARD)))
    # The run's own file has the paths of its latest start, and the card those of the start that found the best.
    values = run.experiment_values() if run.exists() else card.experiment
    # A job stored its pods' address of the store, which need not be ours.
    endpoint_override = {"storage.endpoint_url": request.endpoint} if request.endpoint or "cluster" in values else {}
    # The folder may have moved, and an adapter's base is looked for in it.
    overrides = endpoint_override | request.overrides | {"output": root.url}
    experiment = with_pinned_data(load_experiment(values, overrides), card.revisions)
    if experiment.data.val_fraction and request.verb == "evaluate" and not request.data:
        _check_split_is_the_same(run, experiment.data.train)
    return experiment, card, folder


def _check_split_is_the_same(run: RunFolder, train: object) -> None:
    """Raises `InputError` if `data.train` has changed since training.

    Drawn again from other rows, the held-out fraction would hold some that were trained on.
    """
    record = run.record()
    if record is None or not isinstance(train, DataPath):
        return
    if record.identity.get("data.train") != data_identity(train, "data.train"):
        raise InputError(f"{train} has changed since training, so its held-out share is lost. Name a file with --data.")


def _output_row(shown: dict[str, Any], prediction: dict[str, Any]) -> dict[str, Any]:
    """Returns an example's input and its prediction as one row. An input named as an output gets `input_`."""
    return {f"input_{name}" if name in prediction else name: value for name, value in shown.items()} | prediction


def _serve(values: dict[str, Any]) -> None:
    with scratch_folder() as scratch:
        serve(Request.model_validate(values), scratch)


if __name__ == "__main__":
    serve_request(_serve)
