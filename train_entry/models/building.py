"""Builds a tokenizer and a transformers model from the `model` section."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from train_entry.config.loop import Precision
from train_entry.console import log
from train_entry.distributed.deferred import deferring_weights
from train_entry.errors import InputError, listed
from train_entry.importing import import_object
from train_entry.models.config import DEFAULT_MAX_LENGTH, TransformerModel
from train_entry.models.export.vocabulary import narrow_tables
from train_entry.models.heads import fit_head, is_for_another_task
from train_entry.models.language.other_parts import class_with_all_parts
from train_entry.models.quantized.methods import is_four_bits
from train_entry.models.quantized.qlora import quantize_base
from train_entry.models.rounding import load_for_inference
from train_entry.models.sources import Base, ModelSource, loading, model_from_config
from train_entry.models.transformers_config import build_config, stored_config
from train_entry.runs.build_settings import BuildSettings

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load_tokenizer(source: ModelSource, key: str, class_path: str | None = None, **params: Any) -> Any:
    """Returns the source's tokenizer. Errors name the experiment key `key`."""
    cls = _named_class(class_path, "model.tokenizer_class")
    with loading(key, f"the tokenizer of {source.name}"):
        if not cls and source.commit and source.read_json().get("model_type") in transformers.CONFIG_MAPPING:
            # transformers corrects the tokenizers of a few models, which it knows by their names on the hub.
            params["config"] = source.load(transformers.AutoConfig)
            params["config"].name_or_path = source.name
        if not cls:  # Mistral's own tokenizer, which transformers prefers if it is installed, has no chat template
            params.setdefault("mistral_format", False)
        tokenizer = source.load(cls or transformers.AutoTokenizer, **params)
    # Given a config but no tokenizer files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {source.name} has no tokenizer files. Name a tokenizer in model.tokenizer.")
    return tokenizer


def build_transformer(
    config: TransformerModel,
    auto_class: Any,
    source: ModelSource | None,
    tokenizer: Any,
    head_config: dict[str, Any],
    base: Base | None,
    defers: bool,
    settings: BuildSettings,
) -> tuple[Any, set[str]]:
    """Returns the model to train, from `source` or else from scratch, and the names of the weights that `source` lacks.

    `auto_class` is transformers' Auto class for the task, and `head_config` holds values such as the labels. If
    `source` is an adapter, the weights are those of its `base`. With `defers`, the matrices take no memory.
    """
    cls = _named_class(config.model_class, "model.class") or auto_class
    with loading("model.pretrained" if source else "model.config", source.name if source else "the model"):
        stored_hf_config = source and stored_config(cls, source)
        hf_config = build_config(config, cls, stored_hf_config, tokenizer, head_config, settings)
        if hf_config.model_type == "yoso" and settings.precision in ("bf16", "fp16"):
            raise InputError("train.precision: YOSO's attention has no gradient in 16 bits. Set train.precision: fp32.")
        if settings.keeps_other_parts:
            cls = class_with_all_parts(cls, hf_config)
        dtype = _DTYPES[settings.base_dtype(config.dtype) if config.lora else "fp32"]
        unloaded: set[str] = set()
        # An adapter's config counts the tokens that its run added, which its base lacks.
        adapters_size = hf_config.get_text_config().vocab_size if source and source.is_adapter else 0
        if source and source.is_adapter and config.dtype is None and _trained_dtype(source) == "nf4":
            raise InputError(
                "model.dtype: the adapter of train.init_from was trained on a base in nf4. Set nf4 to go on with that "
                "base, or name the type of the unquantised one."
            )
        with deferring_weights() if defers else contextlib.nullcontext():
            if source is None:
                model = model_from_config(cls, hf_config)
            elif getattr(config, "control", None) == "random_encoder":
                hf_config.dtype = dtype  # a stored config names the type of its own weights
                model = model_from_config(cls, hf_config)
            elif base and source.is_adapter:
                model = _load_base(cls, _frozen(base, config.dtype), source, hf_config, dtype)
            else:
                stored = _frozen(base, config.dtype) if base else source
                model, unloaded = _load_pretrained(cls, stored, hf_config, dtype)
                if "id2label" in head_config:
                    fit_head(model, stored_hf_config, unloaded, str(config.pretrained))
        if config.dtype == "nf4":
            quantize_base(model)
        # Not while weights are deferred: transformers would put the new table into one that is mapped from a file.
        if adapters_size:
            _fit_vocabulary(model, adapters_size, settings.keeps_tables_apart)
        known = len(model.get_input_embeddings().weight)
        added = set(tokenizer.convert_tokens_to_ids(config.added_tokens or []))
        # The Gemma 3 models without a tower have no row for their tokenizer's last token, which stands for an image.
        if set(range(known, len(tokenizer))) - added - {getattr(tokenizer, "image_token_id", None)}:
            raise InputError(f"model.tokenizer: it has {len(tokenizer):,} tokens, and the model knows only {known:,}.")
        _grow_vocabulary(model, max(added, default=0) + 1, settings.keeps_tables_apart)
    padding = getattr(hf_config, "pad_token_id", None)
    if tokenizer.pad_token_id is None and padding in tokenizer.all_special_ids:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)  # so that a pipeline can batch
    for module in model.modules():
        if config.dropout is not None and isinstance(module, nn.Dropout):
            module.p = config.dropout
    return model.train(), unloaded


