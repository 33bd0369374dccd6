"""Tokenizes targets, which some tokenizers treat differently from sources."""

from typing import Any

import torch

from train_entry.errors import InputError, quoted
from train_entry.models.text.tokens import special_tokens_around
from train_entry.tasks.chats.responses import ResponseParser

_SET_LANGUAGES = "Set model.tokenizer_params: {src_lang: ..., tgt_lang: ...} to codes from the model's card."


class TargetTokenizer:
    """Gives the `labels` that the stock tokenizer gives, with an end token even where it adds none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.languages = _languages(tokenizer)
        """The codes of the source and the target, for a multilingual model such as mBART."""
        before, after = special_tokens_around(lambda text, **options: tokenizer(text_target=text, **options))
        if not after and tokenizer.eos_token_id is None:
            raise InputError(
                "model.tokenizer: it has no token to end a target with. Name one in model.tokenizer_params.eos_token."
            )
        self._added = [] if after else [tokenizer.eos_token_id]
        self.before: list[int] = before
        """The special tokens before each target."""
        self.after: list[int] = after or self._added
        """Those after it. The first one ends a generation."""
        self.parser = ResponseParser(tokenizer, self.after[:1], hidden_ids=self.before + self.after)

    def set_start_tokens(self, model: Any) -> None:
        """Changes the model's own settings for generation, so that a generation begins as the targets do."""
        start = getattr(model.config, "decoder_start_token_id", None)
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART starts with its target's last token
            labels = torch.tensor([self.before + self.after])
            start = int(model.prepare_decoder_input_ids_from_labels(labels)[0, 0])
        if start is not None:
            model.generation_config.decoder_start_token_id = start
        if self.languages and self.before:
            model.generation_config.forced_bos_token_id = self.before[0]

    def encode(self, texts: list[str], limit: int) -> tuple[list[list[int]], int]:
        """Returns the ids of each text, cut to `limit`, and the number of texts that were cut."""
        ids, room = self._ids(texts), limit - len(self._added)
        too_long = [index for index, each in enumerate(ids) if len(each) > room]
        shortened = self._ids([texts[index] for index in too_long], truncation=True, max_length=room)
        for index, each in zip(too_long, shortened, strict=True):
            ids[index] = each
        return [each + self._added for each in ids], len(too_long)

    def _ids(self, texts: list[str], **options: Any) -> list[list[int]]:
        if not texts:
            return []
        return list(self._tokenizer(text_target=texts, return_attention_mask=False, verbose=False, **options).input_ids)


def _languages(tokenizer: Any) -> tuple[str, str] | None:
    """Returns the codes of the languages. It refuses a missing or unknown one, which would become English or <unk>."""
    if not hasattr(tokenizer, "tgt_lang") or not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        return None
    for key in ("src_lang", "tgt_lang"):
        if (code := tokenizer.init_kwargs.get(key)) is None:
            raise InputError(f"model.tokenizer_params: this model needs {key}, a language's code. {_SET_LANGUAGES}")
        token = getattr(tokenizer, "lang_code_to_token", {}).get(code, getattr(tokenizer, key))
        if tokenizer.convert_tokens_to_ids(token) in (None, tokenizer.unk_token_id):
            raise InputError(
                f"model.tokenizer_params.{key}: the model has no language {quoted(code)}. {_SET_LANGUAGES}"
            )
    return tokenizer.src_lang, tokenizer.tgt_lang
