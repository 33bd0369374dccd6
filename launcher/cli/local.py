"""The verbs that work with an experiment on this machine."""

import json
import sys
from typing import Annotated, Any

import typer

from launcher.cli.options import Assignments, ExperimentFile, FromStep, Json, Overwrite, overrides
from train_entry.console import log, print_columns
from train_entry.errors import listed

verbs = typer.Typer()


@verbs.command()
def run(
    file: ExperimentFile,
    procs: Annotated[int, typer.Option(min=1, max=1024, help="Processes to train with.")] = 1,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    from_step: FromStep = None,
) -> None:
    """Train here. Resumes if the output holds this run."""
    from launcher.local import run_here
    from train_entry.config.loading import load_experiment
    from train_entry.runs.folder import RunFolder

    experiment = load_experiment(file, overrides(assignments))
    outcome = run_here(experiment, procs, overwrite, from_step)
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
    data: Annotated[bool, typer.Option("--data", help="Read the data too, and print its counts.")] = False,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Check an experiment file."""
    from launcher.local import check_local_inputs, describe_data
    from train_entry.config.loading import load_experiment

    experiment = load_experiment(file, overrides(assignments))
    check_local_inputs(experiment)
    splits = describe_data(experiment) if data else {}
    if as_json:
        print(json.dumps({"valid": True, "name": experiment.name, "task": experiment.task, "data": splits}))
    else:
        print_columns([(f"{file} is valid.",)])
        print_columns([(split, _in_words(facts)) for split, facts in splits.items()])


def _in_words(facts: dict[str, Any]) -> str:
    def phrase(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return f"{len(value):,} {name}: {listed((f'{key} ({count:,})' for key, count in value.items()), 20)}"
        return f"{value:,} {name}" if isinstance(value, int) else f"{name} {value}"

    return "; ".join(phrase(name, value) for name, value in facts.items())
