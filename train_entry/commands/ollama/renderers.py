"""The prompts that Ollama writes in Go code for some families of models, and how to recognise a template of one.

A renderer is known here by what it writes for the chats of `probes.CHECKS`, as a checksum for each part. So a template
that a user has changed is not taken for its family's. The long tests hold the checksums to real Ollama.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from train_entry.commands.ollama.probes import CHECKS


@dataclass(frozen=True)
class Renderer:
    """A `RENDERER` of a Modelfile, and the `PARSER` that reads its model's reasoning and calls."""

    name: str
    parser: str
    checksums: str

    def differences(self, prompts: Mapping[str, Sequence[str | None]]) -> list[str]:
        """Returns the parts of `CHECKS` for which the renderer writes other prompts than these."""
        own = dict(zip(CHECKS, self.checksums.split(), strict=True))
        return [part for part in CHECKS if any(prompts[part]) and checksum(prompts[part]) != own[part]]


def checksum(prompts: Sequence[str | None]) -> str:
    return f"{zlib.crc32(json.dumps(prompts).encode()):08x}"


RENDERERS = [
    Renderer(
        "qwen3-coder", "qwen3-coder", "45641e95 9698b8f3 f08bb522 7cd1f9b2 0f581d3a 0b74c2c4 8cefbe77 a23bc7d1 f0d6776e"
    ),
    Renderer("olmo3", "olmo3", "1bb80566 9698b8f3 f08bb522 834d3254 07473942 25b27f87 143b4e3f 0431b973 290cc397"),
    Renderer("olmo3.1", "olmo3", "feaf8065 9698b8f3 f08bb522 0ee5510b 287c7d6a 65bd0eea 2b2626b3 8db82f10 959c2284"),
    Renderer(
        "nemotron-3-nano",
        "nemotron-3-nano",
        "d10d7d5c e0b0b3f7 dd21dff1 15bb39a2 0d7da2d4 4feb7e4e 5f7f8baa 14de2572 b9ca4a6e",
    ),
    Renderer(
        "gemma4-small", "gemma4", "ca6bf94c aa2b97a9 ad7bd42a 388de4a3 a683f3bb cc957e07 e008dcf2 d56a759e e5529369"
    ),
    Renderer(
        "gemma4-large", "gemma4", "ca6bf94c aa2b97a9 ad7bd42a 388de4a3 fee191f8 cc957e07 e008dcf2 d56a759e e5529369"
    ),
    Renderer(
        "gemma4-small",
        "gemma4-no-thinking",
        "745fffa2 7682c5c5 ecec35cb 4cfef477 a683f3bb fcaba91e 6039c37b 3b2cb1a0 92f00077",
    ),
    Renderer(
        "gemma4-large",
        "gemma4-no-thinking",
        "73d04c10 5f3d2af0 128c0b1f be3c9130 fee191f8 50061d51 704f014b ae6611ed 92f00077",
    ),
    Renderer("glm-4.7", "glm-4.7", "bed35a4e 98ad9e48 ca57be15 13dc1e00 19819853 7328e005 732c3ce6 d88adc8c 51287d91"),
    Renderer("laguna", "laguna", "72ac64ac c6735d8a 890e78db 0d0cb53e 7b4c4930 27dcf1a7 307b3346 d0f01229 ad9d3a56"),
]

IMPOSED = {"gemma4": "gemma4", "laguna": "laguna", "nemotron_h": "nemotron-3-nano"}
"""The types of model for which Ollama ignores a template, with the start of their renderers' names."""
