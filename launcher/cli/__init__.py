"""Defines the `podtrain` command. Verbs import what they need when they run, so that it starts quickly."""

import os
import sys
from typing import Annotated

import typer

from launcher.cli import cluster, jobs, local, models, results, store, sweep
from train_entry.console import discard_stdout, log, log_to_stderr
from train_entry.errors import PodtrainError, exit_on_sigterm
from train_entry.gc_settings import collect_garbage_rarely
from train_entry.pod_contract import VERSION

app = typer.Typer(
    name="podtrain", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for module in (local, cluster, jobs, results, models, store, sweep):
    app.add_typer(module.verbs)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"podtrain {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train from one experiment file, here or on Kubernetes.

    Exit codes: 0 done, 1 training failed, 2 bad input, 124 timed out, 130 or 143 stopped with a checkpoint.
    """


def main() -> None:
    collect_garbage_rarely()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "true")  # the search for them reads every installed package
    log_to_stderr()
    exit_on_sigterm()
    try:
        app(prog_name="podtrain")
    except PodtrainError as error:
        log.error("%s", error)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        discard_stdout()