def build_without_weights(config: TransformerModel, auto_class: Any, source: ModelSource | None, tokenizer: Any) -> Any:
    """Returns the model on the meta device, which shows its shapes and limits and costs no memory."""
    cls = _named_class(config.model_class, "model.class") or auto_class
    with loading("model.pretrained" if source else "model.config", source.name if source else "the model"):
        hf_config = build_config(config, cls, source and stored_config(cls, source), tokenizer, {}, BuildSettings())
        with torch.device("meta"):
            return model_from_config(class_with_all_parts(cls, hf_config), hf_config)


def load_fine_tuned(
    config: TransformerModel, auto_class: Any, source: ModelSource, task: str, rounded_on: torch.device | None
) -> Any:
    """Returns a model that was trained for `task`, and refuses one that lacks that task's head.

    With `rounded_on`, the model lies on that device with its matrices in bf16.
    """
    with loading("model", source.name):
        cls = _named_class(config.model_class, "model.class") or auto_class
        cls = class_with_all_parts(cls, stored_config(cls, source))
        model, loading_info = load_for_inference(source, cls, rounded_on)
    if loading_info["missing_keys"] or is_for_another_task(model, model.config):
        raise InputError(f"{source.name} has no trained head for {task}. Name a model that was fine-tuned for it.")
    return model


def load_under_adapter(
    config: TransformerModel, auto_class: Any, adapter: ModelSource, base: Base, task: str, precision: Precision | None
) -> Any:
    """Returns an adapter's base, and refuses an adapter that was not trained for `task`.

    The base has the type that it had in training. If that followed the run's precision, it follows `precision`.
    """
    asked = config.dtype or _trained_dtype(adapter)
    dtype = _DTYPES[adapter.build_settings().replace(precision=precision).base_dtype(asked)]
    with loading("model", base.source.name):
        cls = _named_class(config.model_class, "model.class") or auto_class
        hf_config = stored_config(cls, adapter)
        trained_as = list(hf_config.architectures or ())
        cls, size = class_with_all_parts(cls, hf_config), hf_config.get_text_config().vocab_size
        model = _load_base(cls, _frozen(base, asked), adapter, hf_config, dtype)
        if asked == "nf4":
            quantize_base(model)
        with narrow_tables(model) if adapter.is_streamed else contextlib.nullcontext():
            _fit_vocabulary(model, size)
    if type(model).__name__ not in trained_as:
        raise InputError(f"{adapter.place} has no trained head for {task}. Name a model that was fine-tuned for it.")
    return model


def unloaded_weights(model: Any, encoder: Any, loading_info: Mapping[str, Any]) -> list[str]:
    """Names the encoder's weights that loading left random. A new head is expected, but a random encoder is not."""
    encoder_weights = {id(parameter) for name, parameter in encoder.named_parameters() if "pooler" not in name}
    unloaded = _unloaded_names(loading_info)
    return [
        name for name, parameter in model.named_parameters() if name in unloaded and id(parameter) in encoder_weights
    ]


def max_length(model: Any, tokenizer: Any, requested: int | None, ignore_tokenizer_limit: bool = False) -> int:
    """Returns the most tokens in a sequence: `requested`, or else the lower of the model's and tokenizer's limits.

    An exported tokenizer's limit is only where its run cut the texts, which `ignore_tokenizer_limit` sets aside.
    """
    config = getattr(model.config, "text_config", model.config) if model.can_generate() else model.config
    positions = getattr(config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if positions > 0 and getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]  # RoBERTa starts after its padding id
    if requested and 0 < positions < requested:
        raise InputError(f"data.max_length: {requested} is more than the model's {positions} positions. Lower it.")
    tokenizer_limit = tokenizer.model_max_length
    model_limit = positions if positions > 0 else DEFAULT_MAX_LENGTH
    if ignore_tokenizer_limit and not requested and tokenizer_limit < model_limit:
        log.info(
            "The earlier run cut texts at %d tokens, and this one takes %d. data.max_length sets that.",
            tokenizer_limit,
            model_limit,
        )
        return model_limit
    # A tokenizer without a limit states a huge one.
    limits = [limit for limit in (positions, tokenizer_limit) if 0 < limit < 10**9]
    return requested or min(limits, default=DEFAULT_MAX_LENGTH)


