"""Defines the verbs that follow and steer jobs."""

import json
import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.cluster import detach_on_interrupt, exit_with
from launcher.cli.options import Force, Json, KubeContext, Namespace, RunArgument, Wait, age_in_words, with_locator
from train_entry.console import print_columns, printable
from train_entry.errors import InputError

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator

verbs = typer.Typer()


@verbs.command("list")
def list_(
    mine: Annotated[bool, typer.Option("--mine", help="Only those that you submitted.")] = False,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List the namespace's jobs."""
    from launcher.actions.jobs.listing import list_jobs
    from launcher.cluster.client import Kubernetes
    from launcher.cluster.pods import epoch_seconds

    cluster = Kubernetes.connect(context, namespace)
    entries = list_jobs(cluster)
    if mine:
        if (user := cluster.user()) is None:
            raise InputError(
                "--mine: the cluster does not say who you are. Ask for the right to create selfsubjectreviews."
            )
        entries = [entry for entry in entries if entry.owner == user]
    if as_json:
        print(json.dumps(list(map(asdict, entries))))
        return
    rows = [
        (
            e.name,
            e.kind,
            e.state,
            f"{e.running}/{e.nodes}",
            age_in_words(time.time() - epoch_seconds(e.created)),
            e.owner or "-",
            e.output,
        )
        for e in entries
    ]
    print_columns([("name", "kind", "state", "pods", "age", "owner", "output"), *rows])


@verbs.command()
@with_locator
def logs(
    locator: "Locator",
    run: RunArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends or stops.")] = False,
    node: Annotated[int | None, typer.Option(min=0, help="Only this node's lines.")] = None,
    as_json: Json = False,
) -> None:
    """Print the log of every node, across replaced pods."""
    from launcher.actions.jobs.following import show_logs

    def show(rank: int, line: str) -> None:
        text = printable(line if node is not None else f"[{rank}] {line}")
        print(json.dumps({"node": rank, "line": line}) if as_json else text, flush=follow)

    try:
        show_logs(locator, run, show, node, follow)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


@verbs.command()
@with_locator
def wait(
    locator: "Locator",
    run: RunArgument,
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Then exit with 124.")] = None,
    as_json: Json = False,
) -> None:
    """Wait for a run to end or stop, and exit with its code."""
    from launcher.actions.jobs.following import wait_for

    with detach_on_interrupt():
        status = wait_for(locator, run, timeout)
    if as_json:
        print(json.dumps(status.public_fields()))
    exit_with(status)


@verbs.command()
@with_locator
def suspend(locator: "Locator", run: RunArgument, force: Force = False) -> None:
    """Stop a job at a checkpoint, and free its nodes."""
    from launcher.actions.jobs import control

    control.suspend(replace(locator, needs_cluster=True), run, force)


@verbs.command()
@with_locator
def resume(
    locator: "Locator",
    run: RunArgument,
    nodes: Annotated[int | None, typer.Option(min=1, help="Go on with this many pods.")] = None,
    site_defaults: Annotated[
        bool, typer.Option("--site-defaults", help="Take the site's present image, Secrets and variables.")
    ] = False,
    wait: Wait = False,
    force: Force = False,
) -> None:
    """Continue a suspended, failed or deleted job from its newest checkpoint."""
    from launcher.actions.jobs import control
    from launcher.actions.jobs.following import wait_for

    locator = replace(locator, needs_cluster=True)
    submitted = control.resume(locator, run, nodes, force, site_defaults)
    if submitted and submitted.uid:
        print(submitted.job, flush=True)
    if wait:
        with detach_on_interrupt():
            status = submitted.wait() if submitted else wait_for(locator, run, None)
        exit_with(status)


@verbs.command()
@with_locator
def delete(locator: "Locator", run: RunArgument, force: Force = False) -> None:
    """Remove a job from the cluster. Its run folder stays."""
    from launcher.actions.jobs import control

    control.delete(replace(locator, needs_cluster=True), run, force)


@verbs.command()
@with_locator
def doctor(
    locator: "Locator",
    experiment: Annotated[str | None, typer.Argument(metavar="[EXP]", help="Check for this experiment.")] = None,
    as_json: Json = False,
) -> None:
    """Check the context, the kind of job, permissions, secrets and storage."""
    from launcher.actions.jobs.doctor import run_checks

    findings = list(run_checks(experiment, locator.overrides, locator.context, locator.namespace))
    if as_json:
        print(json.dumps(list(map(asdict, findings))))
    else:
        print_columns([(finding.result, finding.check, finding.detail) for finding in findings])
    if any(finding.result == "failed" for finding in findings):
        raise typer.Exit(2)
