"""A tokenizer and a transformers model, from the `model` keys."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from train_entry.console import log
from train_entry.errors import InputError, listed
from train_entry.importing import import_object
from train_entry.models.config import DEFAULT_MAX_LENGTH, TransformerModel
from train_entry.models.heads import fit_head, is_for_another_task
from train_entry.models.sources import Source, loading, without_remote_code
from train_entry.models.transformers_config import build_config, stored_config


def load_tokenizer(source: Source, key: str, class_path: str | None = None, **params: Any) -> Any:
    kind = _named_class(class_path, "model.tokenizer_class")
    with loading(key, f"the tokenizer of {source.name}"):
        if not kind and source.commit and source.settings().get("model_type") in transformers.CONFIG_MAPPING:
            # transformers corrects the tokenizers of a few models, which it knows by their names on the hub.
            params["config"] = source.load(transformers.AutoConfig)
            params["config"].name_or_path = source.name
        tokenizer = source.load(kind or transformers.AutoTokenizer, **params)
    # Given a config but no tokenizer files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {source.name} has no tokenizer files. Name a tokenizer in model.tokenizer.")
    return tokenizer


def build_transformer(
    keys: TransformerModel,
    auto: Any,
    source: Source | None,
    tokenizer: Any,
    head: dict[str, Any],
    as_first_release: bool,
) -> Any:
    """Builds the model to train. `auto` is the Auto class for the task, and `head` holds values such as the labels."""
    kind = _named_class(keys.model_class, "model.class") or auto
    with loading("model.pretrained" if source else "model.config", source.name if source else "the model"):
        stored = source and stored_config(kind, source)
        config = build_config(keys, kind, stored, tokenizer, head, as_first_release)
        if source is None:
            is_auto = hasattr(kind, "from_config")
            model = kind.from_config(config, **without_remote_code(kind)) if is_auto else kind(config)
        else:
            model, report = source.load_model(
                kind, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
            )
            if lost := unloaded_weights(model, model.base_model, report):
                raise InputError(
                    f"model.pretrained: {source.name} has no weights of the right shape for {listed(lost, 2)}. "
                    "Check model.config and model.class."
                )
            if "id2label" in head:
                fit_head(model, stored, _fresh_weights(report), str(keys.pretrained))
    known = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) > known:
        raise InputError(f"model.tokenizer: it has {len(tokenizer):,} tokens, and the model knows only {known:,}.")
    padding = getattr(config, "pad_token_id", None)
    if tokenizer.pad_token_id is None and padding in tokenizer.all_special_ids:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)  # so that a pipeline can batch
    for module in model.modules():
        if keys.dropout is not None and isinstance(module, torch.nn.Dropout):
            module.p = keys.dropout
    return model.train()


def load_fine_tuned(keys: TransformerModel, auto: Any, source: Source, task: str) -> Any:
    with loading("model", source.name):
        kind = _named_class(keys.model_class, "model.class") or auto
        model, report = source.load_model(kind, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or is_for_another_task(model, model.config):
        raise InputError(f"{source.name} has no trained head for {task}. Name a model that was fine-tuned for it.")
    return model


def unloaded_weights(model: Any, encoder: Any, report: Mapping[str, Any]) -> list[str]:
    """Names the encoder's weights that loading left random. A new head is expected, but a random encoder is not."""
    own = {id(parameter) for name, parameter in encoder.named_parameters() if "pooler" not in name}
    fresh = _fresh_weights(report)
    return [name for name, parameter in model.named_parameters() if name in fresh and id(parameter) in own]


def max_length(model: Any, tokenizer: Any, asked: int | None, limit_is_a_runs: bool = False) -> int:
    """Returns the most tokens in a sequence.

    An exported tokenizer's limit is where its run cut the texts. With `limit_is_a_runs`, it does not bind the model.
    """
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if positions > 0 and getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]  # RoBERTa counts from behind its padding id
    if asked and 0 < positions < asked:
        raise InputError(f"data.max_length: {asked} is more than the model's {positions} positions. Lower it.")
    own = tokenizer.model_max_length
    most = positions if positions > 0 else DEFAULT_MAX_LENGTH
    if limit_is_a_runs and not asked and own < most:
        log.info("The earlier run cut texts at %d tokens, and this one takes %d. data.max_length sets that.", own, most)
        return most
    return asked or min((limit for limit in (positions, own) if 0 < limit < 10**9), default=DEFAULT_MAX_LENGTH)


def _named_class(path: str | None, key: str) -> Any:
    try:
        return path and import_object(path if "." in path or ":" in path else f"transformers:{path}")
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _fresh_weights(report: Mapping[str, Any]) -> set[str]:
    mismatched = (entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"])
    return {*report["missing_keys"], *mismatched}
