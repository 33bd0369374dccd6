"""Chat templates of each kind, rows for each kind of turn, and a tokenizer for any template."""

import importlib.util
import json
import re
from pathlib import Path

_QUESTIONS = "{% for m in messages %}{% if m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}<|end|>{% else %}"
_END = "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>"
_FOR_CALLS = "{% for c in m.tool_calls %}{% set f = c.function %}"
_FOR_ARGUMENTS = "{% for key, value in f.arguments.items() %}"

OWN_TEMPLATES = {
    # It always writes a block of reasoning, and each call as JSON between tags.
    "blocks": f"{_QUESTIONS}<|assistant|><think>\n{{{{ m.reasoning_content }}}}\n</think>\n\n{{{{ m.content }}}}"
    + _FOR_CALLS
    + "<call>{{ f | tojson }}</call>{% endfor %}<|end|>"
    + _END
    + "{% endif %}",
    # Its prompt opens reasoning that its answers lack, and it takes arguments as a string.
    "opens reasoning": _QUESTIONS
    + "<|assistant|>{{ m.content.split('</think>')[-1] }}"
    + _FOR_CALLS
    + "<|call|>{{ f.name + '<|with|>' + f.arguments }}{% endfor %}<|end|>"
    + _END
    + "<think>\n{% endif %}",
    # Its prompt closes reasoning unless a variable is set, and its arguments stand between tags.
    "closes reasoning": _QUESTIONS
    + "<|assistant|><think>\n{{ m.reasoning_content }}\n</think>\n{{ m.content }}"
    + _FOR_CALLS
    + "<use {{ f.name }}>"
    + _FOR_ARGUMENTS
    + "<set {{ key }}>\n{{ value if value is string else value | tojson }}\n</set>{% endfor %}</use>{% endfor %}<|end|>"
    + _END
    + "<think>\n{% if not enable_thinking %}{{ '\n' }}</think>\n{% endif %}{% endif %}",
    # It names the channel of each part, and writes calls as Python does.
    "channels": _QUESTIONS
    + "<|assistant|>{% if m.thinking %}<|to|>self<|says|>{{ m.thinking }}<|next|>{% endif %}"
    + "{% if m.content %}<|to|>user<|says|>{{ m.content }}{% endif %}"
    + _FOR_CALLS
    + "<|to|>tool<|says|>{{ f.name }}("
    + _FOR_ARGUMENTS
    + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %}){% endfor %}<|end|>"
    + _END
    + "{% endif %}",
}

_TYPES = {"port": "string", "days": "integer", "code": "string", "marks": "array"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": each, "description": key} for key, each in _TYPES.items()},
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": _PARAMETERS}}]


def turn(role, content="", **fields):
    return {"role": role, "content": content} | fields


def calls(*each_arguments):
    return [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": arguments}}
        for number, arguments in enumerate(each_arguments)
    ]


def asked(question, answer="", **fields):
    messages = [turn("user", question), turn("assistant", answer, **fields)]
    return {"messages": messages} | ({"tools": TOOLS} if "tool_calls" in fields else {})


ROWS = {
    "answer": asked("sky", "blue"),
    "reasoning": asked("moss", "green", reasoning_content="it grows"),
    "call": asked("sea", tool_calls=calls({"port": "Brill", "days": 2})),
}
"""One row of each kind."""
HARDER_ROWS = {
    "reasoning in the text": asked("rose", "<think>\nit blooms\n</think>\n\nred"),
    "typed arguments": asked(
        "bay", tool_calls=calls({"port": "a, b)\nc}", "code": "7", "marks": [1.5, True, {"a": "b"}]})
    ),
    "two calls": asked("cove", tool_calls=calls({"port": "Ash"}, {})),
    "reasoned call": asked("pier", reasoning_content="ask it", tool_calls=calls({"days": 1})),
    "answer with call": asked("reef", "wait", tool_calls=calls({"days": 3})),
    "second answer": {
        "messages": [turn("system", "be brief"), *ROWS["answer"]["messages"], *asked("coal", "black")["messages"]]
    },
    "after a result": {
        "messages": [
            *ROWS["call"]["messages"],
            turn("tool", "noon", name="tide", tool_call_id="call00000"),
            turn("assistant", "at noon"),
        ],
        "tools": TOOLS,
    },
}


def trl_templates():
    """Returns the files of the chat templates in TRL's installed package, without importing it."""
    spec = importlib.util.find_spec("trl")
    return sorted((Path(spec.origin).parent / "chat_templates").glob("*.jinja")) if spec else []


def tokenizer_for(template):
    """Returns a small byte-level BPE that has the template, and each of its markers as one token."""
    import tokenizers
    import transformers

    found = re.findall(r"<[^<>\s='\"{}!]{1,40}>|<\|\"\|>|\[/?[A-Z_]{4,}]", template)
    markers = sorted({*found, *(f"<|{role}|>" for role in ("system", "user", "assistant", "tool"))})
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([template, *[json.dumps(ROWS), " ".join(json.dumps(ROWS).split('"'))] * 50], trainer)
    backend.add_special_tokens(["<pad>", "<s>", "</s>", *(each for each in markers if "think" not in each)])
    backend.add_tokens([each for each in markers if "think" in each])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )
