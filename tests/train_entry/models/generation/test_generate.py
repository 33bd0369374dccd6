import copy
import functools
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
import transformers

from tests.support.models.language_models import DECODERS, ENCODER_DECODERS, byte_tokenizer, language_model, long_rope
from train_entry import InputError, load_experiment
from train_entry.models.generation.generate import Generator
from train_entry.models.generation.keys import Generation
from train_entry.models.generation.sampling import Sampler
from train_entry.models.generation.settings import as_list, generation_settings
from train_entry.models.language.decoder import PACKED_DECODERS, PACKED_MULTIMODAL
from train_entry.models.language.encoder_decoder import PACKED_ENCODER_DECODERS
from train_entry.models.text.tokens import Tokens
from train_entry.tasks.chats.responses import ResponseParser

VOCABULARY = 24
END = 2
# The padding and the end token are among the prompts' own tokens, as in a chat.
PROMPTS = [[5, 9, 2, 7, 11, 0, 13, 6, 8, 21, 3], [7], [12, 0, 14], [9, 2, 5, 17, 20, 6, 0], [8, 19, 2], [6, 2]]
SEARCHES = {
    "greedy": {"max_new_tokens": 8},
    "beams": {"max_new_tokens": 8, "num_beams": 3, "length_penalty": 2.0, "repetition_penalty": 1.5},
    "whole lengths": {"max_length": 13, "min_length": 9},
    "repetition": {"max_new_tokens": 8, "min_new_tokens": 3, "repetition_penalty": 9.0},
    "unigrams": {"max_new_tokens": 12, "no_repeat_ngram_size": 1},
    "bigrams": {"max_new_tokens": 8, "no_repeat_ngram_size": 2, "num_beams": 2},
    "prompt": {"max_new_tokens": 6, "encoder_repetition_penalty": 3.0, "num_beams": 2},
    "bias": {"max_new_tokens": 6, "sequence_bias": [[[0, 7, 9], 50.0]], "forced_bos_token_id": 4},
    "forced": {"max_new_tokens": 6, "forced_bos_token_id": 4, "begin_suppress_tokens": list(range(5, 20))},
    "forced end": {"max_new_tokens": 3, "min_new_tokens": 2, "forced_eos_token_id": 4},
    "suppressed": {"max_new_tokens": 6, "suppress_tokens": [3, 9, 17], "begin_suppress_tokens": list(range(10, 24))},
}
OTHER_DECODERS = {
    "bloom": {"n_layer": 2, "n_head": 2},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5": {},
    "phi3": long_rope(10),
}
PACKED = {*PACKED_DECODERS, *PACKED_MULTIMODAL, *PACKED_ENCODER_DECODERS}
IN_LONG_TESTS = sorted(PACKED - {*DECODERS, *ENCODER_DECODERS, *OTHER_DECODERS})


class Numbers:
    """A tokenizer's stand-in whose text shows every id."""

    bos_token_id = eos_token_id = pad_token_id = unk_token_id = None

    def decode(self, ids, **options):
        return " ".join(map(str, ids))

    def convert_ids_to_tokens(self, ids):
        return list(map(str, ids))


Text = namedtuple("Text", ["text", "finish_reason"])


@functools.cache
def model_of(architecture):
    return language_model(architecture, VOCABULARY, **OTHER_DECODERS.get(architecture, {})).eval()


def generate(model, keys, prompts=PROMPTS, seeds=None, tokenizer=None, **options):
    settings = generation_settings(model, Generation(**keys), [END])
    tokens = Tokens(torch.tensor([each for ids in prompts for each in ids]), np.array(list(map(len, prompts))))
    tokenizer = tokenizer or Numbers()
    parser = ResponseParser(tokenizer, settings["eos_token_id"], stop_strings=as_list(settings.get("stop_strings")))
    found = Generator(model, tokenizer, settings, **options).generate(tokens, seeds or range(len(prompts)))
    return [Text(parser.parse(each.ids).answer, each.finish_reason) for each in found]


def stock(model, keys, prompt):
    """Returns the text and the finish reason that plain `generate` gives for one prompt."""
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **{"forced_eos_token_id": None} | keys)
    new = output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return (Numbers().decode(new[:-1]), "stop") if new[-1] == END else (Numbers().decode(new), "length")


