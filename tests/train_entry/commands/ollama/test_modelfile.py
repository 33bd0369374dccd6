"""What a Modelfile and the files beside it hold, and what the export warns of. The other modules here run Ollama."""

import json

import pytest
import sentencepiece
import transformers

from tests.support.models.chat_templates import OWN_TEMPLATES, tokenizer_for
from tests.support.models.language_models import CHAT_TEMPLATE, byte_tokenizer
from tests.support.models.served import SIZES, STORY, gemma_tokenizer, qwen2_tokenizer
from tests.support.shared import CHECKOUT
from train_entry.commands.ollama.layout import learn_layout
from train_entry.commands.ollama.probes import lesson
from train_entry.tasks.chats.template import ChatTemplate

EXAMPLE = (CHECKOUT / "examples/assistant/template.jinja").read_text()


@pytest.fixture
def export(tmp_path):
    """Saves a model's files apart from its weights."""

    def save(tokenizer, model_type="llama", architecture="LlamaForCausalLM", generation=None, **config):
        config = transformers.AutoConfig.for_model(model_type, **SIZES | {"max_position_embeddings": 8192} | config)
        config.architectures = [architecture]
        config.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        ends = {
            "eos_token_id": tokenizer.convert_tokens_to_ids(
                [tokenizer.eos_token, "<|end|>"][: 1 + ("<|end|>" in tokenizer.vocab)]
            )
        }
        (tmp_path / "generation_config.json").write_text(json.dumps(ends | (generation or {})))
        return tmp_path

    return save


def json_of(file):
    return json.loads(file.read_text())


def parameters(modelfile):
    return [line.removeprefix("PARAMETER ") for line in modelfile.splitlines() if line.startswith("PARAMETER ")]


def warnings(messages):
    return [record.getMessage() for record in messages.records if record.levelname == "WARNING"]


def test_it_generates_as_the_run_does_and_not_as_the_base_advises(export, modelfile_for, messages):
    folder = export(qwen2_tokenizer(), generation={"do_sample": True, "temperature": 0.6})
    stops = ['stop """</s>"""', 'stop """<|end|>"""']
    assert parameters(modelfile_for(folder)) == ["temperature 0", "repeat_penalty 1", "num_ctx 4096", *stops]
    assert not warnings(messages)

    keys = {
        "do_sample": True,
        "top_p": 0.5,
        "repetition_penalty": 1.2,
        "max_new_tokens": 100,
        "no_repeat_ngram_size": 2,
    }
    keys["stop_strings"] = ["END", '"""\nFROM other']
    text = modelfile_for(folder, **{"model.generation": keys, "data.max_length": 6000})
    assert parameters(text) == [
        *("temperature 1.0", "top_k 50", "top_p 0.5", "min_p 0.0", "typical_p 1.0"),
        *("repeat_penalty 1.2", "repeat_last_n 6100", "num_predict 100", "num_ctx 6100", *stops, 'stop """END"""'),
    ]
    assert "\nFROM other" not in text
    setting, stop = warnings(messages)
    assert "no setting for the model's no_repeat_ngram_size" in setting and "cannot hold the stop text" in stop


def test_the_layout_of_a_template_holds_for_chats_that_it_was_not_learnt_from():
    for source in (EXAMPLE, OWN_TEMPLATES["blocks"]):
        tokenizer = tokenizer_for(source)
        layout = learn_layout(ChatTemplate(tokenizer, {}), with_tools=True)
        chat = lesson("suAudrrTrauauCrcr", has_tools=True)
        expected = tokenizer.apply_chat_template(chat.messages, chat.tools, add_generation_prompt=True, tokenize=False)
        assert layout.prompt(chat) == expected


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        (OWN_TEMPLATES["closes reasoning"], "will refuse requests with tools"),
        (
            CHAT_TEMPLATE.replace("<|start|>{{", "<|start|>{{ loop.index }}{{"),
            "differ from the chat template's in plain chats",
        ),
    ],
    ids=["tags", "numbered turns"],
)
def test_what_go_cannot_write_is_said(export, modelfile_for, messages, template, warning):
    text = modelfile_for(export(qwen2_tokenizer(template)))
    assert warning in warnings(messages)[0] and warning in text and ".Tools" not in text


def test_a_model_of_text_gets_its_prompt_as_it_is_after_the_start_token(export, modelfile_for):
    folder = export(byte_tokenizer(chat_template=None))
    assert "{{ .Prompt }}" in modelfile_for(folder)
    assert json_of(folder / "tokenizer_config.json")["add_bos_token"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"model_type": "qwen3", "architecture": "Qwen3ForCausalLM"}, "Qwen3ForCausalLM."),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "with RoPE of type dynamic"),
    ],
)
def test_a_model_that_ollama_would_misread_goes_through_llama_cpp(export, modelfile_for, messages, model, cause):
    assert "\nFROM ./model.gguf\n" in modelfile_for(export(qwen2_tokenizer(), **model))
    assert cause in messages.text and "convert_hf_to_gguf.py" in messages.text


def test_ollamas_keys_change_nothing_for_transformers(export, modelfile_for, messages):
    tokenizer, rope = byte_tokenizer(), {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    folder = export(tokenizer, rope_parameters=dict(rope))
    text = modelfile_for(folder)
    assert "\nFROM .\n" in text and "blank or indented lines" in messages.text
    config = json_of(folder / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]["type"]) == (50, "linear")
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters.items() >= rope.items()
    assert json_of(folder / "tokenizer.json")["pre_tokenizer"]["Pretokenizers"]
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(STORY) == tokenizer.encode(STORY)
    # The tokenizer adds the start token, so the template must not.
    assert json_of(folder / "tokenizer_config.json")["add_bos_token"] and "<s>" not in text


def test_gemma_gets_a_sentencepiece_model_that_gives_the_same_ids(export, modelfile_for):
    tokenizer = gemma_tokenizer()
    folder = export(tokenizer, "gemma3_text", "Gemma3ForCausalLM")
    modelfile_for(folder)
    text = f"{STORY} Größe  語\n"
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert pieces.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    assert len(pieces) == len(tokenizer)
