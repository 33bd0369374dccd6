"""Reads an export's tokenizer without its vocabulary, and tells Ollama how that tokenizer splits text."""

import hashlib
import importlib
import itertools
import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers

from train_entry.storage.scratch import scratch_folder

_FILE = "tokenizer.json"
_MODEL_LINE = '  "model": {'
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KNOWN_PATTERNS = ("d98f9631be1e", "03df5c5863ad", "21cde974d587", "1ff7f4106489")
"""The starts of the SHA-256 sums by which Ollama knows the patterns of Llama 3, two of DeepSeek's, and Qwen2's."""
_GPT2_STEP = {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}
_HINT = "Pretokenizers"
_TOKEN_WITH_A_NUMBER = re.compile(r'\s*"[Ġ0-9][0-9]')


class TokenizerFiles:
    """The tokenizer in a folder. A loaded vocabulary can take more memory than all the rest of an export."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._head = _read_head(folder / _FILE) if (folder / _FILE).exists() else {}

    @property
    def is_byte_level(self) -> bool:
        return "ByteLevel" in json.dumps(self._head.get("decoder"))

    @property
    def has_byte_fallback(self) -> bool:
        """Whether it is a BPE from SentencePiece."""
        return "ByteFallback" in json.dumps(self._head.get("decoder"))

    @property
    def has_pattern_that_ollama_knows(self) -> bool:
        steps = (self._head.get("pre_tokenizer") or {}).get("pretokenizers", ())
        patterns = "".join(step["pattern"].get("Regex", "") for step in steps if step["type"] == "Split")
        return hashlib.sha256(patterns.encode()).hexdigest().startswith(_KNOWN_PATTERNS)

    @property
    def splits_almost_as_qwen2(self) -> bool:
        """Whether it has GPT-2's pattern and a token for each digit alone, as SmolLM2's has."""
        whole = self._head.get("pre_tokenizer") or {}
        steps = [step for step in whole.get("pretokenizers", [whole]) if step.get("type") != "Digits"]
        if "model" in self._head or len(steps) != 1 or not steps[0].items() >= _GPT2_STEP.items():
            return False
        with (self._folder / _FILE).open(encoding="utf-8") as lines:
            return not any(map(_TOKEN_WITH_A_NUMBER.match, lines))

    def load(self, needed_ids: Collection[int]) -> Any:
        """Returns a tokenizer that writes chats as the real one does, and has its added tokens and `needed_ids`."""
        vocabulary = {token["content"]: token["id"] for token in self._head.get("added_tokens", ())}
        if not vocabulary or not set(needed_ids) <= set(vocabulary.values()):
            return transformers.AutoTokenizer.from_pretrained(self._folder)
        vocabulary["any other text"] = max(vocabulary.values()) + 1
        model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "any other text"}
        with scratch_folder() as small:
            for pattern in ("tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"):
                for file in self._folder.glob(pattern):
                    (copy := small / file.relative_to(self._folder)).parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copy)
            (small / _FILE).write_text(json.dumps(self._head | {"model": model}))
            return transformers.PreTrainedTokenizerFast.from_pretrained(small)

    def name_qwen2_pattern(self) -> None:
        """Makes Ollama split text with Qwen2's pattern. Its default would cut ` {"` and ` (` after the space.

        The key has a capital letter. Go ignores that, and to every other reader the key is unknown and means nothing.
        """
        hint = {_HINT: [{"type": "Split", "pattern": {"Regex": _QWEN2_PATTERN}}]}
        head = self._head | {"pre_tokenizer": self._head["pre_tokenizer"] | hint}
        file, new = self._folder / _FILE, self._folder / f"{_FILE}.new"
        with file.open(encoding="utf-8") as lines, new.open("w", encoding="utf-8") as out:
            out.write(json.dumps(head, indent=2, ensure_ascii=False).removesuffix("\n}") + ",\n")
            out.writelines(itertools.dropwhile(lambda line: not line.startswith(_MODEL_LINE), lines))
        new.replace(file)

    def write_sentencepiece_model(self) -> None:
        """Writes the `tokenizer.model` that transformers no longer saves. Ollama and llama.cpp need it for Gemma."""
        if (self._folder / "tokenizer.model").exists():
            return
        bpe = json.loads((self._folder / _FILE).read_bytes())["model"]
        # SentencePiece merges the pair that gives the piece of the highest score.
        scores = {"".join(pair): -rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
        added = {token["content"]: token for token in self._head["added_tokens"]}
        ids = bpe["vocab"] | {text: token["id"] for text, token in added.items()}
        model = importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto(
            trainer_spec={"model_type": "BPE", "byte_fallback": True},
            normalizer_spec={"name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False},
        )
        for text in sorted(ids, key=ids.get):
            if text == bpe["unk_token"]:
                kind = "UNKNOWN"
            elif text in added:
                kind = "CONTROL" if added[text]["special"] else "USER_DEFINED"
            else:
                kind = "BYTE" if re.fullmatch("<0x[0-9A-F]{2}>", text) else "NORMAL"
            model.pieces.add(piece=text, score=scores.get(text, -len(bpe["merges"])), type=kind)
        (self._folder / "tokenizer.model").write_bytes(model.SerializeToString())


def _read_head(file: Path) -> dict[str, Any]:
    """Returns all of a `tokenizer.json` but its `model`, which the tokenizers library writes last.

    A file that another program has laid out is returned whole.
    """
    with file.open(encoding="utf-8") as lines:
        text = "".join(itertools.takewhile(lambda line: not line.startswith(_MODEL_LINE), lines)).rstrip()
    return dict(json.loads(text.removesuffix(",") + "}" if text.endswith(",") else text))
