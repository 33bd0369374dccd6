"""Tiny pretrained models of the kinds that trouble training and export, and their stock loaders."""

import json

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models.language_models import byte_tokenizer, language_model


def saved_base(folder, architecture="llama", dtype=torch.bfloat16, **config):
    """Saves a tiny language model in that type, with a tokenizer that suits every architecture."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"unk_token": "<|endoftext|>"})  # which transformers adds to Qwen's tokenizers
    language_model(architecture, len(tokenizer), **config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def edit_weights(folder, edit):
    """Has `edit` change the dict of a saved model's tensors."""
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def edit_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def give_own_head(folder):
    """Gives a model with a tied head other weights there, which transformers then keeps apart, as Flan-T5's."""

    def add_head(weights):
        (table,) = (tensor for name, tensor in weights.items() if name.endswith(("shared.weight", "tokens.weight")))
        weights["lm_head.weight"] = 0.2 * torch.randn(table.shape, generator=torch.Generator().manual_seed(1))

    edit_weights(folder, add_head)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "t5":  # as in Flan-T5's file. transformers reads it as tied all the same
        del config["scale_decoder_outputs"]
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


def vision_model(folder, spare_rows=0):
    """Saves a Qwen3.5 with a vision part, of which `AutoModelForCausalLM` loads only the text part."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"unk_token": "<|endoftext|>"})  # which transformers adds to this model's tokenizer
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": len(tokenizer) + spare_rows, "hidden_size": 16, "intermediate_size": 32, "head_dim": 16}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    text |= {"layer_types": ["full_attention"] * 2, "rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"num_position_embeddings": 4, "patch_size": 2}
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def with_transformers(folder):
    """Loads a model as the class that its config names, and checks that the files hold exactly its weights."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, loading = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def with_peft(folder):
    """Loads an adapter with peft's Auto class for it."""
    kind = json.loads((folder / "adapter_config.json").read_text())["task_type"]
    return {
        "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
        "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
        "SEQ_CLS": peft.AutoPeftModelForSequenceClassification,
        "TOKEN_CLS": peft.AutoPeftModelForTokenClassification,
        None: peft.AutoPeftModel,
    }[kind].from_pretrained(folder)
