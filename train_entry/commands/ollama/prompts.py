"""Chooses how Ollama writes a model's prompts, and finds where they differ from the chat template's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from train_entry.commands.ollama.go_template import PLAIN_TEXT, go_template, is_plain_text
from train_entry.commands.ollama.layout import PromptLayout, learn_layout
from train_entry.commands.ollama.probes import ABOUT_TOOLS, CALLS, CHATS, CHECKS, TOOL_LIST, lesson
from train_entry.commands.ollama.renderers import IMPOSED, RENDERERS
from train_entry.errors import listed
from train_entry.models.text.tokens import special_tokens_around
from train_entry.tasks.chats.format import ChatFormat
from train_entry.tasks.chats.responses import THINK, Markers
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.template_choice import is_trained_on_chats
from train_entry.tasks.chats.tool_calls import SAMPLE_CALLS, SAMPLE_IDS, CallSyntax

Prompts = Mapping[str, Sequence[str | None]]
"""The chat template's prompts for `CHECKS`, with None for a chat that it refuses."""

_QWEN_CALL = "<tool_call>\n<function=called_"
_NO_TOOLS = "Ollama cannot write or read tool calls as the chat template does, so it will refuse requests with tools."


@dataclass(frozen=True)
class Prompting:
    """The instructions of a Modelfile that write prompts and parse answers."""

    instructions: dict[str, str]
    adds_start_token: bool
    """Whether the tokenizer is to put the start token before each prompt."""
    differences: list[str] = field(default_factory=list)
    """The parts of `CHECKS` whose prompts are not the chat template's."""
    limits: list[str] = field(default_factory=list)
    takes_tools: bool = False

    @property
    def problems(self) -> list[str]:
        differ = f"Ollama's prompts differ from the chat template's in {listed(self.differences)}."
        return [differ, *self.limits] if self.differences else self.limits


def choose_prompting(chats: ChatFormat, model_type: str) -> Prompting:
    """Returns Ollama's own renderer for the template's family, unless a Go template imitates the template better."""
    tokenizer = chats.tokenizer
    start = tokenizer.bos_token if special_tokens_around(tokenizer)[0] == [tokenizer.bos_token_id] else ""
    imposed = next((name for start_of_type, name in IMPOSED.items() if model_type.startswith(start_of_type)), "")
    if not is_trained_on_chats(tokenizer):
        limits = ["Ollama writes this architecture's prompts as chats, unless a request has raw: true."]
        return Prompting({"TEMPLATE": PLAIN_TEXT}, bool(start), limits=limits if imposed else [])

    prompts = {part: [probe.prompt(chats.template) for probe in probes] for part, probes in CHECKS.items()}
    candidates = [
        Prompting({"RENDERER": each.name, "PARSER": each.parser}, False, each.differences(prompts), takes_tools=True)
        for each in RENDERERS
        if each.name.startswith(imposed)
    ]
    if not imposed:
        # Several families share the plain chats of ChatML, and a parser of another would misread the answers.
        candidates = [each for each in candidates if not {CHATS, TOOL_LIST} & set(each.differences)]
        candidates.append(_derived(chats, prompts, start))
    return min(candidates, key=lambda each: (CHATS in each.differences, not each.takes_tools, len(each.differences)))


def _derived(chats: ChatFormat, prompts: Prompts, start: str) -> Prompting:
    """Returns a Go template that imitates the chat template: with tools if it can, and else without."""
    template, found, limits = chats.template, chats.parser.format, []
    plain, with_call = prompts[CHATS][0] or "", lesson("ucr", has_tools=True).prompt(template) or ""
    start = start if plain.startswith(start) else ""
    layout = learn_layout(template, True, start)
    differences = _differences(layout, prompts, start)
    is_written, has_qwen_tags = not {TOOL_LIST, CALLS} & set(differences), _QWEN_CALL in with_call
    is_read = has_qwen_tags or not layout.argument_tags  # Ollama's general parser reads only JSON
    marker = _call_marker(found.calls) if found.calls and is_written and is_read else None
    if marker is None:
        layout = learn_layout(template, False, start)
        differences = [part for part in _differences(layout, prompts, start) if part not in ABOUT_TOOLS]
        limits += [_NO_TOOLS] if _writes_tools(template) else []
    elif not has_qwen_tags and '"called_' not in with_call:
        limits.append("Ollama loses each of this model's tool calls that has an argument called name.")

    instructions, reasoning = {}, (found.reasoning or THINK) if found.expects_reasoning else None
    is_reasoning_lost = reasoning is not None and not _is_plain(reasoning)
    if marker is not None and has_qwen_tags:
        # A parser takes the place of the markers. Qwen3.5's takes the prompt to have opened the reasoning.
        opens = THINK.are_open_after(plain)
        instructions["PARSER"] = "qwen3.5" if opens else "qwen3-coder"
        is_reasoning_lost = bool(reasoning) and not opens and not plain.rstrip().endswith(THINK.closing)
    if is_reasoning_lost:
        limits.append("Ollama cannot tell the model's reasoning from its answer.")
    if found.answer:
        limits.append("Ollama may leave the markers that the chat template puts around an answer in its text.")
    instructions["TEMPLATE"] = go_template(layout, marker, None if instructions or is_reasoning_lost else reasoning)
    return Prompting(instructions, bool(start), differences, limits, takes_tools=marker is not None)


def _differences(layout: PromptLayout, prompts: Prompts, start: str) -> list[str]:
    def differs(part: str) -> bool:
        pairs = zip(CHECKS[part], prompts[part], strict=True)
        return any(prompt is not None and start + layout.prompt(probe) != prompt for probe, prompt in pairs)

    return list(filter(differs, CHECKS))


def _call_marker(calls: CallSyntax) -> str | None:
    """Returns the text with which a turn's calls start, up to their JSON or to anything that differs between calls."""
    marker = re.split("|".join([r"\{", SAMPLE_CALLS[0].name, SAMPLE_IDS[0]]), calls.before)[0].strip()
    return marker if is_plain_text(marker) else None


def _is_plain(markers: Markers) -> bool:
    return is_plain_text(markers.opening) and is_plain_text(markers.closing)


def _writes_tools(template: ChatTemplate) -> bool:
    prompts = (lesson(shape, has_tools=True).prompt(template) or "" for shape in ("u", "ucr"))
    return any("first_tool" in prompt or "called_" in prompt for prompt in prompts)
