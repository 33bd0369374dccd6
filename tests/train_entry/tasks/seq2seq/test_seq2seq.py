import csv
import io
import json
import random
from pathlib import Path

import pytest
import sacrebleu
import torch
import transformers

from tests.support.inference import printed
from tests.support.models.language_models import byte_tokenizer, language_model, tiny_language_model
from tests.support.models.tiny import WORDS, tiny_tokenizer
from tests.support.processes import on_ranks
from tests.support.training import fit, history
from train_entry import InputError, Trainer, load_experiment
from train_entry.errors import TrainingError

PAIRS = [("the red cat", "good dog"), ("a bird sings in paris", "not very bad"), ("ada", "alan runs on the blue")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
OVERFIT = {"train.max_steps": 50, "validation.every_steps": 50, "optimizer.lr": 2e-2, "model.dropout": 0.0}
LANGUAGES = {"model.tokenizer_params": {"src_lang": "en_XX", "tgt_lang": "ro_RO"}}


def experiment(folder, model, pairs=PAIRS):
    with (folder / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([("source", "target"), *pairs])
    return {
        "name": "e",
        "task": "seq2seq",
        "output": str(folder / "run"),
        "model": {"pretrained": str(model), "generation": {"max_new_tokens": 12}},
        "data": dict.fromkeys(("train", "val"), str(folder / "pairs.csv")),
        "train": {"max_steps": 1, "batch_size": 4, "device": "cpu"},
    }


def test_a_special_token_in_a_target_is_predicted_and_scored(tmp_path):
    values = experiment(tmp_path, tiny_language_model(tmp_path / "bart", "bart"), [("a cat", "<|start|> good")])
    trainer = Trainer(load_experiment(values, OVERFIT | {"train.max_steps": 20}))
    assert trainer.fit().metrics["exact_match"] == 1 and trainer.predict(["a cat"])[0]["prediction"] == "<|start|> good"


def test_targets_that_the_tokenizer_changes_are_counted(tmp_path, messages):
    model = tiny_language_model(tmp_path / "t5", "t5", tokenizer=tiny_tokenizer("xlm-roberta"))
    values = experiment(tmp_path, model, [("a", "red cat"), ("b", "x<y"), ("c", "two\nlines")])
    Trainer(load_experiment(values, {"model.added_tokens": ["<"]})).close()
    assert "pairs.csv:3: the tokenizer changes the target" in messages.text and "2 of 3 examples" in messages.text


def save_marian(folder):
    """Saves a Marian model, whose tokenizer cuts sources and targets into different pieces."""
    sentencepiece = pytest.importorskip("sentencepiece")
    folder.mkdir()
    pieces = ["</s>", "<unk>", "<pad>"]
    for side, kind in (("source", "char"), ("target", "word")):
        options = {"model_type": kind, "vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS), model_writer=(spm := io.BytesIO()), **options
        )
        (folder / f"{side}.spm").write_bytes(spm.getvalue())
        processor = sentencepiece.SentencePieceProcessor(model_proto=spm.getvalue())
        pieces += map(processor.id_to_piece, range(len(processor)))
    (folder / "vocab.json").write_text(json.dumps({piece: id_ for id_, piece in enumerate(dict.fromkeys(pieces))}))
    tokenizer = transformers.MarianTokenizer(
        *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )
    return save_like_bart(folder, "marian", tokenizer, decoder_start_token_id=2, decoder_vocab_size=len(tokenizer))


def save_like_bart(folder, model_type, tokenizer, **values):
    sizes = {key: value for key, value in language_model("bart").config.to_diff_dict().items() if "coder_" in key}
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos")}
    values = sizes | special | {"d_model": 16, "init_std": 0.2, "vocab_size": len(tokenizer)} | values
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **values)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_mbart(folder, tokenizer_class):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS), "en_XX", "ro_RO", "<mask>"]
    return save_like_bart(folder, "mbart", tokenizer_class(vocab=[(piece, -1.0) for piece in pieces]))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("seq2seq")
    savers = {
        "marian": save_marian,
        "mbart": lambda folder: save_mbart(folder, transformers.MBartTokenizer),
        "mbart50": lambda folder: save_mbart(folder, transformers.MBart50Tokenizer),
    }

    def folder_of(name):
        if not (root / name).exists():
            savers.get(name, lambda folder: tiny_language_model(folder, name))(root / name)
        return root / name

    return folder_of


