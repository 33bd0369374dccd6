"""Defines the verbs that put an experiment on a cluster."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import (
    Assignments,
    ExperimentFile,
    Force,
    FromStep,
    KubeContext,
    Namespace,
    Overwrite,
    Wait,
    overrides,
)
from train_entry.console import log
from train_entry.errors import InputError

if TYPE_CHECKING:
    from launcher.actions.submitting.job_plan import Submission
    from train_entry.runs.status import Status

verbs = typer.Typer()


@verbs.command()
def render(
    experiment: ExperimentFile,
    site: Annotated[
        str | None, typer.Option(metavar="FILE", help="Site defaults: the ConfigMap, or its content.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Print the manifests, for `kubectl apply -f -`. Needs no cluster."""
    from launcher.manifests import rendering

    sys.stdout.write(rendering.render(experiment, overrides(assignments), site=site))


@verbs.command()
def submit(
    experiment: ExperimentFile,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check all, change nothing, print the manifests.")] = False,
    wait: Wait = False,
    follow: Annotated[bool, typer.Option("--follow", help="As --wait, and show the pods' logs.")] = False,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    from_step: FromStep = None,
    force: Force = False,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    """Upload the experiment's local files, and create its job on the cluster."""
    from launcher.actions.submitting import submission
    from launcher.manifests.rendering import to_yaml

    if dry_run and (wait or follow):
        raise InputError("--dry-run creates no job to wait for. Leave out --wait and --follow.")
    submitted = submission.submit_source(
        experiment,
        overrides(assignments),
        dry_run=dry_run,
        overwrite=overwrite,
        from_step=from_step,
        context=context,
        namespace=namespace,
        force=force,
    )
    if dry_run:
        sys.stdout.write(to_yaml(submitted.manifests))
    wait_if_asked(submitted, wait, follow)


def wait_if_asked(submitted: "Submission", wait: bool, follow: bool = False, result: str | None = None) -> None:
    """Prints the job, if one was made, and with `wait` or `follow` exits with its code or says where the result is."""
    if submitted.uid is None:
        return
    print(submitted.job, flush=True)
    if not (wait or follow):
        return
    with detach_on_interrupt():
        status = submitted.wait(follow=follow)
    exit_with(status)
    log.info("%s", result or f"The run is in {submitted.output}.")


@contextlib.contextmanager
def detach_on_interrupt() -> Iterator[None]:
    """Turns Ctrl-C into exit code 130, and says that the job goes on."""
    try:
        yield
    except KeyboardInterrupt:
        log.info("No longer waiting. The job goes on.")
        raise typer.Exit(130) from None


def exit_with(status: "Status") -> None:
    """Exits with the code and the reason of a run that failed or stopped. If it succeeded, it logs that."""
    if status.exit_code:
        log.error("%s", status.reason or f"The run is {status.state}.")
        raise typer.Exit(status.exit_code)
    best = f" Best {status.best.metric}: {status.best.value:.4g}, at step {status.best.step}." if status.best else ""
    log.info("Finished.%s", best)
