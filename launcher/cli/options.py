"""Defines the arguments and options that several verbs share."""

import functools
import inspect
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

ExperimentFile = Annotated[str, typer.Argument(metavar="EXP", help="An experiment file: a path or URL.")]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="An output folder or URL, an experiment file, or a job's name.")
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as optimizer.lr=1e-4.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
KubeContext = Annotated[str | None, typer.Option("--context", help="A context of the kubeconfig.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="By default cluster.namespace, else the context's.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, removing the run's own files.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the job, and exit with the run's code.")]
Procs = Annotated[
    int | None, typer.Option(min=1, max=1024, help="Processes on this machine; by default one for each GPU, or one.")
]
Force = Annotated[bool, typer.Option("--force", help="Touch somebody else's job or run, despite the site's guard.")]
FromStep = Annotated[int | None, typer.Option("--from-step", min=0, help="Go back to a kept checkpoint.")]


def overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Returns the values of --set, by dotted key."""
    from train_entry.config.document import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def with_locator(verb: Callable[..., None]) -> Callable[..., None]:
    """Gives a verb the options --set, --context and --namespace. They reach it as its first argument, a `Locator`."""

    def command(
        *arguments: Any,
        assignments: Assignments = None,
        context: KubeContext = None,
        namespace: Namespace = None,
        **options: Any,
    ) -> None:
        from launcher.actions.runs.locating import Locator

        verb(Locator(overrides(assignments), context, namespace), *arguments, **options)

    # Typer makes the command line from the signature.
    _, *own = inspect.signature(verb).parameters.values()
    _, *shared, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return functools.update_wrapper(command, verb, assigned=("__name__", "__doc__"), updated=())


def age_in_words(moment: float) -> str:
    """Returns how long ago a Unix time was, as 5m or 3d."""
    seconds = time.time() - moment
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{int(seconds // size)}{unit}"
    return f"{max(0, int(seconds))}s"
