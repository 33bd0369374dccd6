"""A textbook PyTorch loop, on batches made beforehand. It stores and reports nothing.

As `bare`, it runs podtrain's forward pass with only the embedding rows that the data uses, so the difference is the
cost of podtrain's loop. As `teacher`, it runs the stock student and teacher on padded batches at every step.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from train_entry import Draw, Experiment, load_experiment
from train_entry.context import Context
from train_entry.data.plan import BatchPlan, total_steps
from train_entry.distributed.devices import choose_device
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.sources import model_folder
from train_entry.optim.schedules import warmup_steps
from train_entry.tasks.distillation import distillation_sum
from train_entry.tasks.registry import task_of


def main(start: Path, output: Path, kind: str) -> None:
    experiment = load_experiment(start / "experiment.yaml")
    task, is_bf16 = task_of(experiment), experiment.train.precision == "bf16"
    task.context = Context(device=choose_device("auto", 0, 1), precision="bf16" if is_bf16 else "fp32")
    model = task.load(start).to(task.context.device).train()
    data = task.encode(task.splits().train, training=False)
    plan = BatchPlan(experiment.train, experiment.seed, len(data), task.lengths(data))
    drawn = [plan.batch(step) for step in range(total_steps(experiment.train, plan.steps_per_epoch))]
    batches = [task.context.to_device(task.batch(data, Draw(indices))) for indices in drawn]

    def bare(batch: Any, done: float) -> Tensor:
        with task.context.autocast():
            return torch.nn.functional.cross_entropy(task.forward(model, batch), batch.labels)

    tokens = [int(task.lengths(data)[indices].sum()) for indices in drawn]
    if kind == "bare":
        use_kernels(model, task.adaptations.fast_path)
        with _only_used_rows(model, [batch.inputs.tokens.ids for batch in batches]):
            _train(experiment, model, batches, tokens, bare)
    else:
        _train(experiment, model, batches, tokens, _with_teacher(experiment, model))
    model.save_pretrained(output)


@contextlib.contextmanager
def _only_used_rows(model: Any, batches: list[Tensor]) -> Iterator[None]:
    whole, rows = model.get_input_embeddings(), torch.cat(batches).unique()
    for ids in batches:
        ids.copy_(torch.searchsorted(rows, ids))
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(whole.weight.detach()[rows], freeze=False))
    yield
    whole.weight.detach()[rows] = model.get_input_embeddings().weight.detach()
    model.set_input_embeddings(whole)


def _with_teacher(experiment: Experiment, student: Any) -> Callable[[Any, float], Tensor]:
    folder = model_folder(experiment.distill.teacher)
    teacher = transformers.AutoModelForSequenceClassification.from_pretrained(folder).to(student.device)

    def loss(batch: Any, done: float) -> Tensor:
        ids = pad_sequence(batch.inputs.ids.split(batch.inputs.lengths.tolist()), batch_first=True)
        with torch.no_grad():
            wanted = teacher(ids, attention_mask=ids != 0).logits
        output = student(ids, attention_mask=ids != 0, labels=batch.labels)
        hard = done if isinstance(experiment.distill.hard_weight, str) else experiment.distill.hard_weight
        return hard * output.loss + (1 - hard) * distillation_sum(experiment.distill, output.logits, wanted) / len(ids)

    return loss


def _train(
    experiment: Experiment, model: Any, batches: Sequence[Any], tokens: list[int], loss: Callable[[Any, float], Tensor]
) -> None:
    keys, steps = experiment.optimizer, len(batches)
    optimizer = torch.optim.AdamW(model.parameters(), keys.lr, weight_decay=keys.weight_decay, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup_steps(experiment.schedule, steps), steps)
    torch.manual_seed(experiment.seed)
    print("start", flush=True)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        loss(batch, step / steps).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), experiment.train.clip_norm)
        optimizer.step()
        schedule.step()
        print("step", tokens[step], flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
