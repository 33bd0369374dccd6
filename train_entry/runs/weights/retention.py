"""Removes old checkpoints and best models, with a number of requests that does not grow with those that stay."""

import functools

from train_entry.runs.attempts import attempt_number
from train_entry.runs.folder import RunFolder
from train_entry.runs.weights.best_model import StoredModel
from train_entry.runs.weights.checkpoints import newest_first


class Retention:
    """Applies `checkpoint.keep` for one attempt. It reads the manifests once, since no other attempt commits any."""

    def __init__(self, folder: RunFolder, attempt_id: str, keep: int) -> None:
        self._folder = folder
        self._attempt_id = attempt_id
        self._keep = keep
        self._cleaned_steps: set[int] = set()
        """The kept steps whose folders hold nothing of any other attempt."""

    def after_checkpoint(self, step: int, model: StoredModel) -> None:
        """Removes all checkpoints but that of `step`, whose best model is `model`, and those just before it."""
        checkpoints, attempt = self._folder.checkpoints, self._attempt_id
        steps, earlier = set(checkpoints.steps()), self._kept
        # After the listing, so that a pod that froze and woke up cannot act on what a newer attempt wrote.
        self._folder.attempts.check_current(attempt)
        before = [each for each in earlier.items() if each[0] < step and each[0] in steps]
        self._kept = dict([(step, (attempt, model)), *before][: self._keep])
        for at in sorted(steps - ((self._cleaned_steps & self._kept.keys()) - {step})):
            # Other ranks may be storing their pieces of a later step already.
            up_to = attempt_number(attempt) - (at > step)
            checkpoints.remove(at, up_to, sparing=(self._kept[at][0], "manifest.json") if at in self._kept else ())
        self._cleaned_steps = set(self._kept)
        self.after_best_model(model)

    def after_best_model(self, model: StoredModel) -> None:
        """Removes the files in `best/` that neither `model` nor a kept checkpoint refers to."""
        self._folder.models.prune(self._attempt_id, [model, *(named for _, named in self._kept.values())])

    @functools.cached_property
    def _kept(self) -> dict[int, tuple[str, StoredModel]]:
        """The attempt and the best model of each kept checkpoint by its step, with the newest first."""
        manifests = newest_first(self._folder.checkpoints.committed())
        return {manifest.step: (manifest.attempt, manifest.model) for manifest in manifests}
