"""The hub models that the tests train. Running this module downloads them."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.numpy import load_file, save_file
from tokenizers import BertWordPieceTokenizer

MODEL = "google/bert_uncased_L-2_H-128_A-2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_EMBEDDINGS = "bert.embeddings.word_embeddings.weight"


def download() -> Path:
    files = [hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors", "vocab.txt")]
    return Path(files[0]).parent


def download_chat_model() -> Path:
    return Path(
        snapshot_download(CHAT_MODEL, allow_patterns=["config.json", "*_config.json", "tokenizer.json", "model.*"])
    )


def pretrained_for(texts: list[str], folder: Path) -> Path:
    """The model with only the tokens of `texts`. The others are most of its weights, and of each step's time."""
    source = download()
    tokenizer = BertWordPieceTokenizer(str(source / "vocab.txt"))
    special = map(tokenizer.token_to_id, ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"))
    kept = sorted({*special, *(token for text in texts for token in tokenizer.encode(text).ids)})
    weights = {name: w for name, w in load_file(source / "model.safetensors").items() if name.startswith("bert.")}
    config = json.loads((source / "config.json").read_text())
    folder.mkdir()
    save_file(weights | {_EMBEDDINGS: weights[_EMBEDDINGS][kept]}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(kept)}))
    (folder / "vocab.txt").write_text("".join(f"{tokenizer.id_to_token(token)}\n" for token in kept), "utf-8")
    return folder


if __name__ == "__main__":
    download()
    download_chat_model()
