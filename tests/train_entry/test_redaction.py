import json
from urllib.parse import quote

import pytest

from train_entry import InputError, load_experiment
from train_entry.errors import first_line, listed, quoted
from train_entry.redaction import without_secrets

SECRET = "not/for+the'log=="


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
    ],
)
def test_credentials_within_any_variable_are_removed(monkeypatch, value, part):
    monkeypatch.setenv("HARMLESS_NAME", value)
    assert without_secrets(f"got {part}") == "got <HARMLESS_NAME>"
    assert "***" in without_secrets(value)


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
    text = "true: /keys/service.json, abfs://container@account.dfs.core.windows.net/x and http://store:9000/a@b"
    assert without_secrets(text) == text


@pytest.mark.parametrize("name", ["AZURE_STORAGE_KEY", "PGPASSWORD"])
def test_an_experiment_may_not_set_a_secret(make, name):
    with pytest.raises(InputError, match=f"{name} is a secret"):
        load_experiment(make("probe"), {"cluster.env": {name: "value"}})
