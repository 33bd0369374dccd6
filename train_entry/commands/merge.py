"""Merges a run's adapter into its base for `download --merge`, in a process of its own, since it needs torch."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from train_entry.commands.requests import serve_request
from train_entry.distributed.context import Context
from train_entry.errors import StorageError, first_line
from train_entry.loading import load_experiment
from train_entry.models.lora import adapter_of, merged
from train_entry.runs.base_model import ADAPTER_FILES
from train_entry.runs.folder import RunFolder
from train_entry.runs.model_card import CARD, ModelCard
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.registry import task_of


def write_merged(run: RunFolder, folder: Path, overrides: dict[str, Any]) -> None:
    """Writes the run's best model, as a plain one, to an empty folder."""
    with scratch_folder() as adapter_folder:
        run.models.fetch(Location(str(adapter_folder)))
        card = ModelCard.required(Location(str(adapter_folder / CARD)))
        # The run may have moved, and a job stored its pods' address of the store.
        place = {"output": run.root.url, "storage.endpoint_url": run.root.endpoint}
        task = task_of(load_experiment(run.experiment_values(), overrides | place))
        task.context = Context(revisions=card.revisions, first_version=card.first_version)
        model = task.load(adapter_folder)
        adapter = adapter_of(model)
        assert adapter
        try:
            merged(model, adapter).save_pretrained(folder, max_shard_size="1000GB")
            shutil.copytree(adapter_folder, folder, ignore=shutil.ignore_patterns(*ADAPTER_FILES), dirs_exist_ok=True)
        except (OSError, SafetensorError) as error:
            raise StorageError(f"Cannot write the merged model: {first_line(error)}.") from error


def _serve(values: dict[str, Any]) -> None:
    write_merged(RunFolder(Location(values["run"], values["endpoint"])), Path(values["folder"]), values["overrides"])


if __name__ == "__main__":
    serve_request(_serve)
