"""Turns a conversation's messages into the ids that `predict` would generate from."""

from typing import Any

from train_entry.console import log
from train_entry.data.language.chats import Chat, Message, read_turns
from train_entry.data.tables.rows import Row
from train_entry.errors import InputError
from train_entry.models.generation.keys import DEFAULT_MAX_NEW_TOKENS
from train_entry.models.generation.settings import decoder_positions
from train_entry.tasks.language.decoder import Decoder
from train_entry.tasks.language.tokenizing import TokenizedExample
from train_entry.tasks.seq2seq.task import Seq2Seq

Tools = list[dict[str, Any]] | None

_QUESTION = {"role": "user", "content": "Hello"}


class DecoderPrompts:
    """Writes the history in a decoder's chat template or, for a model that has learnt none, the last message alone."""

    def __init__(self, task: Any, model: Any, opening: list[Message], tools: Tools) -> None:
        """`opening` has the system prompt, if there is one."""
        self._decoder: Decoder = task.decoder
        self._tools = tools
        self._said: set[str] = set()
        self.parser = self._decoder.chats.parser
        self.keeps_history = self._decoder.chats.has_turns
        self._limit: int = task.max_length
        if positions := decoder_positions(model.config):  # which the answer must share with the prompt
            self._limit = min(self._limit, positions - min(DEFAULT_MAX_NEW_TOKENS, positions // 4))
        self._is_limit_a_key = self._limit == task.max_length
        if tools and not self.keeps_history:
            raise InputError("--tools: only a chat template can show tools, and this model was not trained with one.")
        if self.keeps_history:
            self._warn_of_omissions(opening)

    def fit(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """Returns the messages that the model has room for, and their ids."""
        kept, found = messages, self._tokenized(messages)
        if len(found.ids) >= self._limit:
            # More goes than must, so that the next turns need not lose any, and find their start in the KV cache.
            while len(found.ids) > self._limit * 3 // 4 and len(shorter := _without_first_exchange(kept)) < len(kept):
                kept, found = shorter, self._tokenized(shorter)
        if len(kept) < len(messages):
            log.warning(
                "The history has reached the limit of %s tokens, so its %d oldest messages are dropped.%s",
                f"{self._limit:,}",
                len(messages) - len(kept),
                " The key data.max_length sets that limit." * self._is_limit_a_key,
            )
        for problem in found.problems:
            if found.is_cut or problem not in self._said:
                log.warning("%s", problem)
        self._said.update(found.problems)
        return kept, found.prompt

    def _chat(self, messages: list[Message], tools: Tools) -> Chat:
        row = Row("the chat", len(messages), {}, {}, is_labelled=False)
        turns = read_turns(row, "the messages", messages)
        return Chat(row, turns, tools, kind="messages" if self.keeps_history else "prompt")

    def _tokenized(self, messages: list[Message]) -> TokenizedExample:
        return self._decoder.example_tokenizer.tokenize([self._chat(messages, self._tools)], with_prompts=True)[0]

    def _warn_of_omissions(self, opening: list[Message]) -> None:
        def written(messages: list[Message], tools: Tools) -> str:
            return self._decoder.chats.write(self._chat([*messages, _QUESTION], tools)).prompt

        whole = written(opening, self._tools)
        if self._tools and whole == written(opening, None):
            log.warning("The chat template does not write tools, so the model does not see them.")
        if opening and whole == written([opening[0] | {"content": "Another prompt."}], self._tools):
            log.warning("The chat template does not write a system prompt, so the model does not see it.")


class SourcePrompts:
    """Takes the last message for the source of an encoder-decoder."""

    keeps_history = False

    def __init__(self, task: Seq2Seq, opening: list[Message], tools: Tools) -> None:
        if opening or tools:
            raise InputError("A seq2seq model reads only its source, so it takes neither --system nor --tools.")
        self._task = task
        self.parser = task.target_tokenizer.parser

    def fit(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        shard = self._task.tokenized([self._task.example_of(messages[-1]["content"], 1)])
        if shard["count.cut"].any():
            log.warning("The text is over %d tokens (data.max_length), and is cut.", self._task.max_length)
        return messages, shard["ids"].tolist()


def prompts_for(task: Any, model: Any, opening: list[Message], tools: Tools) -> DecoderPrompts | SourcePrompts:
    """Returns what writes the prompts of this task's model."""
    if isinstance(task, Seq2Seq):
        return SourcePrompts(task, opening, tools)
    if isinstance(getattr(task, "decoder", None), Decoder):
        return DecoderPrompts(task, model, opening, tools)
    raise InputError(f"The task {task.experiment.task} builds on neither causal_lm nor seq2seq, so it cannot chat.")


def _without_first_exchange(messages: list[Message]) -> list[Message]:
    """Drops the user's first message and all that answers it, unless it is the last one."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return messages[: questions[0]] + messages[questions[1] :] if len(questions) > 1 else messages
