"""Generates with transformers: by `generate` with its usual or its static cache, or by continuous batching."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

_PAGE = 16


def main(given: Path, output: Path, kind: str, batch_size: int) -> None:
    work = json.loads(given.read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"], padding_side="left")
    print("start", flush=True)
    if kind == "continuous":
        found = _continuously(model, work["prompts"], work["keys"]["max_new_tokens"], batch_size)
    else:
        keys = work["keys"] | ({"cache_implementation": "static"} if kind == "static" else {})
        found = _in_batches(model, tokenizer, work["prompts"], keys, batch_size)
    print("done", flush=True)
    output.write_text(json.dumps(found))


def _in_batches(
    model: Any, tokenizer: Any, prompts: list[list[int]], keys: dict[str, Any], batch_size: int
) -> list[list[int]]:
    order, found = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        inputs = tokenizer.pad({"input_ids": [prompts[index] for index in batch]}, return_tensors="pt").to(model.device)
        found.update(zip(batch, model.generate(**inputs, **keys)[:, inputs.input_ids.shape[1] :].tolist(), strict=True))
    return [found[index] for index in range(len(prompts))]


def _continuously(model: Any, prompts: list[list[int]], new_tokens: int, batch_size: int) -> list[list[int]]:
    pages = sum((len(prompt) + new_tokens) // _PAGE + 2 for prompt in prompts)
    batching = transformers.ContinuousBatchingConfig(
        page_size=_PAGE, num_blocks=pages, max_batch_tokens=256, max_requests_per_batch=batch_size
    )
    search = transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1, do_sample=False)
    found = {tuple(each.prompt_ids): each for each in model.generate_batch(prompts, search, batching).values()}
    return [found[tuple(prompt)].generated_tokens for prompt in prompts]


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
