"""Defines the verbs that follow and steer jobs."""

import json
import time
from dataclasses import asdict
from typing import Annotated

import typer

from launcher.cli.cluster import detach_on_interrupt, exit_with
from launcher.cli.options import (
    Assignments,
    Force,
    Json,
    KubeContext,
    Namespace,
    RunArgument,
    Wait,
    age_in_words,
    locator,
    overrides,
)
from train_entry.console import print_columns, printable
from train_entry.errors import InputError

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
def logs(
    run: RunArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends or stops.")] = False,
    node: Annotated[int | None, typer.Option(min=0, help="Only this node's lines.")] = None,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print the log of every node, across replaced pods."""
    from launcher.actions.jobs.following import show_logs

    def show(rank: int, line: str) -> None:
        text = printable(line if node is not None else f"[{rank}] {line}")
        print(json.dumps({"node": rank, "line": line}) if as_json else text, flush=follow)

    try:
        show_logs(locator(assignments, context, namespace), run, show, node, follow)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


@verbs.command()
def wait(
    run: RunArgument,
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Then exit with 124.")] = None,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Wait for a run to end or stop, and exit with its code."""
    from launcher.actions.jobs.following import wait_for

    with detach_on_interrupt():
        status = wait_for(locator(assignments, context, namespace), run, timeout)
    if as_json:
        print(json.dumps(status.public_fields()))
    exit_with(status)


@verbs.command()
def suspend(
    run: RunArgument,
    force: Force = False,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    """Stop a job at a checkpoint, and free its nodes."""
    from launcher.actions.jobs import control

    control.suspend(locator(assignments, context, namespace, needs_cluster=True), run, force)


@verbs.command()
def resume(
    run: RunArgument,
    nodes: Annotated[int | None, typer.Option(min=1, help="Go on with this many pods.")] = None,
    site_defaults: Annotated[
        bool, typer.Option("--site-defaults", help="Take the site's present image, Secrets and variables.")
    ] = False,
    wait: Wait = False,
    force: Force = False,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    """Continue a suspended, failed or deleted job from its newest checkpoint."""
    from launcher.actions.jobs import control
    from launcher.actions.jobs.following import wait_for

    run_locator = locator(assignments, context, namespace, needs_cluster=True)
    submitted = control.resume(run_locator, run, nodes, force, site_defaults)
    if submitted and submitted.uid:
        print(submitted.job, flush=True)
    if wait:
        with detach_on_interrupt():
            status = submitted.wait() if submitted else wait_for(run_locator, run, None)
        exit_with(status)


@verbs.command()
def delete(
    run: RunArgument,
    force: Force = False,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    """Remove a job from the cluster. Its run folder stays."""
    from launcher.actions.jobs import control

    control.delete(locator(assignments, context, namespace, needs_cluster=True), run, force)


@verbs.command()
def doctor(
    experiment: Annotated[str | None, typer.Argument(metavar="[EXP]", help="Check for this experiment.")] = None,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Check the context, the kind of job, permissions, secrets and storage."""
    from launcher.actions.jobs.doctor import run_checks

    findings = list(run_checks(experiment, overrides(assignments), context, namespace))
    if as_json:
        print(json.dumps(list(map(asdict, findings))))
    else:
        print_columns([(finding.result, finding.check, finding.detail) for finding in findings])
    if any(finding.result == "failed" for finding in findings):
        raise typer.Exit(2)
