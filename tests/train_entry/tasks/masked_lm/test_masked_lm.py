import math

import numpy as np
import pytest
import torch
import transformers

from tests.support.models.tiny import ARCHITECTURES
from tests.support.processes import on_ranks
from tests.support.training import encoded, fit, history, weights_of
from tests.train_entry.data.test_token_files import write_pair
from train_entry import InputError, Trainer, load_experiment
from train_entry.models.kernels import vocabulary
from train_entry.tasks.base import Draw
from train_entry.tasks.masked_lm.task import Masker


def stock_output(model, task, batch):
    def padded(flat, filler):
        return torch.nn.utils.rnn.pad_sequence(flat.split(batch.tokens.lengths.tolist()), True, filler)

    ids = batch.tokens.ids
    labels = padded(torch.full_like(ids, -100).index_put((batch.positions,), batch.labels), -100)
    return model(padded(ids, task.tokenizer.pad_token_id), padded(torch.ones_like(ids), 0), labels=labels), labels


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_loss_equals_the_stock_models_with_the_head_on_masked_positions_only(make, architecture):
    values = make("masked_lm", architecture)
    trainer = Trainer(load_experiment(values, {"train.epochs": 1, "data.max_length": 60}))
    metrics = trainer.fit().metrics
    task, data = trainer.task, encoded(trainer, "val")
    batch = task.batch(data, Draw(np.arange(len(data))))
    assert len(task.forward(trainer.model, batch).values) == len(batch.labels) < len(batch.tokens.ids) / 3
    stock = transformers.AutoModelForMaskedLM.from_pretrained(f"{values['output']}/model")
    output, labels = stock_output(stock, task, batch)
    assert metrics["loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    assert metrics["perplexity"] == pytest.approx(math.e ** output.loss.item(), rel=1e-4)
    assert metrics["accuracy"] == (output.logits.argmax(-1) == labels).sum().item() / len(batch.labels)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_training_loss_and_its_gradients_equal_the_stock_models(make, monkeypatch, architecture, frozen):
    monkeypatch.setattr(vocabulary, "_VOCABULARY_BLOCK", 24)
    keys = {"model.dropout": 0.0, "model.freeze.embeddings": frozen, "train.device": "cpu", "data.max_length": 60}
    with Trainer(load_experiment(make("masked_lm", architecture), keys)) as trainer:
        task, model = trainer.task, trainer.model
    batch = task.batch(encoded(trainer, "val"), Draw(np.arange(5)))
    output = task.forward(model, batch)
    results = []
    for total in (task.losses(output, batch)["loss"], stock_output(model, task, batch)[0].loss * len(batch.labels)):
        model.zero_grad(set_to_none=False)  # the projection adds to a gradient that exists
        (total / 7).backward()
        results.append({name: p.grad.to_dense().clone() for name, p in model.named_parameters() if p.requires_grad})
        results[-1]["loss"] = total
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


def test_masks_have_their_shares_and_depend_on_the_example_and_not_its_batch():
    masker, ids = Masker(0.15, 1, [0, 1], 1000), np.tile(np.arange(1000), 200)
    lengths, examples = np.full(200, 1000), np.arange(200)
    masked, positions = masker.mask(ids, lengths, examples, 5)
    assert len(positions) / len(ids) == pytest.approx(0.15, abs=0.003) and ids[positions].min() == 2
    assert [np.mean(masked[positions] == 1), np.mean(masked[positions] == ids[positions])] == pytest.approx(
        [0.8, 0.1], abs=0.01
    )
    assert (np.delete(masked, positions) == np.delete(ids, positions)).all() and 0 not in masked[positions]
    assert (masker.mask(ids[:1000], lengths[:1], examples[7:8], 5)[0] == masked[7000:8000]).all()
    assert (masked[:1000] != masked[1000:2000]).any() and (masker.mask(ids, lengths, examples, 6)[0] != masked).any()


def test_training_masks_change_each_epoch(make):
    trainer = Trainer(load_experiment(make("masked_lm")))
    trainer.close()
    first, second = (
        trainer.task.batch(encoded(trainer, "train"), Draw(np.arange(22), epoch)).positions for epoch in (0, 1)
    )
    assert first.tolist() != second.tolist()


def test_steps_and_ranks_with_no_masked_token(make):
    values = make("masked_lm") | {"train": {"epochs": 1, "batch_size": 2}}
    np.testing.assert_equal(*on_ranks(2, fit, values, {"data.mask_probability": 0.05}))
    losses = [row["loss"] for row in history(values["output"], "train")]
    assert 0 in losses and max(losses) > 1


@pytest.mark.parametrize("task", ["masked_lm", "classification", "tagging"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_max_tokens_is_a_ceiling_and_drops_nothing(make, task, precision):
    values = make(task) | {"train": {"epochs": 1, "max_tokens": 90, "precision": precision}}
    fit(values)
    rows = history(values["output"], "train")
    assert max(row["tokens"] for row in rows) <= 90 and sum(row["examples"] for row in rows) == 22


def test_the_export_fills_masks_and_starts_a_classifier(make, tiny, tmp_path):
    config = {"model_type": "roberta", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    values = make("masked_lm") | {"model": {"tokenizer": str(tiny()), "config": config | {"intermediate_size": 16}}}
    pretrained = fit(values, {"data.val": None})
    assert len(transformers.pipeline("fill-mask", f"{values['output']}/model")("the [MASK] runs")) == 5
    trainer = Trainer(
        load_experiment(make() | {"model": {}}, {"train.init_from": values["output"], "output": tmp_path / "b"})
    )
    encoder = {name: weights for name, weights in weights_of(trainer.model).items() if name.startswith("roberta.")}
    np.testing.assert_equal(encoder, {name: w for name, w in pretrained.items() if name.startswith("roberta.")})
    assert trainer.fit().step == 9


def test_token_files_train_with_a_held_out_share_and_without_their_empty_items(make, tmp_path, messages):
    write_pair(tmp_path / "t", sequences=[[], []] + [[2, *range(5, 5 + n), 3] for n in range(10, 40)])
    values = make("masked_lm") | {"data": {"train": str(tmp_path / "t"), "val_fraction": 0.25}}
    fit(values)
    assert sum(row["examples"] for row in history(values["output"], "train")) == 3 * (24 - 2)
    assert "have no tokens, and are left out" in messages.text


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ([2, 5000, 3], r"t\.bin holds the token id 5000, beyond the vocabulary"),
        ([2, -1, 3], r"t\.bin holds the token id -1"),
        ([5] * 129, r"t\.idx: sequence 2 has 129 tokens"),
    ],
)
def test_token_files_that_do_not_fit_the_model_are_refused_before_a_step(make, tmp_path, sequence, message):
    write_pair(tmp_path / "t", sequences=[[2, 5, 3], sequence])
    with pytest.raises(InputError, match=message):
        Trainer(load_experiment(make("masked_lm"), {"data.train": tmp_path / "t"}))
