"""Defines the `sweep` verb."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import ExperimentFile, Force, Json, with_locator
from train_entry.console import log, print_columns
from train_entry.errors import InputError, TrainingError

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator

verbs = typer.Typer()


@verbs.command()
@with_locator
def sweep(
    locator: "Locator",
    file: ExperimentFile,
    on_cluster: Annotated[bool, typer.Option("--cluster", help="Submit each trial as a job.")] = False,
    procs: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Processes for each local trial; by default its share of the GPUs, or one."),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run the trials of the `sweep` section, and rank them. Continues if the output holds this sweep."""
    from launcher.actions.comparing.runs import table_cell
    from launcher.actions.comparing.scores import score_settings
    from launcher.actions.comparing.settings import settings_of_sweep
    from launcher.actions.comparing.tables import print_table
    from launcher.actions.jobs.guard import Guard
    from launcher.actions.runs.locating import namespace_of
    from launcher.actions.sweeping.runners import ClusterRunner, LocalRunner
    from launcher.actions.sweeping.sweep import Sweeper
    from launcher.manifests.site import Site
    from train_entry.config.experiment import Experiment
    from train_entry.config.reading import read_document, with_overrides
    from train_entry.loading import build_experiment
    from train_entry.runs.folder import RunFolder

    if on_cluster and (procs or 1) > 1:
        raise InputError("--procs is for trials on this machine. With --cluster, set cluster.procs_per_node.")
    if not on_cluster and (locator.context or locator.namespace):
        raise InputError("--context and --namespace are for trials on a cluster. Add --cluster.")
    # Read once, so that editing the file does not change the trials still to come.
    given, base = read_document(file, locator.overrides)
    site, guard = Site(), locator.guard(force)
    if on_cluster:
        cluster = replace(locator, needs_cluster=True).cluster(namespace_of(given))
        site, guard = cluster.site(), Guard.on_cluster(cluster, force)

    def load(more: Mapping[str, Any]) -> Experiment:
        document = with_overrides(given, more)
        site.apply_defaults(document)
        return build_experiment(document, base)

    guard.check_run(RunFolder(load({}).output))
    sweeper = Sweeper(load, guard.user if on_cluster and site.is_guarded else None)
    sweeper.run(ClusterRunner(cluster, force) if on_cluster else LocalRunner(procs, sweeper.config.parallel, force))
    ranking, output, metric = sweeper.ranking(), sweeper.base.output, sweeper.base.validation.metric
    if as_json:
        print(json.dumps(ranking))
    elif sweeper.config.repeats and ranking[0]["state"] == "succeeded":
        rows = score_settings(settings_of_sweep(output), [metric], "val", None, {})
        print_table(rows, "variant", "text")
    elif not sweeper.config.repeats:
        lines = [[row["trial"], row["state"], row["score"], *row["keys"].values()] for row in ranking]
        cells = [[table_cell(value, digits=6) for value in line] for line in lines]
        print_columns([["trial", "state", metric, *sweeper.config.space], *cells])
    if ranking[0]["state"] != "succeeded":
        others = " but the controls" if any(row["state"] == "succeeded" for row in ranking) else ""
        raise TrainingError(f"No trial{others} succeeded. Trial {ranking[0]['trial']}: {ranking[0]['reason']}")
    log.info("The best model is in %s/model, and its experiment in %s.", ranking[0]["output"], output / "best.yaml")
