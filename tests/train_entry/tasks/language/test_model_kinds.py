"""What the language-model tasks do with models of another build."""

import pytest

from train_entry import Trainer
from train_entry.errors import InputError


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert"},
        {"model_type": "xlnet"},
        {"model_type": "gemma3_text", "use_bidirectional_attention": True},
    ],
)
def test_a_model_that_would_see_the_next_token_is_refused(make, config):
    values = make("causal_lm")
    values["model"] = {"config": config, "tokenizer": values["model"]["pretrained"]}
    with pytest.raises(InputError, match=f"this {config['model_type']} model attends to later tokens"):
        Trainer(values)


def test_an_encoder_that_is_made_a_decoder_trains(make):
    values = make("causal_lm")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = {"model_type": "bert", "is_decoder": True} | sizes
    values["model"] = {"config": config, "tokenizer": values["model"]["pretrained"]}
    trainer = Trainer(values | {"validation": {"examples": 0}})
    before = trainer.evaluate("train")["loss"]
    trainer.fit()
    assert trainer.evaluate("train")["loss"] < before


@pytest.mark.parametrize(
    ("freeze", "frozen"), [("encoder", ("encoder.", "shared.")), ({"layers": [1]}, ("encoder.block.1.",))]
)
def test_freezing_in_seq2seq_leaves_the_decoder_to_train(make, freeze, frozen):
    values = make("seq2seq")
    values["model"]["freeze"] = freeze
    with Trainer(values) as trainer:
        for name, weight in trainer.model.named_parameters():
            assert weight.requires_grad != name.startswith(frozen), name
