"""An export's model card is one that the hub accepts, and an export holds nothing that is private."""

# ruff: noqa: F811

import json
import shutil

import huggingface_hub
import pytest
import yaml
from huggingface_hub.utils import validate_repo_id
from markdown_it import MarkdownIt

from tests.support.inference import printed
from tests.support.models.lora import downloaded
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from tests.support.training import fit, history
from train_entry import InputError
from train_entry.commands.export.hub_card import Exported, write_hub_card
from train_entry.commands.export.weights import Written
from train_entry.commands.models import ModelRequest, find_model
from train_entry.models.export.dtypes import Choice
from train_entry.models.sources import ModelSource
from train_entry.runs.weights.model_card import ModelCard
from train_entry.runs.weights.withheld_paths import without_paths

ROWS = [{"prompt": "the cat", "completion": " runs"}, {"prompt": "a dog", "completion": " sleeps in paris"}]
COMMIT = "c0" * 20
HOSTILE = "a|b `c` ``` <script>x</script> [l](http:x)\n---\nlicense: mit\n# *d*"


def card_of(folder, data, scores, base=None, task="causal_lm", **model):
    values = {"name": "a_b_ c", "task": task, "model": model, "data": data}
    record = ModelCard(experiment=without_paths(values, (), ""), revisions={})
    write_hub_card(folder, Exported(record, 7, scores, Written(Choice("bf16", 0.08), base, is_merged=True)))
    return huggingface_hub.ModelCard.load(folder / "README.md")


def scores_on(card):
    return {
        (each.metric_type, each.dataset_type, each.dataset_config): each.metric_value for each in card.data.eval_results
    }


def test_an_export_has_its_steps_scores_and_no_path_and_leaves_the_users_readme(tmp_path, experiment, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sesame-0123456789")
    values = experiment(ROWS, template="{% for each in messages %}{{ each.content }}{% endfor %}")
    values["model"] |= {"lora": {}}
    values["validation"] |= {"answer_pattern": "sesame-0123456789"}
    fit(values, {"validation.every_steps": 2, "checkpoint.every_steps": 1, "data.cache": tmp_path / "tokens"})
    run, folder = tmp_path / "run", tmp_path / "export"
    losses = {row["step"]: row["loss"] for row in history(run, "val")}

    assert "Step 3 was not validated." in (downloaded(run, folder, merge=True, step=3) / "README.md").read_text()
    for step, loss in {2: losses[2], None: min(losses.values())}.items():
        card = huggingface_hub.ModelCard.load(downloaded(run, folder, merge=True, step=step) / "README.md")
        assert scores_on(card)["loss", "custom", None] == loss and "`rows.jsonl`" in card.text
    assert (card.data.base_model, card.data.datasets, card.data.license) == (None, None, None)
    assert (card.data.pipeline_tag, card.data.library_name) == ("text-generation", "transformers")
    for file in folder.iterdir():
        assert not any(text in file.read_bytes() for text in (bytes(tmp_path.parent), b"sesame")), file

    assert printed("evaluate", folder)[0]["loss"] == pytest.approx(loss, rel=1e-4)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("PODTRAIN_CACHE", str(tmp_path / "another machine"))
        assert printed("evaluate", folder, tmp_path / "rows.jsonl")[0]["loss"] == pytest.approx(loss, rel=1e-4)
        with pytest.raises(InputError, match="does not say where its data lies"):
            printed("evaluate", folder)
        assert find_model(ModelRequest(run=str(folder)), tmp_path / "unused", labelled=False)  # as `chat` does

    ours = (folder / "README.md").read_text()
    (folder / "README.md").write_text(edited := ours + "Mine.")
    for _ in range(2):
        downloaded(run, folder, merge=True)
        assert {file.name: file.read_text() for file in folder.glob("README*")} == {
            "README.md": edited,
            "README.md.new": ours,
        }
    assert [file.read_text() for file in downloaded(run, folder).glob("README*")] == [edited]
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "README.md").write_text("Mine.")
    assert (downloaded(run, folder, merge=True) / "README.md").read_text() == "Mine."


@pytest.mark.long
def test_a_secret_in_the_chat_template_gets_a_warning(tmp_path, experiment, monkeypatch, caplog):
    monkeypatch.setenv("MY_API_KEY", "sesame-0123456789")
    fit(experiment(ROWS, template="sesame-0123456789{% for each in messages %}{{ each.content }}{% endfor %}"))
    downloaded(tmp_path / "run", tmp_path / "export", merge=True)
    assert "chat_template.jinja seems to hold a secret" in caplog.text


def test_only_the_hubs_own_ids_and_a_known_licence_are_in_the_metadata(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    sources = {
        "chats": {"train": "hf://datasets/team/chats@main/default#train", "val_fraction": 0.1, "weight": 1},
        "tools": {"train": "s3://secret-bucket/in/tools.jsonl", "val": "https://me:pw@host.test/v.jsonl?sig=s3cr3t"},
        "old": {"train": "hf://datasets/team/old", "val": "gs://secret-bucket", "weight": 0},
    }
    scores = {"loss": 1.5, "loss/chats": 2.0, "f1/cat/tools": 0.5, "own": 0.25, "undefined": None, "nan": float("nan")}
    base = ModelSource("team/base", COMMIT)
    card = card_of(tmp_path, {"sources": sources}, scores, base)
    assert (card.data.base_model, card.data.datasets, card.data.license) == ("team/base", ["team/chats"], None)
    assert scores_on(card) == {
        ("loss", "custom", None): 1.5,
        ("own", "custom", None): 0.25,
        ("loss", "team/chats", "chats"): 2.0,
        ("f1/cat", "custom", "tools"): 0.5,
    }
    for result in card.data.eval_results:
        validate_repo_id(result.dataset_type)
    assert not any(text in card.content for text in ("secret-bucket", "host.test", "pw@", "s3cr3t"))
    assert "| `tools` |  | `tools.jsonl` | `v.jsonl` |" in card.text

    (snapshot := tmp_path / f"models--team--base/snapshots/{COMMIT}").mkdir(parents=True)
    (snapshot / "README.md").write_text("---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE\n---\n")
    data = card_of(tmp_path, {}, {}, base, task="seq2seq").data.to_dict()
    assert (data["license"], data["license_name"]) == ("other", "own") and not {"model-index", "pipeline_tag"} & set(
        data
    )
    assert data["license_link"] == f"https://huggingface.co/team/base/blob/{COMMIT}/LICENSE"


def test_users_text_stays_text(tmp_path):
    data = {"sources": {HOSTILE: {"train": "/data/<b>*x*|.jsonl", "weight": 1}}, "system": HOSTILE}
    card = card_of(tmp_path, data, {HOSTILE: 1.0, f"loss/{HOSTILE}": 2.0}, added_tokens=["/think"])
    assert card.data.license is None and len(card.data.eval_results) == 2
    blocks = MarkdownIt().enable("table").parse(card.text)
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline", "softbreak"}
    assert {HOSTILE.replace("\n", " "), "<b>*x*|.jsonl", "a_b_ c"} <= {span.content for span in spans}
    (settings,) = (yaml.safe_load(block.content) for block in blocks if block.type == "fence")
    assert settings["data"]["system"] == HOSTILE and settings["model"] == {"added_tokens": ["/think"]}
    assert json.dumps(settings).count("/data/") == 0
