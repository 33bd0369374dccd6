"""Installed away from the checkout, podtrain trains."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.processes import write_experiment
from tests.support.shared import CHECKOUT


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_podtrain_trains(make, tmp_path, route):
    source = tmp_path / "source"
    for name in ("launcher", "podtrain", "train_entry"):
        shutil.copytree(CHECKOUT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "dist", source)
        target = next((tmp_path / "dist").iterdir())
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            run("git", *command, cwd=source)
        target = f"git+file://{source}"

    # The new environment borrows this one's libraries, but not its editable podtrain, which a .pth file provides.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    next((tmp_path / "env").glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(
        sysconfig.get_path("purelib")
    )
    python = tmp_path / "env/bin/python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment}
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        target,
        **options,
    )
    shutil.rmtree(source)

    assert run(python, "-c", "import podtrain; print(podtrain.__file__)", **options).startswith(str(tmp_path / "env"))
    run(tmp_path / "env/bin/podtrain", "run", write_experiment(tmp_path, make()), **options)
    assert (tmp_path / "run/model/model.safetensors").exists()
