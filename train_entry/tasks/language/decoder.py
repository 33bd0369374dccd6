"""What every task that trains a decoder does with it, whatever its loss is."""

import functools
from typing import Any

from train_entry.data.streams import Examples
from train_entry.models.generation.settings import as_list
from train_entry.tasks.chats.format import ChatFormat
from train_entry.tasks.chats.template_choice import choose_template, restore_template
from train_entry.tasks.language.generation import TextGenerator
from train_entry.tasks.language.model_kinds import check_kind_of_model
from train_entry.tasks.language.tokenizing import ExampleTokenizer
from train_entry.tasks.language.untrained_targets import untrained_targets
from train_entry.tasks.transformer.task import TransformerTask


class Decoder:
    """Sets a task's tokenizer up for chats, and prepares and exports its model. Make it in `after_tokenizer_loaded`.

    `train_examples` decide the chat template. They are None for a model that is loaded after its training.
    """

    def __init__(self, task: TransformerTask, train_examples: Examples | None) -> None:
        self._task = task
        self._train_examples = () if train_examples is None else train_examples
        check_kind_of_model(task.model_keys, task.source, needs_encoder=False)
        if train_examples is None:
            restore_template(task.tokenizer, task.model_keys, task.context.revisions)
        else:
            choose_template(task.tokenizer, task.model_keys, task.data_keys, train_examples, task.context.revisions)
        self.chats = ChatFormat(task.tokenizer, task.model_keys, task.data_keys)

    @functools.cached_property
    def example_tokenizer(self) -> ExampleTokenizer:
        return ExampleTokenizer(self.chats, self._task.max_length)

    def generator(self, model: Any) -> TextGenerator:
        return TextGenerator(self._task, model, self.chats.parser)

    def untrained_tokens(self, model: Any) -> list[int]:
        """Returns the targets that the base has not learnt to write, and the ends of turns that are new to it."""
        of_targets = untrained_targets(self._task, model, self._train_examples, self.chats.parser.stop_ids)
        known_ends = [] if self._task.model_keys.chat_template else as_list(model.generation_config.eos_token_id)
        new_ends = [id_ for id_ in self.chats.turn_end_ids if id_ not in known_ends]
        return list(dict.fromkeys(of_targets + new_ends))
