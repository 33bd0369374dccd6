"""Defines the verbs that work on all the runs in a store."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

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
    rows = [("run", "owner", "state", "best", "age", "size")]
    for run in found:
        name = run.run.removeprefix(f"{location.url}/")
        best = f"{run.best.metric} {run.best.value:.4g}" if run.best else "-"
        age = age_in_words(run.updated) if run.updated else "-"
        rows.append((name, run.owner or "-", run.state, best, age, filesize.decimal(run.bytes)))
    print_columns(rows)
    log.info("Runs in %s: %s, with %s.", location, f"{len(found):,}", filesize.decimal(sum(run.bytes for run in found)))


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
        rows = [("run", "owner", "checkpoints", "cache files", "size")]
        for plan in plans:
            name = plan.run.root.url.removeprefix(f"{location.url}/")
            steps = ", ".join(map(str, plan.steps)) or "-"
            rows.append((name, plan.owner or "-", steps, str(plan.cache_files), filesize.decimal(plan.bytes)))
        print_columns(rows)
    removed = {plan for plan in plans if yes and carry_out(plan)}
    if as_json:
        print(json.dumps([plan.public_fields() | {"removed": plan in removed} for plan in plans]))
    if not plans:
        log.info("There is nothing to free in %s.", location)
    elif yes:
        log.info("Freed %s.", filesize.decimal(sum(plan.bytes for plan in removed)))
    else:
        log.info("This would free %s. Add --yes to remove it.", filesize.decimal(sum(plan.bytes for plan in plans)))
