"""The settings that a run's first start fixes, because its checkpoints and its model fit no others."""

from train_entry.storage.records import Value


class BuildSettings(Value):
    """How a run builds its model and reads its data. `run.json` and the model card store them.

    A new run has the defaults. Other values come only from the records that `old_records.py` converts.
    """

    keeps_tables_apart: bool = True
    """Whether embeddings and a head that came with weights of their own each have their own rows for new tokens."""
    trains_untrained_targets: bool = True
    """Whether LoRA trains the row of every target token that the base never learnt."""
    keeps_other_parts: bool = True
    """Whether a decoder keeps its parts for images or sound, frozen, and with them its own class and names."""
    adds_balancing_loss: bool = True
    """Whether a mixture of experts trains with the balancing loss that its config asks for."""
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
