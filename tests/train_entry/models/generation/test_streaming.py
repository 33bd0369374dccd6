"""One prompt at a time, with the KV cache of the prompts before it."""

import pytest
import torch

from tests.support.models.language_models import language_model
from train_entry.models.generation.batching import KeptPrefix
from train_entry.models.generation.generate import Generator
from train_entry.models.generation.keys import Generation
from train_entry.models.generation.settings import generation_settings

KEYS = {"max_new_tokens": 5, "min_new_tokens": 5}


def talk(model, keys=KEYS):
    """Returns a function that streams an answer and checks it, and the number of tokens in each answer's first pass."""
    generator = Generator(model.eval(), None, generation_settings(model, Generation(**keys), [2]))
    kept, first_passes = KeptPrefix(), []

    def answer(prompt, stop_after=None):
        seen, passes = [], []

        def on_ids(ids):
            seen.append(list(ids))
            if len(ids) == stop_after:
                raise KeyboardInterrupt

        with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: passes.append(given[0].numel())):
            ids = generator.stream(prompt, 0, on_ids, kept).ids
        first_passes.extend(passes[:1])
        start = 1 if model.config.is_encoder_decoder else len(prompt)
        assert ids == model.generate(torch.tensor([prompt], device=model.device), **keys)[0, start:].tolist()
        assert seen == [[] if "num_beams" in keys else ids[:count] for count in range(1, 6)]
        return ids

    return answer, first_passes


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_prompt_computes_only_what_it_adds_to_the_last_sequence(architecture):
    answer, first_passes = talk(language_model(architecture))
    history = list(range(10, 20))
    history += [*answer(history), 30, 31, 32]
    answer(history)
    answer(history)
    with pytest.raises(KeyboardInterrupt):
        answer([*history[:4], 50, 51], stop_after=2)
    answer(history)
    answer([40, 41])
    assert first_passes == [10, 4, 1, len(history) - 4, 2]


def test_a_gpu_keeps_its_cache_too(gpu):
    answer, first_passes = talk(language_model("llama").to("cuda"))
    answer([10, 11, 12, *answer([10, 11, 12]), 30])
    assert first_passes == [3, 2]


@pytest.mark.parametrize(("architecture", "keys"), [("t5", {}), ("opt", {}), ("llama", {"num_beams": 2})])
def test_other_models_and_searches_keep_nothing(architecture, keys):
    model = language_model(architecture, decoder_start_token_id=0)
    answer, _ = talk(model, KEYS | keys)
    answer([10, 11, 12, *answer([10, 11, 12]), 30])
