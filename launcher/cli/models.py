"""Defines the verbs that use a run's model or one of its checkpoints."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from launcher.cli.cluster import wait_if_asked
from launcher.cli.local import train_here
from launcher.cli.options import Force, Json, Procs, RunArgument, Wait, with_locator
from train_entry.console import print_columns
from train_entry.errors import InputError, quoted

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator
    from train_entry.commands.models import ModelRequest

verbs = typer.Typer()

Split = Literal["train", "val", "test"]
DataFile = Annotated[str | None, typer.Option("--data", metavar="FILE", help="A data file, in place of a split.")]
Source = Annotated[
    str | None, typer.Option(metavar="NAME", help="One of data.sources: its split alone, or its keys for --data.")
]
Model = Annotated[
    str | None, typer.Option("--model", help="A fine-tuned model's hub name or folder. RUN is then an experiment file.")
]
Step = Annotated[
    str | None,
    typer.Option("--step", metavar="N", help="A kept checkpoint's step, or `last`, in place of the best model."),
]


@verbs.command()
@with_locator
def evaluate(
    locator: "Locator",
    run: RunArgument,
    data: DataFile = None,
    model: Model = None,
    split: Annotated[Split, typer.Option(help="Which of the experiment's data to score.")] = "val",
    source: Source = None,
    step: Step = None,
    report: Annotated[
        bool, typer.Option("--report", help="Add each label's scores, and the confusion matrix.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Score the best model."""
    from train_entry.commands.inference import print_scores

    print_scores(_request(run, locator, data, model, split, step).replace(data_source=source), report, as_json)


@verbs.command()
@with_locator
def predict(
    locator: "Locator",
    run: RunArgument,
    data: DataFile = None,
    model: Model = None,
    split: Annotated[Split, typer.Option(help="Which of the experiment's data to use without --data.")] = "test",
    source: Source = None,
    step: Step = None,
    gif: Annotated[
        str | None, typer.Option(metavar="DIR", help="Draw each predicted pose, beside its reference.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="URL", help="A .jsonl, .csv, .tsv or .parquet file to write."),
    ] = None,
    procs: Procs = None,
    on_cluster: Annotated[bool, typer.Option("--cluster", help="Predict in a job.")] = False,
    wait: Wait = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Print each input beside the best model's prediction, as JSON Lines, or write them to a file."""
    _check_flags_of_cluster(on_cluster, procs, wait)
    if output is None and (on_cluster or overwrite or (procs or 1) > 1):
        raise InputError("--procs, --cluster and --overwrite are for a file. Name one with --output.")
    if output and gif:
        raise InputError("--gif draws what is printed. Leave out --output.")
    locator = replace(locator, needs_cluster=on_cluster)
    request = _request(run, locator, data, model, split, step).replace(data_source=source)
    if output is None:
        from train_entry.commands.inference import print_predictions

        return print_predictions(request, gif)

    from launcher.actions.runs.gpus import processes_for
    from train_entry.commands.models import find_model
    from train_entry.commands.prediction.joining import format_of
    from train_entry.commands.prediction.node import predict_share, waiting_workers
    from train_entry.commands.prediction.work import plan_prediction
    from train_entry.storage.scratch import scratch_folder
    from train_entry.supervision.topology import Topology

    file = locator.with_endpoint(output)
    format_of(file)
    device = locator.overrides.get("train.device")
    count = 0 if on_cluster else procs or processes_for(device)
    with scratch_folder() as scratch, waiting_workers(count) as workers:
        found = find_model(request, scratch / "model", labelled=False)
        file = replace(file, endpoint=file.endpoint or found.experiment.storage.endpoint_url)
        work = plan_prediction(found, file, overwrite, device)
        if not on_cluster:
            work.parts.begin(work.plan)
            predict_share(work, found.experiment.to_dict(), Topology(count), workers, is_pod=False)
            print_columns([(file,)])
            return
        from launcher.actions.submitting.predicting import submit_prediction

        submitted = submit_prediction(found, work, locator, force)
    wait_if_asked(submitted, wait, result=f"The predictions are in {file}.")


@verbs.command()
@with_locator
def download(
    locator: "Locator",
    run: RunArgument,
    target: Annotated[str, typer.Argument(metavar="DIR", help="A folder that is new, empty, or an earlier download.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Export a plain model to serve or publish, with any adapter in its base.")
    ] = False,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        typer.Option(help="The export's type, by default the base's if that keeps the update. It implies --merge."),
    ] = None,
    step: Step = None,
) -> None:
    """Fetch the best model, checked against its hashes."""
    from launcher.actions.runs.downloading import download_model
    from train_entry.storage import Location

    source = locator.run_folder(run)
    folder = Location.parse(target, source.root.endpoint)
    download_model(source, folder, merge, locator.overrides, parsed_step(step), dtype)
    print_columns([(folder,)])


@verbs.command()
@with_locator
def fork(
    locator: "Locator",
    run: RunArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new run's name. Its output lies beside RUN's.")],
    step: Annotated[str, typer.Option(metavar="N", help="A kept checkpoint's step, or `last`.")] = "last",
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Start at step 0 with a new optimizer, so that any key may change.")
    ] = False,
    procs: Procs = None,
    on_cluster: Annotated[bool, typer.Option("--cluster", help="Submit the new run as a job.")] = False,
    wait: Wait = False,
) -> None:
    """Train a new run on from a checkpoint, with the keys of --set changed."""
    from launcher.actions.runs import forking

    _check_flags_of_cluster(on_cluster, procs, wait)
    changes = dict(locator.overrides)
    # The other keys are the new run's, and must not change which run RUN is.
    for_parent = {key: value for key, value in changes.items() if key == "storage.endpoint_url"}
    parent = replace(locator, overrides=for_parent, needs_cluster=on_cluster).run_folder(run)
    with forking.starting_fork(parent, name, parsed_step(step), changes, weights_only) as experiment:
        if not on_cluster:
            train_here(experiment, procs)

        from launcher.actions.submitting.submission import submit_source

        submitted = submit_source(experiment, context=locator.context, namespace=locator.namespace)
    wait_if_asked(submitted, wait)


def _check_flags_of_cluster(on_cluster: bool, procs: int | None, wait: bool) -> None:
    if on_cluster and (procs or 1) > 1:
        raise InputError("--procs is for this machine. With --cluster, set cluster.nodes and cluster.procs_per_node.")
    if wait and not on_cluster:
        raise InputError("--wait is for a job. Add --cluster.")


def parsed_step(text: str | None) -> Any:
    """Returns the value of `--step`: a number, "last" or None."""
    if text is None or text == "last":
        return text
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise InputError(f"--step: expected a step's number or `last`, not {quoted(text)}.")
    return int(text)


def _request(
    run: str, locator: "Locator", data: str | None, model: str | None, split: Split, step: str | None
) -> "ModelRequest":
    from train_entry.storage import Location

    request = locator.model_request(run, model, parsed_step(step))
    return request.model_copy(update={"data": data and Location.parse(data).escaped(), "split": split})
