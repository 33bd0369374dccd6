"""The settings that a run's first start fixes, because its checkpoints and its model fit no others."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from train_entry.config.loop import Dtype, Precision
from train_entry.storage.records import Value

LARGE_MODEL = 10**9
"""The number of weights above which writing a model in fp32 holds training up for long."""
_KEYS_OF_FROZEN_MODELS = {"model.lora.rank", "model.language_model", "distill.teacher"}


class BuildSettings(Value):
    """How a run builds its model and reads its data. `run.json` and the model card store them.

    A new run has the defaults, but for the first two. Other values come only from the records of `old_records.py`.
    """

    precision: Precision | None = None
    """What the run computes in. It is None until the processes of the first start have seen their devices."""
    trains_on_cpu: bool = False
    """Whether it does so on a CPU. Only then is a 16-bit precision kept when the model is used on one."""
    base_follows_precision: bool = True
    """Whether a run in bf16 holds a frozen model, and stores a large one, in bf16 too."""
    lora_lr: float = 2e-4
    """The learning rate of a LoRA run that names none."""
    keeps_tables_apart: bool = True
    """Whether embeddings and a head that came with weights of their own each have their own rows for new tokens."""
    trains_untrained_targets: bool = True
    """Whether LoRA trains the row of every target token that the base never learnt."""
    keeps_other_parts: bool = True
    """Whether a model keeps its parts for images or sound, frozen, and with them its own class and names."""
    adds_balancing_loss: bool = True
    """Whether a mixture of experts trains with the balancing loss that its config asks for."""
    adapts_experts: bool = True
    """Whether LoRA's targets reach a mixture's experts, and `all-linear` leaves its routers out."""
    labels_as_written: bool = False
    """Whether each spelling is a label of its own, so that 1 and 1.0 differ and the data's label names are ignored."""
    adds_word_spaces: bool = True
    """Whether a tagger gives each word its leading space, where the tokenizer would read it without one."""
    derives_config_values: bool = True
    """Whether the values that a transformers config derives, such as a head's size, follow `model.config`."""
    borrows_padding_id: bool = True
    """Whether the model's config takes the end or unknown token for padding, if the tokenizer has no padding token."""
    inherits_max_length: bool = False
    """Whether a model that podtrain trained passes on the length at which its run cut texts, as the default limit."""
    always_lenient: bool = False
    """Whether the run reads its data with `data.lenient`, whatever its experiment says."""
    guesses: list[tuple[str, str | None, str | bool | int]] = []
    """The changes of reading keys that a later start may make, each as (key, stored value, new value).

    The run's reader guessed the new value, whereas today's readers refuse such files until the key is set to it.
    """

    def precision_for(self, asked: Literal["auto", Precision], has_bf16: bool) -> Precision:
        """Returns what `train.precision` stands for in this run, on devices that have bf16 or do not."""
        return asked if asked != "auto" else self.precision or ("bf16" if has_bf16 else "fp32")

    def with_precision(self, asked: Literal["auto", Precision], has_bf16: bool = False) -> Self:
        """Returns these settings with the precision that `precision_for` gives."""
        return self.replace(precision=self.precision_for(asked, has_bf16))

    def base_dtype(self, asked: Literal[Dtype, "nf4"] | None = None) -> Dtype:
        """Returns the type of a frozen model's weights, or that to which they expand. `asked` is `model.dtype`."""
        if asked and asked != "nf4":
            return asked
        return "bf16" if self.precision == "bf16" and self.base_follows_precision else "fp32"

    def model_dtype(self, asked: Literal["auto", Dtype], weights: int) -> Dtype:
        """Returns the type of a stored whole model's matrices. `asked` is the value of `checkpoint.model_dtype`."""
        if asked != "auto":
            return asked
        return self.base_dtype() if weights > LARGE_MODEL else "fp32"

    def chosen_keys(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keys that can be left to the first start, as they are in a run with these keys.

        It is empty until the first start has chosen.
        """
        if self.precision is None:
            return {}
        chosen: dict[str, Any] = {"train.precision": self.precision_for(keys.get("train.precision", "auto"), False)}
        if _KEYS_OF_FROZEN_MODELS & keys.keys():
            chosen["model.dtype"] = keys.get("model.dtype") or self.base_dtype()
        if "model.lora.rank" in keys and "optimizer.type" in keys:  # an unimported task's keys lack their defaults
            chosen["optimizer.lr"] = keys.get("optimizer.lr", self.lora_lr)
        return chosen
