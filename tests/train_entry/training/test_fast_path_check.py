"""A run's check of its own fast path, against faults that are planted in it."""

import contextlib
import gc
import logging
import os
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from tests.promises.test_sharding import without_dropout
from tests.support.gpu import simulated_gpu
from tests.support.inference import exporting_here, printed
from tests.support.models.architectures import SIZES, save_model
from tests.support.models.language_models import tiny_language_model
from tests.support.models.tiny import tiny_tokenizer
from tests.support.processes import on_ranks
from tests.support.training import folder_of, history, stop_at, train
from train_entry import Trainer, load_experiment
from train_entry.distributed import strategy
from train_entry.distributed.determinism import rounding_step
from train_entry.models.generation.cache import KVCache
from train_entry.models.kernels import linear, modules
from train_entry.models.language import attention, cross_entropy
from train_entry.models.packed_bert import encoder
from train_entry.training.starting import fast_path_check

long = pytest.mark.long
SHORT = {"train.epochs": 1}


def wrapped(owner, name, wrapper):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def as_one_sequence(lengths):
    return np.array([lengths.sum()])


def encoder_leaks():
    return wrapped(encoder, "PackedAttention", lambda cls, lengths, *rest: cls(as_one_sequence(lengths), *rest))


def decoder_sees_ahead():
    def attend(original, self, query, key, value, options):
        return original(self, query, key.flip(0), value.flip(0), options)

    return wrapped(attention.SequenceAttention, "attend", attend)


def cache_mixes_tokens():
    return wrapped(
        KVCache, "write", lambda original, cache, layer, slots, *new: original(cache, layer, slots.flip(0), *new)
    )


def doubled_gradient(function, index):
    """The loss stays right."""

    def backward(original, *arguments):
        return tuple(2 * each if number == index else each for number, each in enumerate(original(*arguments)))

    return wrapped(function, "backward", backward)


def wrong_norm():
    return wrapped(modules, "rms_norm", lambda original, *arguments: original(*arguments).roll(1, -1))


def kernel_refuses():
    return mock.patch.object(attention.SequenceAttention, "attend", side_effect=RuntimeError("no kernel image"))


FAULTS = {
    "encoder_leaks": encoder_leaks,
    "decoder_sees_ahead": decoder_sees_ahead,
    "cache_mixes_tokens": cache_mixes_tokens,
    "wrong_loss_gradient": lambda: doubled_gradient(cross_entropy._LabelLogprobs, 0),
    "wrong_adapter_gradient": lambda: doubled_gradient(linear._Linear, 3),  # of A, which is 0 while B is
    "kernel_refuses": kernel_refuses,
    None: contextlib.nullcontext,
}


def stop_with(fault, values, step, overrides):
    with FAULTS[fault]():
        stop_at(values, step, overrides)


def progress_of(output):
    return folder_of(output).checkpoints.newest_whole().state["progress"]


def losses(output):
    return [row["loss"] for row in history(output)]


def warnings_in(messages):
    return [record.getMessage() for record in messages.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("task", "fault", "said"),
    [
        ("classification", "encoder_leaks", "differs by"),
        ("causal_lm_with_lora", "wrong_adapter_gradient", "lora_A.default.weight differs by"),
        pytest.param("tagging", "encoder_leaks", "differs by", marks=long),
        pytest.param("masked_lm", "wrong_loss_gradient", "the gradient of", marks=long),
        pytest.param("causal_lm", "decoder_sees_ahead", "differs by", marks=long),
        pytest.param("causal_lm", "wrong_loss_gradient", "the gradient of", marks=long),
        pytest.param("causal_lm", "cache_mixes_tokens", "the loss differs by", marks=long),
        pytest.param("seq2seq", "cache_mixes_tokens", "the loss differs by", marks=long),
        pytest.param("seq2seq", "kernel_refuses", "failed with no kernel image", marks=long),
    ],
)
def test_a_broken_fast_path_is_caught_and_the_run_stays_on_the_stock_path(make, tmp_path, messages, task, fault, said):
    values = without_dropout(make(task))
    values["optimizer"]["lr"] = 0.001
    train(values, SHORT)
    assert progress_of(values["output"])["fast_path"]
    assert not any("fast path" in each for each in warnings_in(messages))

    broken = SHORT | {"output": str(tmp_path / "broken")}
    with FAULTS[fault]():
        stop_at(values, 1, broken)
        train(values, broken)
        with exporting_here():
            scores = [printed("evaluate", broken["output"], step=step)[0]["loss"] for step in (None, 3)]
    assert scores == pytest.approx([losses(values["output"])[-1]] * 2, rel=1e-4)
    (warning,) = [each for each in warnings_in(messages) if "fast path" in each]
    assert said in warning
    assert not progress_of(broken["output"])["fast_path"]
    assert losses(broken["output"]) == pytest.approx(losses(values["output"]), rel=1e-4)


