"""`validate --data` works out each source's share of a mixture, and how often its rows repeat."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from train_entry.config.experiment import Experiment
from train_entry.data.mixing.plan import batch_plan, shares_of
from train_entry.data.plan import total_steps


def describe_mixture(
    experiment: Experiment, splits: dict[str, dict[str, Any]], lengths: Mapping[str, np.ndarray]
) -> np.ndarray | None:
    """Adds the totals and the shares to the facts of the `splits`, and returns the lengths in the first epoch.

    `lengths` are those of each source's training examples, if the data was tokenized.
    """
    for name, facts in splits.items():
        sources = facts["sources"] = {source or f"data.{name}": own for source, own in facts.pop("sources").items()}
        for key in ("tokens", "target_tokens"):
            if all(key in own for own in sources.values()):
                facts[key] = sum(own[key] for own in sources.values())

    train, sources = experiment.train, splits["train"]["sources"]
    sizes = {name: len(lengths[name]) if lengths else facts["rows"] for name, facts in sources.items()}
    shares, count = shares_of(experiment.data, sizes), sum(sizes.values())
    joined = np.concatenate(list(lengths.values())) if lengths else None
    # A task without a tokenizer has its lengths only in a run.
    plan = None if train.max_tokens and joined is None else batch_plan(experiment, count, joined, sizes)
    epochs = total_steps(train, plan.steps_per_epoch) / plan.steps_per_epoch if plan else train.epochs
    tokens = {name: float(shares[name] * own.mean()) for name, own in lengths.items()}
    for name, facts in sources.items():
        per_epoch = float(shares[name] * count / sizes[name])
        facts["mixture"] = {
            "examples": sizes[name],
            "share": float(shares[name]),
            "share_of_tokens": tokens[name] / sum(tokens.values()) if tokens else None,
            "repeats_per_epoch": per_epoch,
            "repeats": epochs and epochs * per_epoch,
        }
    return joined[plan.epoch(0).examples] if plan and joined is not None else None
