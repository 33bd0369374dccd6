"""Writes an export: a run's model as a plain one in the chosen type, with its model card.

It runs in the command's own process, since a second one would take more memory than the merge does.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from train_entry.commands.models import Step, export_model, stored_experiment
from train_entry.config.experiment import Experiment
from train_entry.config.loop import Precision
from train_entry.config.section import is_on_hub, paths_in
from train_entry.console import log
from train_entry.errors import InputError, StorageError, first_line
from train_entry.models.config import TransformerModel
from train_entry.redaction import without_secrets
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.weights.base_model import ADAPTER_FILES
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.runs.weights.withheld_paths import without_paths
from train_entry.storage import Location
from train_entry.storage.model_files import BASE_RECORD
from train_entry.storage.scratch import scratch_folder

_REPLACED_FILES = shutil.ignore_patterns(
    *ADAPTER_FILES, "config.json", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"
)
_PLACE_KEY = re.compile(r"_?name_or_path|\w+_file")
"""The keys under which transformers notes where it loaded a config or a tokenizer's file from."""


def write_export(
    run: RunFolder, folder: Path, overrides: dict[str, Any], step: Step | None, dtype: Precision | None
) -> None:
    """Writes the export of the best model, or of the checkpoint of `step`, to an empty folder."""
    experiment = stored_experiment(run.experiment_values(), run.root, overrides)
    step = None if step is None else run.kept_step(step, "--step")
    record = RunRecord.required(run.root / "run.json")
    # Beside the export, since the temporary folder may be small, or in memory.
    with scratch_folder(folder.parent) as saved:
        # The best adapter's files serve for any step's weights, so the run's data and tokenizer need not be loaded.
        has_adapter = BASE_RECORD in run.models.current().files and record.build.keeps_tables_apart
        if step is None or has_adapter:
            best = run.models.fetch(Location(str(saved)))
        else:
            export_model(run, saved, overrides, step)
        if not (isinstance(experiment.model, TransformerModel) and _has_transformers_model(saved)):
            if dtype:
                raise InputError(f"--dtype: it is for transformers models, and a run of {experiment.task} has none.")
            shutil.copytree(saved, folder, dirs_exist_ok=True)
            return
        # These import torch, which must not add to the memory of the process that writes a checkpoint's model.
        from train_entry.commands.export.hub_card import Exported, write_hub_card
        from train_entry.commands.export.weights import write_plain_model
        from train_entry.commands.ollama.modelfile import write_modelfile

        try:
            written = write_plain_model(run, experiment, saved, step if has_adapter else None, dtype, folder)
            shutil.copytree(saved, folder, ignore=_REPLACED_FILES, dirs_exist_ok=True)
        except (OSError, SafetensorError) as error:
            raise StorageError(f"Cannot write the merged model: {first_line(error)}.") from error
    card = _make_public(folder, run, record.id or "")
    exported_step, scores = (best.step, best.metrics) if step is None else (step, _scores_at(run, step))
    write_hub_card(folder, Exported(card, exported_step, scores, written))
    try:
        write_modelfile(folder, experiment)
    except OSError:
        raise
    except Exception as error:  # such as a tokenizer of the user's own class, which must not cost the export
        log.warning("The export has no Modelfile, since its tokenizer cannot be read for Ollama: %s", first_line(error))


def _has_transformers_model(saved: Path) -> bool:
    return (saved / BASE_RECORD).exists() or (saved / "config.json").exists()


def _scores_at(run: RunFolder, step: int) -> dict[str, Any]:
    """Returns the validation scores of a step, which has none if it was not validated."""
    row = next((row for row in run.iter_history() if (row["step"], row["split"]) == (step, "val")), {})
    return {name: value for name, value in row.items() if name not in ("step", "split")}


def _make_public(folder: Path, run: RunFolder, salt: str) -> ModelCard:
    """Takes paths and secrets out of the export's files. Returns its `podtrain.json`."""
    card = ModelCard.required(Location(str(folder / CARD)))
    as_trained = stored_experiment(card.experiment, run.root, {})
    card = card.replace(experiment=without_paths(card.experiment, _private_paths(as_trained), salt))
    (folder / CARD).write_text(card.model_dump_json(indent=1), encoding="utf-8")
    for file in folder.glob("*config.json"):
        values = json.loads(file.read_bytes())
        if (public := _without_places(values)) != values:
            file.write_text(json.dumps(public, indent=2) + "\n")
    # These are part of the model, which would change without the text.
    for file in (*folder.glob("*config.json"), *folder.rglob("*.jinja")):
        if without_secrets(text := file.read_text("utf-8", "replace")) != text:
            log.warning("The export's %s seems to hold a secret. Look at it before you publish it.", file.name)
    return card


def _private_paths(experiment: Experiment) -> set[str]:
    """Returns each path as the experiment's values spell it. A data file's may have escapes."""
    paths = [named.path for named in paths_in(experiment) if not is_on_hub(named.path)]
    return {spelling for path in paths for spelling in (path.url, path.escaped())}


def _without_places(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: _without_places(value)
        for key, value in values.items()
        if not (_PLACE_KEY.fullmatch(key) and isinstance(value, str) and value.startswith("/"))
    }
