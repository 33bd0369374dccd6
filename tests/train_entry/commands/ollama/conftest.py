import pytest

from tests.support.ollama import running_ollama
from train_entry import load_experiment
from train_entry.commands.ollama.modelfile import write_modelfile


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture
def modelfile_for():
    """Writes the Modelfile of a model's folder, as that of a run with these keys. Returns its text."""

    def write(folder, **keys):
        values = {
            "name": "served",
            "task": "causal_lm",
            "model": {"pretrained": str(folder)},
            "data": {"train": "rows"},
        }
        write_modelfile(folder, load_experiment(values, keys))
        return (folder / "Modelfile").read_text()

    return write
