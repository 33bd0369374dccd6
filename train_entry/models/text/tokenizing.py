"""Tokenizes texts in bulk, and tells tokenizers apart for the cache."""

import json
from collections.abc import Sequence
from typing import Any

from train_entry.console import log
from train_entry.data.encoded import Arrays, Table, counted
from train_entry.importing import source_digest
from train_entry.models.text.tokens import id_column
from train_entry.storage import Location
from train_entry.storage.records import digest, file_digest
from train_entry.storage.scratch import scratch_folder

_COMPARED_TEXTS = 16
# Settings that act on the ids, and that a fast tokenizer keeps outside its backend.
_SETTINGS = ("truncation_side", "split_special_tokens", "model_input_names", "chat_template", "special_tokens_map")


def forget_last_call(tokenizer: Any) -> None:
    """Clears the truncation and padding that each call leaves in the backend, and that would be saved with it."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()


def tokenizer_digest(tokenizer: Any) -> str:
    """Returns a digest of all that decides a tokenizer's output, wherever its files lie."""
    import tokenizers
    import transformers

    if backend := getattr(tokenizer, "backend_tokenizer", None):
        forget_last_call(tokenizer)
        content = [digest(backend.to_str().encode())]
    else:
        with scratch_folder() as folder:
            tokenizer.save_pretrained(folder)
            content = list(map(file_digest, Location(str(folder)).files()))
    code = [type(tokenizer).__name__, source_digest(type(tokenizer)), transformers.__version__, tokenizers.__version__]
    settings = [getattr(tokenizer, name, None) for name in _SETTINGS]
    return digest(json.dumps([content, code, settings], sort_keys=True, default=str).encode())


def tokenize(tokenizer: Any, texts: list[str], pairs: list[str] | None, max_length: int) -> Arrays:
    """Returns the columns `ids` and, for pairs, `types`. Texts over `max_length` are cut, and counted."""
    ids, types = _encode(tokenizer, texts, pairs, max_length)
    at_limit = [index for index, each in enumerate(ids) if len(each) == max_length]
    # A text that fills the limit was cut only if it also fills a higher one.
    full_texts, full_pairs = [texts[i] for i in at_limit], pairs and [pairs[i] for i in at_limit]
    cut = sum(len(each) > max_length for each in _encode(tokenizer, full_texts, full_pairs, max_length + 1)[0])
    # A tokenizer without special tokens makes nothing of an empty text, and a model needs something.
    filler = [next((id_ for id_ in (tokenizer.eos_token_id, tokenizer.unk_token_id) if id_ is not None), 0)]
    arrays = id_column("ids", [each or filler for each in ids])
    if types:
        arrays |= id_column("types", [each or [0] for each in types])
    return arrays | counted("cut", cut) | counted("max_length", max_length)


def report_cut_texts(table: Table, what: str = "data.max_length") -> None:
    """Warns of the texts that `tokenize` has cut."""
    if cut := table.total("cut"):
        log.warning(
            "%s of %s texts are over %d tokens (%s), and are cut.",
            f"{cut:,}",
            f"{len(table):,}",
            table.total("max_length") // table.shard_count,
            what,
        )


def _encode(
    tokenizer: Any, texts: list[str], pairs: list[str] | None, limit: int
) -> tuple[Sequence[list[int]], Sequence[list[int]]]:
    """Returns each text's ids and, for pairs that the tokenizer gives types, its type ids."""
    if not texts:
        return [], []

    def through_transformers(count: int) -> tuple[list[list[int]], list[list[int]]]:
        second = pairs and pairs[:count]
        encoded = tokenizer(texts[:count], second, truncation=True, max_length=limit, return_attention_mask=False)
        return encoded["input_ids"], encoded.get("token_type_ids", []) if pairs else []

    # This call also sets the backend's truncation.
    first_ids, first_types = through_transformers(_COMPARED_TEXTS)
    if len(texts) <= _COMPARED_TEXTS:
        return first_ids, first_types
    if _only_wraps_its_backend(tokenizer):
        # The backend alone is far quicker, as it computes no offsets and builds no dictionaries.
        inputs = list(zip(texts, pairs, strict=True)) if pairs else texts
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(inputs)
        ids = [encoding.ids for encoding in encodings]
        if ids[:_COMPARED_TEXTS] == first_ids:
            return ids, [encoding.type_ids for encoding in encodings] if first_types else []
    return through_transformers(len(texts))


def _only_wraps_its_backend(tokenizer: Any) -> bool:
    import transformers

    stock = transformers.PreTrainedTokenizerFast
    steps = ("__call__", "_encode_plus", "_convert_encoding")
    return isinstance(tokenizer, stock) and all(getattr(type(tokenizer), s) is getattr(stock, s) for s in steps)
