"""A model that is built on deferred tensors has the weights of an ordinary build, and takes no memory for them."""

import pytest
import torch
import transformers

from tests.support.models.architectures import ARCHITECTURES, save_model
from tests.support.models.language_models import DECODERS, ENCODER_DECODERS, language_model
from train_entry.distributed.deferred import Deferred, deferring_weights, flat_range, values_of


def assert_builds_alike(build):
    torch.manual_seed(1)
    expected, next_number = build().state_dict(), torch.rand(1)
    torch.manual_seed(1)
    with deferring_weights():
        found = build().state_dict()
    assert torch.rand(1) == next_number and found.keys() == expected.keys()
    for name, tensor in found.items():
        assert torch.equal(values_of(tensor), expected[name]), name
        assert torch.equal(flat_range(tensor, 1, 7), expected[name].flatten()[1:7]), name
    return found


@pytest.mark.parametrize("architecture", [*DECODERS, *ENCODER_DECODERS, "mixtral", "opt"])
def test_a_model_from_a_config_gets_the_same_first_weights(architecture):
    weights = assert_builds_alike(lambda: language_model(architecture))
    matrices = [each for each in weights.values() if each.ndim > 1]
    assert sum(isinstance(each, Deferred) for each in matrices) >= len(matrices) - 1  # BART's bias is a row


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=() if name == "bert" else pytest.mark.long) for name in ARCHITECTURES]
)
def test_a_pretrained_model_in_16_bits_is_not_converted_whole_and_gets_the_same_new_head(tmp_path, architecture):
    folder = save_model(tmp_path, architecture, dtype="bfloat16")
    weights = assert_builds_alike(
        lambda: transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    )
    assert isinstance(max(weights.values(), key=torch.numel), Deferred)
