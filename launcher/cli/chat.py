"""Defines the verb that talks with a run's model."""

from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.models import Model, Step, parsed_step
from launcher.cli.options import RunArgument, with_locator

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator

verbs = typer.Typer()


@verbs.command()
@with_locator
def chat(
    locator: "Locator",
    run: RunArgument,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    tools: Annotated[
        str | None, typer.Option(metavar="FILE", help="A JSON list of the tools that the model may call.")
    ] = None,
    model: Model = None,
    step: Step = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each reply as a line of JSON.")] = False,
) -> None:
    """Talk with the best model. To sample, add --set model.generation.do_sample=true."""
    from train_entry.commands.chat.opening import open_conversation
    from train_entry.commands.chat.terminal import Terminal

    request = locator.model_request(run, model, parsed_step(step))
    Terminal(open_conversation(request, system, tools), as_json).run()
