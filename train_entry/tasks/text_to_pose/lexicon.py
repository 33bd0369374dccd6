"""What text-to-pose learns from its training data before it trains, and how it encodes examples with that."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from train_entry.storage.records import Record
from train_entry.tasks.text_to_pose.model import END, SPECIAL_TOKENS, UNKNOWN
from train_entry.tasks.text_to_pose.reading import Example, check_pose_dim


class Lexicon(Record):
    """The vocabularies and pose statistics of the training data, which are saved with the model."""

    format: int = 1
    words: list[str]
    glosses: list[str]
    pose_mean: list[float]
    pose_spread: list[float]
    """The standard deviation of each value of a frame, or 1 where that value is constant."""
    most_frames: int
    """The most frames that are generated for one text."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Lexicon":
        """Returns the lexicon of the training examples, from two passes over them."""
        words: set[str] = set()
        glosses: set[str] = set()
        total, frames, longest = np.zeros(1), 0, 0
        for example in examples:
            words.update(example.words)
            glosses.update(example.glosses or ())
            if (pose := example.pose) is not None:
                if frames:  # each source of a mixture is read by itself
                    check_pose_dim(example, len(total))
                total = total + pose.sum(0, dtype=np.float64)
                frames, longest = frames + len(pose), max(longest, len(pose))
        mean, std = np.zeros(0), np.zeros(0)
        if frames:
            mean = total / frames
            std = np.sqrt(
                sum(np.square(each.pose - mean).sum(0) for each in examples if each.pose is not None) / frames
            )
        return cls(
            words=sorted(words),
            glosses=sorted(glosses),
            pose_mean=mean.tolist(),
            pose_spread=np.where(std > 1e-6, std, 1).tolist(),
            most_frames=3 * longest // 2,
        )

    def encoded(self, example: Example) -> dict[str, Any]:
        """Returns word ids, gloss ids that end in `END`, frames, and the glosses as UTF-8. An absent part is empty."""
        check_pose_dim(example, len(self.pose_mean))
        word_ids, gloss_ids = self._ids
        glosses = [gloss_ids.get(gloss, UNKNOWN) for gloss in example.glosses or ()]
        return {
            "words": [word_ids.get(word, UNKNOWN) for word in example.words] or [UNKNOWN],
            "glosses": [] if example.glosses is None else [*glosses, END],
            "pose": [] if example.pose is None else example.pose,
            "written_glosses": list(" ".join(example.glosses or ()).encode()),
        }

    @functools.cached_property
    def _ids(self) -> list[dict[str, int]]:
        return [{name: id_ for id_, name in enumerate(names, SPECIAL_TOKENS)} for names in (self.words, self.glosses)]