@pytest.mark.parametrize(
    ("task", "fault"),
    [
        ("causal_lm", "decoder_sees_ahead"),
        pytest.param("classification", "encoder_leaks", marks=long),
        pytest.param("causal_lm_with_lora", "wrong_adapter_gradient", marks=long),
        pytest.param("seq2seq", "wrong_loss_gradient", marks=long),
        pytest.param("causal_lm", "cache_mixes_tokens", marks=long),
    ],
)
def test_a_fault_is_told_from_the_rounding_of_bf16_on_a_gpu(make, tmp_path, task, fault):
    values = make(task)
    with simulated_gpu(count=1):
        for name in (None, fault):
            stop_with(name, values, 1, {"output": str(tmp_path / str(name))})
            progress = progress_of(tmp_path / str(name))
            assert progress["fast_path"] == (name is None)
            assert "GPU" in progress["fast_path_checked_on"][0]


def rounds_otherwise():
    """A GPU's two paths take different kernels. On CPU they mostly round alike."""

    def attend(original, *arguments):
        output = original(*arguments)
        return output * (1 + 2**-8 * torch.randn(output.shape)).to(output.dtype)

    return wrapped(attention.SequenceAttention, "attend", attend)


@pytest.mark.parametrize(
    "keys", [{"model.lora.rank": 2, "model.added_tokens": ["<new>"]}, pytest.param({}, marks=long)]
)
def test_a_model_that_magnifies_rounding_keeps_the_fast_path_with_a_warning(make, tmp_path, messages, keys):
    pretrained = tiny_language_model(tmp_path / "sensitive", initializer_range=1.0, num_hidden_layers=6)
    values = make("causal_lm")
    with rounds_otherwise():
        stop_at(values, 1, keys | {"model.pretrained": str(pretrained), "train.precision": "bf16"})
    (warning,) = [each for each in warnings_in(messages) if "fast path" in each]
    assert "Rounding alone changes this model's gradient" in warning
    assert progress_of(values["output"])["fast_path"]


@pytest.mark.gpu_coverage
def test_tf32_counts_as_16_bits_on_a_gpu_alone():
    model, devices = torch.nn.Linear(1, 1), [torch.device("cpu"), torch.device("cuda")]
    assert [rounding_step(model, each) for each in devices] == [2**-23, 2**-23]
    with torch.backends.flags(fp32_precision="tf32"):
        assert [rounding_step(model, each) for each in devices] == [2**-23, 2**-10]


def stop_with_fault_on_last_rank(fault, *arguments):
    stop_with(fault if os.environ["RANK"] == "1" else None, *arguments)


@long
@pytest.mark.parametrize("shard", ["none", "all"])
@pytest.mark.parametrize("fault", ["decoder_sees_ahead", "kernel_refuses"])
def test_a_fault_on_one_rank_sends_all_to_the_stock_path(make, tmp_path, shard, fault):
    values = without_dropout(make("causal_lm"))
    values["optimizer"]["lr"] = 0.001
    stop_at(values, 2)
    broken = {"output": str(tmp_path / "broken"), "train.shard": shard}
    on_ranks(2, stop_with_fault_on_last_rank, fault, values, 2, broken)
    assert not progress_of(broken["output"])["fast_path"]
    assert losses(broken["output"]) == pytest.approx(losses(values["output"]), rel=1e-4)


def test_a_resumed_run_is_checked_again_only_on_another_platform(make):
    values = make()
    stop_at(values, 1)
    stop_with("encoder_leaks", values, 2, {})
    assert progress_of(values["output"])["fast_path"]
    with mock.patch.object(fast_path_check, "describe_platform", return_value="another processor"):
        stop_with("encoder_leaks", values, 3, {})
    assert not progress_of(values["output"])["fast_path"]