def stock(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(
        folder
    )


def stock_loss(folder, prefix="", label_smoothing=0.0):
    model, tokenizer = stock(folder)
    pairs = [tokenizer(prefix + source, text_target=target, return_tensors="pt") for source, target in PAIRS]
    logits = torch.cat([model(input_ids=pair.input_ids, labels=pair.labels).logits[0] for pair in pairs])
    labels = torch.cat([pair.labels[0] for pair in pairs])
    return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=label_smoothing).item()


@pytest.mark.parametrize("name", ["t5", "bart", "mbart", "mbart50", "marian"])
def test_an_overfitted_model_writes_its_targets_here_and_in_plain_generate(tmp_path, models, name):
    values = experiment(tmp_path, models(name))
    fit(values, OVERFIT | (LANGUAGES if "mbart" in name else {}))
    scores = history(values["output"], "val")[-1]
    assert [scores[metric] for metric in ("exact_match", "token_accuracy", "rouge2", "chrf")] == [1, 1, 1, 100]
    assert scores["loss"] == pytest.approx(stock_loss(f"{values['output']}/model"), rel=1e-3)

    (tmp_path / "new.txt").write_text("\n".join(SOURCES))
    expected = [{"source": source, "prediction": target, "finish_reason": "stop"} for source, target in PAIRS]
    assert printed("predict", values["output"], tmp_path / "new.txt") == expected
    model, tokenizer = stock(f"{values['output']}/model")
    output = model.generate(**tokenizer(SOURCES, padding=True, return_tensors="pt"))
    assert tokenizer.batch_decode(output, skip_special_tokens=True) == TARGETS


@pytest.mark.parametrize(("model_type", "around"), [("t5", "$A"), ("bart", "<s> $A </s>"), ("marian", "$A </s>")])
def test_a_model_from_a_config_learns_to_start_and_stop(tmp_path, model_type, around):
    byte_tokenizer(around, None).save_pretrained(tmp_path / "tokenizer")
    sizes = {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    if model_type != "t5":
        sizes = {f"{side}coder_{name}": n for side in ("en", "de") for name, n in (("layers", 1), ("ffn_dim", 32))}
        sizes |= {"init_std": 0.2}
    config = {"model_type": model_type, "d_model": 32} | sizes
    overrides = {"model.pretrained": None, "model.tokenizer": str(tmp_path / "tokenizer"), "model.config": config}
    trainer = Trainer(load_experiment(experiment(tmp_path, None), OVERFIT | overrides))
    trainer.fit()
    assert trainer.predict(SOURCES) == [{"prediction": target, "finish_reason": "stop"} for target in TARGETS]


def test_only_the_training_loss_is_smoothed_and_both_see_the_prefix(tmp_path, models):
    values = experiment(tmp_path, models("t5"))
    fit(values, {"model.label_smoothing": 0.3, "model.dropout": 0.0, "data.prefix": "not good: "})
    train, val = history(values["output"])
    assert train["loss"] == pytest.approx(stock_loss(models("t5"), "not good: ", 0.3), rel=1e-5)
    assert val["loss"] == pytest.approx(stock_loss(f"{values['output']}/model", "not good: "), rel=1e-5)


def test_long_sources_and_targets_are_cut_and_counted(tmp_path, models, messages):
    values = experiment(tmp_path, models("bart"))
    fit(values, {"data.max_length": 5, "data.max_target_length": 4})
    tokenizer = transformers.AutoTokenizer.from_pretrained(models("bart"))
    sources, targets = (list(map(len, tokenizer(texts).input_ids)) for texts in (SOURCES, TARGETS))
    assert f"{sum(n > 5 for n in sources)} of 3 sources are over 5 tokens (data.max_length)" in messages.text
    assert f"{sum(n > 4 for n in targets)} of 3 targets are over 4 tokens (data.max_target_length)" in messages.text
    tokens = sum(min(n, 5) for n in sources) + sum(min(n, 4) for n in targets)
    assert history(values["output"], "train")[0]["tokens"] == tokens


def test_a_tokenizer_that_lacks_the_targets_characters_is_warned_of(tmp_path, messages):
    model = save_like_bart(tmp_path / "model", "bart", tiny_tokenizer("xlm-roberta"))
    fit(experiment(tmp_path, model, [("the cat", "the cat ж")]))
    assert "16.7% of the targets' tokens are <unk>" in messages.text and "The tokenizer lacks 'ж'." in messages.text
    assert "sources' tokens" not in messages.text


def scores_and_predictions(values, overrides):
    with Trainer(load_experiment(values, overrides)) as trainer:
        return trainer.evaluate(), [row["prediction"] for row in trainer.predict("val")]


@pytest.mark.parametrize("search", [{"num_beams": 2}, {"do_sample": True}], ids=["beams", "sampling"])
def test_scores_of_uneven_lengths_on_two_ranks_equal_sacrebleus_on_the_files_own_references(tmp_path, models, search):
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS[:4], k=draw.randint(1, 12))) for _ in range(22)]
    pairs = [(source, f"{target}  Ж") for source, target in zip(texts[:11], texts[11:], strict=True)]
    values = experiment(tmp_path, models("bart"), pairs)
    fit(values, OVERFIT)
    keys = {"model.pretrained": f"{values['output']}/model", "data.max_target_length": 8}
    keys |= {f"model.generation.{key}": value for key, value in search.items()}

    alone = scores_and_predictions(values, keys | {"output": str(tmp_path / "one"), "validation.batch_size": 1})
    first, second = on_ranks(2, scores_and_predictions, values, keys | {"output": str(tmp_path / "two")})
    (scores, predictions), references = first, [[target for _, target in pairs]]
    assert first == second and predictions == alone[1] and scores == pytest.approx(alone[0], rel=1e-5)
    assert scores["bleu"] == sacrebleu.corpus_bleu(predictions, references).score > 0
    assert scores["chrf"] == sacrebleu.corpus_chrf(predictions, references).score


