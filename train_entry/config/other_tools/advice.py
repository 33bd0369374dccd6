"""Words the error for a key that podtrain does not know and another tool does."""

from collections.abc import Callable
from typing import Any

from train_entry.config.document import Document, Key, dotted
from train_entry.config.other_tools.table import COUNTERPARTS, Counterpart
from train_entry.errors import InputError

_BY_NAME = {name: each for each in COUNTERPARTS for name in each.names.split()}
_KEYS_OF_A_WHOLE_FILE = 3
_MOST_SHOWN = 8
_REMARKS = {
    "data.sources": ", or data.train for one",
    "train.batch_size": ", which counts a whole step on all devices",
    "model.dtype": ", which is nf4 for QLoRA",
}


def advice_for(key: Key, value: Any = None, can_take: Callable[[str], bool] = lambda _: True) -> str | None:
    """Returns what to write in place of an unknown key, or None if no other tool has it either.

    A map of LoRA's keys, as in `lora: {r: 8}`, or one of an unknown name, is explained by a key in it. `can_take` tells
    whether this experiment can have one of podtrain's keys, which depends on its task.
    """
    inner, own = [(*key, name) for name in (value if isinstance(value, dict) else ())], _counterpart(key)
    places = [key] if own and own.key != "model.lora" else [*inner, key]
    for place in places:
        found = _counterpart(place)
        if found and found.key is None:
            return found.advice if place == key else f"{dotted(place)}: {found.advice}"
        if found and found.key and found.key != dotted(place) and can_take(found.key):
            which = "it" if place == key else dotted(place)
            return f"In place of {which}, use {found.key}. {found.advice}".strip()
    return None


def refuse_file_of_other_tool(document: Document) -> None:
    """Raises one `InputError` for a file that was written for TRL or Axolotl, which gives podtrain's main keys."""
    known = [name for name in _BY_NAME if name in document.values]
    if "task" in document.values or len(known) < _KEYS_OF_A_WHOLE_FILE:
        return
    theirs: dict[str, list[str]] = {}
    for name in known:
        if ours := _BY_NAME[name].key:
            theirs.setdefault(ours, []).append(name)
    shown = [
        f"\n  {' and '.join(names)} -> {ours}{_REMARKS.get(ours, '')}"
        for ours, names in list(theirs.items())[:_MOST_SHOWN]
    ]
    raise InputError(
        f"{document.source}: this looks like a file for {'Axolotl' if 'base_model' in known else 'TRL'}, and podtrain "
        f"has other keys. Start from `podtrain init causal_lm`, and move the values over:{''.join(shown)}\n"
        "Paste any other key into the new file, and `podtrain validate` says what takes its place."
    )


def _counterpart(key: Key) -> Counterpart | None:
    *sections, name = dotted(key).split(".")
    scope = "source" if sections[:2] == ["data", "sources"] else ""
    if sections and ("lora" in sections[-1] or "peft" in sections[-1]) and not scope:
        scope = "lora"
    return _BY_NAME.get(name) or _BY_NAME.get(f"{scope}.{name}")
