"""Hugging Face Trainer, on the first weights, the examples and the settings that a `Workload` wrote to a folder."""

import json
import sys
from pathlib import Path
from typing import Any

import transformers

_KINDS = {
    "masked_lm": (transformers.AutoModelForMaskedLM, transformers.DataCollatorForLanguageModeling),
    "classification": (transformers.AutoModelForSequenceClassification, transformers.DataCollatorWithPadding),
    "tagging": (transformers.AutoModelForTokenClassification, transformers.DataCollatorForTokenClassification),
}


class Printer(transformers.TrainerCallback):
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def on_train_begin(self, *arguments: Any, **others: Any) -> None:
        print("start", flush=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        print("step", self.tokens[state.global_step - 1], flush=True)


def main(start: Path, output: Path, sampling: str) -> None:
    given = json.loads((start / "peer.json").read_text())
    auto_class, collator_class = _KINDS[given["task"]]
    model = auto_class.from_pretrained(start)
    collator, tokens = collator_class(transformers.AutoTokenizer.from_pretrained(start)), []

    def collate(examples: list[dict[str, Any]]) -> Any:
        tokens.append(sum(len(example["input_ids"]) for example in examples))
        return collator(examples)

    silent = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        str(output), train_sampling_strategy=sampling, **given["arguments"], **silent
    )
    transformers.Trainer(model, arguments, collate, given["examples"], callbacks=[Printer(tokens)]).train()
    model.save_pretrained(output)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
