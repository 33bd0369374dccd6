"""Tiny decoders with the kinds of tokenizer and the sizes that Ollama takes."""

import io

from tests.support.models.chat_templates import tokenizer_for
from tests.support.models.language_models import CHAT_TEMPLATE, tiny_language_model

STORY = (
    'The harbour master wrote "high water at 12:45" in her book (page 7), and the ferry left for the islands. '
    "Gulls followed it past the lighthouse, where the keeper was painting the railings green again."
)
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 64}
SIZES |= {"max_position_embeddings": 2048, "initializer_range": 0.1}


def qwen2_tokenizer(template=CHAT_TEMPLATE):
    """Returns a small BPE that splits text by Qwen2's pattern, which Ollama knows."""
    from tokenizers import Regex, pre_tokenizers
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    tokenizer = tokenizer_for(template)
    steps = [
        pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def gemma_tokenizer(template=CHAT_TEMPLATE):
    """Returns a small BPE from SentencePiece, which starts each text with `<bos>`."""
    import sentencepiece
    import transformers
    from transformers.tokenization_utils_base import generate_merges

    file = io.BytesIO()
    special = {"pad_id": 0, "eos_id": 2, "bos_id": 1, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    settings = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "add_dummy_prefix": False} | special
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([STORY]), model_writer=file, minloglevel=2, **settings
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    vocabulary = {pieces.id_to_piece(id_): id_ for id_ in range(len(pieces))}
    extra = {"extra_special_tokens": ["<|start|>", "<|end|>"], "add_bos_token": True, "chat_template": template}
    return transformers.GemmaTokenizer(vocabulary, generate_merges(vocabulary), **extra)


def served_model(folder, architecture="llama", tokenizer=None, **config):
    return tiny_language_model(folder, architecture, tokenizer or qwen2_tokenizer(), **SIZES | config)
