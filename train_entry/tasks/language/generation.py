"""Generates a model's answers to a batch of prompts, parses them, and compares them with their references."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from train_entry.models.generation.batching import KeptPrefix
from train_entry.models.generation.generate import Generated, Generator
from train_entry.models.generation.keys import DEFAULT_MAX_NEW_TOKENS
from train_entry.models.generation.settings import as_list, exported_settings, generating_with, generation_settings
from train_entry.models.text.tokens import Tokens
from train_entry.randomness import seed_for
from train_entry.scorers.calling import Completion
from train_entry.scorers.metrics import COMPLETIONS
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
    is_raw_text: bool = False
    """Whether they are the openings of documents, which the predictions then show."""

    def contexts(self) -> list[tuple[list[int], Tools]]:
        """Returns each prompt's ids and tools, which a `ResponseParser` takes beside a response."""
        ids = [each.tolist() for each in self.tokens.ids.cpu().split(self.tokens.lengths.tolist())]
        return list(zip(ids, self.tools or [()] * len(ids), strict=True))


class TextGenerator:
    """Generates with a task's model, as `model.generation` says. `parser` reads the task's targets."""

    def __init__(self, task: TransformerTask, model: Any, parser: ResponseParser) -> None:
        keys = self._keys = task.model_keys.generation_keys
        if parser.format.expects_reasoning and not (keys.max_new_tokens or keys.max_length):
            # The answer comes only after the reasoning.
            keys = keys.model_copy(update={"max_new_tokens": max(DEFAULT_MAX_NEW_TOKENS, task.max_length)})
        settings = generation_settings(model, keys, parser.stop_ids)
        stop_ids, stop_strings = as_list(settings.get("eos_token_id")), as_list(settings.get("stop_strings"))
        self._generator = Generator(
            model, task.tokenizer, settings, task.context.check_not_stopped, task.context.token_budget, task.adaptations
        )
        self.parser = replace(parser, stop_ids=stop_ids, stop_strings=stop_strings)
        self._seed = task.experiment.seed
        self._answer_pattern = task.experiment.validation.answer_pattern
        self._has_scorers = bool(task.experiment.validation.scorers)

    def generate(self, prompts: Prompts) -> list[Generated]:
        """Returns the ids that the model generates after each prompt."""
        return self._generator.generate(prompts.tokens, list(map(self._seed_of, prompts.rows.tolist())))

    def stream(self, prompt: list[int], row: int, on_ids: Callable[[list[int]], None], kept: KeptPrefix) -> Generated:
        """Returns the same for one prompt, with the samples of row number `row`. See `Generator.stream`."""
        return self._generator.stream(prompt, self._seed_of(row), on_ids, kept)

    def statistics(self, prompts: Prompts | None) -> Statistics:
        """Returns what the metrics of generations need of a batch. Without references, it generates nothing."""
        if prompts is None or all(text is None for text in prompts.references):
            return {}
        responses, references, completions, cut = [], [], {}, 0
        examples = zip(
            prompts.rows.tolist(), self.generate(prompts), prompts.references, prompts.contexts(), strict=True
        )
        for row, generated, text, (ids, tools) in examples:
            if text is not None:
                responses.append(self.parser.parse(generated.ids, ids, tools))
                references.append(self.parser.parse_text(text, ids, tools))
                cut += generated.finish_reason == "length"
                if self._has_scorers:
                    completions[row] = self._completion(generated.ids, responses[-1], tools)
        statistics = {"cut": cut} | response_statistics(responses, references, self._answer_pattern)
        return statistics | {COMPLETIONS: completions} if completions else statistics

    def predictions(self, prompts: Prompts) -> list[dict[str, Any]]:
        """Returns the fields that `podtrain predict` prints for each prompt."""
        parser, predictions = self.parser, []
        for generated, (ids, tools) in zip(self.generate(prompts), prompts.contexts(), strict=True):
            response = parser.parse(generated.ids, ids, tools)
            fields = {"prompt": parser.tokenizer.decode(ids)} if prompts.is_raw_text else {}
            fields["prediction"] = response.answer
            if response.reasoning or parser.format.expects_reasoning:
                fields["reasoning"] = response.reasoning
            if parser.format.calls:
                fields["tool_calls"] = [call.as_json() for call in response.tool_calls]
            if self._answer_pattern is not None:
                fields["answer"] = answer_in(response.answer, self._answer_pattern)
            predictions.append(fields | {"finish_reason": generated.finish_reason})
        return predictions

    @contextlib.contextmanager
    def exporting(self, folder: Path) -> Iterator[None]:
        """Wraps the saving of the model, and writes its `generation_config.json`."""
        model = self._generator.model
        # `save_pretrained` would refuse settings that many models come with, such as a lone `top_p`.
        with generating_with(model, {}):
            yield
        settings = exported_settings(model, self._keys, self._generator.settings)
        transformers.GenerationConfig(**settings).to_json_file(folder / "generation_config.json")

    def _completion(self, ids: list[int], response: Response, tools: Tools) -> Completion:
        """Returns a generation as TRL gives it to a reward function, which parses it only where there are tools."""
        text = self.parser.written_text(ids)[0] if response.reasoning or response.tool_calls else response.answer
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if tools or response.tool_calls:
            message["content"] = response.answer
            if response.reasoning:
                message["reasoning_content"] = response.reasoning
            if response.tool_calls:
                message["tool_calls"] = [call.as_json() for call in response.tool_calls]
        return Completion(text, message, ids)

    def _seed_of(self, row: int) -> int:
        return seed_for(self._seed, "samples", row)
