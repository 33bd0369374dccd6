"""Defines the verbs that work with an experiment on this machine."""

import itertools
import json
import sys
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from launcher.cli.data_output import print_splits
from launcher.cli.options import Assignments, ExperimentFile, Force, FromStep, Json, Overwrite, Procs, overrides
from launcher.cli.row_output import print_row
from train_entry.console import log, print_columns, treat_stdout_as_log
from train_entry.errors import InputError, quoted, suggestion
from train_entry.tasks.registry import BUILT_IN

if TYPE_CHECKING:
    from train_entry.config.experiment import Experiment

verbs = typer.Typer()


@verbs.command()
def init(
    task: Annotated[str, typer.Argument(metavar="TASK", help=", ".join(BUILT_IN))],
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="In place of stdout.")] = None,
) -> None:
    """Print an experiment file to start from."""
    from importlib import resources

    from train_entry.storage import Location

    if task not in BUILT_IN:
        raise InputError(f"There is no task {quoted(task)}. {suggestion(task, BUILT_IN)}")
    text = resources.files("launcher").joinpath(f"starters/{task}.yaml").read_text(encoding="utf-8")
    if output is None:
        sys.stdout.write(text)
    elif (file := Location.parse(output)).exists():
        raise InputError(f"{file} exists. Choose another name.")
    else:
        file.write(text)


@verbs.command()
def schema(as_json: Json = False) -> None:
    """Print the JSON Schema of the experiment file, for editors."""
    from launcher.actions.checking.schema import experiment_schema

    print(json.dumps(experiment_schema(), indent=1))


@verbs.command()
def run(
    file: ExperimentFile,
    procs: Procs = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    from_step: FromStep = None,
    force: Force = False,
) -> None:
    """Train here. Resumes if the output holds this run."""
    from train_entry.loading import load_experiment

    treat_stdout_as_log()
    train_here(load_experiment(file, overrides(assignments)), procs, overwrite, from_step, force)


def train_here(
    experiment: "Experiment",
    procs: int | None,
    overwrite: bool = False,
    from_step: int | None = None,
    force: bool = False,
) -> NoReturn:
    """Trains, prints how that ended, and exits with the run's code."""
    from launcher.actions.runs.local import run_here
    from train_entry.runs.folder import RunFolder

    treat_stdout_as_log()
    outcome = run_here(experiment, procs, overwrite, from_step, force)
    if outcome.ending == "fatal":
        log.error("%s", outcome.reason)
    elif outcome.ending == "evicted":
        log.info("Training was %s. The same command resumes from the last checkpoint.", outcome.reason)
    else:
        status = RunFolder(experiment.output).status()
        best = status and status.best
        score = [("best", f"{best.metric} {best.value:.6g} at step {best.step}")] if best else []
        print_columns([*score, ("model", experiment.output / "model")])
    sys.exit(outcome.exit_code)


@verbs.command()
def validate(
    file: ExperimentFile,
    data: Annotated[
        bool, typer.Option("--data", help="Read the data too: show its counts, lengths and first rows.")
    ] = False,
    row: Annotated[
        str | None,
        typer.Option(metavar="N", help="Show only the row on line N of data.train. Also val:N, test:N or FILE:N."),
    ] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="One GPU's memory, as 80Gi, to check the estimate against.")
    ] = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Check an experiment file."""
    from launcher.actions.checking.plan import check_plan
    from launcher.actions.checking.previewing import check_local_inputs, describe_data, describe_row
    from train_entry.loading import load_experiment
    from train_entry.runs.starting.admission import check_process_count

    experiment = load_experiment(file, overrides(assignments))
    if experiment.train.exact or experiment.cluster_config.is_elastic:  # any other file may be for a smaller run
        check_process_count(experiment, experiment.cluster_config.world_size)
    check_local_inputs(experiment)
    if row is not None:
        found = describe_row(experiment, row)
        return print(json.dumps(found, default=str)) if as_json else print_row(found)
    splits, lengths = describe_data(experiment) if data else ({}, None)
    plan = check_plan(experiment, splits, lengths, gpu_memory)
    if as_json:
        result = {"valid": True, "name": experiment.name, "task": experiment.task, "data": splits}
        print(json.dumps(result | plan.as_json(), default=str))
    else:
        print_columns([(f"{file} is valid.",)])
        print_splits(splits, experiment)
        print_columns(_speeds_in_words(plan.speeds))
        print_columns(plan.estimate.in_words() if plan.estimate else [])
    for warning in plan.warnings:
        log.warning("%s", warning)


@verbs.command()
def preprocess(
    inputs: Annotated[list[str], typer.Argument(metavar="FILE...", help="Text files or tables: paths, globs or URLs.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    tokenizer: Annotated[str | None, typer.Option(help="A hub name, folder or URL.")] = None,
    vocabulary_size: Annotated[
        int | None,
        typer.Option("--train-tokenizer", metavar="SIZE", min=261, help="Train a byte-level BPE, as PREFIX-tokenizer."),
    ] = None,
    max_length: Annotated[int, typer.Option(min=4, max=1 << 24, help="Longer documents are split.")] = 512,
    field: Annotated[str, typer.Option("--text", help="The column of the text, in a table.")] = "text",
    encoding: Annotated[str | None, typer.Option(help="As data.encoding.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Tokenizer threads. By default one per core.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing token files.")] = False,
) -> None:
    """Turn text into token files for masked_lm or causal_lm. Each line is a document."""
    from train_entry.commands import preprocess as preprocessing
    from train_entry.storage import Location

    if (tokenizer is None) == (vocabulary_size is None):
        raise InputError("Give either --tokenizer NAME or --train-tokenizer SIZE.")
    request = preprocessing.Request(
        inputs=inputs,
        output=output,
        tokenizer=tokenizer,
        vocabulary_size=vocabulary_size,
        max_length=max_length,
        field=field,
        encoding=encoding,
        workers=workers,
        overwrite=overwrite,
    )
    notes, prefix = preprocessing.preprocess(request), Location.parse(output)
    counts = [(name, f"{getattr(notes, name):,}") for name in ("documents", "sequences", "tokens")]
    print_columns([*counts, ("data.train", prefix), ("model.tokenizer", tokenizer or f"{prefix}-tokenizer")])


def _speeds_in_words(speeds: dict[int, float]) -> list[tuple[str, str]]:
    rows = []
    for share, sizes in itertools.groupby(speeds, speeds.get):
        fewest, *more = sizes
        rows.append((f"{fewest} to {more[-1]} nodes" if more else f"{fewest} nodes", f"{share:.0%} of full speed"))
    return rows
