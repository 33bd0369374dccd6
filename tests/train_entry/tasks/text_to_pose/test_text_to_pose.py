import dataclasses
import functools
import itertools
import json
from pathlib import Path

import jiwer
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import corpus_bleu
from PIL import Image
from rouge_score.rouge_scorer import RougeScorer
from safetensors.numpy import load_file

from tests.support.cases import sentences, write_signs
from tests.support.processes import on_ranks, podtrain
from tests.support.shared import shared_path
from tests.support.training import encoded, fit, folder_of, history, weights_of
from train_entry import InputError, Trainer, load_experiment
from train_entry.tasks.base import Draw
from train_entry.tasks.registry import spec_of
from train_entry.tasks.text_to_pose.metrics import dtw, gloss_scores
from train_entry.tasks.text_to_pose.model import END
from train_entry.tasks.text_to_pose.task import pose_sums
from train_entry.training.evaluation.scoring import Evaluator


@pytest.fixture
def trained(make):
    trainer = Trainer(load_experiment(make("text_to_pose"), {"train.epochs": 12, "validation.every_steps": 100}))
    trainer.fit()
    return trainer


def test_predictions_use_nothing_of_the_references(trained):
    task, examples = trained.task, trained.task.splits().val
    swapped = [
        dataclasses.replace(a, glosses=b.glosses, pose=b.pose) for a, b in zip(examples, examples[::-1], strict=True)
    ]
    bare = [dataclasses.replace(each, glosses=None, pose=None) for each in examples]
    evaluator = Evaluator(task, trained.model, trained.experiment, task.context)
    found = [evaluator.predict(task.encode(each, False), first=7) for each in (examples, swapped, bare)]
    assert found[0] == found[1] == found[2] and len({each["gloss"] for each in found[0]}) > 1


def test_padding_changes_no_loss_and_no_prediction(trained):
    task, model, data = trained.task, trained.model.eval(), encoded(trained, "val")
    together, *alone = (task.batch(data, Draw(np.array(rows))) for rows in [range(7), *([row] for row in range(7))])
    for padded in (together.words, together.glosses, together.pose):  # padding is known from lengths, not values
        padded.values[torch.arange(padded.values.shape[1]) >= padded.lengths[:, None]] = 5
    with torch.no_grad():
        sums = [task.losses(task.forward(model, batch), batch) for batch in (together, *alone)]
        for term, value in sums[0].items():
            assert value.item() == pytest.approx(sum(each[term].item() for each in sums[1:]), rel=1e-5), term
        for shared, batch in zip(task.predictions(model, together), alone, strict=True):
            (own,) = task.predictions(model, batch)
            assert shared["gloss"] == own["gloss"]
            np.testing.assert_allclose(shared["pose"], own["pose"], atol=1e-3)


@torch.no_grad()
def test_one_beam_with_a_cache_equals_greedy_decoding_without_one(trained):
    model = trained.model.eval()
    for words in map(torch.from_numpy, encoded(trained, "val").encoding.table["words"]):
        memory, greedy = model.encode(words[None], torch.tensor([len(words)])), []
        while END not in greedy and len(greedy) < 2 * len(words) + 10:
            greedy.append(END + int(model.gloss(torch.tensor([[*greedy, 0]]), memory)[0, -1, END:].argmax()))
        assert model.gloss.search(memory, 1) == [[token for token in greedy if token != END]]
        (pose,) = model.pose.generate(memory, 20)
        torch.testing.assert_close(model.pose(pose[None], memory)[0][0], pose, atol=1e-5, rtol=1e-4)


def test_a_wider_beam_finds_what_greedy_misses(trained):
    """With a scripted decoder: 4 looks best at first, but only 5 has a likely end."""
    table = torch.full((6, 6), 1e-9)
    table[2, 4], table[2, 5], table[5, END] = 0.6, 0.4, 1.0
    table[4, END:] = torch.tensor([0.34, 0.33, 0.33])
    decoder = trained.model.gloss
    decoder.embedding, decoder.output = torch.nn.Embedding.from_pretrained(table.log()), torch.nn.Identity()
    decoder.stack.forward = lambda vectors, memory, cache: setattr(cache, "steps", cache.steps + 1) or vectors
    memory = trained.model.encode(torch.tensor([[4]]), torch.tensor([1]))
    assert (decoder.search(memory, 1), decoder.search(memory, 2)) == ([[4]], [[5]])


