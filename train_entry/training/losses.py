"""From the sums and counts of a task's loss terms to the losses that are reported."""

from collections.abc import Collection, Mapping

from train_entry.errors import InputError, TrainingError


class NotFinite(TrainingError):
    """A loss or a gradient is NaN or infinite."""

    def __init__(self, what: str, step: int, precision: str) -> None:
        remedies = "a lower optimizer.lr, warm-up, or train.clip_norm"
        advice = f"Try {remedies}."
        if precision == "fp16":
            advice = (
                "fp16 holds no number above 65,504, which the activations of models such as T5 pass. "
                f"Set train.precision: bf16. If that fails too, try {remedies}."
            )
        super().__init__(
            f"The {what} is not finite at step {step}, so training stopped and the last good checkpoint is kept. "
            + advice
        )


def mean_losses(
    weights: Mapping[str, float], sums: Mapping[str, float], counts: Mapping[str, float]
) -> dict[str, float]:
    """Returns the weighted `loss`, and the mean of each named term as <term>_loss. A term with no count is zero."""
    means = {term: sums[term] / counts[term] if counts.get(term) else 0.0 for term in weights}
    terms = {f"{term}_loss": mean for term, mean in means.items() if term != "loss"}
    return {"loss": sum(weights[term] * mean for term, mean in means.items())} | terms


def check_terms(terms: Collection[str], **given: Collection[str]) -> None:
    """Refuses a hook that gives none of `terms`. They would count as zero, and the run would learn nothing."""
    for method, names in given.items():
        if not any(term in names for term in terms):
            raise InputError(
                f"The task's {method}() gives the terms {list(names)}, and its loss_weights() {list(terms)}. "
                "Use the same names in counts(), losses() and loss_weights()."
            )
