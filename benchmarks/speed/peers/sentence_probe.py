"""A probe on EmoBank as one would write it by hand: sentence-transformers, then a plain loop. Prints the best MSE."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import nn


def main(keys: dict[str, Any]) -> None:
    data, head = keys["data"], keys["model"]
    with Path(data["train"]).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    encoder = SentenceTransformer(head["language_model"])
    encoder.max_seq_length = data["max_length"]
    if type(encoder[-1]).__name__ == "Normalize":  # the experiment probes the plain mean
        del encoder[-1]

    def embedded(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        own = [row for row in rows if row[data["split_column"]] == split]
        vectors = encoder.encode([row[data["text"]] for row in own], convert_to_tensor=True).clone()
        return vectors, vectors.new_tensor([[float(row[name]) for name in data["targets"]] for row in own])

    (inputs, targets), (val_inputs, val_targets) = embedded("train"), embedded("dev")
    torch.manual_seed(keys["seed"])
    model = nn.Linear(inputs.shape[1], targets.shape[1])
    if head["type"] == "double_linear":
        hidden = head["dim_hidden"]
        model = nn.Sequential(nn.Linear(inputs.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, targets.shape[1]))
    model.to(inputs.device)
    optimizer = torch.optim.SGD(model.parameters(), keys["optimizer"]["lr"], keys["optimizer"]["momentum"])
    errors = []
    for _ in range(keys["train"]["epochs"]):
        for batch in torch.randperm(len(inputs)).split(keys["train"]["batch_size"]):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            errors.append(nn.functional.mse_loss(model(val_inputs), val_targets).item())
    print("mse", min(errors))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
