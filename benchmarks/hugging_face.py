"""The peer: Hugging Face Trainer on an experiment's model, data, batch size, optimizer and schedule.

It starts from the weights that podtrain would, reads the data with podtrain's readers, and is scored by podtrain's
evaluation, so only the training differs.

Usage: python benchmarks/hugging_face.py EXPERIMENT [tuned]
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from train_entry import Experiment, Trainer, load_experiment
from train_entry.tasks.base import Draw
from train_entry.training.evaluation import evaluate


def features(task: Any, data: Any, index: int) -> dict[str, Any]:
    if task.experiment.task == "masked_lm":
        return {"input_ids": data.sequences[index].tolist()}
    batch = task.batch(data, Draw(np.array([index])))
    if task.experiment.task == "classification":
        return {"input_ids": batch.inputs.ids.tolist(), "labels": int(batch.labels)}
    labels = np.full(len(batch.inputs.tokens.ids), -100)
    labels[batch.inputs.first.numpy()] = batch.labels
    return {"input_ids": batch.inputs.tokens.ids.tolist(), "labels": labels.tolist()}


def train(experiment: Experiment, tuned: bool, scratch: Path, score: bool = True) -> dict[str, float]:
    """`tuned` groups batches by length."""
    ours = Trainer(experiment)
    ours.close()
    task, run, keys = ours.task, ours._run, experiment
    task.save(ours.model, scratch / "start")
    model = task.auto_class.from_pretrained(scratch / "start")
    collator = {
        "masked_lm": transformers.DataCollatorForLanguageModeling,
        "classification": transformers.DataCollatorWithPadding,
        "tagging": transformers.DataCollatorForTokenClassification,
    }[experiment.task](task.tokenizer)
    tokens = []

    def collate(examples: list[dict[str, Any]]) -> Any:
        tokens.append(sum(len(example["input_ids"]) for example in examples))
        return collator(examples)

    arguments = transformers.TrainingArguments(
        output_dir=str(scratch / "peer"),
        max_steps=run.total_steps,
        per_device_train_batch_size=keys.train.batch_size,
        learning_rate=keys.optimizer.lr,
        weight_decay=keys.optimizer.weight_decay,
        adam_beta1=keys.optimizer.betas[0],
        adam_beta2=keys.optimizer.betas[1],
        adam_epsilon=keys.optimizer.eps,
        max_grad_norm=keys.train.clip_norm or 0,
        lr_scheduler_type=keys.schedule.type,
        warmup_steps=run.progress.warmup_steps,
        bf16=keys.train.precision == "bf16",
        seed=keys.seed,
        train_sampling_strategy="group_by_length" if tuned else "random",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = [features(task, run.train, index) for index in range(len(run.train))]
    trainer = transformers.Trainer(model, arguments, collate, dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    started = time.perf_counter()
    trainer.train()
    result = {"seconds": time.perf_counter() - started, "tokens": sum(tokens[: run.total_steps])}
    return result | ({"quality": evaluate(task, model, run.val)[keys.validation.metric]} if score else {})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        experiment = load_experiment(sys.argv[1], {"output": Path(folder, "run")})
        print(json.dumps(train(experiment, sys.argv[2:] == ["tuned"], Path(folder))))
