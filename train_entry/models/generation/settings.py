"""Combines `model.generation` with the tokens that the model and the task name."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import transformers

from train_entry.models.generation.keys import BEAM_KEYS, DEFAULT_MAX_NEW_TOKENS, SAMPLING_KEYS, Generation

# These describe a model's vocabulary. Its other settings are advice on searching, for the model before it was tuned.
_INHERITED = (
    "bos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)
_LENGTH_KEYS = (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"))


def generation_settings(model: Any, keys: Generation, stop_ids: Sequence[int]) -> dict[str, Any]:
    """Returns the values of the `GenerationConfig` that a run generates with. `stop_ids` end the task's targets."""
    own, given = model.generation_config, keys.in_effect()
    settings: dict[str, Any] = {name: getattr(own, name, None) for name in _INHERITED}
    settings |= {"do_sample": False} | ({"temperature": 1.0, "top_k": 50} if keys.do_sample else {}) | given
    if keys.max_length is None:
        settings["max_new_tokens"] = keys.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        if model.config.is_encoder_decoder and (positions := decoder_positions(model.config)):
            settings["max_new_tokens"] = min(settings["max_new_tokens"], positions - 1)
    ends = list(dict.fromkeys([*stop_ids, *as_list(own.eos_token_id), *as_list(keys.eos_token_id)]))
    settings["eos_token_id"] = ends
    if settings["pad_token_id"] is None or settings["pad_token_id"] < 0:
        settings["pad_token_id"] = ends[0] if ends else None
    return {name: value for name, value in settings.items() if value is not None and value != []}


def exported_settings(model: Any, keys: Generation, of_run: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model's own settings, with the tokens of the run's settings and the keys that the experiment set.

    The defaults with which a run validates are left out. A server would take their limit for that of every request.
    """
    given = keys.in_effect()
    replaced = {"_from_model_config", "transformers_version", *_INHERITED, *given}
    replaced.update(name for pair in _LENGTH_KEYS if given.keys() & pair for name in pair)
    # The experiment's kind of search replaces the model's, with the keys that belong to it.
    if keys.do_sample is False or (keys.num_beams or 1) > 1:
        replaced.update(("do_sample", *SAMPLING_KEYS))
    if keys.do_sample or keys.num_beams == 1:
        replaced.update(("num_beams", *BEAM_KEYS))
    own = {name: value for name, value in model.generation_config.to_diff_dict().items() if name not in replaced}
    return own | {name: value for name, value in of_run.items() if name in replaced or name == "eos_token_id"}


@contextlib.contextmanager
def generating_with(model: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    """Gives the model these settings in place of its own, which `generate` would use for every key that is unset."""
    own, model.generation_config = model.generation_config, transformers.GenerationConfig(**settings)
    try:
        yield
    finally:
        model.generation_config = own


def without_router_logits(model: Any) -> dict[str, bool]:
    """Returns the keywords that keep a mixture of experts from computing its balancing loss, as its config may ask."""
    has_routers = getattr(model.config.get_text_config(decoder=True), "output_router_logits", False)
    return {"output_router_logits": False} if has_routers else {}


def decoder_positions(hf_config: Any) -> int | None:
    """Returns the most tokens that the decoder takes, or None if its config states no limit."""
    decoder = getattr(hf_config, "decoder", None) or getattr(hf_config, "text_config", None) or hf_config
    names = ("max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len")
    limits = (getattr(decoder, name, None) for name in names)
    return next((limit for limit in limits if limit and limit > 0), None)


def as_list(value: Any) -> list[Any]:
    """Returns the value of a key that takes one item or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
