"""The base classes of the tasks whose model is a transformers one."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from train_entry.cache.cached_map import CachedMap, MapSpec
from train_entry.config.section import ModelPath
from train_entry.data.encoded import Arrays, Table
from train_entry.data.streams import Examples, Stream
from train_entry.errors import InputError
from train_entry.models.adaptations import FastPath
from train_entry.models.building import (
    build_transformer,
    build_without_weights,
    load_fine_tuned,
    load_tokenizer,
    load_under_adapter,
    max_length,
)
from train_entry.models.config import TransformerModel
from train_entry.models.forward import sequence_logits, used_embedding_rows
from train_entry.models.heads import new_output_layer
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.kernels.packing import prepare_for_inference
from train_entry.models.language.other_parts import copy_processor_files, freeze_other_parts, other_parts
from train_entry.models.lora.adapter import Adapter, AdapterPlan, add_adapter, count_weights, load_adapter, save_adapter
from train_entry.models.lora.foreign import imported
from train_entry.models.lora.targets import whole_modules
from train_entry.models.quantized.qlora import move_model
from train_entry.models.rounding import with_rounded_matrices
from train_entry.models.sharded_export import save_sharded
from train_entry.models.sources import Base, ModelSource, as_base, base_of, source_of
from train_entry.models.text.tokenizing import forget_last_call, report_cut_texts, tokenize, tokenizer_digest
from train_entry.models.text.tokens import take_tokens
from train_entry.models.trial import trial_loss, trial_tokens
from train_entry.runs.starting.adapter_bases import INIT_FROM
from train_entry.runs.weights.model_card import experiment_behind
from train_entry.storage import Location
from train_entry.tasks.base import HeadTask, Task
from train_entry.tasks.distillation import Teacher
from train_entry.tasks.encoded import ColumnMaker, EncodedSplit
from train_entry.tasks.specs import Splits, StreamingSpec


class TransformerTask(StreamingSpec, Task):
    """Builds, saves and loads a transformers model with its tokenizer, and tokenizes splits into the cache.

    A subclass sets `auto_class`, and defines `tokenized` and the hooks from `encode` to `predictions`.
    """

    auto_class: ClassVar[Any]
    """transformers' Auto class for the task, such as `AutoModelForSequenceClassification`."""
    tokenizer_defaults: ClassVar[dict[str, Any]] = {}
    default_max_length: ClassVar[int | None] = None
    """The most tokens in a sequence without `data.max_length`, however many more the model could take."""
    writes_text: ClassVar[bool] = False
    """Whether the model generates text, and so has a language model's loss."""
    tokenizer: Any
    max_length: int
    vocabulary_size: int
    origin: ModelSource | None = None
    """The model of `train.init_from`."""
    source: ModelSource | None = None
    """The model that this task builds on or has loaded. A model from scratch has none."""
    tokenizer_limit: int
    """The `model_max_length` that the tokenizer came with."""
    origin_task: str | None = None
    """The task that `origin` was trained for."""
    has_own_model = False
    """Whether the loaded model is that of this experiment's run, and is neither a teacher nor from `--model`."""
    adapter_plan: AdapterPlan | None = None
    """What `build_model` leaves for `adapt_model`, in a LoRA run."""
    loaded_adapter: Adapter | None = None
    """The adapter in the model that `load_pretrained` last returned."""

    def after_tokenizer_loaded(self, is_trained: bool) -> None:
        """Runs once `tokenizer` and `source` are set, before the model is built.

        `is_trained` says that a trained model is being loaded for use, and that no run is starting.
        """

    def after_model_loaded(self, model: Any) -> None:
        """Runs once the model exists, perhaps without weights, and `max_length` and `vocabulary_size` are set."""

    def head_config(self) -> dict[str, Any]:
        """Returns the values of the transformers config that come from the data or the task's own keys."""
        return {}

    def add_parts(self, model: Any, source: ModelSource | None) -> None:
        """Gives the model the weights that a stock one lacks."""

    def untrained_tokens(self, model: Any) -> list[int]:
        """Returns the ids that the targets hold and that the pretrained model has not learnt, which LoRA must train."""
        return []

    def tokenized(self, examples: list[Any]) -> Arrays:
        """Returns the examples as a shard, which has the column `ids`."""
        raise NotImplementedError

    def report_lengths(self, table: Table) -> None:
        """Logs what `tokenized` did with the examples that were too long."""
        report_cut_texts(table)

    def tokenizing_keys(self) -> list[Any]:
        """Returns all that `tokenized` depends on, besides the examples."""
        return [tokenizer_digest(self.tokenizer), self.max_length]

    def encoding(self, examples: Stream, more_columns: ColumnMaker = lambda _: {}) -> CachedMap:
        """Returns the work of tokenizing a split. `more_columns` must depend on the examples alone."""
        work = MapSpec(
            cache_keys=lambda: [["tokens", examples.key, *self.tokenizing_keys()]],
            encode=lambda chunk: [self.tokenized(chunk) | more_columns(chunk)],
            activity="Tokenizing {} examples",
            report=self.report_lengths,
            reads_ahead=not self.experiment.has_own_task,
        )
        return CachedMap(examples, work, self.context.cache)

    def build_model(self) -> Any:
        model_config, source, ignore_tokenizer_limit = self._load_tokenizer()
        base, head_config = self._base_for_training(source), self.head_config()
        model, unloaded = build_transformer(
            model_config,
            self.auto_class,
            source,
            self.tokenizer,
            head_config,
            base,
            self.context.is_sharded,
            self.context.build,
        )
        unused = freeze_other_parts(model) if self.context.build.keeps_other_parts else []
        self.add_parts(model, source)
        if source and base:
            whole = whole_modules(model, unloaded, has_label_head="id2label" in head_config)
            added = self.tokenizer.convert_tokens_to_ids(model_config.added_tokens or [])
            origin = source.folder() if source.is_adapter else None
            self.adapter_plan = AdapterPlan(
                model, base, self.auto_class, whole, added, origin, self.context.build, unused
            )
        self._record_limits(model, ignore_tokenizer_limit)
        return model

    def adapt_model(self, model: Any, fast_path: FastPath) -> Adapter | None:
        plan, self.adapter_plan = self.adapter_plan, None
        lora = self.model_keys.lora
        if lora and (plan is None or plan.model is not model):
            raise InputError("model.lora: the task's build_model() must return the model that its parent class builds.")
        adapter = add_adapter(plan, lora, lambda: self.untrained_tokens(model)) if lora and plan else None
        use_kernels(model, fast_path)
        return adapter

    def trial_loss(self, model: Any) -> Callable[[], Tensor] | None:
        if not isinstance(model, transformers.PreTrainedModel):  # a subclass may build any model
            return None
        tokens = trial_tokens(self.tokenizer, self.max_length, self.context.device)
        return trial_loss(model, tokens, self.adaptations, self.writes_text)

    def prepare_preview(self) -> None:
        """Loads all that `tokenized` needs, and no weights."""
        self.model_without_weights()

    def model_without_weights(self) -> Any:
        """Loads the tokenizer, and returns the model on the meta device."""
        if path := self.experiment.train.init_from:
            self._set_origin(source_of(path, self.context.revisions, INIT_FROM))
        model_config, source, ignore_tokenizer_limit = self._load_tokenizer()
        model = build_without_weights(model_config, self.auto_class, source, self.tokenizer)
        self._record_limits(model, ignore_tokenizer_limit)
        return model

    def continue_from(self, folder: Path, splits: Splits) -> Any:
        self._set_origin(ModelSource(str(folder), key=INIT_FROM, path=self.experiment.train.init_from))
        self.setup(splits)
        return self.build_model()

    def count_adapter_weights(self, model: Any) -> int:
        """Returns how many weights LoRA would train in the model of `model_without_weights`, which it may change.

        Raises `InputError` if `model.lora` does not fit the model, or the adapter of `train.init_from`.
        """
        assert self.model_keys.lora
        origin = self.origin.folder(weights=True) if self.origin and self.origin.is_adapter else None
        return count_weights(model, self.model_keys.lora, other_parts(model), origin, self.context.build)

    def trained_source(self, path: ModelPath, key: str = "model") -> ModelSource:
        """Returns the files of a model that was fine-tuned for this task, which may be any adapter of peft's."""
        return imported(source_of(path, self.context.revisions, key), self.auto_class, self.context.revisions)

    def hidden_size(self, model: Any) -> int | None:
        return super().hidden_size(model) or getattr(model.config.get_text_config(decoder=True), "hidden_size", None)

    def save_weights(self, model: Any, folder: Path) -> None:
        adapters = (self.adaptations.adapter, self.loaded_adapter)
        if adapter := next((each for each in adapters if each and each.model is model), None):
            save_adapter(adapter, folder)
        elif self.adaptations.sharding:
            save_sharded(model, folder, self._stores_bf16(model))
        else:
            tensors = with_rounded_matrices(model, model.state_dict()) if self._stores_bf16(model) else None
            model.save_pretrained(folder, state_dict=tensors, max_shard_size="1000GB")

    def save(self, model: Any, folder: Path) -> None:
        self.save_weights(model, folder)
        # A pipeline cuts an encoder's texts where training did. A model that generates may be given longer ones.
        self.tokenizer.model_max_length = max(self.max_length, self.tokenizer_limit if self.writes_text else 0)
        forget_last_call(self.tokenizer)
        self.tokenizer.save_pretrained(folder)
        if self.source and other_parts(model):
            copy_processor_files(self.source.folder(), folder)

    def load(self, folder: Path) -> Any:
        self.has_own_model = True
        return self.load_pretrained(ModelPath(str(folder)))

    def load_pretrained(self, path: ModelPath) -> Any:
        """Returns a model that was fine-tuned for this task, by podtrain or not, and loads its tokenizer."""
        context, model_config = self.context, self.model_keys
        source = self.trained_source(path)
        self.tokenizer = load_tokenizer(source, "model", model_config.tokenizer_class, **self.tokenizer_defaults)
        self.source, self.tokenizer_limit = source, self.tokenizer.model_max_length
        self.after_tokenizer_loaded(is_trained=True)
        # A user's subclass may read the weights, and use them outside autocast.
        is_only_run = context.is_for_inference and not self.experiment.has_own_task
        model = self.load_weights(source, rounds=is_only_run and context.precision == "bf16")
        self._record_limits(model, ignore_tokenizer_limit=False)
        if is_only_run:
            prepare_for_inference(move_model(model, context.device), self.adaptations, context.autocast_dtype)
        # In 16 bits, an adapter must be scored with the rounding that it was trained with.
        elif context.is_for_inference or (source.is_adapter and context.autocast_dtype):
            use_kernels(model, self.adaptations.fast_path)
        return model

    def load_weights(self, source: ModelSource, rounds: bool = False) -> Any:
        """Returns a trained model, and loads no tokenizer. With `rounds`, a whole model's matrices are in bf16."""
        context, model_config, task = self.context, self.model_keys, self.experiment.task
        if source.is_adapter:
            base = self._base_of(source)
            model = load_under_adapter(model_config, self.auto_class, source, base, task, context.build.precision)
            self.add_parts(model, source)
            # A deferred weight would still draw its first values, and leave a hole of its size in the heap.
            with no_init_weights() if source.is_streamed else contextlib.nullcontext():
                self.loaded_adapter = load_adapter(model, base, self.auto_class, source.folder(weights=True), "model")
        else:
            model = load_fine_tuned(model_config, self.auto_class, source, task, context.device if rounds else None)
            self.add_parts(model, source)
        return model

    def _set_origin(self, origin: ModelSource) -> None:
        self.origin, self.origin_task = origin, (experiment_behind(Location(str(origin.folder()))) or {}).get("task")
        if origin.is_foreign_adapter and self.model_keys.lora:
            self.origin = imported(origin, self.auto_class, self.context.revisions, self.model_keys.pretrained)
            self.origin_task = self.experiment.task

    def _stores_bf16(self, model: Any) -> bool:
        return self.context.build.model_dtype(self.experiment.checkpoint.model_dtype, model.num_parameters()) == "bf16"

    def _load_tokenizer(self) -> tuple[TransformerModel, ModelSource | None, bool]:
        """Returns the model's keys and source, and whether the tokenizer's limit is only where an earlier run cut."""
        model_config, revisions = self.model_keys, self.context.revisions
        if self.origin:
            model_config = model_config.model_copy(
                update={"pretrained": ModelPath(self.origin.name), "tokenizer": None}
            )
        source = self.origin or (
            model_config.pretrained and source_of(model_config.pretrained, revisions, "model.pretrained")
        )
        if source and not (self.origin and model_config.lora):
            source.reject_adapter()
        key = "model.tokenizer" if model_config.tokenizer else "model.pretrained"
        tokenizer_source = source_of(model_config.tokenizer, revisions, key) if model_config.tokenizer else source
        params = self.tokenizer_defaults | model_config.tokenizer_params
        self.tokenizer = load_tokenizer(tokenizer_source, key, model_config.tokenizer_class, **params)
        self.source, self.tokenizer_limit = source, self.tokenizer.model_max_length
        if model_config.added_tokens:
            self.tokenizer.add_tokens(model_config.added_tokens)
        self.after_tokenizer_loaded(is_trained=False)
        limit_is_from_a_run = tokenizer_source.card() is not None and "model_max_length" not in params
        return model_config, source, limit_is_from_a_run and not self.context.build.inherits_max_length

    def _base_for_training(self, source: ModelSource | None) -> Base | None:
        """Returns the model that LoRA leaves frozen, or None in a run without LoRA."""
        if not (source and self.model_keys.lora):
            return None
        if source.is_adapter and self.origin_task != self.experiment.task:
            source.reject_adapter()
        return self._base_of(source) if source.is_adapter else as_base(source)

    def _base_of(self, adapter: ModelSource) -> Base:
        named = self.model_keys.pretrained
        return base_of(adapter, [self.experiment.output, *([named] if named and not named.on_hub else [])])

    def _record_limits(self, model: Any, ignore_tokenizer_limit: bool) -> None:
        if cap := self.default_max_length:
            self.tokenizer.model_max_length = cap if ignore_tokenizer_limit else min(cap, self.tokenizer_limit)
            ignore_tokenizer_limit = False
        self.max_length = max_length(model, self.tokenizer, self.data_keys.max_length, ignore_tokenizer_limit)
        self.vocabulary_size = len(model.get_input_embeddings().weight)
        self.after_model_loaded(model)


