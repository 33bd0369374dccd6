"""Defines the verb that tests podtrain on the user's own devices, store and cluster."""

import json
import signal
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import Json, with_locator
from train_entry.console import print_columns
from train_entry.redaction import without_secrets

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator

verbs = typer.Typer()


@verbs.command()
@with_locator
def selftest(
    locator: "Locator",
    cluster: Annotated[bool, typer.Option("--cluster", help="Test as a job, and delete one of its pods.")] = False,
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="By default a temporary folder, or the site's output_root.")
    ] = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="By default selftest-<id>.md.")] = None,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="When a check counts as hung.")] = 120,
    as_json: Json = False,
) -> None:
    """Test training on all the devices, measure them and the store, and write a report."""
    from launcher.actions.selftest.running import run_selftest

    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # a terminal that hangs up must not leave the job behind
        signal.signal(signal.SIGHUP, lambda number, frame: sys.exit(128 + number))
    done = run_selftest(replace(locator, needs_cluster=cluster), store, report, timeout)
    if as_json:
        print(without_secrets(json.dumps(done.as_json())))
    else:
        print_columns([(each.result, check, without_secrets(each.detail)) for check, each in done.results.items()])
        print_columns([("Not tried:", gap) for gap in done.not_tried()])
        print(f"{'Passed' if done.passed else 'NOT PASSED'}. The report is {done.file}.")
    if not done.passed:
        raise typer.Exit(1)
