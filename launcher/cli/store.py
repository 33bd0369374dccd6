"""Defines the verbs that work on all the runs in a store."""

import json
import time
from typing import Annotated

import typer

from launcher.cli.options import Assignments, Json, KubeContext, Namespace, age_in_words, locator
from train_entry.console import log, print_columns

verbs = typer.Typer()

Root = Annotated[
    str | None, typer.Argument(metavar="[ROOT]", help="A folder or URL. By default the site's output_root, else runs/.")
]


@verbs.command()
def runs(
    root: Root = None,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List the runs that are stored below a folder."""
    from launcher.actions.runs.listing import list_runs

    location = locator(assignments, context, namespace).root(root)
    found = list_runs(location)
    if as_json:
        print(json.dumps([vars(run) | {"best": run.best and run.best.model_dump()} for run in found]))
        return
    rows = [
        (
            run.run.removeprefix(f"{location.url}/"),
            run.owner or "-",
            run.state,
            f"{run.best.metric} {run.best.value:.4g}" if run.best else "-",
            age_in_words(time.time() - run.updated) if run.updated else "-",
            _size_in_words(run.bytes),
        )
        for run in found
    ]
    print_columns([("run", "owner", "state", "best", "age", "size"), *rows])
    log.info("Runs in %s: %s, with %s.", location, f"{len(found):,}", _size_in_words(sum(run.bytes for run in found)))


@verbs.command()
def prune(
    root: Root = None,
    yes: Annotated[bool, typer.Option("--yes", help="Remove it. Without this, nothing is changed.")] = False,
    unfinished: Annotated[bool, typer.Option("--unfinished", help="Take stopped and failed runs too.")] = False,
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Only runs that are idle for so long.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Take other people's runs too.")] = False,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show the older checkpoints and the caches of your runs that succeeded, and with --yes remove them."""
    from launcher.actions.runs.pruning import Selection, carry_out, plan_pruning

    run_locator = locator(assignments, context, namespace)
    location = run_locator.root(root)
    selection = Selection(unfinished, older_than * 86400, run_locator.may_have_active_job)
    plans = plan_pruning(location, selection, run_locator.guard(force), run_locator.own_root(root))
    if plans and not as_json:
        rows = [
            (
                plan.run.root.url.removeprefix(f"{location.url}/"),
                plan.owner or "-",
                ", ".join(map(str, plan.steps)) or "-",
                plan.cache_files,
                _size_in_words(plan.bytes),
            )
            for plan in plans
        ]
        print_columns([("run", "owner", "checkpoints", "cache files", "size"), *rows])
    done = [yes and carry_out(plan) for plan in plans]
    if as_json:
        fields = [
            {
                "run": plan.run.root.url,
                "owner": plan.owner,
                "checkpoints": plan.steps,
                "cache_files": plan.cache_files,
                "bytes": plan.bytes,
            }
            for plan in plans
        ]
        print(json.dumps([row | {"removed": removed} for row, removed in zip(fields, done, strict=True)]))
    if not plans:
        log.info("There is nothing to free in %s.", location)
    elif yes:
        log.info(
            "Freed %s.", _size_in_words(sum(plan.bytes for plan, removed in zip(plans, done, strict=True) if removed))
        )
    else:
        log.info("This would free %s. Add --yes to remove it.", _size_in_words(sum(plan.bytes for plan in plans)))


def _size_in_words(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
