"""Real Ollama converts a tiny model of each architecture, and must give the log-probabilities of transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models.language_models import CHAT_TEMPLATE, language_model
from tests.support.models.served import SIZES, STORY, gemma_tokenizer, qwen2_tokenizer
from train_entry.commands.ollama.importing import CONVERTERS

pytestmark = pytest.mark.long

PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 8.0}
LLAMA3 = PLAIN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 256}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
MINISTRAL = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}}
# Ollama's sliding window holds one token more than that of transformers, which only a tiny window would show.
WINDOW = {"sliding_window": 512}
QWEN3_5 = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_hidden_layers": 4}
QWEN3_5 |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
QWEN3_5 |= {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}


def rope_by_layer(sliding, full):
    return WINDOW | {"rope_parameters": {"sliding_attention": sliding, "full_attention": full}}


def gemma3(layers, sliding, full):
    types = ["full_attention" if number % 6 == 5 else "sliding_attention" for number in range(layers)]
    return rope_by_layer(sliding, full) | {
        "num_hidden_layers": layers,
        "layer_types": types,
        "query_pre_attn_scalar": 32,
    }


# Ollama tells the sizes of Gemma 3 4B from its number of layers.
GEMMA3_4B = gemma3(34, PLAIN | {"rope_theta": 1e4}, LINEAR | {"rope_theta": 1e6})
GEMMA3_4B |= {"num_attention_heads": 8, "num_key_value_heads": 4, "initializer_range": 0.02}
CASES = {
    "llama": ("llama", {"rope_parameters": PLAIN}),
    "llama, linear": ("llama", {"rope_parameters": LINEAR}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "qwen2": ("qwen2", {"rope_parameters": PLAIN, "use_sliding_window": False}),
    "gemma3_text": ("gemma3_text", gemma3(6, PLAIN, PLAIN | {"rope_theta": 500.0})),
    "gemma3": ("gemma3", GEMMA3_4B),
    "gemma4": ("gemma4", WINDOW | {"global_head_dim": 64, "enable_moe_block": False, "num_key_value_heads": 2}),
    "gemma4, experts": ("gemma4", WINDOW | {"global_head_dim": 64, "num_key_value_heads": 2}),
    "olmo3": ("olmo3", rope_by_layer(PLAIN | {"rope_theta": 5e5}, YARN | {"attention_factor": 1.2079441541679836})),
    "ministral3": ("ministral3", MINISTRAL),
    "mistral3": ("mistral3", MINISTRAL),
    "qwen3_5": ("qwen3_5", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5),
    "lfm2": ("lfm2", {}),
}


def test_every_converter_has_a_case():
    models = (language_model(architecture, **SIZES | config) for architecture, config in CASES.values())
    assert {type(model).__name__ for model in models} == set(CONVERTERS)


@pytest.mark.parametrize("name", CASES)
def test_ollama_computes_what_transformers_does(ollama, modelfile_for, tmp_path, name):
    architecture, config = CASES[name]
    tokenizer = (gemma_tokenizer if "gemma" in architecture else qwen2_tokenizer)(CHAT_TEMPLATE)
    model = language_model(architecture, len(tokenizer), **SIZES | config).eval()
    if architecture.startswith("qwen3_5"):  # Ollama makes room for a large image, which tiny patches would overfill
        model.config.vision_config.patch_size = 64
        model = type(model)(model.config).eval()
    # Ollama gives no log-probabilities with a stop token, or with a part of a character.
    no_words = [id_ for id_ in range(len(tokenizer)) if not tokenizer.decode([id_]).isalpha()]
    model.get_output_embeddings().weight.detach()[no_words] *= 0.1
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    if architecture == "gemma3":
        assert "FROM ./model.gguf" in modelfile_for(tmp_path)
        weights = load_file(tmp_path / "model.safetensors")
        published = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
        save_file(published, tmp_path / "model.safetensors", {"format": "pt"})
    assert "FROM .\n" in modelfile_for(tmp_path)

    messages = [{"role": "user", "content": STORY}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = model(ids).logits[0, -1]
        mended = getattr(transformers, type(model).__name__).from_pretrained(tmp_path)
        torch.testing.assert_close(mended(ids).logits[0, -1], expected)

    ollama.create("tiny", tmp_path / "Modelfile")
    asked = {"logprobs": True, "top_logprobs": 20, "options": {"num_predict": 1}}
    if architecture == "gemma4":  # Ollama writes its chats by itself
        answer = ollama.post(
            "/api/generate", model="tiny", prompt=tokenizer.decode(ids[0]), raw=True, stream=False, **asked
        )
    else:
        answer = ollama.chat("tiny", messages, **asked)
    assert answer.get("prompt_eval_count") == ids.shape[1], answer
    found = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(expected.log_softmax(0).topk(20).values.tolist(), abs=0.02)
