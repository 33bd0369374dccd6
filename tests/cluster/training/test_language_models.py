"""A chat model, from `submit` to a merged model that transformers' pipeline loads."""

import json
import shutil

import pytest
import transformers

from tests.support.models.language_models import tiny_language_model

pytestmark = pytest.mark.cluster

ANSWERS = {"cat": "the cat sleeps", "dog": "a dog runs in paris", "bird": "sings"}


def test_a_chat_model_trains_in_two_pods_and_is_merged_without_its_local_base(bench):
    base, file = tiny_language_model(bench.folder / "base", hidden_size=32), bench.folder / "chats.jsonl"
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in 2 * chats))
    values = {
        "task": "causal_lm",
        "model": {"pretrained": base, "lora": {"rank": 8}, "generation": {"max_new_tokens": 12}},
        "data": {"train": file, "val": file},
        "train": {"max_steps": 120, "batch_size": 6},
        "optimizer": {"lr": 0.01},
        "validation": {"every_steps": 120},
    }
    job = bench.job("chat", values, kind="job", nodes=2)
    job.submit("--wait").finish(0)
    shutil.rmtree(base)
    assert {row["processes"] for row in job.run.history() if row["split"] == "train"} == {2}
    assert [row["exact_match"] for row in job.run.history() if row["split"] == "val"] == [1]
    assert "adapter_model.safetensors" in (job.output / "model").names()

    bench.podtrain("download", job.output, bench.folder / "merged", "--merge").finish(0)
    assert not (bench.folder / "merged/adapter_config.json").exists()
    pipeline = transformers.pipeline("text-generation", str(bench.folder / "merged"), device="cpu")
    assert [pipeline(chat[:1], do_sample=False)[0]["generated_text"] for chat in chats] == chats
