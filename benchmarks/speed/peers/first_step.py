"""The shortest script that trains: it imports torch and transformers, loads a model, and takes one step."""

import csv
import sys
from pathlib import Path

import torch
import transformers


def main(pretrained: str, file: Path) -> None:
    with file.open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    names, batch = sorted({row["category"] for row in rows}), rows[:32]
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=len(names)).train()
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
    model(**inputs, labels=torch.tensor([names.index(row["category"]) for row in batch])).loss.backward()
    optimizer.step()
    print("step 1", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
