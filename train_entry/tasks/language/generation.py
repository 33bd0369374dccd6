"""Generates a model's answers to a batch of prompts, parses them, and compares them with their references."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from train_entry.models.generation.generate import Generated, Generator
from train_entry.models.generation.keys import DEFAULT_MAX_NEW_TOKENS
from train_entry.models.generation.settings import as_list, exported_settings, generating_with, generation_settings
from train_entry.models.text.tokens import Tokens
from train_entry.randomness import seed_for
from train_entry.tasks.base import Statistics
from train_entry.tasks.chats.responses import Response, ResponseParser
from train_entry.tasks.chats.tool_calls import Tools
from train_entry.tasks.language.metrics import answer_in, response_statistics
from train_entry.tasks.transformer.task import TransformerTask


@dataclass(frozen=True)
class Prompts:
    """What the model generates from, for each example of a batch."""

    tokens: Tokens
    rows: np.ndarray
    """Each example's number in its split, (examples,), which seeds its samples."""
    references: list[str | None]
    """The text that each should give, as it is written for training. An example with None has no answer."""
    tools: Sequence[Tools] | None = None
    """The tools that each may call."""

    def ids(self) -> list[list[int]]:
        return [each.tolist() for each in self.tokens.ids.cpu().split(self.tokens.lengths.tolist())]


@dataclass(frozen=True)
class Answer:
    """What the model has generated for one prompt."""

    generated: Generated
    response: Response
    reference: Response | None


class TextGenerator:
    """Generates with a task's model, as `model.generation` says.

    `parser` reads the task's targets, and `start_tokens` are the keys of `GenerationConfig` that make a generation
    begin as they do.
    """

    def __init__(
        self, task: TransformerTask, model: Any, parser: ResponseParser, start_tokens: Mapping[str, int] | None = None
    ) -> None:
        keys, start_tokens = task.model_keys.generation_keys, start_tokens or {}
        self._exported_settings = functools.partial(exported_settings, model, keys, parser.stop_ids, start_tokens)
        if parser.format.expects_reasoning and not (keys.max_new_tokens or keys.max_length):
            # The answer comes only after the reasoning.
            keys = keys.model_copy(update={"max_new_tokens": max(DEFAULT_MAX_NEW_TOKENS, task.max_length)})
        settings = generation_settings(model, keys, parser.stop_ids, start_tokens)
        stop_ids, stop_strings = as_list(settings.get("eos_token_id")), as_list(settings.get("stop_strings"))
        self._generator = Generator(model, task.tokenizer, settings, task.context.check_not_stopped)
        self._parser = replace(parser, stop_ids=stop_ids, stop_strings=stop_strings)
        self._seed = task.experiment.seed
        self._answer_pattern = task.experiment.validation.answer_pattern

    def answers(self, prompts: Prompts) -> list[Answer]:
        """Generates for each prompt, and parses both the result and the reference."""
        seeds = [seed_for(self._seed, "samples", row) for row in prompts.rows.tolist()]
        generations = self._generator.generate(prompts.tokens, seeds)
        answers, each_tools = [], prompts.tools or [()] * len(seeds)
        for generated, text, ids, tools in zip(generations, prompts.references, prompts.ids(), each_tools, strict=True):
            reference = None if text is None else self._parser.parse_text(text, ids, tools)
            answers.append(Answer(generated, self._parser.parse(generated.ids, ids, tools), reference))
        return answers

    def statistics(self, prompts: Prompts | None) -> Statistics:
        """Returns what the metrics of generations need of a batch. Without references, it generates nothing."""
        if prompts is None or all(text is None for text in prompts.references):
            return {}
        answers = [answer for answer in self.answers(prompts) if answer.reference]
        responses, references = zip(*((answer.response, answer.reference) for answer in answers), strict=True)
        cut = sum(answer.generated.finish_reason == "length" for answer in answers)
        return {"cut": cut} | response_statistics(responses, references, self._answer_pattern)

    def predictions(self, prompts: Prompts) -> list[dict[str, Any]]:
        """Returns the fields that `podtrain predict` prints for each prompt."""
        return list(map(self._fields, self.answers(prompts)))

    @contextlib.contextmanager
    def exporting(self, folder: Path) -> Iterator[None]:
        """Wraps the saving of the model, and writes its `generation_config.json`."""
        # `save_pretrained` would refuse settings that many models come with, such as a lone `top_p`.
        with generating_with(self._generator.model, {}):
            yield
        transformers.GenerationConfig(**self._exported_settings()).to_json_file(folder / "generation_config.json")

    def _fields(self, answer: Answer) -> dict[str, Any]:
        response, response_format = answer.response, self._parser.format
        fields: dict[str, Any] = {"prediction": response.answer}
        if response.reasoning or response_format.expects_reasoning:
            fields["reasoning"] = response.reasoning
        if response_format.calls:
            fields["tool_calls"] = [call.as_json() for call in response.tool_calls]
        if self._answer_pattern is not None:
            fields["answer"] = answer_in(response.answer, self._answer_pattern)
        return fields | {"finish_reason": answer.generated.finish_reason}
