"""Tasks with `prepare_step`: the example of docs/own-tasks.md as it is written there, and variants of it."""

import os
import re
import time
from pathlib import Path

import torch
from torch import nn

from podtrain import Section
from tests.support.shared import CHECKOUT
from train_entry.models.language.logprobs import sum_per_sequence, token_logprobs
from train_entry.tasks.causal_lm.task import CausalLM

# A pod's only worker bears the rank of its node until it joins a group.
_NODE = os.environ.get("RANK")


def _documented_task():
    page = (CHECKOUT / "docs/own-tasks.md").read_text()
    (code,) = [each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def prepare_step" in each]
    names = {"__name__": __name__}
    exec(code, names)
    return names["Retrieval"]


Retrieval = _documented_task()


class Varied(Retrieval):
    class Model(Section):
        dropout: float = 0.1
        batch_norm: bool = False

    def build_model(self):
        model = super().build_model()
        for encoder in model.values():
            encoder[2].p = self.model_keys.dropout
            if self.model_keys.batch_norm:
                encoder.append(nn.BatchNorm1d(16))
        return model


class Troubled(Retrieval):
    """In the midst of `step.map`, the last rank leaves its group, or follows the orders of a `LocalJob`."""

    leaves_at = None

    def prepare_step(self, model, step):
        self.step = step.number
        return super().prepare_step(model, step)

    def forward(self, model, batch):
        ranks = self.context.ranks
        if model.training and not torch.is_grad_enabled() and ranks.rank == ranks.world_size - 1:
            if self.step == self.leaves_at:
                ranks.abort()
            if "DRILL_ORDERS" in os.environ:
                _follow(Path(os.environ["DRILL_ORDERS"]))
        return super().forward(model, batch)


def _follow(orders):
    if (orders / "trap-prepare").exists():
        (orders / "trap-prepare").unlink()
        (orders / "sprung").write_text(_NODE)
        time.sleep(3600)
    if not (orders / "hurry").exists():
        time.sleep(0.1)


class Centred(CausalLM):
    """Its loss is the variance of the sequences' log-probabilities, so no token's weight is known up front."""

    def forward(self, model, batch):
        logprobs = token_logprobs(model, batch[0].tokens, batch[0].is_target, self.adaptations)
        return sum_per_sequence(logprobs.values, batch[0].tokens)

    def prepare_step(self, model, step):
        sums = step.gather(step.map(lambda batch: self.forward(model, (batch,))))
        mean = torch.cat(list(sums.values())).mean()
        return {number: (batch, mean) for number, batch in step.micro_batches.items()}

    def counts(self, batch):
        return {"loss": len(batch[0].tokens.lengths)}

    def losses(self, output, batch):
        return {"loss": (output - batch[1]).square().sum()}

    def statistics(self, model, output, batch):
        return {}

    def scores(self, statistics, losses):
        return {}
