"""The loss that balances a mixture of experts, against the stock model's on the whole batch."""

import json

import numpy as np
import pytest
import transformers

from tests.support.models.bases import with_transformers
from tests.support.models.language_models import byte_tokenizer, tiny_language_model
from tests.support.processes import on_ranks
from tests.support.training import first_gradients, history, last_checkpoint, train
from train_entry import InputError, Trainer, load_experiment

long = pytest.mark.long
# The prompts begin alike, so a packed model computes those tokens once.
PAIRS = [("the red cat", " runs in paris"), ("the red dog", " sleeps"), ("the red", " bird sings very good not bad")]
ASKS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FURTHER_KEYS = {
    "mixtral": {},
    "qwen3_moe": {},
    "olmoe": EXPERTS | {"head_dim": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "mlp_only_layers": [0]},
}


def experiment(folder, architecture="mixtral", **config):
    base = tiny_language_model(folder / "base", architecture, byte_tokenizer(chat_template=None), **ASKS | config)
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in PAIRS))
    return {
        "name": "tiny",
        "task": "causal_lm",
        "output": str(folder / "run"),
        "model": {"pretrained": str(base)},
        "data": {"train": str(folder / "train.jsonl")},
        "train": {"max_steps": 3, "batch_size": len(PAIRS), "clip_norm": 1e9},
        "optimizer": {"type": "sgd", "lr": 0.1},
    }


def stock_output(base):
    """Returns the stock model, and its output on all the rows as one padded batch."""
    model, tokenizer = with_transformers(base), transformers.AutoTokenizer.from_pretrained(base)
    batch = tokenizer([f"{prompt}{answer}</s>" for prompt, answer in PAIRS], padding=True, return_tensors="pt")
    labels = batch.input_ids.where(batch.attention_mask.bool(), -100)
    for row, (prompt, _) in zip(labels, PAIRS, strict=True):
        row[: len(tokenizer(prompt).input_ids)] = -100
    return model, model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels)


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("mixtral", {"train.micro_batches": 2}),
        ("granitemoe", {"train.micro_batches": 2}),
        pytest.param("mixtral", {"train.gradient_checkpointing": "all"}, marks=long),
        *(pytest.param(name, {"train.micro_batches": n}, marks=long) for name in FURTHER_KEYS for n in (1, 3)),
    ],
)
def test_the_loss_and_the_gradient_are_the_stock_models_on_the_whole_batch(tmp_path, architecture, keys):
    values = experiment(tmp_path, architecture, **FURTHER_KEYS[architecture])
    (gradients,) = first_gradients(values, [keys | {"data.val": values["data"]["train"], "optimizer.lr": 1e-12}])
    model, output = stock_output(tmp_path / "base")
    output.loss.backward()

    step, validation = history(tmp_path / "run")
    assert step["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert step["balancing_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert validation["loss"] == pytest.approx((output.loss - 0.5 * output.aux_loss).item(), rel=1e-5)
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-5, rtol=1e-4, err_msg=name)


@long
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize(("processes", "shard"), [(2, "none"), (2, "all"), (4, "all")])  # one of four has no example
def test_the_losses_do_not_depend_on_the_process_count(tmp_path, processes, shard, lora):
    values = experiment(tmp_path)
    train(values, {"model.lora": lora})
    on_ranks(processes, train, values, {"output": tmp_path / "many", "train.shard": shard, "model.lora": lora})
    assert history(tmp_path / "run")[0]["loss"] == pytest.approx(stock_output(tmp_path / "base")[1].loss.item())
    for row, expected in zip(history(tmp_path / "many"), history(tmp_path / "run"), strict=True):
        for name in ("loss", "balancing_loss", "gradient_norm"):
            assert row[name] == pytest.approx(expected[name], rel=1e-5)


@long
def test_an_exact_run_with_noisy_routers_has_the_same_bits_on_one_process_and_on_two(tmp_path):
    values = experiment(tmp_path, router_jitter_noise=0.3, attention_dropout=0.3)
    values["train"] |= {"exact": True, "micro_batches": 3}
    train(values)
    on_ranks(2, train, values, {"output": tmp_path / "two"})
    assert last_checkpoint(tmp_path / "two") == last_checkpoint(tmp_path / "run")


def test_a_config_that_does_not_ask_for_it_trains_on_the_cross_entropy_alone(tmp_path):
    train(experiment(tmp_path), {"model.config.output_router_logits": False, "train.max_steps": 1})
    _, output = stock_output(tmp_path / "base")
    (step,) = history(tmp_path / "run")
    assert step["loss"] == pytest.approx((output.loss - 0.5 * output.aux_loss).item(), rel=1e-5)
    assert "balancing_loss" not in step


def test_such_a_model_generates_what_the_stock_model_does(tmp_path):
    values = experiment(tmp_path)
    with Trainer(load_experiment(values, {"model.generation.max_new_tokens": 4})) as trainer:
        predictions = trainer.predict("train")
    stock, tokenizer = (
        with_transformers(tmp_path / "base"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "base"),
    )
    for (prompt, _), found in zip(PAIRS, predictions, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected = stock.generate(ids, max_new_tokens=4, do_sample=False, output_router_logits=False)[0, ids.shape[1] :]
        assert found["prediction"] == tokenizer.decode(expected, skip_special_tokens=True).strip()


def test_a_balancing_loss_of_another_kind_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"model\.config\.output_router_logits: false"):
        train(experiment(tmp_path, "doge", is_moe=True, num_experts=4, num_experts_per_tok=2))