def test_it_memorises_five_sequences_with_their_lengths_and_predicts_them_from_text_alone(make, tmp_path):
    values = make("text_to_pose") | {"train": {"max_steps": 300}, "schedule": {"type": "cosine"}}
    values["model"] = {"hidden_size": 32, "layers": 1, "dropout": 0.0, "pose_noise": 0.1}
    values["data"] = {"train": write_signs(tmp_path / "five.jsonl", 5, 4)}
    fit(values)
    rows = [json.loads(line) for line in (tmp_path / "five.jsonl").read_text().splitlines()]
    (tmp_path / "new1.txt").write_text("\n".join(row["text"] for row in rows))
    (tmp_path / "new2.jsonl").write_text(json.dumps(rows[0]))
    done = podtrain("predict", values["output"], "--data", tmp_path / "new*", "--gif", tmp_path / "gifs")
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({len(row["pose"]) for row in rows}) > 1
    for row, prediction in zip([*rows, rows[0]], found, strict=True):
        assert prediction["gloss"] == row["gloss"]
        np.testing.assert_allclose(prediction["pose"], row["pose"], atol=0.5)
    alone, beside = Image.open(found[0]["gif"]), Image.open(found[5]["gif"])
    assert alone.n_frames == len(rows[0]["pose"]) and beside.width == 2 * alone.width


def test_the_penalties_by_hand():
    frames = torch.tensor([[[1.0, 0], [-3, 0], [9, 9]]])
    sums = pose_sums(frames, torch.zeros(1, 3), torch.zeros(1, 3, 2), torch.tensor([2]), [0])
    expected = {"generation": 5, "stop": 2 * np.log(2), "continuity": 2, "variance": -2, "rotation": 4}
    assert {term: value.item() for term, value in sums.items()} == pytest.approx(expected, abs=1e-3)


def test_text_metrics_equal_independent_implementations():
    references = [words + words[:4] for words in sentences(20, 0) if len(words) > 5]
    hypotheses = [[*words[1:3], "zebra", *words[3:-1]] for words in references]
    said, wanted = ([" ".join(words) for words in side] for side in (hypotheses, references))
    scores = gloss_scores(hypotheses, references)
    for name, order in {"bleu1": 1, "bleu2": 2, "bleu3": 3, "bleu": 4}.items():
        assert scores[name] == pytest.approx(
            100 * corpus_bleu([[r] for r in references], hypotheses, [1 / order] * order)
        )
    assert scores["wer"] == pytest.approx(jiwer.wer(wanted, said))
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(wanted, said, strict=True)]
    assert scores["rouge"] == pytest.approx(np.mean(rouge))
    # The orders that "ab" and "abc" share are 1 and 2, with precision 1 and recall 2/3 and 1/2. Beta is 2.
    assert gloss_scores([["ab"]], [["abc"]])["chrf"] == pytest.approx(100 * 5 * (7 / 12) / (4 + 7 / 12))


@given(*[st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1, max_size=7).map(np.array)] * 2)
def test_dtw_equals_its_recursive_definition(pose, reference):
    @functools.cache
    def cost(i, j):
        before = [cost(a, b) for a, b in [(i - 1, j), (i, j - 1), (i - 1, j - 1)] if min(a, b) >= 0]
        return np.abs(pose[i] - reference[j]).sum() + min(before, default=0)

    assert dtw(pose, reference) == pytest.approx(cost(len(pose) - 1, len(reference) - 1) / len(reference))


def test_the_published_baselines():
    splits = spec_of(load_experiment(shared_path("experiments/boston-pose.yaml"))).splits()
    frames = np.concatenate([each.pose for each in splits.train])
    still = np.tile(frames.mean(0), (round(len(frames) / len(splits.train)), 1))
    assert np.mean([dtw(still, each.pose) for each in splits.val]) == pytest.approx(123.5, abs=0.05)
    splits = spec_of(load_experiment(shared_path("experiments/phoenix-gloss.yaml"))).splits()
    assert (len(splits.train), len(splits.val)) == (7096, 519) and "__ON__" not in splits.train[0].glosses
    copied = [[word.upper() for word in each.words if word != "."] for each in splits.val]
    assert gloss_scores(copied, [each.glosses for each in splits.val])["bleu"] == pytest.approx(2.2, abs=0.05)


