"""Defines the `podtrain` command. Verbs import what they need when they run, so that it starts quickly."""

import os
from typing import Annotated

import typer

from launcher.cli import chat, cluster, local, models, results, selftest, store, sweep
from train_entry.commands.requests import run_main
from train_entry.gc_settings import collect_garbage_rarely
from train_entry.pod_contract import VERSION

app = typer.Typer(
    name="podtrain", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for module in (local, cluster, results, models, chat, store, sweep, selftest):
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
    run_main(lambda: app(prog_name="podtrain"))