def cases():
    for architecture in [*DECODERS, *ENCODER_DECODERS, *OTHER_DECODERS]:
        for search in SEARCHES:
            is_quick = search == "greedy" or architecture in ("llama", "t5")
            is_quick |= search == "beams" and architecture not in OTHER_DECODERS
            yield pytest.param(architecture, search, marks=[] if is_quick else [pytest.mark.long])
    for architecture in IN_LONG_TESTS:
        for search in ("greedy", "beams"):
            yield pytest.param(architecture, search, marks=pytest.mark.long)


@pytest.mark.parametrize(("architecture", "search"), list(cases()))
def test_a_batch_of_mixed_lengths_gives_what_each_prompt_gives_alone(architecture, search):
    model, keys = model_of(architecture), SEARCHES[search]
    found = [(each.text, each.finish_reason) for each in generate(model, keys)]
    assert found == [stock(model, keys, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize(("architecture", "batches"), [("llama", 1), ("qwen3_5", 1), ("phi3", 3)])
def test_prompts_of_mixed_lengths_share_their_forward_passes(architecture, batches):
    """With LongRoPE, one prompt is beyond the original length, one grows past it, and four stay within it."""
    steps = []
    generate(model_of(architecture), {"min_new_tokens": 5, "max_new_tokens": 5}, on_token=lambda: steps.append(1))
    assert len(steps) == 5 * batches


@pytest.mark.parametrize("beams", [1, 2])
def test_a_prompt_near_the_last_position_gets_the_room_that_is_left_and_takes_none_from_others(beams):
    model = language_model("gpt2", VOCABULARY, n_positions=11).eval()
    keys = {"num_beams": beams, "suppress_tokens": [END]}
    found = generate(model, keys | {"max_new_tokens": 6})
    assert [len(each.text.split()) for each in found] == [0, 6, 6, 4, 6, 6]
    assert {each.finish_reason for each in found} == {"length"}
    assert found[3].text == stock(model, keys | {"max_new_tokens": 4}, PROMPTS[3])[0]


def test_the_default_limit_is_256_tokens_or_the_decoders_positions():
    keys = {"suppress_tokens": [END]}
    assert len(generate(model_of("t5"), keys, [[5]])[0].text.split()) == 256
    short = language_model("bart", VOCABULARY, max_position_embeddings=12).eval()
    assert len(generate(short, keys, [[5]])[0].text.split()) == 11


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "t5", "bart"])
def test_a_rows_sample_depends_on_its_seed_and_not_on_its_batch_or_torchs_generator(architecture):
    model, keys = model_of(architecture), {"do_sample": True, "temperature": 3.0, "max_new_tokens": 6}
    together = generate(model, keys)
    torch.manual_seed(99)
    assert together == [generate(model, keys, [prompt], [seed])[0] for seed, prompt in enumerate(PROMPTS)]
    assert together == generate(model, keys, PROMPTS[::-1], range(len(PROMPTS))[::-1])[::-1]
    assert together != generate(model, keys, seeds=range(10, 16))


@pytest.mark.parametrize("keys", [{"temperature": 0.7, "top_k": 0}, {"top_k": 5}, {"temperature": 2.0, "top_p": 0.5}])
def test_samples_follow_the_distribution_that_transformers_samples_from(keys):
    model, keys, count = model_of("llama"), keys | {"do_sample": True, "max_new_tokens": 1}, 3000
    scores = model.generate(torch.tensor([[7, 9]]), output_scores=True, return_dict_in_generate=True, **keys).scores
    expected = scores[0][0].softmax(0).numpy()
    drawn = Counter(int(each.text or END) for each in generate(model, keys, [[7, 9]] * count))
    shares = np.array([drawn[token] for token in range(VOCABULARY)]) / count
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


def test_top_k_keeps_the_tokens_that_tie_with_its_last_as_in_transformers():
    scores = torch.zeros(400, 501).index_fill_(1, torch.tensor([3, 250, 251, 500]), 1.0)
    drawn = Sampler({"top_k": 2, "top_p": 0.999}).draw(scores, range(400), np.zeros(400, int))
    assert set(drawn.tolist()) == {3, 250, 251, 500}


