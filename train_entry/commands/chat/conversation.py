"""A conversation with a trained model, which keeps its history and its KV cache from turn to turn."""

import itertools
import json
from dataclasses import dataclass
from typing import Any, Literal

from train_entry.commands.chat.prompts import Tools, prompts_for
from train_entry.commands.loaded_model import LoadedModel
from train_entry.data.language.chats import Message
from train_entry.errors import InputError, Stopped, quoted
from train_entry.models.generation.batching import KeptPrefix
from train_entry.tasks.chats.responses import Response
from train_entry.tasks.chats.streaming import OnText, ResponseStream
from train_entry.tasks.language.generation import TextGenerator

FinishReason = Literal["stop", "length", "interrupted"]


@dataclass(frozen=True)
class Reply:
    """One turn of the model. `tool_calls` are written as `predict` writes them."""

    answer: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]
    finish_reason: FinishReason


class Conversation:
    """A chat with a model, as `podtrain.chat` returns it. Each reply is what `predict` gives for the same messages."""

    messages: list[Message]
    """The history, in the form that chat data has. A program may change it between turns."""

    def __init__(self, loaded: LoadedModel, system: str | None = None, tools: Tools = None) -> None:
        task: Any = loaded.task
        self._loaded, self._tools = loaded, tools or ()
        self._opening = [{"role": "system", "content": system}] if system else []
        self._prompts = prompts_for(task, loaded.model, self._opening, tools)
        self._generator = TextGenerator(task, loaded.model.eval(), self._prompts.parser)
        self._kept = KeptPrefix()
        self._replies = 0
        self._call_ids = (f"call{number:05d}" for number in itertools.count(1))  # Mistral's have nine characters
        self._is_stop_requested = False
        self.clear()

    @property
    def keeps_history(self) -> bool:
        """Whether the model was trained on chats. Otherwise each text is a prompt by itself."""
        return self._prompts.keeps_history

    def send(self, text: str, on_text: OnText | None = None) -> Reply:
        """Returns the reply to a user's message. `on_text` gets "reasoning" or "answer", and each new piece of that."""
        if not isinstance(text, str):
            raise InputError(f"A message must be text, not {quoted(text)}.")
        return self._reply_to([{"role": "user", "content": text}], on_text)

    def send_results(self, results: list[Any], on_text: OnText | None = None) -> Reply:
        """Returns the reply to the results of the last reply's tool calls: a text or a JSON value for each."""
        calls = self.messages[-1].get("tool_calls") if self.messages else None
        if not calls:
            raise InputError("The last reply calls no tool, so it takes no results.")
        if not isinstance(results, list | tuple) or len(results) != len(calls):
            raise InputError(f"Give a list with a result for each of the last reply's {len(calls)} tool calls.")
        return self._reply_to(list(map(_result_message, calls, results)), on_text)

    def clear(self) -> None:
        """Forgets the history, and keeps the system prompt and the tools."""
        self.messages = list(map(dict, self._opening))

    def request_stop(self) -> None:
        """Ends the reply that is being generated, after its next token. It is safe in a signal handler."""
        self._is_stop_requested = True

    def _reply_to(self, new: list[Message], on_text: OnText | None) -> Reply:
        """Generates a reply. The history changes only once there is one."""
        self._is_stop_requested = False
        messages, prompt = self._prompts.fit([*self.messages, *new])
        response, finish_reason = self._generate(prompt, on_text or (lambda part, text: None))
        self._replies += 1
        if self.keeps_history:
            message: Message = {"role": "assistant", "content": response.answer}
            if response.reasoning:
                message["reasoning_content"] = response.reasoning
            if response.tool_calls:
                message["tool_calls"] = [{"id": next(self._call_ids)} | each.as_json() for each in response.tool_calls]
            self.messages = [*messages, message]
        return Reply(
            response.answer, response.reasoning, [each.as_json() for each in response.tool_calls], finish_reason
        )

    def _generate(self, prompt: list[int], on_text: OnText) -> tuple[Response, FinishReason]:
        parser = self._generator.parser
        stream = ResponseStream(parser, prompt, on_text)
        so_far: list[int] = []

        def on_ids(ids: list[int]) -> None:
            so_far[:] = ids
            stream.update(ids)
            if self._is_stop_requested:
                raise Stopped("stopped on request")

        finish_reason: FinishReason
        try:
            with self._loaded.computing(), self._loaded.task.context.autocast():
                generated = self._generator.stream(prompt, self._replies, on_ids, self._kept)
            response, finish_reason = parser.parse(generated.ids, prompt, self._tools), generated.finish_reason
        except Stopped:
            response, finish_reason = stream.settled(so_far), "interrupted"
        stream.finish(response)
        return response, finish_reason


def _result_message(call: dict[str, Any], result: Any) -> Message:
    content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return {"role": "tool", "content": content, "name": call["function"]["name"], "tool_call_id": call.get("id")}
