"""TRL's SFTTrainer or Hugging Face Trainer, on the examples and the settings that a `LanguageWorkload` wrote."""

import json
import sys
from pathlib import Path
from typing import Any

import transformers

from train_entry.models.quantized.library import import_before_peft

SILENT = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}


class Printer(transformers.TrainerCallback):
    """Prints each step's real tokens. They are counted where the model is called, since a loader reads ahead."""

    tokens = 0

    def count(self, inputs: dict[str, Any], has_own_targets: bool) -> None:
        self.tokens += (
            int(inputs["attention_mask"].sum()) if "attention_mask" in inputs else inputs["input_ids"].numel()
        )
        self.tokens += int((inputs["labels"] >= 0).sum()) if has_own_targets else 0

    def on_train_begin(self, *arguments: Any, **others: Any) -> None:
        print("start", flush=True)

    def on_step_end(self, *arguments: Any, **others: Any) -> None:
        print("step", self.tokens, flush=True)
        self.tokens = 0


def load_base(given: dict[str, Any]) -> Any:
    import_before_peft()  # so that it takes no kernel from the hub, which it would use only in eval mode
    dtype = given["base_dtype"]
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    quantization = {"quantization_config": transformers.BitsAndBytesConfig(**options)} if given["nf4"] else {}
    return transformers.AutoModelForCausalLM.from_pretrained(given["model"], dtype=dtype, **quantization)


def sft_trainer(given: dict[str, Any], output: Path, settings: dict[str, Any]) -> Any:
    import datasets
    import peft
    import trl

    # By default TRL recomputes activations, which is slower.
    arguments = trl.SFTConfig(str(output), gradient_checkpointing=False, **given["arguments"] | settings, **SILENT)
    return trl.SFTTrainer(
        load_base(given),
        arguments,
        train_dataset=datasets.Dataset.from_list(given["examples"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(given["model"]),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **given["lora"]),
    )


def seq2seq_trainer(given: dict[str, Any], output: Path, settings: dict[str, Any]) -> Any:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(given["model"], dtype="float32")
    collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(given["model"]), model)
    arguments = transformers.TrainingArguments(str(output), **given["arguments"] | settings, **SILENT)
    return transformers.Trainer(model, arguments, collator, given["examples"])


def main(start: Path, output: Path, settings: dict[str, Any]) -> None:
    given, printer = json.loads((start / "peer.json").read_text()), Printer()
    transformers.set_seed(given["arguments"]["seed"])
    is_seq2seq = given["task"] == "seq2seq"
    trainer = (seq2seq_trainer if is_seq2seq else sft_trainer)(given, output, settings)
    trainer.add_callback(printer)
    training_step = trainer.training_step

    def counted_step(model: Any, inputs: dict[str, Any], *arguments: Any) -> Any:
        printer.count(inputs, is_seq2seq)
        return training_step(model, inputs, *arguments)

    trainer.training_step = counted_step
    trainer.train()
    trainer.model.save_pretrained(output)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
