"""A tokenizer and a transformers model, from the `model` keys."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from train_entry.errors import InputError, listed, quoted, suggestion
from train_entry.importing import import_object
from train_entry.models.keys import TransformerModel
from train_entry.models.sources import Source, loading, source_of


def load_tokenizer(source: Source, key: str, class_path: str | None = None, **params: Any) -> Any:
    with loading(key, f"the tokenizer of {source.name}"):
        tokenizer = source.load(
            _named_class(class_path, "model.tokenizer_class") or transformers.AutoTokenizer, **params
        )
    # Given a config but no tokenizer files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {source.name} has no tokenizer files. Name a tokenizer in model.tokenizer.")
    return tokenizer


def build_tokenizer(keys: TransformerModel, revisions: Mapping[str, str], **defaults: Any) -> Any:
    key, path = ("model.tokenizer", keys.tokenizer) if keys.tokenizer else ("model.pretrained", keys.pretrained)
    assert path is not None
    return load_tokenizer(source_of(path, revisions), key, keys.tokenizer_class, **defaults | keys.tokenizer_params)


def build_transformer(keys: TransformerModel, auto: Any, source: Source | None, tokenizer: Any, **head: Any) -> Any:
    """`auto` is the Auto class with the task's head, and `head` holds config values such as the labels."""
    kind = _named_class(keys.model_class, "model.class") or auto
    with loading("model.pretrained" if source else "model.config", source.name if source else "the model"):
        config = _config(keys, kind, source, tokenizer, head)
        if source is None:
            model = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
        else:
            model, report = source.load(
                kind, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
            )
            _check_encoder_was_loaded(model, report, source)
            _renew_foreign_head(model, source.load(getattr(kind, "config_class", None) or transformers.AutoConfig))
    known = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) > known:
        raise InputError(f"model.tokenizer: it has {len(tokenizer):,} tokens, and the model knows only {known:,}.")
    for module in model.modules():
        if keys.dropout is not None and isinstance(module, torch.nn.Dropout):
            module.p = keys.dropout
    return model.train()


def load_fine_tuned(keys: TransformerModel, auto: Any, source: Source, task: str) -> Any:
    with loading("model", source.name):
        kind = _named_class(keys.model_class, "model.class") or auto
        model, report = source.load(kind, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or _is_for_another_task(model, model.config):
        raise InputError(f"{source.name} has no trained head for {task}. Name a model that was fine-tuned for it.")
    return model


def max_length(model: Any, tokenizer: Any, asked: int | None) -> int:
    """The most tokens in a sequence."""
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if positions > 0 and getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]  # RoBERTa counts from behind its padding id
    if asked and 0 < positions < asked:
        raise InputError(f"data.max_length: {asked} is more than the model's {positions} positions. Lower it.")
    limits = [limit for limit in (positions, tokenizer.model_max_length) if 0 < limit < 10**9]
    return asked or min(limits, default=512)


def _named_class(path: str | None, key: str) -> Any:
    try:
        return path and import_object(path if "." in path or ":" in path else f"transformers:{path}")
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _config(keys: TransformerModel, kind: Any, source: Source | None, tokenizer: Any, head: dict[str, Any]) -> Any:
    overrides = dict(keys.config)
    model_type = overrides.pop("model_type", None)
    own_class = getattr(kind, "config_class", None)
    if source:
        config = source.load(own_class or transformers.AutoConfig)
    elif own_class or model_type in transformers.CONFIG_MAPPING:
        config = (own_class or transformers.CONFIG_MAPPING[model_type])()
        special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
        overrides = (
            {"vocab_size": len(tokenizer)} | {k: v for k, v in special.items() if hasattr(config, k)} | overrides
        )
    else:
        hint = suggestion(str(model_type), transformers.CONFIG_MAPPING.keys())
        raise InputError(f"model.config.model_type: transformers has no {quoted(model_type)}. {hint}")
    values = config.to_dict()
    if head.get("num_hidden_layers", 0) > (depth := overrides.get("num_hidden_layers", config.num_hidden_layers)):
        raise InputError(f"model.layer: the model has layers 0 to {depth}, and no layer {head['num_hidden_layers']}.")
    for name in keys.config:
        if not hasattr(config, name):
            hint = suggestion(name, values)
            raise InputError(f"model.config.{name}: {config.model_type} has no such key. {hint}")
    if keys.dropout is not None:
        overrides |= {name: keys.dropout for name in values if _is_dropout_rate(name, values[name])}
    if getattr(config, "pad_token_id", 0) is None:
        overrides.setdefault("pad_token_id", tokenizer.pad_token_id)
    values |= {config.attribute_map.get(name, name): value for name, value in (overrides | head).items()}
    return type(config).from_dict(values)


def _check_encoder_was_loaded(model: Any, report: Mapping[str, Any], source: Source) -> None:
    """A new head is expected. An encoder that silently starts from random weights is not."""
    encoder = {id(parameter) for name, parameter in model.base_model.named_parameters() if "pooler" not in name}
    fresh = {
        *report["missing_keys"],
        *(entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]),
    }
    if lost := [name for name, parameter in model.named_parameters() if name in fresh and id(parameter) in encoder]:
        raise InputError(
            f"model.pretrained: {source.name} has no weights of the right shape for {listed(lost, 2)}. "
            "Check model.config and model.class."
        )


def _is_for_another_task(model: Any, stored: Any) -> bool:
    """A classifier's last layer also fits a tagger, and the other way round."""
    return len(set(re.findall(r"For(Sequence|Token)Classification", f"{stored.architectures} {type(model)}"))) > 1


def _renew_foreign_head(model: Any, stored: Any) -> None:
    """A head that fits only by its size would start out sure of the wrong labels."""
    named = any(not str(name).startswith("LABEL_") for name in stored.id2label.values())
    if hasattr(model, "classifier") and (
        _is_for_another_task(model, stored) or (named and stored.id2label != model.config.id2label)
    ):
        for name, parameter in model.classifier.named_parameters():
            parameter.detach().normal_(std=0 if name.endswith("bias") else getattr(stored, "initializer_range", 0.02))


def _is_dropout_rate(name: str, value: Any) -> bool:
    return ("dropout" in name or "pdrop" in name) and type(value) in (int, float)