def test_each_token_of_a_sample_has_a_draw_of_its_own():
    keys = {"do_sample": True, "temperature": 1e6, "max_new_tokens": 60, "suppress_tokens": [END]}
    assert len(set(generate(model_of("llama"), keys, [[7]])[0].text.split())) > VOCABULARY / 2


def test_a_models_own_tokens_are_kept_and_its_search_settings_are_not():
    plain, model = model_of("llama"), copy.deepcopy(model_of("llama"))
    greedy = stock(plain, {"max_new_tokens": 8, "suppress_tokens": [3]}, PROMPTS[1])[0].split()
    own = {"do_sample": True, "temperature": 9.0, "num_beams": 3, "repetition_penalty": 9.0, "min_length": 20}
    model.generation_config.update(eos_token_id=[int(greedy[3])], suppress_tokens=[3], **own)
    before = model.generation_config.to_dict()
    (found,) = generate(model, {"max_new_tokens": 8}, [PROMPTS[1]])
    assert (found.text.split(), found.finish_reason) == (greedy[: greedy.index(greedy[3])], "stop")
    assert model.generation_config.to_dict() == before


def test_a_stop_string_ends_only_its_own_row_and_is_left_out():
    tokenizer = byte_tokenizer()
    model = language_model("llama", len(tokenizer)).eval()
    prompts = tokenizer(["the red cat runs", "a dog", "ada sings in paris"]).input_ids
    keys = {"max_new_tokens": 10, "suppress_tokens": list(range(261))}  # which leaves pieces of words
    whole = [each.text for each in generate(model, keys, prompts, tokenizer=tokenizer)]
    stop = whole[0][6:11]
    found = generate(model, keys | {"stop_strings": stop}, prompts, tokenizer=tokenizer)
    assert [each.text for each in found] == [text.partition(stop)[0] for text in whole]
    assert [each.finish_reason for each in found] == ["stop", "length", "length"]
    steps = []
    generate(model, keys | {"stop_strings": stop}, prompts[:1], tokenizer=tokenizer, on_token=lambda: steps.append(1))
    assert len(steps) < 10


def test_an_end_token_that_the_limit_forced_is_no_stop():
    keys = {"max_new_tokens": 4, "min_new_tokens": 3, "forced_eos_token_id": END}
    assert {each.finish_reason for each in generate(model_of("bart"), keys)} == {"length"}


def experiment_with(generation):
    model = {"pretrained": "a/model", "generation": generation}
    return load_experiment({"name": "e", "task": "seq2seq", "model": model, "data": {"train": "train.csv"}})


def test_every_key_of_transformers_is_taken_or_refused_with_a_reason():
    keys = {key for key in vars(transformers.GenerationConfig()) if key[0] != "_" and key != "transformers_version"}
    assert Generation.model_fields.keys() <= keys
    for key in keys - Generation.model_fields.keys():
        with pytest.raises(InputError, match=rf"model.generation.{key}: (?!unknown)"):
            experiment_with({key: 1})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_beam": 4}, "num_beam: unknown key. Did you mean 'num_beams'"),
        ({"temperature": 0.7}, "temperature: has no effect without do_sample"),
        ({"length_penalty": 2}, "length_penalty: has no effect without num_beams"),
        ({"do_sample": True, "temperature": 0}, "temperature: should be greater than 0"),
        ({"do_sample": True, "num_beams": 2}, "num_beams: beam search cannot sample"),
        ({"max_new_tokens": 5, "max_length": 9}, "max_length: cannot be used with max_new_tokens"),
        ({"min_new_tokens": 300}, "min_new_tokens: is above the limit of 256 tokens"),
        ({"max_new_tokens": "many"}, "max_new_tokens: expected a whole number"),
        ({"sequence_bias": [[3, [1]]]}, "sequence_bias: expected pairs"),
        ({"forced_bos_token_id": 3, "suppress_tokens": [3]}, "forced_bos_token_id: is also in suppress_tokens"),
    ],
)
def test_senseless_keys_are_refused_when_the_experiment_loads(keys, message):
    with pytest.raises(InputError, match=f"model.generation.{message}"):
        experiment_with(keys)
