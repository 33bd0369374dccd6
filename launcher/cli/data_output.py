"""Prints what `validate --data` has found: each split's counts, the shares of a mixture, and the first examples."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from train_entry.console import print_columns
from train_entry.errors import listed

if TYPE_CHECKING:
    from train_entry.config.experiment import Experiment

_LENGTHS = ("median", "longest", "cut", "split", "max_length")
_SHOWN_CHARACTERS = 300


def print_splits(splits: Mapping[str, dict[str, Any]], experiment: "Experiment") -> None:
    """Prints the facts of `describe_data`, of which there are none without `--data`."""
    is_own_task, is_mixed, lines = experiment.has_own_task, bool(splits and experiment.data.named_sources), []
    for split, facts in splits.items():
        sources = {f"  {name}": own for name, own in facts["sources"].items()} if is_mixed else {}
        lines += [(name, _in_words(own, is_own_task, is_mixed)) for name, own in ({split: facts} | sources).items()]
    print_columns(lines)
    if not is_mixed:
        return _print_sample(splits.get("train", {}).get("sample"), is_own_task)
    sources = splits["train"]["sources"]
    print()
    heading = ("source", "examples", "share", "of the tokens", "repeats an epoch", "repeats in the run")
    print_columns([heading, *((name, *_share_in_words(facts["mixture"])) for name, facts in sources.items())])
    for name, facts in sources.items():
        _print_sample(facts["sample"][:1] if isinstance(facts["sample"], list) else [], is_own_task, f" of {name}")


def _share_in_words(facts: Mapping[str, Any]) -> list[str]:
    shares = ("-" if share is None else f"{100 * share:.3g}%" for share in (facts["share"], facts["share_of_tokens"]))
    repeats = (facts["repeats_per_epoch"], facts["repeats"])
    times = ("-" if each is None else f"{each:,.2f}" if each >= 0.1 else f"{each:.2g}" for each in repeats)
    return [f"{facts['examples']:,}", *shares, *times]


def _print_sample(sample: Any, is_own_task: bool, of_source: str = "") -> None:
    examples = [each for each in sample if each and isinstance(each, dict)] if isinstance(sample, list) else []
    rendered = examples[0].pop("rendered", []) if examples and not is_own_task else []
    for number, example in enumerate(examples, start=1):
        print(f"\nTraining example {number}{of_source}")
        print_columns([(f"  {name}", _shortened(value)) for name, value in example.items()])
    if rendered:
        print(f"\nTraining example 1{of_source}, as the model gets it")
        print_columns([("  trained" if run["trained"] else "  context", _both_ends(run["text"])) for run in rendered])


def _both_ends(text: str) -> str:
    """Returns a text in quotation marks, which show its spaces. A long one loses its middle."""
    parts = [text] if len(text) <= 3 * _SHOWN_CHARACTERS else [text[:_SHOWN_CHARACTERS], text[-_SHOWN_CHARACTERS:]]
    return " ... ".join(json.dumps(part, ensure_ascii=False) for part in parts)


def _in_words(facts: dict[str, Any], is_own_task: bool, is_mixed: bool) -> str:
    def phrase(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return f"{len(value):,} {name}: {listed((f'{key} ({count:,})' for key, count in value.items()), 20)}"
        if name == "target_tokens" and not is_own_task:
            name = "target tokens"
        return f"{value:,} {name}" if isinstance(value, int) else f"{name} {value}"

    has_lengths = "median" in facts and not is_own_task
    left_out = {"also_in_train", *(("sources", "mixture") if is_mixed else ()), *(_LENGTHS if has_lengths else ())}
    if isinstance(facts.get("sample"), list):
        left_out.add("sample")
    phrases = [phrase(name, value) for name, value in facts.items() if name not in left_out]
    if has_lengths:
        phrases.append(f"median length {facts['median']:,}, longest {facts['longest']:,}")
        split = f", {facts['split']:,} split" if facts["split"] else ""
        phrases.append(f"{facts['cut']:,} cut{split} at {facts['max_length']:,} tokens")
    return "; ".join(phrases)


def _shortened(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