class TransformerHeadTask(TransformerTask, HeadTask):
    """A transformer with a head for labels or numbers, by default on the text or the pair of a `RowExample`."""

    def build_model(self) -> Any:
        model = super().build_model()
        if self.objective.first_bias:
            self.objective.start_head(new_output_layer(model, or_trained=self.model_keys.is_constant))
        return model

    def tokenized(self, examples: list[Any]) -> Arrays:
        pairs = [example.pair for example in examples] if self.data_keys.text_pair else None
        return tokenize(self.tokenizer, [example.text for example in examples], pairs, self.max_length)

    def precompute(self, data: EncodedSplit, examples: Examples, training: bool) -> EncodedSplit:
        """Tokenizes the split, and adds the teacher's logits to the training data of a student."""
        super().precompute(data, examples, training)
        if training and self.experiment.distill:
            data.table.columns["teacher"] = Teacher(self).logits(examples)
        return data

    def lengths(self, data: EncodedSplit) -> np.ndarray:
        return data.table["ids"].lengths

    def used_rows(self, model: Any, data: EncodedSplit) -> dict[nn.Embedding, np.ndarray]:
        return used_embedding_rows(model, data.table["ids"], self.adaptations)

    def inputs(self, table: Table, indices: np.ndarray) -> Any:
        return take_tokens(table, indices)

    def logits(self, model: Any, inputs: Any) -> Tensor:
        return sequence_logits(model, inputs, self.adaptations)
