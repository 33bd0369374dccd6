"""Models that also take images train on text, and keep their other parts as they are."""

import json

import pytest
import torch
import transformers

from tests.support.inference import printed
from tests.support.models.bases import with_peft, with_transformers
from tests.support.models.language_models import byte_tokenizer
from tests.support.models.lora import downloaded, logits_of, trained
from tests.support.training import checkpoint_tensors, history
from train_entry.errors import InputError

long = pytest.mark.long
TEXTS = ["the red cat runs in paris", "a dog"]
ROWS = {
    "causal_lm": [{"prompt": text, "completion": " sleeps"} for text in TEXTS],
    "seq2seq": [{"source": text, "target": "sleeps"} for text in TEXTS],
    "classification": [{"text": text, "label": text[0]} for text in TEXTS],
    "tagging": [{"tokens": text.split(), "tags": [word[0] for word in text.split()]} for text in TEXTS],
}
TOWERS = ("vision_tower", "visual", "multi_modal_projector")
TEXT = {"vocab_size": 400, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
QWEN = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
QWEN3_TOWER = QWEN_TOWER | {"out_hidden_size": 16, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 2}
CONFIGS = {
    "gemma3": (TEXT | {"pad_token_id": 3}, TOWER),
    "mistral3": (TEXT, TOWER | {"head_dim": 4}),
    "qwen3_5": (QWEN | {"layer_types": ["full_attention"], "head_dim": 32}, QWEN3_TOWER),
    "llava": (TEXT | {"model_type": "llama"}, TOWER),
    "qwen2_vl": (QWEN, {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2}),
    "qwen2_5_vl": (QWEN, QWEN_TOWER | {"out_hidden_size": 16}),
    "qwen3_vl": (QWEN, QWEN3_TOWER),
    "qwen3_vl_moe": (QWEN | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, QWEN3_TOWER),
}


def multimodal_model(architecture):
    torch.manual_seed(0)
    if architecture == "t5gemma2":
        text = TEXT | {"layer_types": ["full_attention"]}
        config = transformers.T5Gemma2Config(encoder={"text_config": text, "vision_config": TOWER}, decoder=text)
    else:
        text, tower = map(dict, CONFIGS[architecture])
        config = transformers.AutoConfig.for_model(architecture, text_config=text, vision_config=tower)
    return transformers.AutoModelForImageTextToText.from_config(config)


def experiment(folder, task, architecture):
    multimodal_model(architecture).save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    (folder / "base/preprocessor_config.json").write_text("{}")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[task]))
    return {
        "name": "tiny",
        "task": task,
        "output": str(folder / "run"),
        "model": {"pretrained": str(folder / "base")},
        "data": {"train": str(folder / "rows.jsonl")},
        "train": {"max_steps": 3, "batch_size": 2},
        "optimizer": {"lr": 0.01, "weight_decay": 0.5},
    }


def in_towers(weights):
    found = {name: weight for name, weight in weights.items() if any(part in name for part in TOWERS)}
    return {name.partition("model.")[2]: weight for name, weight in found.items()}


CASES = [
    *(("causal_lm", name) for name in CONFIGS),
    ("classification", "gemma3"),
    ("tagging", "qwen3_5"),
    ("seq2seq", "t5gemma2"),
]
IN_CI = [("causal_lm", "qwen3_vl", False), ("classification", "gemma3", True)]


@pytest.mark.parametrize(
    ("task", "architecture", "lora"),
    [
        pytest.param(*case, lora, marks=() if (*case, lora) in IN_CI else long)
        for case in CASES
        for lora in (False, True)
    ],
)
def test_the_towers_do_not_train_and_the_export_keeps_them(tmp_path, task, architecture, lora):
    values = experiment(tmp_path, task, architecture)
    model = trained(values, {"model.lora": {"rank": 2} if lora else None}).model
    assert history(tmp_path / "run")[-1]["loss"] < history(tmp_path / "run")[0]["loss"]
    assert not any(weight.requires_grad for weight in in_towers(dict(model.named_parameters())).values())
    assert not in_towers({name: 0 for name in checkpoint_tensors(tmp_path / "run") if "exp_avg" in name})

    folder = downloaded(tmp_path / "run", tmp_path / "plain", merge=True)
    plain, base = with_transformers(folder), with_transformers(tmp_path / "base")
    towers = in_towers(base.state_dict())
    assert towers and (folder / "preprocessor_config.json").exists()
    torch.testing.assert_close(in_towers(plain.state_dict()), towers, atol=0, rtol=0)
    for loaded in [plain, *([with_peft(tmp_path / "run/model")] if lora and task == "causal_lm" else [])]:
        torch.testing.assert_close(logits_of(loaded, [1, 7, 9]), logits_of(model, [1, 7, 9]), atol=1e-4, rtol=1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    keys = {"model.generation.max_new_tokens": 4} if plain.can_generate() else {}
    rows = printed("predict", tmp_path / "run", tmp_path / "rows.jsonl", overrides=keys)
    for row, text in zip(rows, TEXTS, strict=True):
        ids = tokenizer(text).input_ids
        if task == "causal_lm":
            written = plain.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, len(ids) :]
            assert row["prediction"].strip() == tokenizer.decode(written[written > 2]).strip()  # less <pad>, <s>, </s>
        elif task == "classification":  # the shorter text is padded, and its last token must still be found
            assert row["probability"] == pytest.approx(logits_of(plain, ids).softmax(-1).max().item(), abs=1e-4)


def test_a_task_for_which_the_model_has_no_head_is_refused(tmp_path):
    with pytest.raises(
        InputError, match="is a Qwen3VL model, for which transformers has no AutoModelForSequenceClassif"
    ):
        trained(experiment(tmp_path, "classification", "qwen3_vl"))
