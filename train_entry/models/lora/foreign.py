"""Takes in an adapter that another program saved with peft.

It is written once to this machine's cache as podtrain would have saved it: with the record of its base, the model's
config and a tokenizer. So nothing else has to know where an adapter came from.
"""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from train_entry.config.section import ModelPath
from train_entry.errors import InputError, listed
from train_entry.models.language.other_parts import class_with_all_parts, copy_processor_files
from train_entry.models.lora.stored import unwrapped
from train_entry.models.lora.token_rows import PEFT_PREFIX, rows_key, table_names
from train_entry.models.sources import Base, ModelSource, as_base, loading, model_from_config, source_of
from train_entry.models.transformers_config import stored_config
from train_entry.runs.starting.adapter_bases import named_base
from train_entry.storage import Location
from train_entry.storage.cache import cache_root, remembered_digest
from train_entry.storage.hub import hub_commit
from train_entry.storage.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_RECORD,
    MODEL_CONFIG,
    PICKLED_ADAPTER,
    TOKENIZER_FILES,
)
from train_entry.storage.records import digest

TASK_TYPES = {
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
}
"""peft's name for the task of each of transformers' Auto classes."""
_METHODS = ("LORA", "IA3", "LOHA", "LOKR")
"""The methods whose layers do all their work. Others add tokens, or need peft's own model around them."""
_OTHER_VARIANTS = ["alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "megatron_config"]
_OTHER_VARIANTS += ["arrow_config", "kasa_config", "monteclora_config", "velora_config"]
_LOST_BASES = ("pissa_niter", "corda", "loftq", "lora_ga", "astra")
"""The initialisations that changed the base by data or by chance. peft repeats PiSSA's and OLoRA's as it loads."""
_TRIAL_LABELS = 7919
"""A number of labels by which a head's weights stand out."""


def imported(
    adapter: ModelSource, auto_class: Any, revisions: Mapping[str, str], base: ModelPath | None = None
) -> ModelSource:
    """Returns a foreign adapter as one of podtrain's, and any other source as it is.

    `base` takes the place of the model that the adapter's config names. `revisions` is as in `source_of`.
    """
    if not adapter.is_foreign_adapter:
        return adapter
    config = adapter.read_json(ADAPTER_CONFIG)
    _check_can_be_used(adapter, config, auto_class)
    own_folder, found = adapter.folder(weights=True), _base(adapter, config, revisions, base)
    files = [file for file in sorted(own_folder.iterdir()) if file.name.startswith("adapter_") or _is_small_part(file)]
    contents = [(file.name, remembered_digest(Location(str(file)))) for file in files]
    folder = cache_root() / "adapters" / digest(repr((contents, found.record, auto_class.__name__)).encode())[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / BASE_RECORD).exists():
            folder.mkdir(exist_ok=True)
            _write(adapter, config, found, auto_class, folder)
    return ModelSource(str(folder), key=adapter.key, path=adapter.place)


def _check_can_be_used(adapter: ModelSource, config: Mapping[str, Any], auto_class: Any) -> None:
    subject, method = f"{adapter.key}: {adapter.place}", config.get("peft_type")
    if not isinstance(method, str):
        raise InputError(f"{subject} has an {ADAPTER_CONFIG} that is damaged, or that peft did not write.")
    if variant := method if method not in _METHODS else next(filter(config.get, _OTHER_VARIANTS), None):
        raise InputError(
            f"{subject} is an adapter with peft's {variant}, and podtrain takes only LoRA, DoRA, IA3, LoHa and LoKr. "
            "If peft's merge_and_unload can merge it, name the merged model."
        )
    if str(start := config.get("init_lora_weights")).startswith(_LOST_BASES):
        raise InputError(
            f"{subject} began with init_lora_weights: {start}, whose change to the base cannot be repeated. "
            "Save it with peft's path_initial_model_for_weight_conversion, or merge it."
        )
    if config.get("task_type") not in (None, TASK_TYPES.get(auto_class.__name__)):
        raise InputError(f"{subject} was trained for {config['task_type']}, and this task needs {auto_class.__name__}.")


def _base(
    adapter: ModelSource, config: Mapping[str, Any], revisions: Mapping[str, str], path: ModelPath | None
) -> Base:
    key = "model.pretrained" if path else adapter.key
    if path is None:
        path, revision = named_base(config, adapter.place, key)
        if path.on_hub and path.url not in revisions:
            revisions = {path.url: hub_commit(path.url, revision, key)}
    source = source_of(path, revisions, key)
    source.reject_adapter()
    return as_base(source)


def _write(adapter: ModelSource, config: dict[str, Any], base: Base, auto_class: Any, folder: Path) -> None:
    weights = _read_weights(adapter)
    with loading(adapter.key, f"{base.source.place}, the adapter's base"):
        hf_config = stored_config(auto_class, base.source)
        base_labels, hf_config.id2label = hf_config.id2label, {index: str(index) for index in range(_TRIAL_LABELS)}
        with torch.device("meta"):
            model = model_from_config(class_with_all_parts(auto_class, hf_config), hf_config)
    weights = _under_whole_model(model, config, weights)
    rows = {unwrapped(key): len(weight) for key, weight in weights.items() if weight.ndim}
    head = [name for name, weight in model.named_parameters() if weight.shape[:1] == (_TRIAL_LABELS,)]
    if head and head[0] not in rows and type(model).__name__ not in (hf_config.architectures or ()):
        raise InputError(f"{adapter.key}: neither {adapter.place} nor its base has a trained head for this task.")
    hf_config.id2label = _labels(adapter, base_labels, rows.get(head[0]) if head else None)
    hf_config.label2id = {label: index for index, label in hf_config.id2label.items()}
    hf_config.architectures = [type(model).__name__]

    ids, text_config = _name_token_tables(adapter, model, config), hf_config.get_text_config()
    # Beside saved embeddings, peft stores the rows of a tied head a second time.
    if ids and (head_name := table_names(model)[-1]) not in config["trainable_token_indices"]:
        weights.pop(rows_key(head_name), None)
    sizes = [rows[f"{table}.weight"] for table in table_names(model) if f"{table}.weight" in rows]
    text_config.vocab_size = max(sizes or [text_config.vocab_size, *(token + 1 for token in ids)])

    own_folder, base_folder = adapter.folder(), base.source.folder()
    has_tokenizer = any((own_folder / name).exists() for name in ("tokenizer_config.json", "tokenizer.json"))
    for origin in (own_folder,) if has_tokenizer else (base_folder, own_folder):
        for file in origin.iterdir():
            if TOKENIZER_FILES.fullmatch(file.name):
                shutil.copyfile(file, folder / file.name)
    for origin in (base_folder, own_folder):
        copy_processor_files(origin, folder)
        if (origin / "generation_config.json").exists():
            shutil.copyfile(origin / "generation_config.json", folder / "generation_config.json")
    save_file(weights, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    hf_config.to_json_file(folder / MODEL_CONFIG)
    base.record.write(Location(str(folder / BASE_RECORD)))  # last, since it says that the folder is whole


def _is_small_part(file: Path) -> bool:
    """Tells whether a file is a config or a tokenizer's. A trainer's checkpoint also has its optimizer's state."""
    return file.suffix == ".json" or bool(TOKENIZER_FILES.fullmatch(file.name))


def _read_weights(adapter: ModelSource) -> dict[str, Tensor]:
    folder = adapter.folder(weights=True)
    file = next((folder / name for name in (ADAPTER_WEIGHTS, PICKLED_ADAPTER) if (folder / name).exists()), None)
    if file is None:
        raise InputError(f"{adapter.key}: {adapter.place} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}.")
    if file.name == ADAPTER_WEIGHTS:
        with loading(adapter.key, file.name):
            weights = load_file(file)
    else:
        try:
            weights = {key: each.clone() for key, each in load_state_dict(str(file), weights_only=True).items()}
        except Exception:  # torch's message advises to run the file's code
            raise InputError(f"{adapter.key}: {file.name} is damaged, or holds something other than tensors.") from None
    # Beside saved embeddings, peft stores a module's trained copy a second time.
    return {key: weight.contiguous() for key, weight in weights.items() if ".modules_to_save." not in key}


def _under_whole_model(model: Any, config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames the weights, and the modules in `config`, of an adapter that was trained on a model's text part alone."""
    names = {module: name for name, module in model.named_modules()}
    decoder = names.get(model.get_decoder(), "model") if model.can_generate() else "model"
    if not decoder.startswith("model.") or not any(key.startswith(f"{PEFT_PREFIX}model.layers.") for key in weights):
        return weights

    def renamed(name: str) -> str:
        return re.sub(r"^(\^?)model(\\?\.)", rf"\1{decoder}\2", name)

    weights = {PEFT_PREFIX + renamed(key.removeprefix(PEFT_PREFIX)): weight for key, weight in weights.items()}
    for key, value in config.items():
        if key in ("rank_pattern", "alpha_pattern", "trainable_token_indices") and isinstance(value, dict):
            config[key] = {renamed(name): each for name, each in value.items()}
        elif key in ("target_parameters", "modules_to_save") and value:
            config[key] = list(map(renamed, value))
    # Names such as q_proj would also match the layers of a tower.
    layers = [name for module, name in names.items() if isinstance(module, torch.nn.Linear | torch.nn.Embedding)]
    plain = {f"{name}.{part}" for name in layers for part in ("weight", "bias")}
    changed = [name for key in weights if (name := unwrapped(key)) not in plain and "trainable_tokens" not in key]
    adapted = {stem for name in changed for stem in (name.rsplit(".", 1)[0], name.rsplit(".", 2)[0])}
    config["target_modules"] = [name for name in layers if name in adapted]
    return weights


def _labels(adapter: ModelSource, of_base: dict[int, str], count: int | None) -> dict[int, str]:
    """Returns a head's labels. peft stores none, but Axolotl puts the model's config beside the adapter."""
    beside = {int(index): label for index, label in (adapter.read_json("config.json").get("id2label") or {}).items()}
    fitting = (labels for labels in (beside, of_base) if labels and count in (None, len(labels)))
    return next(fitting, None) or {index: f"LABEL_{index}" for index in range(count or 0)}


def _name_token_tables(adapter: ModelSource, model: Any, config: dict[str, Any]) -> list[int]:
    """Has `config` give the tables in which rows train by their full names. Returns those rows' ids."""
    if not (tokens := config.get("trainable_token_indices")):
        return []
    embeddings, *head = table_names(model)
    by_end = tokens if isinstance(tokens, dict) else {embeddings: tokens}
    is_tied = head and model.get_output_embeddings().weight is model.get_input_embeddings().weight
    tables = [embeddings] if is_tied else [embeddings, *head]
    by_name = {name: ids for name in tables for end, ids in by_end.items() if name.endswith(end)}
    if len({tuple(ids) for ids in by_name.values()}) != 1:
        raise InputError(
            f"{adapter.key}: {adapter.place} trains other tokens' rows in each of {listed(by_end)}, which podtrain "
            "cannot. Merge it with peft's merge_and_unload, and name the merged model."
        )
    config["trainable_token_indices"] = by_name
    return list(next(iter(by_name.values())))
