"""The text-to-pose task's batches and loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from train_entry.errors import InputError
from train_entry.models.adaptations import FastPath
from train_entry.models.kernels.modules import use_kernels
from train_entry.storage import Location
from train_entry.tasks.base import Draw, Statistics, load_weights
from train_entry.tasks.specs import Splits
from train_entry.tasks.streaming_task import EncodedExamples, StreamingTask
from train_entry.tasks.text_to_pose.drawing import animation
from train_entry.tasks.text_to_pose.lexicon import Lexicon
from train_entry.tasks.text_to_pose.metrics import dtw, gloss_scores
from train_entry.tasks.text_to_pose.model import PADDING, SPECIAL_TOKENS, Signer
from train_entry.tasks.text_to_pose.reading import Example
from train_entry.tasks.text_to_pose.spec import TextToPoseSpec
from train_entry.tasks.text_to_pose.transformer import length_mask

_LEXICON = "lexicon.json"


@dataclass(frozen=True)
class Padded:
    """Sequences padded on the right, as (batch, longest, ...), with their lengths, (batch,)."""

    values: Tensor
    lengths: Tensor

    @classmethod
    def from_sequences(cls, sequences: Sequence[np.ndarray]) -> "Padded | None":
        """Pads the sequences. It returns None if any of them is empty, which stands for absent."""
        if not all(map(len, sequences)):
            return None
        values = pad_sequence(list(map(torch.from_numpy, sequences)), batch_first=True)
        return cls(values, torch.tensor([len(each) for each in sequences]))


@dataclass(frozen=True)
class Batch:
    """Padded tensors for the model, with the glosses and poses that decoded output is scored against."""

    words: Padded
    glosses: Padded | None
    pose: Padded | None
    written_glosses: list[str]
    written_poses: list[np.ndarray]
    """The poses in the data's units. Those in `pose` are standardised."""


