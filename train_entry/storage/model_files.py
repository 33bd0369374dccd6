"""The names of the files in a model's folder, as transformers and peft write them."""

import re
from collections.abc import Collection

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that hold or list a whole model's weights, in the order in which transformers looks for them."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"
BASE_RECORD = "base_model.json"
MODEL_CONFIG = "model_config.json"
"""The transformers config beside an adapter. With a `config.json`, transformers would look for whole weights."""
TOKENIZER_FILES = re.compile(
    r"(tekken|emoji|normalizer|byte_maps|word_\w+)\.json"
    r"|[\w.-]*(token|vocab|merges|dict|chat_template)[\w.-]*\.(json|txt|jinja)"
    r"|[\w.-]+\.(model|spm|codes|tokenizer|tiktoken)"
)


def holds_adapter(names: Collection[str]) -> bool:
    """Tells whether files of these names are an adapter, and no whole model. Axolotl puts a `config.json` with one."""
    return BASE_RECORD in names or (ADAPTER_CONFIG in names and not any(name in names for name in WEIGHTS))
