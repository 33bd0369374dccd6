"""On a GPU, transformers by default replaces a loaded model's layers with code that it fetches from the hub.

It does so at every change between training and evaluation, and raises an error if the hub is out of reach.
"""

import pytest
import transformers

from tests.support.training import fit


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", ["distillation", "probe"])
def test_no_model_that_podtrain_loads_takes_kernels_from_the_hub(make, monkeypatch, task, device):
    values = make(task)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    choices, set_use_kernels = [], transformers.PreTrainedModel.set_use_kernels

    def recording(model, use_kernels, *arguments, **options):
        choices.append(use_kernels)
        return set_use_kernels(model, use_kernels, *arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", recording)
    fit(values, {"train.device": device, "train.epochs": 1})
    assert choices and not any(choices)