def test_corpus_bleu_is_the_same_at_any_process_count(make, tmp_path):
    values = make("text_to_gloss_only") | {"validation": {"every_steps": 200, "batch_size": 2, "on_train": True}}
    values["train"] |= {"epochs": 40, "micro_batches": 3}
    fit(values)
    on_ranks(3, fit, values, {"output": str(tmp_path / "three")})
    assert history(tmp_path / "three")[-1]["train_bleu"] == history(values["output"])[-1]["train_bleu"] > 0


@pytest.mark.parametrize(("metric", "pick"), [("dtw", min), ("wer", min), ("chrf", max), ("translation_loss", min)])
def test_the_plateau_ends_below_min_lr_and_the_model_is_the_best_not_the_last(make, metric, pick):
    values = make("text_to_pose") | {"schedule": {"type": "plateau", "factor": 0.5, "patience": 1, "min_lr": 0.002}}
    trainer, seen = Trainer(load_experiment(values, {"train.epochs": 200, "validation.metric": metric})), []
    while not trainer.finished:
        seen.append((trainer.step().metrics[metric], weights_of(trainer.model)))
    assert "fell below schedule.min_lr" in folder_of(values["output"]).status().reason
    assert [rate for rate, _ in itertools.groupby(r["lr"] for r in history(values["output"], "train"))] == [
        0.01,
        0.005,
        0.0025,
    ]
    best = pick(seen, key=lambda pair: pair[0])
    assert best is not seen[-1]
    np.testing.assert_equal(load_file(Path(values["output"], "model/model.safetensors")), best[1])


FILES = {"text": "a b\nc\n", "gloss": "__ON__ A\nC", "pose": "1 2 0 3 4 0.5\n5 6 0\n\n"}


def read(folder, json_line=None, **changed):
    for name, content in (FILES | changed).items():
        (folder / name).write_text(content)
    (folder / "j").write_text('{"text": "a", "gloss": "A", "pose": [[1, 2]]}\n' + (json_line or ""))
    train = folder / "j" if json_line else {name: folder / name for name in FILES}
    values = {"name": "x", "task": "text_to_pose", "data": {"train": train, "pose_dim": 2, "gloss_ignore": "^__"}}
    experiment = load_experiment(load_experiment(values).to_dict())
    return spec_of(experiment).splits().train


def test_parallel_files(tmp_path):
    found = [(each.words, each.glosses, each.pose.tolist()) for each in read(tmp_path)]
    assert found == [(["a", "b"], ["A"], [[1, 2], [3, 4]]), (["c"], ["C"], [[5, 6]])]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"gloss": "A\n"}, r"text:2: this line has no partner, because .*gloss has only 1 lines"),
        ({"gloss": "\nC"}, r"gloss:1: the gloss must be one or more words"),
        ({"pose": "1 2 0\n1 2 0 3\n"}, r"pose:2: 4 numbers are not whole frames of 2"),
        ({"pose": "1 2 0 3 nan 0.5\n1 2 0\n"}, r"pose:1: frame 2 has a value that is not a finite"),
        ({"pose": "1 2 0\n1 2 3 4 5 0\n"}, r"pose:2: .*Check data\.pose_dim"),
        ({"json_line": '{"text": "a", "gloss": "A", "pose": [[1, 2], [3]]}'}, r"j:2: frame 2 has 1 values"),
        ({"json_line": '{"text": "a", "gloss": "A", "pose": [[1, NaN]]}'}, r"j:2: frame 1 has a value that is not"),
        ({"json_line": '{"text": "a", "gloss": "A", "pose": [[1, 2, 3]]}'}, r"j:2: the frames have 3 values"),
    ],
)
def test_bad_data_names_the_file_and_line(tmp_path, changed, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, **changed)
