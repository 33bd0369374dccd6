"""What a generative task does for its model: untrained tokens, other parts, the experts' balance, and the export."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.console import ProgressLog, log
from train_entry.data.splits import Subset
from train_entry.data.token_files import corpus_of
from train_entry.errors import listed, quoted
from train_entry.models.generation.config import as_list, exported_settings, generating_with, write_settings
from train_entry.models.generation.keys import Generation
from train_entry.models.language.balancing import Balancing, asks_for_balancing, configured_balancing
from train_entry.models.language.cross_entropy import Logprobs
from train_entry.models.language.other_parts import other_parts, processor_files
from train_entry.models.language.training_kernels import use_training_kernels
from train_entry.models.language.untrained import UntrainedRows
from train_entry.models.lora.adapter import Adapter
from train_entry.storage.records import digest
from train_entry.tasks.base import Draw, Examples, Splits, encode_split
from train_entry.tasks.language.generative_task import GenerativeTask
from train_entry.tasks.step import Step

_EXAMPLES_AT_ONCE = 1024


class LanguageModelTask(GenerativeTask):
    """A generative task that trains all that its targets need, and exports all that its base came with."""

    _train_examples: Examples | None = None
    _balancing: Balancing | None = None

    def target_ids(self, batch: Any) -> Tensor:
        """Returns the ids of a batch's target tokens, (targets,)."""
        raise NotImplementedError

    def setup(self, splits: Splits) -> None:
        self._train_examples = splits.train

    def build_model(self) -> Any:
        model, settings = super().build_model(), self.context.build
        unused = other_parts(model) if settings.keeps_other_parts else []
        for name in unused:  # weight decay would shrink them
            model.get_submodule(name).requires_grad_(False)
        if self.adapter_plan:
            self.adapter_plan.unused_modules = unused
        if asks_for_balancing(model) and settings.adds_balancing_loss:
            self._balancing = configured_balancing(model)
        elif asks_for_balancing(model):
            log.warning("This run began without the loss that balances its experts, and goes on so. A new run adds it.")
        return model

    def adapt_model(self, model: Any) -> Adapter | None:
        adapter = super().adapt_model(model)
        use_training_kernels(model)
        return adapter

    def untrained_tokens(self, model: Any) -> list[int]:
        if self._train_examples is None or not self.context.build.trains_untrained_targets:
            return []
        new_ends = set(self.stop_ids()) - set(as_list(model.generation_config.eos_token_id))
        projection = model.get_output_embeddings()
        rows = None if projection is None else UntrainedRows(projection.weight, self.tokenizer)
        untrained = rows.among(self._distinct_targets) if rows and rows.exist() else []
        ids = sorted({*untrained, *new_ends})
        if ids := [id_ for id_ in ids if id_ in self._distinct_targets]:
            tokens = listed(map(quoted, self.tokenizer.convert_ids_to_tokens(ids)))
            log.info("The base has not learnt to write %s, so those rows train beside the adapter.", tokens)
        return ids

    def hidden_size(self, model: Any) -> int | None:
        return super().hidden_size(model) or getattr(model.config.get_text_config(decoder=True), "hidden_size", None)

    def prepare_step(self, model: Any, step: Step) -> dict[int, Any]:
        """Counts the routers' choices over the whole batch, which the balancing loss of each micro-batch needs."""
        if not (balancing := self._balancing) or step.number is None:
            return step.micro_batches
        choices = step.map(lambda batch: balancing.choices(self.forward(model, batch).router_logits))
        shares = balancing.shares(step.gather(choices).values())
        return {number: replace(batch, expert_shares=shares) for number, batch in step.micro_batches.items()}

    def loss_weights(self, done: float | None) -> dict[str, float]:
        weights = super().loss_weights(done)
        return weights | {"balancing": self._balancing.weight} if self._balancing and done is not None else weights

    def counts(self, batch: Any) -> dict[str, int]:
        return super().counts(batch) | ({"balancing": len(batch.tokens.ids)} if self._balancing else {})

    def losses(self, output: Logprobs, batch: Any) -> dict[str, Tensor]:
        losses = super().losses(output, batch)
        if self._balancing and output.router_logits is not None:
            losses["balancing"] = self._balancing.loss_sum(output.router_logits, batch.expert_shares)
        return losses

    def exported_max_length(self) -> int:
        return max(self.max_length, self.tokenizer_limit)

    def save(self, model: Any, folder: Path) -> None:
        keys = self.model_keys.generation or Generation()
        settings = exported_settings(model, keys, self.stop_ids(), self.start_tokens(model))
        with generating_with(model, {}):
            super().save(model, folder)
        write_settings(settings, folder)
        if self.source and other_parts(model):
            for name, content in processor_files(self.source.folder()).items():
                (folder / name).write_bytes(content)

    @functools.cached_property
    def _distinct_targets(self) -> set[int]:
        """The ids in the targets of all the training data. They are kept in `data.cache`."""
        assert self._train_examples is not None
        find = functools.partial(self._target_mask, self._train_examples)
        if key := self._examples_key(self._train_examples):
            is_target = self.context.cache.get_or_compute(["target ids", key, *self.tokenizing_keys()], find)
        else:
            is_target = find()
        return set(is_target.nonzero().flatten().tolist())

    def _examples_key(self, examples: Examples) -> Any:
        """Returns JSON values that tell these examples from others, or None if they come from no file."""
        if (corpus := corpus_of(examples)) is None:
            return self.as_stream(examples).key
        files = [[file.data.url, self.context.ranks.run_on_main(file.data.version)] for file in corpus.files]
        chosen = digest(examples.indices.tobytes()) if isinstance(examples, Subset) else None
        return [files, digest(corpus.lengths.tobytes()), chosen]

    def _target_mask(self, examples: Examples) -> Tensor:
        """Reads all the examples, and returns whether each id is among their targets, (vocabulary,)."""
        with _without_warnings():  # which the run gives when it encodes the data for training
            data = encode_split(self, examples, training=True)
        is_target, progress = np.zeros(len(self.tokenizer), bool), ProgressLog()
        for start in range(0, len(data), _EXAMPLES_AT_ONCE):
            self.context.check_not_stopped()
            batch = self.batch(data, Draw(np.arange(start, min(start + _EXAMPLES_AT_ONCE, len(data))), 0))
            ids = self.target_ids(batch).numpy()
            # A model may have more rows than its tokenizer has tokens.
            is_target = np.pad(is_target, (0, max(0, int(ids.max(initial=0)) + 1 - len(is_target))))
            is_target[ids] = True
            progress.update("Looking for tokens that the base has not learnt: %d%%.", 100 * start // len(data))
        return torch.from_numpy(is_target)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    def is_no_warning(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    log.addFilter(is_no_warning)
    try:
        yield
    finally:
        log.removeFilter(is_no_warning)
