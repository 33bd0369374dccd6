"""Each family's whole road, from a checkpoint as it is published to a merged model, held to the stock model."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from launcher.actions.checking.plan import check_plan
from launcher.actions.checking.previewing import check_local_inputs, describe_data
from tests.support.inference import printed
from tests.support.models.bases import with_transformers
from tests.support.models.chat_templates import ROWS, asked, turn
from tests.support.models.lora import downloaded, logits_of
from tests.support.models.published import PUBLISHED, published_model
from tests.support.models.stock_losses import gradients
from tests.support.training import encoded, history, last_checkpoint, stop_at
from train_entry import Draw, Trainer, load_experiment
from train_entry.tasks.chats.template import PINNED_TIME

CHATS = [
    ROWS["answer"],
    asked("is the moss on the north wall green", "it is green and it grows"),
    {"messages": [*asked("coal", "black")["messages"], *asked("snow", "white")["messages"]]},
    {"messages": [turn("system", "be brief"), *asked("rose", "red")["messages"]]},
]
IDS = [9, 17, 19, 31, 30, 8, 12]
MODES = {
    "full": {},
    "lora": {"lora": {"rank": 2}},
    "lora with tokens": {"lora": {"rank": 2}, "added_tokens": ["north wall"]},
}


def in_fp32(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def check_equals_stock(trainer, stock):
    """Holds the loss and the gradients of all the chats, packed, to the stock model's for each alone."""
    task, model = trainer.task, trainer.model.train()
    batch = task.batch(encoded(trainer, "train"), Draw(np.arange(len(CHATS)), 0))
    labels = batch.tokens.ids.where(torch.from_numpy(batch.is_target), -100)
    rows = zip(*(each.split(batch.tokens.lengths.tolist()) for each in (batch.tokens.ids, labels)), strict=True)
    expected = sum(stock(input_ids=ids[None], labels=own[None]).loss * (own >= 0).sum() for ids, own in rows)
    found = task.losses(task.forward(model, batch), batch)["loss"]
    assert task.adaptations.may_pack and found.item() == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = gradients(model, found), gradients(stock, expected)
    largest = max(float(each.abs().max()) for each in ours.values())
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=1e-4 * largest, rtol=0)
    assert not any(theirs[name].any() for name in theirs.keys() - ours.keys())


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if (name, mode) == ("gemma-3-1b", "lora") else pytest.mark.long)
        for name in PUBLISHED
        for mode in MODES
        if mode != "lora with tokens" or name in ("gemma-3-1b", "gemma-4-e2b", "qwen3.5-35b-a3b")
    ],
)
def test_a_published_model_trains_on_chats_resumes_generates_and_merges(tmp_path, name, mode, messages):
    (base, plain), run, data = published_model(tmp_path, name), tmp_path / "run", tmp_path / "chats.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in CHATS))
    values = {
        "name": "tiny",
        "task": "causal_lm",
        "output": str(run),
        "model": {"pretrained": str(base), "generation": {"max_new_tokens": 3}} | MODES[mode],
        "data": {"train": str(data), "val": str(data)},
        "train": {"max_steps": 2, "batch_size": 2},
        "optimizer": {"lr": 0.003},
    }
    check_local_inputs(experiment := load_experiment(values))
    assert check_plan(experiment, *describe_data(experiment), None).estimate
    Trainer(load_experiment(values, {"output": tmp_path / "unbroken"})).fit()
    stop_at(values, 1)
    (trainer := Trainer(experiment)).fit()
    assert last_checkpoint(run) == last_checkpoint(tmp_path / "unbroken")
    assert history(run, "val")[-1]["generation_rows"] == len(CHATS)
    warnings = [record.message for record in messages.records if record.levelname == "WARNING"]
    assert not [each for each in warnings if "also in the training data" not in each]

    if mode == "full":
        stock = with_transformers(run / "model")
    else:
        stock = in_fp32(plain)
        if "added_tokens" in values["model"] and len(trainer.task.tokenizer) > len(stock.get_input_embeddings().weight):
            stock.resize_token_embeddings(len(trainer.task.tokenizer))
        peft.PeftModel.from_pretrained(stock, run / "model", is_trainable=True)
    check_equals_stock(trainer, stock)

    merged = with_transformers(folder := downloaded(run, tmp_path / "merged", merge=True, dtype="fp32"))
    torch.testing.assert_close(logits_of(merged, IDS), logits_of(stock, IDS), atol=1e-3, rtol=1e-3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = tokenizer.chat_template.replace('strftime_now("%Y-%m-%d")', f'"{PINNED_TIME:%Y-%m-%d}"')
    prompt = tokenizer.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    written = merged.generate(prompt.input_ids, max_new_tokens=3, do_sample=False)[0, prompt.input_ids.shape[1] :]
    row = printed("predict", run, data)[0]
    assert ((row.get("reasoning") or "") + row["prediction"]).strip() == tokenizer.decode(written).strip()