class TextToPose(TextToPoseSpec, StreamingTask):
    """Trains a Transformer from scratch to translate text to glosses, to generate poses, or both."""

    lexicon: Lexicon

    def setup(self, splits: Splits) -> None:
        train = self.as_stream(splits.train)
        self.lexicon = Lexicon.model_validate(train.remembered("lexicon", lambda: Lexicon.of(train).model_dump()))

    def build_model(self) -> Signer:
        lexicon, penalties = self.lexicon, self.model_keys.pose_penalties
        dim = len(lexicon.pose_mean) if self.generates else None
        if dim and max(penalties.rotation_dims) >= dim:
            raise InputError(f"model.pose_penalties.rotation_dims: a frame has {dim} values, counted from 0.")
        glosses = SPECIAL_TOKENS + len(lexicon.glosses) if self.translates else None
        return Signer(self.model_keys, SPECIAL_TOKENS + len(lexicon.words), glosses, dim)

    def adapt_model(self, model: Signer, fast_path: FastPath) -> None:
        use_kernels(model, fast_path)

    def hidden_size(self, model: Signer) -> int:
        return self.model_keys.hidden_size

    def encoding_key(self) -> Any:
        return self.lexicon.model_dump()

    def encode_chunk(self, examples: list[Example]) -> list[dict[str, Any]]:
        return list(map(self.lexicon.encoded, examples))

    def lengths(self, data: EncodedExamples) -> np.ndarray:
        return np.asarray(data.lengths("words") + data.lengths("glosses") + data.lengths("pose"))

    def batch(self, data: EncodedExamples, draw: Draw) -> Batch:
        table, indices = data.table, draw.indices.tolist()
        words, glosses, poses = ([table[name][index] for index in indices] for name in ("words", "glosses", "pose"))
        mean, std = np.array([self.lexicon.pose_mean, self.lexicon.pose_spread], np.float32)
        padded_words = Padded.from_sequences(words)
        assert padded_words
        padded_poses = Padded.from_sequences([(pose - mean) / std if len(pose) else pose for pose in poses])
        written_glosses = table["written_glosses"].texts(draw.indices)
        return Batch(padded_words, Padded.from_sequences(glosses), padded_poses, written_glosses, poses)

    def loss_weights(self, done: float | None) -> dict[str, float]:
        weights = self.model_keys.loss_weights.model_dump()
        if self.generates and done is not None:
            weights["stop"] = weights["generation"]
            weights |= self.model_keys.pose_penalties.model_dump(exclude={"rotation_dims"})
        return {term: weight for term, weight in weights.items() if weight}

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = {"translation": int(batch.glosses.lengths.sum())} if batch.glosses else {}
        if batch.pose:
            frames = int(batch.pose.lengths.sum())
            counts |= dict.fromkeys(("generation", "stop", "variance", "rotation"), frames)
            counts["continuity"] = frames - len(batch.pose.lengths)
        return counts

    def forward(self, model: Signer, batch: Batch) -> tuple[Any, Any]:
        memory = model.encode(batch.words.values, batch.words.lengths)
        logits = model.gloss(batch.glosses.values, memory) if model.gloss and batch.glosses else None
        poses = model.pose(batch.pose.values, memory) if model.pose and batch.pose else None
        return logits, poses

    def losses(self, output: tuple[Any, Any], batch: Batch) -> dict[str, Tensor]:
        logits, poses = output
        sums = {}
        if batch.glosses:
            mask = length_mask(batch.glosses.lengths, logits.shape[1])
            logits, labels = logits.flatten(0, 1).float(), batch.glosses.values.where(mask, PADDING).flatten()
            sums["translation"] = functional.cross_entropy(logits, labels, ignore_index=PADDING, reduction="sum")
        if batch.pose:
            frames, stop_logits = poses
            rotation_dims = self.model_keys.pose_penalties.rotation_dims
            sums |= pose_sums(frames, stop_logits, batch.pose.values, batch.pose.lengths, rotation_dims)
        return sums

    def statistics(self, model: Signer, output: Any, batch: Batch) -> Statistics:
        glosses, poses = self._decode(model, batch.words)
        references = [text.split() for text in batch.written_glosses]
        return {"hypotheses": glosses, "references": references, "dtw": list(map(dtw, poses, batch.written_poses))}

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        scores = gloss_scores(statistics["hypotheses"], statistics["references"]) if self.translates else {}
        return scores | ({"dtw": float(np.mean(statistics["dtw"]))} if self.generates else {})

    def predictions(self, model: Signer, batch: Batch) -> list[dict[str, Any]]:
        glosses, poses = self._decode(model, batch.words)
        columns = {"gloss": [" ".join(each) for each in glosses], "pose": [pose.tolist() for pose in poses]}
        rows = range(len(batch.words.lengths))
        return [{name: column[row] for name, column in columns.items() if column} for row in rows]

    def animate(self, example: Example, prediction: dict[str, Any]) -> bytes:
        if not self.generates:
            raise InputError("--gif: this model has no pose decoder, so it predicts nothing that can be drawn.")
        reference = {} if example.pose is None else {"reference": example.pose}
        return animation({"predicted": np.array(prediction["pose"]), **reference}, self.data_keys.joint_dim)

    def save(self, model: Signer, folder: Path) -> None:
        super().save(model, folder)
        self.lexicon.write(Location(str(folder / _LEXICON)))

    def load(self, folder: Path) -> Signer:
        self.lexicon = Lexicon.required(Location(str(folder / _LEXICON)))
        return load_weights(self.build_model(), folder)

    def continue_from(self, folder: Path, splits: Splits) -> Signer:
        if not (folder / _LEXICON).exists():
            raise InputError("train.init_from: that is no text_to_pose run.")
        return self.load(folder)

    def _decode(self, model: Signer, words: Padded) -> tuple[list[list[str]], list[np.ndarray]]:
        """Returns the glosses and the poses in the data's units, decoded from the text alone."""
        memory, lexicon = model.encode(words.values, words.lengths), self.lexicon
        ids = model.gloss.search(memory, self.model_keys.beam_size) if model.gloss else []
        poses = model.pose.generate(memory, lexicon.most_frames) if model.pose else []
        return (
            [[lexicon.glosses[token - SPECIAL_TOKENS] for token in row] for row in ids],
            [pose.cpu().numpy() * lexicon.pose_spread + lexicon.pose_mean for pose in poses],
        )


def pose_sums(
    frames: Tensor, stop_logits: Tensor, targets: Tensor, lengths: Tensor, rotation_dims: Sequence[int]
) -> dict[str, Tensor]:
    """Returns each term as a sum, over the frames that are not padding, of a mean over the frame's values.

    `frames` and `targets` are (batch, frames, dim), `stop_logits` is (batch, frames), and `lengths` is (batch,).
    """
    mask = length_mask(lengths, targets.shape[1])
    is_last = mask & ~length_mask(lengths - 1, targets.shape[1])
    frame_weights = (mask / lengths[:, None])[..., None]
    variance = (frame_weights * (frames - (frame_weights * frames).sum(1, keepdim=True)).square()).sum(1)
    return {
        "generation": (frames - targets)[mask].square().mean(1).sum(),
        "stop": functional.binary_cross_entropy_with_logits(stop_logits[mask], is_last[mask].float(), reduction="sum"),
        "continuity": frames.diff(dim=1)[mask[:, 1:]].abs().mean(1).sum(),
        # The root's slope is infinite at 0, which is just where frozen output lies.
        "variance": -(torch.sqrt(variance + 1e-8).mean(1) * lengths).sum(),
        "rotation": frames[mask][:, list(rotation_dims)].abs().mean(1).sum(),
    }