def _trained_dtype(adapter: ModelSource) -> Any:
    """Returns the `model.dtype` of the run that trained the adapter, if podtrain did."""
    card = adapter.card()
    return card and card.experiment["model"].get("dtype")


def _frozen(base: Base, asked: str | None) -> ModelSource:
    """Returns the base's files. One that will be held in 4 bits is streamed, so that it is never whole in memory."""
    has_four_bits = asked == "nf4" or (asked is None and is_four_bits(base.source.quantization()))
    return dataclasses.replace(base.source, is_streamed=True) if has_four_bits else base.source


def _load_pretrained(cls: Any, source: ModelSource, hf_config: Any, dtype: torch.dtype) -> tuple[Any, set[str]]:
    """Returns the model, and the names of the weights that are new. Those of the encoder must all be stored."""
    model, loading_info = source.load_model(cls, config=hf_config, dtype=dtype, ignore_mismatched_sizes=True)
    if missing := unloaded_weights(model, model.base_model, loading_info):
        raise InputError(
            f"model.pretrained: {source.name} has no weights of the right shape for {listed(missing, 2)}. "
            "Check model.config and model.class."
        )
    unloaded = _unloaded_names(loading_info)
    # transformers leaves a new head's own bias as uninitialised memory where the model, as Longformer, has no rule.
    for name, module in model.named_modules():
        if f"{name}.bias" in unloaded and list(module.children()):
            nn.init.zeros_(module.bias)
    return model, unloaded


def _load_base(cls: Any, base: ModelSource, adapter: ModelSource, hf_config: Any, dtype: torch.dtype) -> Any:
    """Loads the base under the adapter's config and generation settings, but with its own size of vocabulary."""
    of_base = stored_config(cls, base).get_text_config()
    for key in ("vocab_size", "vocab_size_per_layer_input"):  # Gemma has a further table, for each layer's input
        if hasattr(of_base, key):
            setattr(hf_config.get_text_config(), key, getattr(of_base, key))
    model, _ = _load_pretrained(cls, base, hf_config, dtype)
    if model.can_generate() and adapter.read_json("generation_config.json"):
        model.generation_config = adapter.load(transformers.GenerationConfig)
    return model


def _fit_vocabulary(model: Any, size: int, keeps_tables_apart: bool = True) -> None:
    """Gives a base the `size` tokens of its adapter. Other trainers also cut a table's spare rows off."""
    if size < model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(size)
    _grow_vocabulary(model, size, keeps_tables_apart)


def _grow_vocabulary(model: Any, size: int, keeps_tables_apart: bool = True) -> None:
    """Gives the model rows for `size` tokens, if it has fewer. New rows lie near the mean of the others.

    transformers' resizing ties weights that were apart: Flan-T5's head, the embeddings of an untied BART's encoder and
    decoder, and an untied BERT's biases. This unties them again, or only the head if not `keeps_tables_apart`.
    """
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    old_size = len(table)
    if size <= old_size:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    before = {
        name: each for name, each in model.named_parameters(remove_duplicate=False) if each.shape[:1] == (old_size,)
    }
    model.resize_token_embeddings(size)

    after = dict(model.named_parameters(remove_duplicate=False))
    grown: dict[nn.Parameter, nn.Parameter] = {}
    for name, weight in before.items():
        is_newly_tied = any(after[other] is after[name] and before[other] is not weight for other in before)
        if weight is table or not is_newly_tied or not (keeps_tables_apart or weight is head.weight):
            continue
        owner, _, attribute = name.rpartition(".")
        if isinstance(modules[owner], nn.Embedding):  # whose place the model's one table has taken
            modules[owner].num_embeddings = size
            model.set_submodule(owner, modules[owner])
        rows = weight.detach()
        new_rows = rows.mean(0).expand(size - old_size, *rows.shape[1:])
        grown.setdefault(weight, nn.Parameter(torch.cat([rows, new_rows])))
        setattr(model.get_submodule(owner), attribute, grown[weight])


def _named_class(path: str | None, key: str) -> Any:
    """Returns the class at an import path, or transformers' class of that name. Without a path it returns None."""
    try:
        return path and import_object(path if "." in path or ":" in path else f"transformers:{path}")
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _unloaded_names(loading_info: Mapping[str, Any]) -> set[str]:
    """Names the weights that the files lack, or hold in another shape."""
    return {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
