"""The text-to-pose task's keys."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from train_entry.config.loop import FileData, Mode
from train_entry.config.section import DataPath, KeyProblem, Section, check_regex
from train_entry.data.streams import Examples
from train_entry.data.tables.cells import text_of
from train_entry.storage import Location
from train_entry.tasks.row_examples import given_row
from train_entry.tasks.specs import Splits, StreamingSpec


class LossWeights(Section):
    """The weights of the two decoders' losses. A weight of 0 removes that decoder and its data."""

    translation: NonNegativeFloat = 1
    generation: NonNegativeFloat = 1


class PosePenalties(Section):
    """The weights of further terms on the generated frames, in training only."""

    continuity: NonNegativeFloat = 0
    variance: NonNegativeFloat = 0
    rotation: NonNegativeFloat = 0
    rotation_dims: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0]


class PoseModel(Section):
    hidden_size: PositiveInt = 256
    layers: PositiveInt = 2
    heads: PositiveInt = 4
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    pose_noise: NonNegativeFloat = 1.0
    """The noise on the frames that the decoder is fed in training, in standard deviations. It prevents copying."""
    beam_size: Annotated[int, Field(ge=1, le=100)] = 1
    loss_weights: LossWeights = Field(default_factory=LossWeights)
    pose_penalties: PosePenalties = Field(default_factory=PosePenalties)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden_size % self.heads:
            raise KeyProblem("heads", f"must divide hidden_size ({self.hidden_size}).")
        if not (self.loss_weights.translation or self.loss_weights.generation):
            raise KeyProblem("loss_weights", "both are 0, which leaves nothing to train.")
        return self


class ParallelFiles(Section):
    """One file for each field, in which line n belongs to example n."""

    text: DataPath
    gloss: DataPath | None = None
    pose: DataPath | None = None


class PoseData(FileData):
    train: DataPath | ParallelFiles  # type: ignore[assignment]
    val: DataPath | ParallelFiles | None = None  # type: ignore[assignment]
    test: DataPath | ParallelFiles | None = None  # type: ignore[assignment]
    pose_dim: PositiveInt | None = None
    """The number of values in a frame. A .skels file needs it."""
    joint_dim: Literal[2, 3] | None = None
    """The number of coordinates of a joint, for drawing."""
    gloss_ignore: str | None = None
    """A regex of gloss tokens to drop."""

    @model_validator(mode="after")
    def _has_a_valid_regex(self) -> Self:
        check_regex("gloss_ignore", self.gloss_ignore or "")
        return self


class TextToPoseSpec(StreamingSpec):
    """The keys, metrics and files of text-to-pose."""

    Model = PoseModel
    Data = PoseData
    defaults = {"validation": {"examples": 3}}
    model_keys: PoseModel
    data_keys: PoseData

    @property
    def translates(self) -> bool:
        return self.model_keys.loss_weights.translation > 0

    @property
    def generates(self) -> bool:
        return self.model_keys.loss_weights.generation > 0

    def metrics(self) -> dict[str, Mode]:
        modes: dict[str, Mode] = {}
        if self.translates:
            modes |= {"translation_loss": "min", "wer": "min"}
            modes |= dict.fromkeys(("bleu", "bleu1", "bleu2", "bleu3", "chrf", "rouge"), "max")
        if self.generates:
            modes |= {"generation_loss": "min", "dtw": "min"}
        return modes

    def reading_keys(self) -> Any:
        return [self.translates, self.generates]

    def paths_read(self, path: Any) -> dict[str, Location]:
        if not isinstance(path, ParallelFiles):
            return super().paths_read(path)
        is_read = {"text": True, "gloss": self.translates, "pose": self.generates}
        return {field: each for field, each in path if each and is_read[field]}

    def stream(self, path: Any, labelled: bool) -> Iterable[Any]:
        from train_entry.tasks.text_to_pose.reading import Reader

        wanted = [field for field, on in (("gloss", self.translates), ("pose", self.generates)) if on]
        reader = Reader(self.data_keys, wanted, labelled, self.data_keys.split_column_for(path, labelled))
        return reader.read(dict(path) if isinstance(path, ParallelFiles) else path)

    def example_of(self, value: Any, number: int) -> Any:
        from train_entry.tasks.text_to_pose.reading import MAX_LENGTH, Example

        if isinstance(value, Example):
            return value
        row = given_row(value, ["text"], number)
        if len(words := text_of(row, "text").split()) > MAX_LENGTH:
            raise row.error(f"the text is over the limit of {MAX_LENGTH:,} words.")
        return Example(row, words, None, None, "")

    def content(self, example: Any) -> list[str]:
        return list(example.words)

    def size(self, example: Any) -> int:
        # Parsed numbers take less memory than tokenized characters do.
        return len(example.words) + (0 if example.pose is None else example.pose.size // 4)

    def sample(self, example: Any) -> dict[str, Any]:
        parts = {"words": example.words, "glosses": example.glosses}
        frames = {} if example.pose is None else {"frames": len(example.pose)}
        return {name: part for name, part in parts.items() if part is not None} | frames

    def splits(self) -> Splits:
        from train_entry.tasks.text_to_pose.reading import check_pose_dim

        splits = super().splits()
        if self.generates and splits.val:  # the reader has checked that all poses of one split are alike
            check_pose_dim(splits.val[0], splits.train[0].pose.shape[1])
        return splits

    def describe(self, examples: Examples) -> dict[str, Any]:
        totals: Counter[str] = Counter()
        for example in examples:
            parts = {"words": example.words, "glosses": example.glosses, "frames": example.pose}
            totals.update({name: len(part) for name, part in parts.items() if part is not None})
        return dict(+totals)
