"""Writes an export's Modelfile: where its weights are, how its prompts are written, and how it generates."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from train_entry.commands.ollama.importing import prepare_import, update_json
from train_entry.commands.ollama.prompts import choose_prompting
from train_entry.commands.ollama.vocabulary import TokenizerFiles
from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import listed
from train_entry.models.generation.keys import DEFAULT_MAX_NEW_TOKENS, Generation
from train_entry.models.generation.settings import as_list
from train_entry.tasks.causal_lm.spec import CausalModel
from train_entry.tasks.chats.format import ChatFormat
from train_entry.tasks.chats.keys import ChatData

MODELFILE = "Modelfile"

_USUAL_CONTEXT = 4096
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0}
"""The keys of sampling that Ollama has too, with podtrain's defaults."""
_FOLLOWED = {*_SAMPLING, "do_sample", "max_new_tokens", "repetition_penalty", "stop_strings", "eos_token_id"}
_WITHOUT_EFFECT = {"bos_token_id", "pad_token_id", "use_cache", "renormalize_logits", "remove_invalid_values"}
_BANS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")
_ORDER_OF_KEYS = (
    "Ollama sorts a tool's parameters and a call's arguments by name, and drops keys of a schema such as default and "
    "minimum. Prompts with tools are the chat template's where the training data has that form."
)


def write_modelfile(folder: Path, experiment: Experiment) -> None:
    """Adds a Modelfile to a decoder's finished export, and warns of all that Ollama will do differently."""
    model_keys, data_keys = experiment.model, experiment.data
    if not (isinstance(model_keys, CausalModel) and isinstance(data_keys, ChatData)):
        return
    config, exported = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "generation_config"))
    files, stop_ids = TokenizerFiles(folder), as_list(exported.get("eos_token_id"))
    tokenizer = files.load(stop_ids)
    prompting = choose_prompting(ChatFormat(tokenizer, model_keys, data_keys), config["model_type"])
    imported = prepare_import(folder, config, files)
    # Ollama's converter and llama.cpp's both follow this key. transformers follows `tokenizer.json` alone.
    update_json(folder / "tokenizer_config.json", {"add_bos_token": prompting.adds_start_token})

    keys = model_keys.generation_keys
    context = _context_length(config.get("text_config") or config, data_keys.max_length, keys)
    stops = [*(tokenizer.decode([id_]) for id_ in stop_ids), *as_list(keys.stop_strings)]
    problems = [*imported.problems, *prompting.problems]
    if lost := _lost_keys(keys, exported):
        problems.append(f"Ollama has no setting for the model's {listed(lost)}.")
    if lost := [stop for stop in stops if not _can_be_quoted(stop)]:
        problems.append(f"A Modelfile cannot hold the stop text {listed(map(ascii, lost))}. Send it with each request.")
    notes = [*problems, *([_ORDER_OF_KEYS] if prompting.takes_tools and "TEMPLATE" in prompting.instructions else [])]

    lines = ["# ollama create NAME -f Modelfile", *(f"# {' '.join(note.split())}" for note in notes)]
    lines.append(f"FROM {imported.source}")
    lines += [f"PARAMETER {name} {value}" for name, value in _parameters(keys, context).items()]
    lines += [f'PARAMETER stop """{stop}"""' for stop in dict.fromkeys(filter(_can_be_quoted, stops))]
    for name, value in prompting.instructions.items():
        lines.append(f'TEMPLATE """{value}"""' if name == "TEMPLATE" else f"{name} {value}")
    (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
    for note in notes:
        (log.warning if note in problems else log.info)("%s: %s", MODELFILE, note)


def _parameters(keys: Generation, context: int) -> dict[str, float]:
    """Returns the run's settings. By itself, Ollama samples at a temperature of 0.8 and penalises repetition."""
    given = keys.in_effect()
    parameters = {name: given.get(name, default) for name, default in _SAMPLING.items()}
    parameters = parameters if keys.do_sample else {"temperature": 0}
    parameters["repeat_penalty"] = keys.repetition_penalty or 1
    if keys.repetition_penalty:
        parameters["repeat_last_n"] = context
    # Without the key, the limit of a validation would cut every answer of the server.
    if keys.max_new_tokens:
        parameters["num_predict"] = keys.max_new_tokens
    return parameters | {"num_ctx": context}


def _context_length(config: Mapping[str, Any], max_length: int | None, keys: Generation) -> int:
    """Returns room for a prompt as long as the training's sequences and for its answer, within the model's limit."""
    wanted = max(_USUAL_CONTEXT, (max_length or 0) + (keys.max_new_tokens or DEFAULT_MAX_NEW_TOKENS))
    return int(min(wanted, config.get("max_position_embeddings") or wanted))


def _lost_keys(keys: Generation, exported: Mapping[str, Any]) -> list[str]:
    given = keys.in_effect() | {name: exported[name] for name in _BANS if exported.get(name)}
    others = {name: value for name, value in given.items() if name not in _FOLLOWED | _WITHOUT_EFFECT}
    return [name for name, value in others.items() if value != (1 if name == "num_beams" else 0)]


def _can_be_quoted(text: str) -> bool:
    """Tells whether Ollama reads the text back from triple quotes. It has no escapes, and drops control characters."""
    return bool(text) and '"""' not in text and all(each.isprintable() or each in "\n\t\r" for each in text)
