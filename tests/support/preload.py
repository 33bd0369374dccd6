"""What the fork server imports once, for all ranks and commands."""

import gc
import importlib

from train_entry.gc_settings import collect_garbage_rarely
from train_entry.models.quantized.library import import_before_peft
from train_entry.tasks.registry import BUILT_IN, task_class

_MODELS = ("bert", "distilbert", "gpt2", "llama", "roberta", "t5", "xlm_roberta")
_MODULES = [
    *("launcher.cli", "train_entry.training.trainer", "tests.support.training", "pytest"),
    *("tests.support.gpu", "tests.support.jobs.scripted_pods"),
    *("peft", "pose_format", "rouge_score.rouge_scorer", "sacrebleu", "sklearn.datasets", "sklearn.metrics"),
    *("torch._dynamo", "transformers.models.auto.tokenization_auto"),
    *(f"transformers.models.{model}.modeling_{model}" for model in _MODELS),
]

collect_garbage_rarely()
import_before_peft()
for module in _MODULES:
    importlib.import_module(module)
for name in BUILT_IN:
    task_class(name)
gc.freeze()  # or each fork's collector would touch, and so copy, the pages that they share
