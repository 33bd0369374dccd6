"""Writes an export's README.md, the model card of the Hugging Face hub: its base, data, settings and scores.

The hub refuses metadata in which a base or a data set is not one of its ids, or a licence is not on its list.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import huggingface_hub

from train_entry.commands.export.weights import Written
from train_entry.config.document import dump_yaml
from train_entry.console import printable
from train_entry.models.sources import ModelSource
from train_entry.pod_contract import VERSION
from train_entry.runs.weights.model_card import ModelCard
from train_entry.runs.weights.withheld_paths import with_names_for_paths
from train_entry.storage import Location
from train_entry.storage.data_sets.address import HubAddress

_PIPELINES = {
    "causal_lm": "text-generation",
    "classification": "text-classification",
    "regression": "text-classification",
    "tagging": "token-classification",
    "masked_lm": "fill-mask",
}
"""The hub's name for each task. Its list has none for `seq2seq`."""
_HUB = "https://huggingface.co"


@dataclass(frozen=True)
class Exported:
    """What a model card tells. `record` is the export's `podtrain.json`, which holds no path."""

    record: ModelCard
    step: int
    scores: Mapping[str, float | None]
    weights: Written


def write_hub_card(folder: Path, exported: Exported) -> None:
    """Writes README.md to the folder."""
    settings = with_names_for_paths(exported.record.experiment)
    scores = {name: value for name, value in exported.scores.items() if value is not None and math.isfinite(value)}
    sections = [
        f"# {_code(settings['name'])}",
        _summary(exported, settings),
        "## Data",
        _data_table(settings["data"]),
        "## Scores",
        _score_table(scores, exported.step),
        "## Settings",
        _fenced(dump_yaml(settings)),
    ]
    metadata = _metadata(settings, scores, exported.weights.base)
    text = f"---\n{metadata.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"
    (folder / "README.md").write_text(text, encoding="utf-8", errors="backslashreplace")


def _metadata(
    settings: Mapping[str, Any], scores: Mapping[str, float], base: ModelSource | None
) -> huggingface_hub.ModelCardData:
    pipeline, data = _PIPELINES.get(settings["task"]), settings["data"]
    results = list(_results(pipeline or "other", data, scores))
    trained_on = (keys.get("train") for keys in _sources(data).values() if keys.get("weight") != 0)
    of_base: dict[str, Any] = {}
    if _on_hub(base):
        of_base = {"base_model": base.name, "base_model_relation": "finetune", **_licence(base)}
    return huggingface_hub.ModelCardData(
        library_name="transformers",
        pipeline_tag=pipeline,
        tags=["podtrain"],
        datasets=sorted(set(filter(None, map(_hub_id, trained_on)))) or None,
        model_name=settings["name"] if results else None,
        eval_results=results or None,
        **of_base,
    )


def _results(task: str, data: Mapping[str, Any], scores: Mapping[str, float]) -> Iterator[huggingface_hub.EvalResult]:
    """Yields each score with the data that it was taken on. A source's own is named `metric/source`."""
    sources = _sources(data)
    for name, value in scores.items():
        metric, _, source = name.rpartition("/")
        if not (metric and source in sources):
            metric, source = name, ""
        keys = sources.get(source, {})
        path = keys.get("val") or keys.get("train")
        yield huggingface_hub.EvalResult(
            task_type=task,
            dataset_type=_hub_id(path) or "custom",
            dataset_name=_one_line(source or _hub_id(path) or path or "validation data"),
            dataset_config=_one_line(source) or None,
            metric_type=_one_line(metric),
            metric_value=value,
        )


def _licence(base: ModelSource) -> dict[str, str]:
    """Returns the licence on a hub model's own card, which the hub has checked. It is empty if that is unknown."""
    with contextlib.suppress(Exception):  # the hub is out of reach, or the card is absent or damaged
        file = huggingface_hub.hf_hub_download(base.name, "README.md", revision=base.commit)
        stated = huggingface_hub.metadata_load(file) or {}
        found = {key: stated[key] for key in ("license", "license_name", "license_link") if stated.get(key)}
        if "://" not in (link := found.get("license_link", "://")):  # a file of the base, which the export lacks
            found["license_link"] = f"{_HUB}/{base.name}/blob/{base.commit}/{link}"
        return found if "license" in found else {}
    return {}


def _summary(exported: Exported, settings: Mapping[str, Any]) -> str:
    weights, base, named = exported.weights, exported.weights.base, settings["model"].get("pretrained")
    named = named or settings.get("train", {}).get("init_from")
    if _on_hub(base):
        origin = f"fine-tuned from [{_code(base.name)}]({_HUB}/{base.name}/tree/{base.commit})"
    else:
        origin = f"fine-tuned from {_code(named)}" if named else "trained from scratch"
    sentences = [f"This model was {origin} for the task {_code(settings['task'])}, and exported by podtrain {VERSION}."]
    if weights.is_merged:
        sentences.append("Its adapter is merged into the base, as that was held in training.")
    sentences.append(f"The weights are those of step {exported.step}, in {weights.choice.dtype}.")
    if weights.choice.lost_share:
        sentences.append(f"Rounding to that type loses {weights.choice.lost_share:.1%} of the training's update.")
    return "\n".join(sentences)


def _data_table(data: Mapping[str, Any]) -> str:
    rows = []
    for name, keys in _sources(data).items():
        cells = [_code(keys["train"]) if keys.get("train") else "the task's own", _validation_of(keys)]
        rows.append([_code(name), _code(keys.get("weight", "")), *cells] if name else cells)
    return _table(["Source", "Weight", "Training", "Validation"][-len(rows[0]) :], rows)


def _validation_of(keys: Mapping[str, Any]) -> str:
    if keys.get("val"):
        return _code(keys["val"])
    if keys.get("val_fraction"):
        return f"{100 * keys['val_fraction']:g}% of it, held out"
    return f"its rows that {_code(keys['split_column'])} marks" if keys.get("split_column") else ""


def _score_table(scores: Mapping[str, float], step: int) -> str:
    if not scores:
        return f"Step {step} was not validated."
    rows = [[_code(name), f"{value:.4g}"] for name, value in scores.items()]
    caption = f"These are the validation scores of step {step}, from before the export."
    return f"{caption}\n\n{_table(['Metric', 'Value'], rows)}"


def _sources(data: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Returns the keys of each source. Data that is no mixture is one source without a name."""
    sources = data.get("sources")
    is_mixture = sources and isinstance(sources, dict) and all(isinstance(keys, dict) for keys in sources.values())
    return {name: {**data, **keys} for name, keys in data["sources"].items()} if is_mixture else {"": data}


def _on_hub(base: ModelSource | None) -> TypeGuard[ModelSource]:
    return base is not None and base.commit is not None


def _hub_id(path: object) -> str | None:
    address = HubAddress.of(Location(path)) if isinstance(path, str) else None
    return address.name if address else None


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _code(value: object) -> str:
    """Returns a user's value as a code span, in which neither Markdown nor HTML has any effect."""
    text = _one_line(value)
    ticks, space = _backticks_around(text, 1), " " * ("`" in text)
    return text and f"{ticks}{space}{text}{space}{ticks}"


def _fenced(text: str) -> str:
    fence = _backticks_around(text, 3)
    return f"{fence}yaml\n{printable(text).rstrip()}\n{fence}"


def _backticks_around(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _one_line(value: object) -> str:
    return " ".join(printable(str(value)).splitlines())
