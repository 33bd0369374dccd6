"""Converts what releases 0.1.0 and 0.2.0 stored into today's terms. No other module names a release."""

from typing import Any

from train_entry.runs.build_settings import BuildSettings

_SETTINGS_OF_0_2_0 = BuildSettings(
    keeps_tables_apart=False,
    trains_untrained_targets=False,
    keeps_other_parts=False,
    adds_balancing_loss=False,
    always_lenient=True,
)
_SETTINGS_OF_0_1_0 = _SETTINGS_OF_0_2_0.replace(
    labels_as_written=True,
    adds_word_spaces=False,
    derives_config_values=False,
    borrows_padding_id=False,
    inherits_max_length=True,
)


def with_build_settings(values: Any) -> Any:
    """Converts a run record or a model card of format 1, which named its release, to one that has its settings."""
    if not isinstance(values, dict) or values.get("format") != 1:
        return values
    release = values.get("first_version", "0.1.0")  # which stored no version
    settings = _SETTINGS_OF_0_1_0 if release == "0.1.0" else _SETTINGS_OF_0_2_0
    return values | {"format": 2, "first_version": release, "build": settings}
