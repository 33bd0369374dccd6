"""Defines the verbs that work on all the runs in a store."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import Json, age_in_words, with_locator
from train_entry.console import log, print_columns

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator

verbs = typer.Typer()

Root = Annotated[
    str | None, typer.Argument(metavar="[ROOT]", help="A folder or URL. By default the site's output_root, else runs/.")
]


@verbs.command()
@with_locator
def runs(locator: "Locator", root: Root = None, as_json: Json = False) -> None:
    """List the runs that are stored below a folder."""
    from launcher.actions.runs.listing import list_runs

    location = locator.root(root)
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
@with_locator
def prune(
    locator: "Locator",
    root: Root = None,
    yes: Annotated[bool, typer.Option("--yes", help="Remove it. Without this, nothing is changed.")] = False,
    unfinished: Annotated[bool, typer.Option("--unfinished", help="Take stopped and failed runs too.")] = False,
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Only runs that are idle for so long.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Take other people's runs too.")] = False,
    as_json: Json = False,
) -> None:
    """Show the older checkpoints and the caches of your runs that succeeded, and with --yes remove them."""
    from launcher.actions.runs.pruning import Selection, carry_out, plan_pruning

    location = locator.root(root)
    selection = Selection(unfinished, older_than * 86400, locator.may_have_active_job)
    plans = plan_pruning(location, selection, locator.guard(force), locator.own_root(root))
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
