import json
from pathlib import Path
from urllib.parse import quote, unquote

import pytest

from launcher import render
from tests.support.planted import files_with
from tests.support.processes import podtrain
from tests.support.training import fit
from tests.support.variables import HARMLESS_VARIABLES, SECRET_VARIABLES
from train_entry import InputError, load_experiment
from train_entry.config.cluster import without_secret_variables
from train_entry.errors import first_line, listed, quoted
from train_entry.redaction import without_secrets
from train_entry.storage import Location

SECRET = "not/for+the'log=="
EXPERIMENT = {"name": "line", "task": "probe", "output": "s3://bucket/line"}
EXPERIMENT["data"] = {"train": "s3://bucket/line.csv", "features": "x", "targets": "y"}


@pytest.mark.parametrize(
    "name",
    ["HF_TOKEN", "MY_PRIVATE_KEY", "DB_PASSWD", "PGPASSWORD", "A_SECRET_THING", "AZURE_STORAGE_KEY", "MYSQL_PWD"],
)
def test_the_values_of_secret_variables_are_removed_in_every_spelling(monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    for spelling in (SECRET, quote(SECRET, safe=""), json.dumps(SECRET)[1:-1]):
        assert without_secrets(f"got {spelling}.") == f"got <{name}>."


@pytest.mark.parametrize(
    ("value", "part"),
    [
        ("postgres://me:p%40ssword-one@db:5432/x", "p@ssword-one"),
        ("AccountName=me;AccountKey=abcdefghijkl==;EndpointSuffix=x", "abcdefghijkl=="),
        ("https://store/x?sv=1&sig=abcdefghijkl", "abcdefghijkl"),
        ("https://ghp_abcdefghijklmnop@example.org/x.git", "ghp_abcdefghijklmnop"),
        ("host=db password=abcdefghijkl", "abcdefghijkl"),
        ("Server=db;Pwd=abcdefghijkl;", "abcdefghijkl"),
        ("postgres://me:abc/def+ghijk@db", "abc/def+ghijk"),
        ("Authorization=Bearer abcdefghijkl", "abcdefghijkl"),
    ],
)
def test_credentials_within_any_variable_are_removed(monkeypatch, make, value, part):
    monkeypatch.setenv("HARMLESS_NAME", value)
    assert without_secrets(f"got {part}") == "got <HARMLESS_NAME>"
    assert part not in unquote(without_secrets(value))
    with pytest.raises(InputError, match="holds credentials"):
        load_experiment(make("probe"), {"cluster.env": {"HARMLESS_NAME": value}})


def test_a_secret_that_looks_partly_like_a_url_or_json_goes_whole(monkeypatch):
    monkeypatch.setenv("APP_SECRET", "first-part&token=abc&second-part")
    monkeypatch.setenv("CREDENTIALS_JSON", '{"type": "account", "private_key": "abcdefghijkl"}')
    assert without_secrets("first-part&token=abc&second-part abcdefghijkl") == "<APP_SECRET> <CREDENTIALS_JSON>"


def as_env_and_in_pod(name, value):
    container = {"name": "pytorch", "env": [{"name": name, "value": value}]}
    return [{"env": {name: value}}, {"pod": {"spec": {"containers": [container]}}}]


@pytest.mark.parametrize(("name", "value"), SECRET_VARIABLES.items())
def test_a_variable_that_may_be_a_secret_is_refused_and_not_shown(name, value):
    for cluster in as_env_and_in_pod(name, value):
        with pytest.raises(InputError, match=f"{name} is a secret") as refusal:
            render(EXPERIMENT | {"cluster": cluster})
        assert value not in str(refusal.value)


@pytest.mark.parametrize(("name", "value"), HARMLESS_VARIABLES.items())
def test_a_variable_that_only_names_or_switches_a_secret_is_taken(name, value):
    for cluster in as_env_and_in_pod(name, value):
        assert name in render(EXPERIMENT | {"cluster": cluster})


def test_a_stored_experiment_opens_without_the_secrets_that_it_once_was_allowed(messages):
    env, in_pod = as_env_and_in_pod("OPENAI_KEY", "hidden-7Hx2")
    stored = EXPERIMENT | {"cluster": {"env": env["env"] | {"SORT_KEY": "length"}, **in_pod, "nodes": 2}}
    cluster = load_experiment(without_secret_variables(stored)).cluster_config
    assert (cluster.env, cluster.nodes) == ({"SORT_KEY": "length"}, 2)
    assert cluster.pod == {"spec": {"containers": [{"name": "pytorch", "env": []}]}}
    assert "Left out OPENAI_KEY, which" in messages.text and "hidden" not in messages.text


@pytest.mark.long
def test_a_run_that_stored_such_a_secret_is_evaluated_and_forked_without_it(make):
    values = make("probe") | {"cluster": {"env": {"PLACEHOLDER": "hidden-7Hx2"}}}
    fit(values)
    stored = Path(values["output"], "experiment.yaml")
    stored.write_text(stored.read_text().replace("PLACEHOLDER", "OPENAI_KEY"))  # as release 0.2.0 would have written it
    assert "loss" in podtrain("evaluate", values["output"]).stdout
    assert "Left out OPENAI_KEY" in podtrain("fork", values["output"], "child").stderr
    assert files_with("OPENAI_KEY", Location(values["output"]).parent / "child") == []


def test_each_line_of_a_private_key_is_removed(monkeypatch):
    monkeypatch.setenv("SIGNING_KEY", "-----BEGIN KEY-----\nfirstlineofkey\nsecondlineofkey\n-----END KEY-----")
    assert without_secrets("secondlineofkey") == "<SIGNING_KEY>"


def test_cutting_a_message_short_leaves_no_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "q" * 40)
    cut = [first_line(ValueError("a" * 380 + "q" * 40)), quoted("a" * 60 + "q" * 40), listed(["a" * 180 + "q" * 40])]
    assert all("q" not in text for text in cut)


def test_ordinary_text_stays(monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/keys/service.json")
    monkeypatch.setenv("USE_TOKEN", "true")
    monkeypatch.setenv("SORT_KEY", "accuracy")
    text = '{"url":"http://store:9000","owner":"me@example.org"} accuracy '
    text += "true: /keys/service.json, abfs://container@account.dfs.core.windows.net/x and http://store:9000/a@b"
    assert without_secrets(text) == text


@pytest.mark.parametrize("name", ["AZURE_STORAGE_KEY", "PGPASSWORD"])
def test_an_experiment_may_not_set_a_secret(make, name):
    with pytest.raises(InputError, match=f"{name} is a secret"):
        load_experiment(make("probe"), {"cluster.env": {name: "value"}})
