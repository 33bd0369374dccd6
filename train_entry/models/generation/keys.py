"""The `model.generation` section, which has the keys of transformers' `GenerationConfig`. It imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from train_entry.config.section import KeyProblem, Section
from train_entry.errors import InputError

DEFAULT_MAX_NEW_TOKENS = 256
SAMPLING_KEYS = ("temperature", "top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
LENGTH_KEYS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens")
BEAM_KEYS = ("length_penalty", "early_stopping")

_REFUSED = {
    "max_time": "a limit in seconds would give other texts on another machine. Use max_new_tokens.",
    "num_return_sequences": "each row gets one prediction. For several samples, repeat the row.",
}
_REFUSED |= dict.fromkeys(
    ("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    "a prediction holds only the text. Remove the key.",
)
_REFUSED |= dict.fromkeys(
    (
        *("cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
    ),
    "podtrain chooses the KV cache itself, and generates without compiling. Remove the key.",
)
_REFUSED |= dict.fromkeys(
    (
        *("penalty_alpha", "dola_layers", "num_beam_groups", "diversity_penalty", "constraints", "force_words_ids"),
        *("guidance_scale", "token_healing", "watermarking_config", "use_mtp", "speculation_type", "is_assistant"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight", "target_lookbehind"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
    ),
    "podtrain generates by greedy search, beam search or sampling, and this key belongs to none. Remove it.",
)

TokenId = NonNegativeInt
TokenIds = Annotated[list[TokenId], Field(min_length=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Cutoff = Annotated[float, Field(ge=0, lt=1)]
StopString = Annotated[str, Field(min_length=1)]


class Generation(Section):
    """How text is generated. Each key means what it does in transformers for a prompt that is alone in its batch."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens to generate. The default is 256, unless `max_length` is set."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The same, counting a decoder's prompt or an encoder-decoder's start token."""
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt | None = None
    stop_strings: StopString | Annotated[list[StopString], Field(min_length=1)] | None = None
    """Texts at which a generation ends. A prediction leaves them out."""

    num_beams: Annotated[int, Field(ge=1, le=100)] | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None

    do_sample: bool | None = None
    """Whether to sample. The random draws depend only on the experiment's seed and the row's number."""
    temperature: PositiveFloat | None = None
    top_k: NonNegativeInt | None = None
    """The default is 50, as in transformers, and 0 keeps all tokens."""
    top_p: Share | None = None
    top_h: Share | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    typical_p: Share | None = None
    epsilon_cutoff: Cutoff | None = None
    eta_cutoff: Cutoff | None = None

    repetition_penalty: PositiveFloat | None = None
    no_repeat_ngram_size: NonNegativeInt | None = None
    encoder_repetition_penalty: PositiveFloat | None = None
    encoder_no_repeat_ngram_size: NonNegativeInt | None = None
    exponential_decay_length_penalty: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    sequence_bias: list[list[TokenIds | float]] | None = None
    bad_words_ids: list[TokenIds] | None = None
    suppress_tokens: list[TokenId] | None = None
    begin_suppress_tokens: list[TokenId] | None = None
    renormalize_logits: bool | None = None
    remove_invalid_values: bool | None = None
    use_cache: bool | None = None

    eos_token_id: TokenId | TokenIds | None = None
    """Tokens at which a generation ends, besides those of the data and the model."""
    bos_token_id: TokenId | None = None
    pad_token_id: TokenId | None = None
    decoder_start_token_id: TokenId | None = None
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: TokenId | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_refused_key(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key in _REFUSED:
                raise KeyProblem(key, _REFUSED[key])
        return values

    @field_validator("sequence_bias")
    @classmethod
    def _holds_pairs(cls, pairs: list[list[Any]] | None) -> list[list[Any]] | None:
        if any(list(map(type, pair)) != [list, float] for pair in pairs or ()):
            raise ValueError("expected pairs of token ids and a bias, as [[[7, 12], -2.0]].")
        return pairs

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.at_most_one("max_new_tokens", "max_length")
        self.at_most_one("min_new_tokens", "min_length")
        if self.do_sample and (self.num_beams or 1) > 1:
            raise KeyProblem("num_beams", "beam search cannot sample. Set do_sample to false, or num_beams to 1.")
        # With the switch written out as off, its keys may stay, so that one --set turns it off.
        for switch, example, keys in (("do_sample", "true", SAMPLING_KEYS), ("num_beams", "4", BEAM_KEYS)):
            for key in keys if getattr(self, switch) is None else ():
                if getattr(self, key) is not None:
                    raise KeyProblem(key, f"has no effect without {switch}. Add {switch}: {example}, or remove it.")
        most = self.max_length or self.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        if (self.min_new_tokens or 0) > most:
            raise KeyProblem("min_new_tokens", f"is above the limit of {most} tokens. Lower it, or raise the limit.")
        if self.max_length and (self.min_length or 0) > self.max_length:
            raise KeyProblem("min_length", f"is above max_length ({self.max_length}). Lower it.")
        for key in ("forced_bos_token_id", "forced_eos_token_id"):
            if getattr(self, key) in (self.suppress_tokens or ()):
                raise KeyProblem(key, "is also in suppress_tokens. Remove it from one of the two.")
        return self

    def in_effect(self) -> dict[str, Any]:
        """Returns the keys that are set, without those of a kind of search that is turned off."""
        unused = {*(() if self.do_sample else SAMPLING_KEYS), *(() if (self.num_beams or 1) > 1 else BEAM_KEYS)}
        return self.model_dump(exclude_none=True, exclude=unused)


def check_token_ids(keys: Generation, vocabulary_size: int) -> None:
    """Refuses keys that name a token which the model lacks."""
    for key, value in keys:
        names_tokens = key.endswith(("_token_id", "_ids", "suppress_tokens", "sequence_bias"))
        if names_tokens and (highest := max(_integers_in(value), default=0)) >= vocabulary_size:
            raise InputError(
                f"model.generation.{key}: the model has no token {highest}. Use ids below {vocabulary_size:,}."
            )


def _integers_in(value: Any) -> list[int]:
    if isinstance(value, list):
        return [number for item in value for number in _integers_in(item)]
    return [value] if isinstance(value, int) else []