def test_the_check_leaves_big_bird_its_sparse_attention(make, tmp_path):
    values, tokenizer = make("classification"), tiny_tokenizer("bert")
    sizes = SIZES | {"vocab_size": len(tokenizer), "intermediate_size": 32, "block_size": 8, "num_random_blocks": 1}
    transformers.BigBirdModel(transformers.BigBirdConfig(**sizes)).save_pretrained(tmp_path / "sparse")
    tokenizer.save_pretrained(tmp_path / "sparse")
    (tmp_path / "long.csv").write_text(f"text,label\n{'cat ' * 70},cat\n{'dog ' * 70},dog\n")
    values |= {"model": {"pretrained": str(tmp_path / "sparse")}, "data": {"train": str(tmp_path / "long.csv")}}
    trainer = Trainer(load_experiment(values | {"schedule": {}}, SHORT))
    trainer.fit()
    assert trainer.model.bert.attention_type == "block_sparse"


def test_the_check_changes_no_bit_of_a_run(make, tmp_path):
    values = make("causal_lm_with_lora")
    train(values, SHORT)
    with mock.patch.object(fast_path_check._Trial, "find_fault", return_value=None):
        train(values, SHORT | {"output": str(tmp_path / "unchecked")})
    assert history(tmp_path / "unchecked") == history(values["output"])


@pytest.mark.parametrize("architecture", ["t5", pytest.param("llama", marks=long)])
def test_the_kernels_of_a_classifier_that_runs_padded_are_checked(make, tmp_path, architecture):
    values = make("classification")
    values["model"] = {"pretrained": str(tiny_language_model(tmp_path / "padded", architecture)), "dropout": 0}
    stop_at(values, 2)
    assert progress_of(values["output"])["fast_path"]
    with wrong_norm():
        stop_at(values, 2, {"output": str(tmp_path / "broken")})
    assert not progress_of(tmp_path / "broken")["fast_path"]
    assert losses(tmp_path / "broken") == pytest.approx(losses(values["output"]), rel=1e-4)


@pytest.mark.parametrize(
    ("task", "architecture", "fault", "said"),
    [
        ("probe", "bert", encoder_leaks, "the frozen encoder's states differ"),
        ("distillation", "llama", wrong_norm, "the teacher's logits differ"),
        pytest.param("probe", "llama", wrong_norm, "the frozen encoder's states differ", marks=long),
        pytest.param("distillation", "bert", encoder_leaks, "the teacher's logits differ", marks=long),
    ],
)
def test_a_frozen_model_is_checked_too(make, tmp_path, messages, task, architecture, fault, said):
    values = without_dropout(make(task))
    if task == "probe":
        values["model"]["language_model"] = str(save_model(tmp_path / "frozen", architecture))
    else:
        labels = dict(enumerate(["dog", "cat", "bird"]))
        teacher = save_model(tmp_path / "frozen", architecture, "ForSequenceClassification", id2label=labels)
        values["distill"]["teacher"] = str(teacher)
    train(values, SHORT | {"data.cache": str(tmp_path / "cache")})
    assert not any("fast path" in each for each in warnings_in(messages))
    broken = SHORT | {"output": str(tmp_path / "broken"), "data.cache": str(tmp_path / "other-cache")}
    with fault():
        train(values, broken)
    assert any(said in each for each in warnings_in(messages))
    assert losses(broken["output"]) == pytest.approx(losses(values["output"]), rel=1e-3)


@pytest.mark.parametrize("exact", [False, True])
def test_the_checks_gradients_are_freed_before_the_run_allocates_its_own(make, exact):
    storages, alive = [], []

    def allocate(cls, *arguments):
        alive.append(sum(each() is not None for each in storages))
        buffer = cls(*arguments)
        storages.append(weakref.ref(buffer.scalars.untyped_storage()))
        return buffer

    gc.disable()  # a worker collects rarely
    try:
        with wrapped(strategy, "GradientBuffer", allocate):
            stop_at(make(), 1, {"train.exact": exact})
    finally:
        gc.enable()
    assert alive == [0, 0]
