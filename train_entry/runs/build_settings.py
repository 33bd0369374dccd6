"""The choices in building a model that decide which tensors a run's checkpoints hold, and how they train."""

from train_entry.storage.records import Value


class BuildSettings(Value):
    """How a run builds its model. Its first start stores them in `run.json`, since its checkpoints fit no others."""

    keeps_tables_apart: bool = True
    """Whether embeddings and a head that came with weights of their own each have their own rows for new tokens."""
    trains_untrained_targets: bool = True
    """Whether LoRA trains the row of every target token that the base never learnt."""
    keeps_other_parts: bool = True
    """Whether a decoder keeps its parts for images or sound, frozen, and with them its own class and names."""
    adds_balancing_loss: bool = True
    """Whether a mixture of experts trains with the balancing loss that its config asks for."""


FORMAT_1_SETTINGS = BuildSettings(
    keeps_tables_apart=False, trains_untrained_targets=False, keeps_other_parts=False, adds_balancing_loss=False
)
"""The settings of a run whose `run.json` has format 1, which did not store them."""
