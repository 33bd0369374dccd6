"""Times `podtrain chat` beside transformers' `generate` with a `TextStreamer`, through pipes.

Each answers three messages with 64 greedy tokens. The second message has about 1,000 tokens, and the others are short.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
MESSAGES = ["Tell me a story about a lighthouse.", "Sum this up. " + "The keeper lit the lamp at dusk. " * 120, "Why?"]
EXPERIMENT = f"""
name: chat
task: causal_lm
model: {{generation: {{max_new_tokens: {TOKENS}, min_new_tokens: {TOKENS}}}}}
data: {{train: unused.jsonl}}
"""
PEER = f"""
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
messages, keys = [], dict(do_sample=False, max_new_tokens={TOKENS}, min_new_tokens={TOKENS})
for line in sys.stdin:
    messages.append(dict(role="user", content=line.rstrip("\\n")))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, **keys, streamer=transformers.TextStreamer(tokenizer, skip_prompt=True))
    messages.append(dict(role="assistant", content=tokenizer.decode(ids[0, -{TOKENS}:])))
    print("[The answer is cut]", flush=True)
"""


def timed(command: list[str]) -> list[float]:
    """Returns the seconds from the start to the first text, the tokens a second, and the last turn's wait."""
    asked, waits, rates = time.perf_counter(), [], []
    # Both mark the end of an answer, and podtrain does so on stderr.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as chat:
        assert chat.stdin and chat.stdout
        for message in MESSAGES:
            os.write(chat.stdin.fileno(), f"{message}\n".encode())
            text = os.read(chat.stdout.fileno(), 1 << 16)
            first = time.perf_counter()
            while not (b"[The answer is cut" in text and text.endswith(b"]\n")):
                more = os.read(chat.stdout.fileno(), 1 << 16)
                assert more, text.decode()
                text += more
            waits.append(first - asked)
            asked = time.perf_counter()
            rates.append((TOKENS - 1) / (asked - first))
    return [waits[0], rates[0], rates[-1], waits[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    # Anything else that a command printed would be taken for its first token.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_VERBOSITY="error")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "chat.yaml")).write_text(EXPERIMENT)
        commands = {
            "podtrain chat": [sys.executable, "-m", "launcher", "chat", str(file), "--model", MODEL],
            "TextStreamer": [sys.executable, "-c", PEER, MODEL],
        }
        times = [{name: timed(command) for name, command in commands.items()} for _ in range(rounds)]
    print("| Command | Start to first token, s | Tokens/s | Tokens/s in the last turn | Its first token, s |")
    print("|---|---|---|---|---|")
    for name in commands:
        medians = map(statistics.median, zip(*(each[name] for each in times), strict=True))
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in medians)} |")


if __name__ == "__main__":
    main()
