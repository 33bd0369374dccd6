"""What the fork server imports once for all ranks."""

import sklearn.datasets  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
from transformers import BertModel, DistilBertModel, RobertaModel, XLMRobertaModel  # noqa: F401

from tests.support import training  # noqa: F401
from train_entry.tasks.registry import BUILT_IN, task_class

for name in BUILT_IN:
    task_class(name)
