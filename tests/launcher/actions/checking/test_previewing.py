import json

import pytest
import transformers

from launcher.cli import app
from tests.support.processes import podtrain, write_experiment
from tests.support.training import fit
from train_entry import InputError, load_experiment
from train_entry.commands.checks import preview
from train_entry.config.mixture import NO_SOURCE


def test_validate_shows_the_rows_as_the_model_gets_them(make, tmp_path):
    (tmp_path / "t.csv").write_text(
        "text,label\nthe cats,pos\nred \x1b[31mdog,neg\nthe red cat runs in paris,pos\nada,neg\n"
    )
    values = make() | {"data": {"train": "t.csv", "val": "t.csv", "max_length": 6}}
    (tmp_path / "model").mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):  # no weights are needed
        (tmp_path / "model" / name).symlink_to(f"{values['model']['pretrained']}/{name}")
    done = podtrain("validate", write_experiment(tmp_path, values | {"model": {"pretrained": "./model"}}), "--data")
    assert "4 rows; 2 labels: pos (2), neg (2); 20 tokens; median length 5, longest 6; 2 cut at 6 tokens" in done.stdout
    assert "text    the cats\n  labels  pos\n  pieces  [CLS] the cat ##s [SEP]\n" in done.stdout
    assert "\x1b" not in done.stdout and done.stderr.count("warning") == 1 and "4 of the 4 val rows" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_the_counts_do_not_need_a_model_that_only_the_pods_can_reach(make, tmp_path):
    pod = {"spec": {"volumes": [{"name": "models", "hostPath": {"path": "/models"}}]}}
    file = write_experiment(tmp_path, make() | {"model": {"pretrained": "/models/bert"}, "cluster": {"pod": pod}})
    done = podtrain("validate", file, "--data", "--json")
    assert json.loads(done.stdout)["data"]["train"]["rows"] == 22 and "Pieces and lengths are not shown" in done.stderr


@pytest.mark.parametrize(
    ("task", "keys", "cause"),
    [
        ("classification", {"data.max_length": 2048}, "data.max_length"),
        ("classification", {"model.pretrained": None, "train.init_from": "runs/typo"}, "no run at runs/typo"),
        ("seq2seq", {"model.pretrained": "BERT"}, "model.pretrained"),
        ("classification", {"model.freeze.layers": [7]}, "no layer 7"),
        ("classification", {"model.lora.targets": ["absent"]}, "absent"),
        ("classification", {"train.max_tokens": 4}, "train.max_tokens"),
    ],
)
def test_validate_refuses_what_run_refuses(make, tiny, tmp_path, task, keys, cause):
    keys = {key: str(tiny()) if value == "BERT" else value for key, value in keys.items()}
    file = write_experiment(tmp_path, make(task))
    with pytest.raises(InputError, match=cause):
        fit(file, keys)
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
    with pytest.raises(InputError, match=cause):
        app(["validate", str(file), "--data", *assignments], standalone_mode=False)


@pytest.mark.parametrize(
    ("task", "content", "expected"),
    [
        ("tagging", "ada\tB-x\ncats\tO\n\n" + "cat\tO\n" * 5, {"tokens": 14, "longest": 9, "cut": 0, "split": 1}),
        ("masked_lm", "ada cats\n" + "cat " * 6, {"tokens": 15, "longest": 5, "cut": 0, "split": 1}),
        ("probe", "text,size,reds\nada cats,1,2\n" + "cat " * 6 + ",3,4", {"tokens": 11, "longest": 6, "cut": 1}),
    ],
)
def test_each_task_counts_what_it_cuts_or_splits(make, tmp_path, monkeypatch, task, content, expected):
    (tmp_path / "data").write_text(content)
    keys = {"data.train": tmp_path / "data", "data.val": tmp_path / "data", "data.max_length": 6}
    values = load_experiment(make(task), keys).to_dict()
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("it was loaded"))
    facts = preview(load_experiment(values))["train"][NO_SOURCE]
    assert facts | expected == facts and facts["pieces"][0] == ["[CLS]", "ada", "cat", "##s", "[SEP]"]
