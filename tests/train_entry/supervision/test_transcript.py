import pytest

from train_entry.supervision.transcript import without_secrets


@pytest.mark.parametrize("name", ["HF_TOKEN", "MY_PRIVATE_KEY", "DB_PASSWD", "S3_ACCESS_KEY", "A_SECRET_THING"])
def test_the_values_of_secret_variables_are_removed(monkeypatch, name):
    monkeypatch.setenv(name, "not-for-the-log")
    assert without_secrets("got not-for-the-log.") == f"got <{name}>."