def test_a_t5_that_overflows_fp16_stops_with_advice_to_use_bf16_which_works(tmp_path, models):
    model, tokenizer = stock(models("t5"))
    for name, weight in model.named_parameters():
        if "DenseReluDense" in name:
            weight.data *= 500
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "large")
    values = experiment(tmp_path, tmp_path / "large")
    with pytest.raises(TrainingError, match=r"loss is not finite at step 1.*fp16.*train.precision: bf16"):
        fit(values, {"train.precision": "fp16", "output": str(tmp_path / "fp16")})
    fit(values, {"train.precision": "bf16", "model.dropout": 0.0})
    assert history(values["output"], "train")[0]["loss"] == pytest.approx(stock_loss(tmp_path / "large"), rel=0.02)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("llama", {}, "model.pretrained: a llama model is no encoder-decoder.*task: causal_lm"),
        ("t5", {"task": "causal_lm"}, "model.pretrained: a t5 model has an encoder.*task: seq2seq"),
        ("bart", {"task": "causal_lm"}, "model.pretrained: a bart model has an encoder.*task: seq2seq"),
        ("bart", {"data.max_target_length": 300}, "data.max_target_length: 300 is more than the model's 256"),
        ("t5", {"model.generation.bad_words_ids": [[4, 9999]]}, "bad_words_ids: the model has no token 9999"),
        ("mbart", {}, "this model needs tgt_lang"),
        ("mbart50", {"model.tokenizer_params.src_lang": "en_XX"}, "this model needs tgt_lang"),
        ("mbart", LANGUAGES | {"model.tokenizer_params.tgt_lang": "ro"}, "tgt_lang: the model has no language 'ro'"),
    ],
)
def test_keys_that_do_not_fit_the_model_are_refused_before_training(tmp_path, models, name, overrides, message):
    values = experiment(tmp_path, models(name))
    if "task" in overrides:
        Path(values["data"]["train"]).write_text("prompt,completion\na,b\n")
    with pytest.raises(InputError, match=message):
        Trainer(load_experiment(values, overrides))
