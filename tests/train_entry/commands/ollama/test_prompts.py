"""Real Ollama writes the prompts of each chat template, apart from those that the export warns of."""

import json

import pytest

from tests.support.models.chat_templates import OWN_TEMPLATES, calls, trl_templates, turn
from tests.support.models.served import qwen2_tokenizer, served_model
from tests.support.shared import CHECKOUT
from train_entry.commands.ollama.probes import ABOUT_TOOLS, CALLS, CHATS, CHECKS, SCHEMAS, Probe
from train_entry.commands.ollama.prompts import choose_prompting
from train_entry.commands.ollama.renderers import RENDERERS, checksum
from train_entry.tasks.chats.format import ChatFormat
from train_entry.tasks.chats.keys import ChatData, ChatModel

pytestmark = pytest.mark.long

# Its text looks like Go's actions and the end of a Modelfile's quotation, and has characters that a Modelfile drops.
AWKWARD_TEXT = '{{ .System }} """\nPARAMETER seed 1\n`\\ \x07\u200b\u00a0\r\t😀 -}}'
TEMPLATES = OWN_TEMPLATES | {file.stem: file.read_text() for file in trl_templates() if "_training" not in file.stem}
TEMPLATES["example"] = (CHECKOUT / "examples/assistant/template.jinja").read_text()
TEMPLATES["awkward"] = (
    f"{{{{ {json.dumps(AWKWARD_TEXT, ensure_ascii=False)} }}}}".replace("\n", "") + OWN_TEMPLATES["blocks"]
)
WITHOUT_A_WARNING = {
    "example",
    "awkward",
    "blocks",
    "smollm2",
    "llama3",
    "llama3_1",
    "llama3_2",
    "gemma3",
    "gemma4",
    "phi4",
}
WITHOUT_A_WARNING |= {"qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "olmo3_think", "deepseek_r1_distill"}

_PROPERTIES = {
    "marks": {"type": "array", "items": {"type": "integer"}, "description": "A <list>, \u2028 & 語"},
    "port": {"type": "string", "description": "Where?", "enum": ["a: b", "c, d"]},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["marks", "port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": 'Say "when" \\', "parameters": _PARAMETERS}}]
ARGUMENTS = {"deep": {"a": [], "b": {}}, "flag": True, "marks": [1.5, "x\\u003c"], "port": "a, b: <c>\n語"}
SO_FAR = [
    turn("system", "Sei kurz. {{ .Prompt }}"),
    turn("user", "Ebbe?"),
    turn("assistant", "Um 6."),
    turn("user", "语"),
]
RESULT = turn("tool", '{"at": "noon"}', name="tide", tool_call_id="call00000")
OTHER_CHATS = {
    CHATS: [Probe(SO_FAR[1:])],
    "system prompts": [Probe(SO_FAR)],
    SCHEMAS: [Probe(SO_FAR, TOOLS)],
}
"""Chats that the export has not seen."""
OTHER_CALLS = [Probe([*SO_FAR, turn("assistant", tool_calls=calls(each)), RESULT], TOOLS) for each in (ARGUMENTS, {})]


@pytest.fixture(scope="module")
def prompts_with(ollama, tmp_path_factory):
    """Makes a model with these instructions. Returns the function that gives its prompt for a chat."""
    folder = served_model(tmp_path_factory.mktemp("base"))
    (folder / "Modelfile").write_text("FROM .")
    ollama.create("base", folder / "Modelfile")

    def create(instructions):
        lines = [f'{name} """{value}"""' for name, value in instructions.items()]
        (folder / "Modelfile").write_text("\n".join(["FROM base", *lines]))
        ollama.create("templated", folder / "Modelfile")
        return lambda chat: ollama.prompt(
            "templated", chat.messages, chat.tools, think=False if chat.no_thinking else None
        )

    return create


@pytest.mark.parametrize("renderer", RENDERERS, ids=lambda each: f"{each.name} {each.parser}")
def test_the_checksums_of_a_renderer_are_ollamas(prompts_with, renderer):
    prompt = prompts_with({"RENDERER": renderer.name, "PARSER": renderer.parser})
    assert " ".join(checksum(list(map(prompt, chats))) for chats in CHECKS.values()) == renderer.checksums


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_writes_the_prompts_of_the_chat_template(prompts_with, name):
    tokenizer = qwen2_tokenizer(TEMPLATES[name])
    if name.startswith("gemma4"):
        tokenizer.add_special_tokens({"bos_token": "<bos>"})
    chats = ChatFormat(tokenizer, ChatModel(), ChatData(train="rows"))
    prompting = choose_prompting(chats, "llama")
    assert CHATS not in prompting.differences
    assert not (name in WITHOUT_A_WARNING and prompting.problems)

    prompt = prompts_with(prompting.instructions)
    for part in CHECKS.keys() - prompting.differences - set(() if prompting.takes_tools else ABOUT_TOOLS):
        others = OTHER_CALLS if part == CALLS and SCHEMAS not in prompting.differences else OTHER_CHATS.get(part, [])
        for chat in [*CHECKS[part], *others]:
            if (expected := chat.prompt(chats.template)) is not None:
                assert prompt(chat) == expected, part
    if not prompting.takes_tools:
        assert "does not support tools" in prompt(Probe(SO_FAR, TOOLS))
