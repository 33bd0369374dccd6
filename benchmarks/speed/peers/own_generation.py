"""Generates as `podtrain predict --model` does, and says when the model is loaded and when the texts are done."""

import json
import sys
from pathlib import Path

from train_entry.commands.loaded_model import LoadedModel
from train_entry.commands.models import ModelRequest, find_model
from train_entry.storage import Location


def main(experiment: str, model: str, data: str, output: Path) -> None:
    found = find_model(ModelRequest(run=experiment, model=model, data=data), output.parent / "model", labelled=False)
    loaded = LoadedModel(found, Location(str(output.parent / "cache")), None)
    with loaded.computing():
        encoded = loaded.task.encode_for_prediction(found.examples(labelled=False))
        print("start", flush=True)
        texts = [each["prediction"] for each in loaded.evaluator.predictions(encoded)]
    print("done", flush=True)
    output.write_text(json.dumps(texts))


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
