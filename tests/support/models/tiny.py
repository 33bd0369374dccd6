"""Tiny models with random weights and real tokenizers."""

import string

WORDS = "the a red green blue cat dog bird runs sleeps sings in on paris london ada alan good bad very not".split()  # noqa: SIM905
ARCHITECTURES = ["bert", "roberta", "xlm-roberta", "distilbert"]


def tiny_tokenizer(architecture):
    """Returns a tokenizer of the architecture's kind, whose vocabulary is little more than `WORDS` and letters."""
    import tokenizers
    import transformers

    letters = string.ascii_lowercase + string.digits + ".,!?'"
    if architecture in ("bert", "distilbert"):
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *(f"##{c}" for c in letters)]
        kind = transformers.BertTokenizer if architecture == "bert" else transformers.DistilBertTokenizer
        return kind(vocab={piece: index for index, piece in enumerate(dict.fromkeys(pieces))})
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if architecture == "xlm-roberta":
        pieces = [*special, *(f"▁{word}" for word in WORDS), "▁", *letters, "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġt", "Ġa", "<mask>"]
    return transformers.RobertaTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[("Ġ", "t"), ("Ġ", "a")])


def tiny_model(folder, architecture="bert", positions=128):
    """Saves an encoder of two layers with random weights, and its tokenizer. Returns the folder."""
    import torch
    import transformers

    tokenizer = tiny_tokenizer(architecture)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    if architecture == "distilbert":
        sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer),
        max_position_embeddings=positions,
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.2,
        **sizes,
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
